"""The download of `twoway`: each client follows the model on a coarse grid of its own.

The server steps its float32 model and never rounds it, so errors can't accumulate. A client's
levels (`compression.grid`) depend only on the model and the client, so its catch-up is one sparse
difference after any absence, and the server keeps no state for any client.

    base (u8) | checksum (u64) | keys of the grid and the probe (u32 each)
    | each tensor's step, then its upload tolerance | changes of level
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from compression.codec import TOLERANCES_KEY, Layout, derive_seed, require_length
from compression.controller import Estimates, NoiseLimits
from compression.errors import ChecksumMismatchError, WireError
from compression.grid import MAX_TICKS, TICKS, ChangeOrder, ClientGrid
from compression.history import History, Version
from compression.payload import Bytes, Payload
from compression.pcg64 import draw_bytes
from compression.rotation import draw_signs
from compression.scales import pack_scales, truncate_to_scales, unpack_scales
from compression.sparse import Sparse, pack_sparse, unpack_sparse
from compression.sync import CohortSummary, StateGetter
from compression.tensor_ops import compute_norms

_HEADER = struct.Struct("<BQII")
# A step stays until its target is off by this factor: a change costs up to a bit a weight.
_STEP_HYSTERESIS = 1.25


class _Base(IntEnum):
    """What the changes of level are added to."""

    NONE = 0
    """Version 0 is the initial model itself, and the update ends after its header."""
    INITIAL_WEIGHTS = 1
    CLIENT_STATE = 2


@dataclass(frozen=True, eq=False)
class _QuantizedModel:
    """The bins of a client's model, and a hash of all else that it is an exact function of."""

    floors: Tensor
    seed: int

    def compute_checksum(self) -> int:
        floors = self.floors.cpu().numpy().astype("<i2", copy=False)
        return xxhash.xxh3_64_intdigest(floors.data, self.seed)

    def matches(self, expected: "_QuantizedModel | int") -> bool:
        """Within one process the values are compared, which needs no copy to the host."""
        if isinstance(expected, int):
            return self.compute_checksum() == expected
        return self.seed == expected.seed and self.floors.equal(expected.floors)


class _Parameters(NamedTuple):
    """What all clients of a round receive alike."""

    probe_key: int
    steps: np.ndarray
    tolerances: np.ndarray

    def pack_scales(self) -> bytes:
        return pack_scales(np.concatenate([self.steps, self.tolerances]))

    def compute_hash(self, initial_checksum: int) -> int:
        data = self.probe_key.to_bytes(4, "little") + self.pack_scales()
        return xxhash.xxh3_64_intdigest(data, initial_checksum)


@dataclass(frozen=True, eq=False)
class _DitheredUpdate(Payload):
    base: int
    expected: _QuantizedModel | int
    """The result, or its checksum."""
    grid_key: int
    parameters: _Parameters
    changes: Sparse
    """In the order of `ChangeOrder`."""

    has_closed_form_size = False

    @cached_property
    def _body(self) -> bytes:
        return self.parameters.pack_scales() + pack_sparse(self.changes)

    @property
    def byte_count(self) -> int:
        return _HEADER.size + len(self._body)

    def serialize(self) -> bytes:
        expected = self.expected
        checksum = expected if isinstance(expected, int) else expected.compute_checksum()
        keys = self.grid_key, self.parameters.probe_key
        return _HEADER.pack(self.base, checksum, *keys) + self._body


@dataclass(frozen=True)
class DitheredModel:
    limits: NoiseLimits

    def create_publisher(
        self, initial_weights: Tensor, layout: Layout, seed: int
    ) -> "DitheredPublisher":
        return DitheredPublisher(self.limits, initial_weights, layout, seed)

    def create_receiver(self, initial_weights: Tensor, layout: Layout) -> "DitheredReceiver":
        return DitheredReceiver(initial_weights, layout)


class DitheredReceiver:
    def __init__(self, initial_weights: Tensor, layout: Layout) -> None:
        self._initial_weights, self._layout = initial_weights, layout
        self._initial_checksum = _compute_initial_checksum(initial_weights)

    def apply_update(
        self, update: Payload | Bytes, state: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        parsed = update if isinstance(update, Payload) else self._deserialize_update(update)
        if parsed is None:
            return self._initial_weights, {}
        assert isinstance(parsed, _DitheredUpdate)
        layout, device = self._layout, self._initial_weights.device
        parameters = parsed.parameters
        grid = ClientGrid.from_key(parsed.grid_key, parameters.steps, layout, device)
        if parsed.base == _Base.INITIAL_WEIGHTS:
            levels = torch.zeros(layout.size, dtype=torch.int16, device=device)
        else:
            old_levels, old_steps = self._read_state(state)
            levels = grid.convert_levels(old_levels, grid.with_steps(old_steps))
        order = ChangeOrder(grid.compute_floors(levels))
        levels = levels + order.unsort_changes(parsed.changes.to_dense(layout.size, torch.int16))
        floors = grid.compute_floors(levels)
        actual = _QuantizedModel(floors, parameters.compute_hash(self._initial_checksum))
        if not actual.matches(parsed.expected):
            raise ChecksumMismatchError("the rebuilt model differs from the published one")
        next_state = {
            "levels": levels,
            "steps": torch.from_numpy(parameters.steps),
            TOLERANCES_KEY: torch.from_numpy(parameters.tolerances),
        }
        probe = draw_signs(parameters.probe_key, layout.size, device)
        return grid.compute_model(floors, probe, self._initial_weights), next_state

    def _deserialize_update(self, data: Bytes) -> _DitheredUpdate | None:
        """Return None for version 0."""
        if len(data) < _HEADER.size:
            raise WireError(f"a model update of {len(data)} bytes is too short")
        base, checksum, grid_key, probe_key = _HEADER.unpack_from(data)
        if base == _Base.NONE:
            require_length(data, _HEADER.size, "the update to the initial model")
            if checksum != self._initial_checksum:
                raise ChecksumMismatchError("this client's initial model is not the server's")
            return None
        if base not in (_Base.INITIAL_WEIGHTS, _Base.CLIENT_STATE):
            raise WireError(f"the model update has the unknown base {base}")
        scales, rest = unpack_scales(data[_HEADER.size :], 2 * len(self._layout.sizes))
        parameters = _Parameters(probe_key, *(part.copy() for part in np.split(scales, 2)))
        changes = unpack_sparse(rest, self._layout.size).to(self._initial_weights.device)
        return _DitheredUpdate(base, checksum, grid_key, parameters, changes)

    def _read_state(self, state: Mapping[str, Tensor]) -> tuple[Tensor, np.ndarray]:
        """Return the stored levels and their steps."""
        shapes = [name in state and state[name].shape for name in ("levels", "steps")]
        if shapes != [(self._layout.size,), (len(self._layout.sizes),)]:
            raise ChecksumMismatchError("the update needs a model version that this client lacks")
        levels = state["levels"].to(self._initial_weights.device, torch.int16)
        return levels, state["steps"].cpu().numpy()


class DitheredPublisher:
    def __init__(
        self, limits: NoiseLimits, initial_weights: Tensor, layout: Layout, seed: int
    ) -> None:
        self._limits, self._layout, self._seed = limits, layout, seed
        self._initial_weights = initial_weights
        self._initial_checksum = _compute_initial_checksum(initial_weights)
        self._device = initial_weights.device
        # Ticks are rounded at random too, but once for all rounds and clients. Rounding to the
        # nearest would hide every weight's first small moves, which all point the same way.
        generator = np.random.PCG64(derive_seed(seed, "ticks"))
        self._tick_dither = draw_bytes(generator, layout.size, self._device).view(torch.int8)
        self._starts_at_zero = compute_norms(initial_weights.split(layout.sizes)) == 0
        self._version, self._model = 0, initial_weights
        self._history = History(layout, self._device)
        self._estimates = Estimates.create_empty(layout)
        self._newest: Version | None = None

    def observe_cohort(self, cohort: CohortSummary) -> None:
        layout, probe = self._layout, None
        if self._newest is not None:
            signs = draw_signs(self._derive_key("probe", self._version), layout.size, self._device)
            probe = signs, self._newest.steps / (2 * TICKS)
        self._estimates = self._estimates.add_round(cohort, probe, layout)
        if cohort.sketch:
            weight_norms = compute_norms(self._model.split(layout.sizes))
            self._estimates = self._estimates.add_sketch(cohort.sketch, weight_norms)

    def _compute_tolerances(self) -> np.ndarray:
        return truncate_to_scales(self._limits.compute_tolerances(self._estimates, self._layout))

    def get_tuning(self) -> dict[str, Tensor]:
        if self._newest is None:
            return {}
        return {TOLERANCES_KEY: torch.from_numpy(self._compute_tolerances())}

    def publish(self, model: Tensor, version: int) -> None:
        if version != self._version + 1:
            raise ValueError(f"version {version} can't follow version {self._version}")
        distance = model - self._initial_weights
        newest = self._quantize_distance(distance, self._choose_steps(model, distance))
        if self._newest is not None:
            self._history.record_version(self._newest, newest)
        self._version, self._model, self._newest = version, model, newest

    def build_update(self, client: int, client_version: int | None) -> Payload | Bytes:
        if self._newest is None:
            return _HEADER.pack(_Base.NONE, self._initial_checksum, 0, 0)
        key, steps = self._derive_key("grid", client=client), self._newest.steps
        tolerances = self._compute_tolerances()
        parameters = _Parameters(self._derive_key("probe", self._version), steps, tolerances)
        grid = ClientGrid.from_key(key, steps, self._layout, self._device)
        levels = grid.compute_levels(self._newest.ticks)
        seed = parameters.compute_hash(self._initial_checksum)
        expected = _QuantizedModel(grid.compute_floors(levels), seed)
        if client_version is not None and 0 <= self._version - client_version <= len(self._history):
            base = _Base.CLIENT_STATE
            old = self._history.rewind_version(self._newest, self._version - client_version)
            old_grid = grid.with_steps(old.steps)
            old_levels = grid.convert_levels(old_grid.compute_levels(old.ticks), old_grid)
        else:
            base, old_levels = _Base.INITIAL_WEIGHTS, torch.zeros_like(levels)
        changes = ChangeOrder(grid.compute_floors(old_levels)).sort_changes(levels - old_levels)
        return _DitheredUpdate(base, expected, key, parameters, Sparse.from_dense(changes))

    def snapshot_state(self) -> StateGetter:
        if self._newest is None:
            return dict
        get_history = self._history.snapshot_state()
        arrays = {"steps": self._newest.steps, **self._estimates._asdict()}
        state = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        return lambda: {**get_history(), **state}

    def restore(self, state: Mapping[str, Tensor], model: Tensor, version: int) -> None:
        self._version, self._model = version, model
        self._history = History(self._layout, self._device)
        self._estimates, self._newest = Estimates.create_empty(self._layout), None
        if state:
            distance = model - self._initial_weights
            self._newest = self._quantize_distance(distance, state["steps"].numpy())
        # Format 1 has no estimates, and its history is in another code. The history is only a
        # cache: without it, each client gets one update from the initial model.
        if "precisions" in state:
            self._history.restore(state)
            self._estimates = self._estimates._replace(
                **{name: state[name].numpy() for name in state.keys() & Estimates._fields}
            )

    def _derive_key(self, purpose: str, round: int = 0, client: int = 0) -> int:
        return derive_seed(self._seed, purpose, round, client) % 2**32

    def _choose_steps(self, model: Tensor, distance: Tensor) -> np.ndarray:
        parts = distance.abs().split(self._layout.sizes)
        maxima = torch.stack([part.max() if len(part) else part.sum() for part in parts]).tolist()
        min_steps = np.array(maxima) * TICKS / (0.98 * MAX_TICKS)
        targets = self._limits.compute_steps(
            self._estimates, model, self._starts_at_zero, self._layout
        )
        steps = truncate_to_scales(np.maximum(targets, _STEP_HYSTERESIS * min_steps))
        if self._newest is None:
            return steps
        previous = self._newest.steps
        is_close = np.abs(np.log(steps.astype(float) / previous)) < math.log(_STEP_HYSTERESIS)
        return np.where(is_close & (previous >= min_steps), previous, steps)

    def _quantize_distance(self, distance: Tensor, steps: np.ndarray) -> Version:
        """Overwrites `distance`."""
        # CUDA would multiply by the reciprocal of a Python number, and round unlike the CPU.
        tick_sizes = torch.from_numpy(steps / TICKS).to(self._device)
        for part, tick_size in zip(distance.split(self._layout.sizes), tick_sizes, strict=True):
            part /= tick_size
        distance += self._tick_dither.float().mul_(1 / 256).add_(1 / 512)
        # Only a model that has diverged beyond the largest step is clamped.
        return Version(distance.round_().clamp_(-MAX_TICKS, MAX_TICKS).to(torch.int16), steps)


def _compute_initial_checksum(initial_weights: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(initial_weights.cpu().contiguous().numpy().data)
