"""A site's floats as integers that can be added, and the floats of a cohort's sum.

The header has the scalars, each segment's largest magnitude, a 1, and a checksum. The sum of the
magnitudes bounds the segment's sum, and an exact segment's range must hold that bound. A dithered
one has fewer bits. The checksum is a random linear function of its integers before they wrap, so
that of a sum which wrapped doesn't match.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Self

import numpy as np
from msgspec import Struct

from compression.codec import require_length
from compression.errors import WireError
from compression.payload import Bytes
from compression.scales import pack_scales, unpack_scales
from strategies.round.secure.ring import HEADER_BITS, RingVector

_HEADER_SCALE = 2.0**48
MAX_MAGNITUDE = 2.0 ** (HEADER_BITS - 1 - 20) / _HEADER_SCALE
"""Of a scalar or a weighted value, so that the sum over a million clients fits the header."""
_CHUNK_SIZE = 1 << 15


class Term(Struct, array_like=True):
    """A segment of a contribution: `factor` times `size` values from `offset` on."""

    offset: int
    size: int
    factor: float
    max_magnitude: float
    is_buffer: bool
    is_dithered: bool


@dataclass(frozen=True)
class Contribution:
    """What one client adds to the sum."""

    scalars: Sequence[float]
    terms: Sequence[Term]
    coefficients: np.ndarray
    buffer_changes: np.ndarray

    def get_values(self, term: Term) -> np.ndarray:
        values = self.buffer_changes if term.is_buffer else self.coefficients
        return values[term.offset : term.offset + term.size]


@dataclass(frozen=True)
class Quantization:
    """The server's choice for each segment. One of 0 bits isn't sent."""

    bit_counts: list[int]
    steps: np.ndarray

    def serialize(self) -> bytes:
        return pack_scales(self.steps) + bytes(self.bit_counts)

    @classmethod
    def deserialize(cls, data: Bytes, segment_count: int) -> Self:
        require_length(data, 3 * segment_count, "the quantization")
        steps, bit_counts = unpack_scales(data, segment_count)
        if max(bit_counts) > 64:
            raise WireError(f"the quantization has {max(bit_counts)} bits, over 64")
        return cls(list(bit_counts), steps)

    def create_vector(self, scalar_count: int, sizes: Sequence[int]) -> RingVector:
        return RingVector(scalar_count + len(sizes) + 2, sizes, self.bit_counts)


@dataclass(frozen=True)
class OpenedSum:
    scalars: list[float]
    bounds: np.ndarray
    """For each segment, a bound on the magnitudes of its sum."""
    segments: list[np.ndarray]
    """Signed integers, in units of the steps."""
    has_valid_checksum: bool


def encode_contribution(
    contribution: Contribution, quantization: Quantization, dither_seed: int, dither_offset: float
) -> RingVector:
    """The cohort shares `dither_seed`, and its members' offsets are spread evenly from 0 to 1.

    Rounding is then unbiased, and its errors have half the variance of independent draws.
    """
    terms, generator = contribution.terms, np.random.default_rng(dither_seed)
    vector = quantization.create_vector(len(contribution.scalars), [term.size for term in terms])
    checksum = 0
    for term, segment, step in zip(
        terms, vector.segments, quantization.steps.tolist(), strict=True
    ):
        values, scale = contribution.get_values(term), term.factor / step
        for start in range(0, len(segment), _CHUNK_SIZE):
            chunk, target = values[start : start + _CHUNK_SIZE], segment[start:]
            # A value beyond the integers' range gives any result, and its bound rejects the sum.
            with np.errstate(invalid="ignore", over="ignore"):
                if term.is_dithered:
                    dither = (generator.random(len(chunk)) + dither_offset) % 1
                    integers = np.floor(chunk.astype(float) * scale + dither).astype(np.int64)
                    checksum = _extend_checksum(checksum, integers)
                else:
                    integers = np.rint(chunk * scale).astype(f"i{segment.itemsize}")
            target[: len(integers)] = integers  # An unchanged buffer has none.
    vector.header = [
        *(round(value * _HEADER_SCALE) for value in contribution.scalars),
        *(math.ceil(term.max_magnitude * _HEADER_SCALE) for term in terms),
        1,
        # The upper half carries nothing between clients, so it reveals nothing about them.
        checksum << 64,
    ]
    return vector


def decode_sum(
    vector: RingVector, client_count: int, is_dithered: Sequence[bool]
) -> OpenedSum | None:
    """Return None if the masks have not cancelled."""
    *values, count, expected_checksum = vector.get_signed_header()
    if count != client_count:
        return None
    segments = list(map(vector.get_signed_segment, range(len(vector.segments))))
    checksum = 0
    for segment in compress(segments, is_dithered):
        for start in range(0, len(segment), _CHUNK_SIZE):
            checksum = _extend_checksum(checksum, segment[start : start + _CHUNK_SIZE])
    floats = [value / _HEADER_SCALE for value in values]
    return OpenedSum(
        scalars=floats[: -len(segments)],
        bounds=np.array(floats[-len(segments) :]),
        segments=segments,
        has_valid_checksum=checksum == (expected_checksum >> 64) % 2**64,
    )


def _extend_checksum(checksum: int, integers: np.ndarray) -> int:
    factors = _get_checksum_factors()
    product = np.einsum("i,i", integers.astype(np.int64, copy=False), factors[: len(integers)])
    return (checksum * int(factors[-1]) + int(product)) % 2**64


@cache
def _get_checksum_factors() -> np.ndarray:
    """They are odd, so that a single value that wraps always changes the checksum."""
    factors: np.ndarray = np.random.PCG64(0).random_raw(_CHUNK_SIZE + 1).view(np.int64) | 1
    return factors
