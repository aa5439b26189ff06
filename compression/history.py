"""The recent versions of a published model, as sparse differences within a memory limit."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compression.codec import Layout
from compression.grid import rescale_ticks
from compression.scales import pack_scales, unpack_scales
from compression.sparse import Sparse, pack_sparse, unpack_sparse
from compression.sync import StateGetter

# After this many rounds, a catch-up costs about as much as an update from the initial model.
MAX_VERSIONS = 128


class Version(NamedTuple):
    ticks: Tensor
    steps: np.ndarray


@dataclass(eq=False)
class _ReverseDiff:
    """The difference from a version to its predecessor, whose steps are `steps`."""

    steps: np.ndarray
    change: Sparse
    serialized: bytes | None
    """Filled in by the first checkpoint that holds it."""


class History:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._diffs: deque[_ReverseDiff] = deque()
        self._max_change_count = 2 * layout.size + 2**20

    def __len__(self) -> int:
        return len(self._diffs)

    def record_version(self, old: Version, new: Version) -> None:
        ticks = new.ticks.clone()
        rescale_ticks(ticks, new.steps, old.steps, self._layout)
        self._add_diff(old.steps, Sparse.from_dense(old.ticks - ticks), None)
        change_count = sum(len(diff.change.values) for diff in self._diffs)
        while change_count > self._max_change_count or len(self) > MAX_VERSIONS:
            change_count -= len(self._diffs.pop().change.values)

    def rewind_version(self, newest: Version, count: int) -> Version:
        """Return the version `count` before `newest`; `count` is at most `len(self)`."""
        ticks, steps = newest.ticks.clone(), newest.steps
        for diff in islice(self._diffs, count):
            rescale_ticks(ticks, steps, diff.steps, self._layout)
            steps = diff.steps
            diff.change.add_to(ticks)
        return Version(ticks, steps)

    def snapshot_state(self) -> StateGetter:
        return partial(self._serialize_diffs, list(reversed(self._diffs)))

    def _serialize_diffs(self, diffs: Sequence[_ReverseDiff]) -> dict[str, Tensor]:
        parts = []
        for diff in diffs:
            if diff.serialized is None:
                change = pack_sparse(diff.change)
                diff.serialized = pack_scales(diff.steps) + change
            parts.append(diff.serialized)
        return {
            "history": torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8)),
            "history_lengths": torch.tensor(list(map(len, parts)), dtype=torch.int64),
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._diffs.clear()
        for start, end in pairwise(accumulate(state["history_lengths"].tolist(), initial=0)):
            serialized = state["history"][start:end].numpy().tobytes()
            steps, rest = unpack_scales(serialized, len(self._layout.sizes))
            self._add_diff(steps, unpack_sparse(rest, self._layout.size), serialized)

    def _add_diff(self, steps: np.ndarray, change: Sparse, serialized: bytes | None) -> None:
        dtype = torch.int32 if self._layout.size < 2**31 else torch.int64
        change = Sparse(change.positions.to(dtype), change.values).to(self._device)
        self._diffs.appendleft(_ReverseDiff(steps, change, serialized))
