"""SCAFFOLD (Karimireddy et al., 2020), with the paper's second choice of control variate."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compression.scheme import Scheme
from compression.sign import ScaledSign
from strategies.algorithm import Algorithm, Cohort, Correction, State


@dataclass(frozen=True, kw_only=True)
class Scaffold(Algorithm):
    """
    client   y -= lr * (g - c_i + c);  then c_i += -c - d / (lr * K)
    server   x += server_lr * D;  c += (the sum of those changes) / (all clients)

    The paper uploads the change of `c_i`. The server derives it from `d` instead.
    """

    corrects_clients = True
    remembers = True

    def adapt_scheme(self, scheme: Scheme) -> Scheme:
        """`c_i` already feeds an upload's error back, and a residual is a second feedback loop.

        The two oscillate if a coordinate waits many rounds to be sent. Sign sends every one.
        """
        is_stable = isinstance(scheme.upload, ScaledSign)
        scheme = replace(scheme, error_feedback=scheme.error_feedback and is_stable)
        return super().adapt_scheme(scheme)

    def init(self, x: Tensor) -> State:
        return {"c": torch.zeros_like(x)}

    def resize_population(self, state: State, old_size: int, new_size: int) -> State:
        return {"c": state["c"] * (old_size / new_size)}

    def side_weight(self, weight: float, lr_sum: float) -> float:
        return 1 / lr_sum

    def step(self, x: Tensor, state: State, cohort: Cohort, round: int) -> tuple[Tensor, State]:
        c = state["c"] - (cohort.size * state["c"] + cohort.side_sum) / cohort.population
        return x.add(cohort.mean, alpha=self.server_lr), {"c": c}

    def guide(self, state: State) -> Tensor:
        return state["c"]

    def correction(self, x: Tensor, guide: Tensor | None, memory: Tensor | None) -> Correction:
        assert guide is not None
        return Correction(shift=guide if memory is None else guide - memory)

    def guide_share(self, lr_sum: float) -> float:
        return -lr_sum

    def remember(
        self, memory: Tensor | None, d: Tensor, guide: Tensor | None, lr_sum: float
    ) -> Tensor:
        assert guide is not None
        change = -guide - d / lr_sum
        return change if memory is None else memory + change
