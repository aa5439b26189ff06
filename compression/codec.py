"""The codec interfaces: a flat float32 vector to a payload or to bytes, and back."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from compression.errors import WireError
from compression.payload import Bytes, Payload

PayloadT = TypeVar("PayloadT", bound=Payload)
TOLERANCES_KEY = "tolerances"
_SEED_BYTES = 8


@dataclass(frozen=True)
class Layout:
    """The `shapes` of the tensors that are concatenated in a flat vector.

    `size` is the vector's length, and `vector.split(layout.sizes)` gives the flattened tensors.
    """

    shapes: tuple[tuple[int, ...], ...]

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def slices(self) -> list[slice]:
        return list(starmap(slice, pairwise(accumulate(self.sizes, initial=0))))


class Codec(Protocol):
    """A custom codec: any object with `encode` and `decode`, for use in a `Scheme`.

    It works on the CPU, on a flat float32 vector of `layout.size` values.

    Example:
        class Half:
            def encode(self, vector, layout, *, seed, round):
                return vector.half().numpy().tobytes()

            def decode(self, payload, layout, *, seed):
                if len(payload) != 2 * layout.size:
                    raise fedcams.WireError(f"the payload has {len(payload)} bytes")
                return torch.frombuffer(bytearray(payload), dtype=torch.half).float()
    """

    def encode(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> bytes:
        """Serialize a finite CPU vector. All randomness must come from `seed`."""

    def decode(self, payload: Bytes, layout: Layout, *, seed: int) -> Tensor:
        """Return a CPU vector. `seed` is the encoder's. Raise `WireError` on invalid bytes."""


class DeviceCodec(ABC, Generic[PayloadT]):
    """A codec whose arithmetic runs on the vector's device, separately from serialization."""

    @abstractmethod
    def compress(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> PayloadT:
        """The payload may reference `vector`, so the caller must not modify it afterwards."""

    @abstractmethod
    def decompress(self, payload: PayloadT, layout: Layout) -> Tensor:
        """The result may reference `payload`, so the caller must not modify it."""

    @abstractmethod
    def deserialize(self, data: Bytes, layout: Layout, device: torch.device) -> PayloadT:
        """Raise `WireError` on invalid bytes, before allocating for them."""

    def encode(self, vector: Tensor, layout: Layout, *, seed: int = 0, round: int = 0) -> bytes:
        return bytes(self.compress(vector, layout, seed=seed, round=round).serialize())

    def decode(self, payload: Bytes, layout: Layout, *, seed: int = 0) -> Tensor:
        return self.decompress(self.deserialize(payload, layout, torch.device("cpu")), layout)


@dataclass(frozen=True)
class TunedCodec(DeviceCodec[PayloadT]):
    """An unbiased codec whose precision the server sets in each download."""

    tolerances: float | tuple[float, ...]
    """For all tensors or for each: its noise level, in the unit that the subclass states."""
    max_relative_variance: float
    """The limit of a tensor's noise variance, in units of the variance of what is coded."""

    def apply_tuning(self, sync_state: Mapping[str, Tensor]) -> Self:
        """Return the codec for a client whose `Receiver` returned `sync_state`."""
        if TOLERANCES_KEY not in sync_state:
            return self
        return replace(self, tolerances=tuple(sync_state[TOLERANCES_KEY].tolist()))

    @abstractmethod
    def compute_feedback_gains(self, layout: Layout) -> list[float]:
        """Return the fraction of each tensor's residual that is added to the next delta."""


class Segment(NamedTuple):
    """Consecutive coefficients that are rounded to one step."""

    size: int
    rounding_variance: float
    """The variance that rounding may add to a cohort's sum, relative to it; 0 for an exact one."""


@dataclass(frozen=True, eq=False)
class LinearPayload(Payload):
    """It is serialized only between a simulation's processes: a site sends it masked."""

    codec: "LinearCodec"
    seed: int
    coefficients: Tensor

    @property
    def byte_count(self) -> int:
        return _SEED_BYTES + self.coefficients.nbytes

    def serialize(self) -> bytes:
        return self.seed.to_bytes(_SEED_BYTES) + self.coefficients.cpu().numpy().tobytes()


class SketchStatistics(NamedTuple):
    """For each tensor of a vector that was decoded from a shared sketch."""

    norms: np.ndarray
    """Without the sketch's noise."""
    remainders: np.ndarray
    """The recent fraction of the energy to which that noise is proportional."""


class DecodedSum(NamedTuple):
    vector: Tensor
    state: Mapping[str, Tensor]
    statistics: SketchStatistics | None


class LinearCodec(TunedCodec[LinearPayload]):
    """With one seed, the sum of several vectors' coefficients decodes to the vectors' sum."""

    @abstractmethod
    def list_segments(self, layout: Layout, state: Mapping[str, Tensor]) -> list[Segment]:
        """Their sizes don't depend on `state`, which only the server has."""

    @abstractmethod
    def decode_sum(
        self, payload: LinearPayload, layout: Layout, state: Mapping[str, Tensor]
    ) -> DecodedSum:
        """Like `decompress`, on the CPU, with the `state` from earlier sums. That starts empty."""

    def deserialize(self, data: Bytes, layout: Layout, device: torch.device) -> LinearPayload:
        count = sum(segment.size for segment in self.list_segments(layout, {}))
        require_length(data, _SEED_BYTES + 4 * count, "the sketch")
        values = torch.from_numpy(np.frombuffer(data, np.float32, count, _SEED_BYTES).copy())
        return LinearPayload(self, int.from_bytes(data[:_SEED_BYTES]), values.to(device))


def compress_vector(
    codec: Codec, vector: Tensor, layout: Layout, *, seed: int, round: int
) -> Payload | Bytes:
    if isinstance(codec, DeviceCodec):
        payload: Payload = codec.compress(vector, layout, seed=seed, round=round)
        return payload
    return bytes(codec.encode(vector.cpu(), layout, seed=seed, round=round))


def decompress_vector(
    codec: Codec, data: Payload | Bytes, layout: Layout, device: torch.device, *, seed: int = 0
) -> Tensor:
    """Invert `compress_vector`, whether or not `data` was serialized in between."""
    if isinstance(codec, DeviceCodec):
        payload = data if isinstance(data, Payload) else codec.deserialize(data, layout, device)
        return codec.decompress(payload, layout)
    assert not isinstance(data, Payload)
    return codec.decode(data, layout, seed=seed).to(device)


def compress_delta(
    codec: Codec,
    delta: Tensor,
    residual: Tensor | None,
    sync_state: Mapping[str, Tensor],
    layout: Layout,
    *,
    error_feedback: bool,
    seed: int,
    round: int,
) -> tuple[Payload | Bytes, Tensor | None]:
    """Return a client's upload and its next residual. Overwrites `delta`.

    With `error_feedback`, the upload is c = C(d + g * e), and the residual e = d + e - c. The gain
    g is 1 unless the codec is a `TunedCodec`.
    """
    if isinstance(codec, TunedCodec):
        codec = codec.apply_tuning(sync_state)
    if not error_feedback:
        return compress_vector(codec, delta, layout, seed=seed, round=round), None
    if isinstance(codec, TunedCodec) and residual is not None:
        feedback = residual.to(torch.float32, copy=True)
        error_sum = delta + feedback
        torch._foreach_mul_(feedback.split(layout.sizes), codec.compute_feedback_gains(layout))
        delta += feedback
    else:
        error_sum = delta if residual is None else delta.add_(residual)
    payload = compress_vector(codec, delta, layout, seed=seed, round=round)
    sent = decompress_vector(codec, payload, layout, delta.device, seed=seed)
    # A dense payload is `delta` itself.
    residual = error_sum - sent if sent is delta else error_sum.sub_(sent)
    # A tuned codec's residual is noise, to which rounding adds 2**-9 of itself.
    return payload, residual.bfloat16() if isinstance(codec, TunedCodec) else residual


def derive_seed(seed: int, purpose: str, round: int = 0, client: int = 0) -> int:
    """Each random draw has a separate seed, so no result depends on the order of draws."""
    text = f"{seed} {purpose} {round} {client}".encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def require_length(data: Bytes, expected: int, name: str) -> None:
    if len(data) != expected:
        raise WireError(f"{name} has {len(data):,} bytes, and this model needs {expected:,}")
