"""Scaled sign, C(u) = mean(|u|) * sign(u): a float32 scale, then one bit a value."""

import struct
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from compression.codec import DeviceCodec, Layout, require_length
from compression.errors import WireError
from compression.payload import Bytes, Payload

_SCALE = struct.Struct("<f")
_CACHE_BLOCK_SIZE = 1 << 16


def _compute_mean_magnitude(vector: Tensor) -> Tensor:
    """Return mean(|vector|) as a float32 scalar. The sum is in float64."""
    if not vector.is_cpu:
        return vector.abs().mean(dtype=torch.float64).float()
    blocks = (block.numpy() for block in vector.split(_CACHE_BLOCK_SIZE))
    total = sum(np.abs(block).sum(dtype=np.float64) for block in blocks)
    return torch.tensor(total / len(vector), dtype=torch.float32)


def _count_bytes(value_count: int) -> int:
    return _SCALE.size + (value_count + 7) // 8


@dataclass(frozen=True, eq=False)
class SignPayload(Payload):
    scale: Tensor
    is_negative: Tensor

    @property
    def byte_count(self) -> int:
        return _count_bytes(len(self.is_negative))

    def serialize(self) -> bytes:
        bits = np.packbits(self.is_negative.cpu().numpy())
        return _SCALE.pack(float(self.scale)) + bits.tobytes()


@dataclass(frozen=True)
class ScaledSign(DeviceCodec[SignPayload]):
    """One bit can't encode a zero, so zeros decode as positive; error feedback corrects that."""

    def compress(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> SignPayload:
        is_negative = torch.from_numpy(vector.numpy() < 0) if vector.is_cpu else vector < 0
        return SignPayload(_compute_mean_magnitude(vector), is_negative)

    def decompress(self, payload: SignPayload, layout: Layout) -> Tensor:
        signs = payload.is_negative.view(torch.int8).mul(-2).add_(1)
        return signs.float().mul_(payload.scale)

    def deserialize(self, data: Bytes, layout: Layout, device: torch.device) -> SignPayload:
        require_length(data, _count_bytes(layout.size), "the sign vector")
        (scale,) = _SCALE.unpack_from(data)
        if not 0 <= scale < float("inf"):
            raise WireError(f"the sign vector's scale is {scale}")
        packed = np.frombuffer(data, np.uint8, offset=_SCALE.size)
        is_negative = torch.from_numpy(np.unpackbits(packed, count=layout.size).view(bool))
        return SignPayload(torch.tensor(scale, device=device), is_negative.to(device))
