"""SparseLoCo's upload (Sarfi et al., arXiv 2508.15706) as a custom codec, for diloco.py.

    client   e = decay * e + d;  c = quantize(top-k of each 64 x 64 block of e);  e -= c
    server   x += server_lr * mean(c), with no momentum: `strategy=fedavg`

`Scheme.error_feedback` has no decay, so the codec holds the residuals, and its run can't resume.
"""

import math

import msgspec
import numpy as np
import torch
from torch import Tensor

from compression.codec import Layout, derive_seed
from compression.payload import Bytes
from compression.rice import pack_counts, unpack_counts

BLOCK_SIDE = 64


def select_largest(tensor: Tensor, density: float) -> Tensor:
    """Return the flat indices of the largest magnitudes in each block of `tensor`."""
    indices = torch.arange(tensor.numel()).view(len(tensor), -1)
    height, width = (math.gcd(side, BLOCK_SIDE) for side in indices.shape)
    blocks = indices.unfold(0, height, height).unfold(1, width, width).reshape(-1, height * width)
    count = max(1, round(density * height * width))
    return blocks.gather(1, tensor.flatten()[blocks].abs().topk(count).indices).flatten()


class SparseLoCoCodec:
    """A value has two bits: its sign, and which of its tensor's two magnitudes is nearer."""

    def __init__(self, density: float, decay: float, seed: int, client_count: int) -> None:
        self._density, self._decay = density, decay
        self._seed, self._client_count = seed, client_count
        self._residuals: dict[int, Tensor] = {}

    def _find_client(self, upload_seed: int, round: int) -> int:
        seeds = [derive_seed(self._seed, "upload", round, c) for c in range(self._client_count)]
        return seeds.index(upload_seed)

    def encode(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> bytes:
        client = self._find_client(seed, round)
        total = vector + self._decay * self._residuals.get(client, 0)
        positions, flags, magnitudes = [], [], []
        for part, shape in zip(layout.slices, layout.shapes, strict=True):
            indices = part.start + select_largest(total[part].view(shape), self._density).sort()[0]
            values = total[indices].abs()
            low, high = values.min(), values.max()
            for _ in range(10):  # Lloyd's algorithm.
                is_high = values > (low + high) / 2
                low, high = values[~is_high].mean(), values[is_high].mean().nan_to_num(high)
            positions.append(indices)
            flags.append(torch.stack([total[indices] < 0, is_high], 1))
            magnitudes += [low, high]
        gaps = np.diff(torch.cat(positions).numpy(), prepend=-1) - 1
        payload = msgspec.msgpack.encode(
            (
                len(gaps),
                pack_counts(gaps),
                np.packbits(torch.cat(flags).numpy()).tobytes(),
                torch.stack(magnitudes).half().numpy().tobytes(),
            )
        )
        self._residuals[client] = total - self.decode(payload, layout, seed=seed)
        return payload

    def decode(self, payload: Bytes, layout: Layout, *, seed: int) -> Tensor:
        count, gaps, flags, magnitudes = msgspec.msgpack.decode(payload)
        positions = np.cumsum(unpack_counts(gaps, count) + 1) - 1
        bits = np.unpackbits(np.frombuffer(flags, np.uint8), count=2 * count)
        tensor_indices = np.searchsorted(np.cumsum(layout.sizes), positions, side="right")
        values = np.frombuffer(magnitudes, np.float16)[2 * tensor_indices + bits[1::2]]
        vector = np.zeros(layout.size, np.float32)
        vector[positions] = np.where(bits[::2], -values, values)
        return torch.from_numpy(vector)
