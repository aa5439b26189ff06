"""The grids on which a model is published. All that both sides must agree on is exact arithmetic.

The server rounds each weight's distance from its initial value to an integer number of ticks. A
step is `TICKS` ticks, and each client's grid of steps is shifted by its own random offset for each
weight. The client receives the index of the weight's quantization bin, its level, and uses the
bin's centre. Its error is then uniform, unbiased, and independent of the weight and of every other
client's error.
"""

import numpy as np
import torch
from torch import Tensor

from compression.codec import Layout
from compression.pcg64 import draw_bytes
from compression.tensor_ops import compute_stable_order

TICK_BITS = 3
TICKS = 1 << TICK_BITS
# Half of int16's range, so that the difference of two counts fits too.
MAX_TICKS = 2**14 - 1
_LEVEL_SHIFT, _OFFSET_MASK = torch.tensor([TICK_BITS, TICKS - 1], dtype=torch.int16)
_CONTEXT_COUNT = 12
_SORT_CHUNK_SIZE = 1 << 20


def rescale_ticks(
    ticks: Tensor, old_steps: np.ndarray, new_steps: np.ndarray, layout: Layout
) -> None:
    """Convert `ticks` of `old_steps` to ticks of `new_steps`, in place."""
    for index in np.flatnonzero(old_steps != new_steps):
        part = ticks[layout.slices[index]]
        ratio = min(float(old_steps[index]) / float(new_steps[index]), MAX_TICKS)
        part.copy_(part.float().mul_(ratio).round_().clamp_(-MAX_TICKS, MAX_TICKS))


class ClientGrid:
    """One client's grid. `steps` has a step for each tensor of `layout`."""

    def __init__(self, offsets: Tensor, steps: np.ndarray, layout: Layout) -> None:
        self.steps, self._offsets, self._layout = steps, offsets, layout

    @classmethod
    def from_key(
        cls, key: int, steps: np.ndarray, layout: Layout, device: torch.device
    ) -> "ClientGrid":
        offsets = draw_bytes(np.random.PCG64(key), layout.size, device).to(torch.int16)
        return cls(offsets.bitwise_and_(_OFFSET_MASK), steps, layout)

    def with_steps(self, steps: np.ndarray) -> "ClientGrid":
        if np.array_equal(steps, self.steps):
            return self
        return ClientGrid(self._offsets, steps, self._layout)

    def compute_levels(self, ticks: Tensor) -> Tensor:
        return (ticks + self._offsets).bitwise_right_shift_(_LEVEL_SHIFT)

    def compute_floors(self, levels: Tensor) -> Tensor:
        """Return the lowest tick of each bin."""
        return (levels * TICKS).sub_(self._offsets)

    def convert_levels(self, levels: Tensor, old_grid: "ClientGrid") -> Tensor:
        """Return the best estimate of this grid's levels from the `levels` on `old_grid`."""
        if old_grid is self:
            return levels
        centres = old_grid.compute_floors(levels).add_(TICKS // 2)
        rescale_ticks(centres, old_grid.steps, self.steps, self._layout)
        return self.compute_levels(centres)

    def compute_model(self, floors: Tensor, probe: Tensor, initial_weights: Tensor) -> Tensor:
        """Return each bin's centre, plus half a tick times `probe`."""
        model = floors.float().add_(probe, alpha=0.5).add_((TICKS - 1) / 2)
        torch._foreach_mul_(model.split(self._layout.sizes), (self.steps / TICKS).tolist())
        return model.add_(initial_weights)


class ChangeOrder:
    """A signed permutation that groups the changes of level by their probability.

    Most weights are near their initial value, so the position of a weight's old bin relative to
    that value predicts whether the weight leaves the bin, and in which direction.
    """

    def __init__(self, old_floors: Tensor) -> None:
        centres = old_floors.float().add_((TICKS - 1) / 2)
        self._directions = centres.sign().neg_().to(torch.int16)
        contexts = centres.abs_().clamp_(max=_CONTEXT_COUNT - 1).to(torch.uint8)
        self._contexts = contexts.split(_SORT_CHUNK_SIZE)

    def sort_changes(self, changes: Tensor) -> Tensor:
        """In the result, a positive change is one towards the initial value."""
        chunks = (changes * self._directions).split(_SORT_CHUNK_SIZE)
        orders = map(compute_stable_order, self._contexts)
        return torch.cat([c.index_select(0, o) for c, o in zip(chunks, orders, strict=True)])

    def unsort_changes(self, sorted_changes: Tensor) -> Tensor:
        changes = torch.empty_like(sorted_changes)
        targets, sources = (t.split(_SORT_CHUNK_SIZE) for t in (changes, sorted_changes))
        for target, source, contexts in zip(targets, sources, self._contexts, strict=True):
            target.scatter_(0, compute_stable_order(contexts), source)
        return changes.mul_(self._directions)
