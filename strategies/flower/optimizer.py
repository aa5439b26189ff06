"""`fedcams.correct`: an algorithm's correction of local SGD, on an app's own optimiser."""

import math
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from strategies.algorithm import Correction
from strategies.flower.arrays import Structure

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


@dataclass
class LocalRun:
    """The training message that the mod is handling."""

    correction: Correction
    structure: Structure
    lr_sum_includes_momentum: bool
    lr_sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each parameter's name, the sum of its group's rates over the steps so far."""

    @property
    def lr_sum(self) -> float:
        return max(self.lr_sums.values(), default=0.0)

    def compute_lr_ratios(self) -> list[float]:
        """Return each parameter's fraction of `lr_sum`, if a guide is used and they differ."""
        sums = [self.lr_sums.get(entry.name) or self.lr_sum for entry in self.structure.parameters]
        if self.correction.shift is None or min(sums) == self.lr_sum:
            return []
        return [lr_sum / self.lr_sum for lr_sum in sums]


current_run: ContextVar[LocalRun | None] = ContextVar("fedcams_local_run", default=None)


def correct(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    """Make `optimizer.step()` take the strategy's corrected step, in your own Flower client.

    Call it in each round, inside the train function of a `ClientApp` that has `fedcams.mod`.
    FedCM, FedProx, SCAFFOLD, FedDyn and FedNova need it. Under other strategies it does nothing.
    Each parameter group is corrected at its own rate, which a scheduler may change.

    Args:
        optimizer: Any PyTorch optimiser; for FedNova, a new `torch.optim.SGD`.
        model: The module whose `state_dict` the client returns.

    Returns:
        `optimizer`, with hooks added.

    Raises:
        ValueError: If `optimizer` trains no parameter of `model`, or one that the server doesn't
            train, or if FedNova can't normalise its steps.

    Example:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        fedcams.correct(optimizer, model)
    """
    if (run := current_run.get()) is not None:
        hooks = _StepHooks(run, optimizer, model)
        optimizer.register_step_pre_hook(hooks.prepare_step)
        optimizer.register_step_post_hook(hooks.finish_step)
    return optimizer


class _StepHooks:
    def __init__(self, run: LocalRun, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        self._run, self._correction = run, run.correction
        optimized = {p for group in optimizer.param_groups for p in group["params"]}
        self._names: dict[Tensor, str] = {
            p: name for name, p in model.named_parameters() if p in optimized and p.requires_grad
        }
        unknown_names = set(self._names.values()) - {e.name for e in run.structure.parameters}
        if unknown_names or not self._names:
            raise ValueError(
                "fedcams.correct(optimizer, model) needs the model that the optimiser trains, with "
                "the names of the server's arrays, less those in frozen= and buffers=. "
                f"The optimiser trains {sorted(unknown_names)[:5] or 'none of its parameters'}"
            )
        if run.lr_sum_includes_momentum and not isinstance(optimizer, torch.optim.SGD):
            raise ValueError(
                f"this strategy normalises the steps of torch.optim.SGD, and those of "
                f"{type(optimizer).__name__} are not a weighted sum of gradients"
            )
        self._anchors = self._split_vector(run.correction.anchor)
        self._shifts = self._split_vector(run.correction.shift)
        self._previous_weights: list[Tensor] = []
        self._velocity_sums: dict[int, float] = {}
        """For each group's index, the total coefficient of the gradients in its momentum buffer."""

    def _split_vector(self, vector: Tensor | None) -> dict[Tensor, Tensor]:
        if vector is None:
            return {}
        parts = self._run.structure.split_vector(vector)
        return {weight: parts[name].to(weight) for weight, name in self._names.items()}

    @torch.no_grad()
    def _add_proximal_gradient(self) -> None:
        for weight, anchor in self._anchors.items():
            gradient = self._correction.pull * (weight - anchor)
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)

    def prepare_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        is_first_step = self._run.lr_sum_includes_momentum and not self._velocity_sums
        if is_first_step and any("momentum_buffer" in s for s in optimizer.state.values()):
            raise ValueError(
                "this strategy needs local momentum to start at zero in each round: "
                "create a new optimiser, and don't load its state"
            )
        if self._correction.scale != 1:
            self._previous_weights = [weight.detach().clone() for weight in self._names]
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._add_proximal_gradient()
            return None

        def run_closure() -> Any:
            """A closure recomputes the gradients, inside `step`."""
            loss = closure()
            self._add_proximal_gradient()
            return loss

        if len(args) > 1:
            return (args[0], run_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": run_closure}

    @torch.no_grad()
    def finish_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._previous_weights:
            fraction = 1 - self._correction.scale
            torch._foreach_lerp_(list(self._names), self._previous_weights, fraction)
        rates: dict[str, float] = {}
        for index, group in enumerate(optimizer.param_groups):
            weights = [weight for weight in group["params"] if weight in self._names]
            lr = float(group["lr"])
            if weights and self._shifts:
                torch._foreach_add_(weights, [self._shifts[w] for w in weights], alpha=-lr)
            if self._run.lr_sum_includes_momentum:
                lr *= self._advance_momentum(index, group)
            rates |= {self._names[weight]: lr for weight in weights}
        for name, lr in rates.items():
            self._run.lr_sums[name] += lr
        if self._run.lr_sum_includes_momentum:
            self._require_proportional_rates(rates)

    def _require_proportional_rates(self, rates: dict[str, float]) -> None:
        """One number normalises a client's whole update, so its groups' ratios must be constant."""
        max_rate, max_sum = max(rates.values()), max(self._run.lr_sums[name] for name in rates)
        for name, lr in rates.items():
            if not math.isclose(lr * max_sum, self._run.lr_sums[name] * max_rate, rel_tol=1e-5):
                raise ValueError(
                    "this strategy needs one schedule and one momentum for all parameter groups, "
                    "whose rates may differ only by constant factors"
                )

    def _advance_momentum(self, index: int, group: dict[str, Any]) -> float:
        """Return the step's direction in `torch.optim.SGD` if every gradient were 1."""
        momentum, velocity = group["momentum"], 1.0
        if momentum and index in self._velocity_sums:
            velocity = momentum * self._velocity_sums[index] + 1 - group["dampening"]
        self._velocity_sums[index] = velocity
        return 1 + momentum * velocity if group["nesterov"] else velocity
