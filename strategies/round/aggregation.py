"""Decoded updates, the check that they are finite, and their weighted mean."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from compression.codec import Layout, SketchStatistics
from compression.errors import WireError
from strategies.algorithm import Algorithm, Cohort

_MAX_LOSS = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class BufferChanges:
    """`new - old` for the buffers that a client changed, concatenated in float64."""

    indices: list[int]
    sizes: list[int]
    values: Tensor

    @classmethod
    def compute(
        cls, buffers: Sequence[Tensor], old_buffers: Sequence[Tensor], device: torch.device
    ) -> "BufferChanges":
        """The number of kernel launches doesn't depend on the number of buffers."""
        pairs = enumerate(zip(buffers, old_buffers, strict=True))
        changed = [index for index, (new, old) in pairs if new is not old]
        integers = [index for index in changed if is_integral(buffers[index])]
        floats = [index for index in changed if not is_integral(buffers[index])]
        parts = [torch.empty(0, dtype=torch.float64, device=device)]
        if integers:
            new, old = (_concatenate(side, integers).long() for side in (buffers, old_buffers))
            parts.append((new - old).double())
        if floats:
            new, old = (_concatenate(side, floats).double() for side in (buffers, old_buffers))
            parts.append((new - old).masked_fill_(new == old, 0))  # Equal infinities give NaN.
        indices = integers + floats
        return cls(indices, [view_as_real(buffers[i]).numel() for i in indices], torch.cat(parts))


def is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _concatenate(buffers: Sequence[Tensor], indices: Sequence[int]) -> Tensor:
    return torch.cat([view_as_real(buffers[index]).reshape(-1) for index in indices])


@dataclass(frozen=True, kw_only=True)
class ClientUpdate:
    delta: Tensor
    buffer_changes: BufferChanges
    weight: float
    lr_sum: float
    loss: float
    step_count: int | None = None
    """None for a client that runs its own training loop."""
    lr_ratios: Tensor | None = None
    """Each coordinate's fraction of `lr_sum`, if parameter groups had different rates."""
    client: int = 0

    @cached_property
    def squared_norm(self) -> Tensor:
        return torch.dot(self.delta, self.delta)


def expand_lr_ratios(
    ratios: Sequence[float], layout: Layout, device: torch.device
) -> Tensor | None:
    """Return `TrainedInGroups.lr_ratios` with one entry for each coordinate."""
    if not ratios:
        return None
    if len(ratios) != len(layout.sizes):
        raise WireError(f"it has {len(ratios)} lr_ratios for {len(layout.sizes)} parameters")
    return torch.tensor(ratios).repeat_interleave(torch.tensor(layout.sizes)).to(device)


def has_finite_squared_norm(delta: Tensor) -> Tensor:
    """Return a boolean scalar on the device. An adaptive optimiser will square `delta`."""
    return torch.dot(delta, delta) < torch.inf


def check_finite(updates: Sequence[ClientUpdate]) -> list[bool]:
    """Return whether each update is finite, with a single read from the device."""
    magnitudes = [
        u.squared_norm + changes.abs().max() if changes.numel() else u.squared_norm
        for u in updates
        for changes in [u.buffer_changes.values]
    ]
    values = torch.stack(magnitudes).tolist() if updates else []
    return [v < math.inf and abs(u.loss) <= _MAX_LOSS for v, u in zip(values, updates, strict=True)]


class WeightedMean:
    """Adds one update at a time, so that memory doesn't grow with the cohort."""

    sketch: SketchStatistics | None = None

    def __init__(self, algorithm: Algorithm, model: Tensor, buffers: Sequence[Tensor]) -> None:
        self._algorithm = algorithm
        self._buffers = buffers
        self._delta_sum = torch.zeros_like(model)
        self._side_sum = model.new_zeros(())
        self._buffer_sums: dict[int, Tensor] = {}
        self._loss_sum = 0.0
        self._total_weight = 0.0
        self._squared_norms: list[Tensor] = []
        self._client_rows: list[tuple[float, float, float]] = []
        self._has_step_counts = True
        self.update_count = 0

    def add_update(self, update: ClientUpdate) -> None:
        self._delta_sum.add_(update.delta, alpha=update.weight)
        if side_weight := self._algorithm.side_weight(update.weight, update.lr_sum):
            delta = update.delta if update.lr_ratios is None else update.delta / update.lr_ratios
            self._side_sum = self._side_sum.add(delta, alpha=side_weight)
        changes, sums = update.buffer_changes, self._buffer_sums
        if changes.indices:
            terms = (update.weight * changes.values).split(changes.sizes)
            for index, term in zip(changes.indices, terms, strict=True):
                if index not in sums:
                    sums[index] = torch.zeros_like(term)
            torch._foreach_add_([sums[index] for index in changes.indices], terms)
        self._loss_sum += update.weight * update.loss
        self._total_weight += update.weight
        self._squared_norms.append(update.squared_norm)
        self._client_rows.append((update.weight, update.step_count or 0, update.lr_sum))
        self._has_step_counts &= update.step_count is not None
        self.update_count += 1

    def compute_cohort(self, population: int) -> Cohort:
        rows = torch.tensor(self._client_rows, dtype=torch.float32)
        weights, step_counts, lr_sums = rows.to(self._delta_sum.device, non_blocking=True).unbind(1)
        has_lr_sums = self._has_step_counts or self._algorithm.corrects_clients
        return Cohort(
            mean=self._delta_sum / self._total_weight,
            side_sum=self._side_sum,
            total_weight=self._total_weight,
            size=self.update_count,
            population=population,
            weights=weights,
            squared_norms=torch.stack(self._squared_norms),
            step_counts=step_counts if self._has_step_counts else None,
            lr_sums=lr_sums if has_lr_sums else None,
        )

    def compute_effective_size(self) -> float:
        """Return the number of equally weighted updates whose mean would have the same variance."""
        return self._total_weight**2 / sum(weight**2 for weight, _, _ in self._client_rows)

    def compute_lr_sum(self) -> float:
        return sum(weight * lr_sum for weight, _, lr_sum in self._client_rows) / self._total_weight

    def compute_loss(self) -> float:
        return self._loss_sum / self._total_weight

    def compute_buffers(self) -> list[Tensor]:
        """Buffers are averaged, never stepped: a step could make a variance negative."""
        means = {index: total / self._total_weight for index, total in self._buffer_sums.items()}
        return apply_buffer_changes(self._buffers, means)


def apply_buffer_changes(buffers: Sequence[Tensor], changes: Mapping[int, Tensor]) -> list[Tensor]:
    """Return `buffers` plus the flat float64 `changes`, by index. Integers are rounded."""
    result = list(buffers)
    for index, flat_change in changes.items():
        old = view_as_real(buffers[index])
        change = flat_change.view(old.shape)
        new = old.long() + change.round().long() if is_integral(old) else old.double() + change
        new = new.to(old.dtype)
        result[index] = torch.view_as_complex(new) if buffers[index].is_complex() else new
    return result
