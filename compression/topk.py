"""Top-k: the largest magnitudes as float32, and their positions in the Elias-Fano code.

The code splits each sorted position into low bits, sent as they are, and a high part, sent as
unary gaps. That takes about 2 + log2(n / k) bits a position, and its length depends only on n and
k, so a decoder knows the one valid length before it reads anything.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from compression.codec import DeviceCodec, Layout, require_length
from compression.errors import WireError
from compression.payload import Bytes, Payload
from compression.tensor_ops import find_largest


@dataclass(frozen=True)
class _EliasFanoCode:
    """The code for `count` increasing positions below `size`."""

    size: int
    count: int

    @property
    def _low_bit_count(self) -> int:
        return (self.size // self.count).bit_length() - 1

    @property
    def _unary_length(self) -> int:
        return self.count + ((self.size - 1) >> self._low_bit_count)

    @property
    def _bit_count(self) -> int:
        return self._unary_length + self.count * self._low_bit_count

    @property
    def byte_count(self) -> int:
        return (self._bit_count + 7) // 8

    def _get_planes(self, bits: np.ndarray) -> np.ndarray:
        return bits[self._unary_length :].reshape(self._low_bit_count, self.count)

    def encode_positions(self, positions: np.ndarray) -> bytes:
        bits = np.zeros(self._bit_count, np.uint8)
        bits[(positions >> self._low_bit_count) + np.arange(self.count)] = 1
        for bit, plane in enumerate(self._get_planes(bits)):
            plane[:] = (positions >> bit) & 1
        return np.packbits(bits).tobytes()

    def decode_positions(self, data: Bytes) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=self._bit_count)
        marks = np.flatnonzero(bits[: self._unary_length].view(bool))
        if len(marks) != self.count:
            raise WireError(f"the top-k vector has {len(marks):,} positions, not {self.count:,}")
        positions: np.ndarray = (marks - np.arange(self.count)) << self._low_bit_count
        for bit, plane in enumerate(self._get_planes(bits)):
            positions |= plane.astype(np.int64) << bit
        if positions[-1] >= self.size or (np.diff(positions) <= 0).any():
            raise WireError("the top-k vector's positions repeat or lie outside the model")
        return positions


@dataclass(frozen=True, eq=False)
class TopKPayload(Payload):
    code: _EliasFanoCode
    positions: Tensor
    values: Tensor

    @property
    def byte_count(self) -> int:
        return 4 * self.code.count + self.code.byte_count

    def serialize(self) -> bytes:
        values = self.values.cpu().numpy().astype("<f4")
        return values.tobytes() + self.code.encode_positions(self.positions.cpu().numpy())


@dataclass(frozen=True)
class TopK(DeviceCodec[TopKPayload]):
    ratio: float

    def __post_init__(self) -> None:
        if not 0 < self.ratio <= 1:
            raise ValueError(f"ratio={self.ratio} must be above 0 and at most 1")

    def _create_code(self, size: int) -> _EliasFanoCode:
        # Rounding up keeps |C(u) - u|^2 <= (1 - ratio) |u|^2; the margin absorbs 0.07 * 100 > 7.
        return _EliasFanoCode(size, max(1, int(np.ceil(self.ratio * size * (1 - 1e-12)))))

    def compress(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> TopKPayload:
        code = self._create_code(layout.size)
        positions = find_largest(vector.abs(), code.count)
        return TopKPayload(code, positions, vector.index_select(0, positions))

    def decompress(self, payload: TopKPayload, layout: Layout) -> Tensor:
        return payload.values.new_zeros(layout.size).scatter_(0, payload.positions, payload.values)

    def deserialize(self, data: Bytes, layout: Layout, device: torch.device) -> TopKPayload:
        code = self._create_code(layout.size)
        require_length(data, 4 * code.count + code.byte_count, "the top-k vector")
        positions = code.decode_positions(data[4 * code.count :])
        values = np.frombuffer(data, "<f4", count=code.count).astype(np.float32)
        if not np.isfinite(values).all():
            raise WireError("the top-k vector has values that are not finite")
        return TopKPayload(code, *(torch.from_numpy(a).to(device) for a in (positions, values)))
