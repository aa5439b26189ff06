"""NNCodec and EDEN as `Scheme`s, for compression_bytes.py. Neither is a dependency of fedcams.

Neither says how a client that sat out catches up. Both get the most favourable answer: the server
keeps a copy of every client's model and codes the difference to it, which also feeds the
download's errors back. That takes a model's worth of memory for each client, and can't resume.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from compression.codec import Codec, Layout, derive_seed
from compression.payload import Bytes
from compression.scheme import Scheme
from compression.sync import Publisher, StateGetter


@dataclass(frozen=True)
class NNCodec:
    qp: int
    """The step is about 2 ** (qp / 4)."""
    bias_qp: int
    trellis: bool

    def encode(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> bytes:
        from nncodec import nnc

        parts = zip(vector.cpu().split(layout.sizes), layout.shapes, strict=True)
        stream = nnc.compress(
            {str(index): part.view(shape).numpy() for index, (part, shape) in enumerate(parts)},
            bitstream_path=None,
            return_bitstream=True,
            qp=self.qp,
            nonweight_qp=self.bias_qp,
            use_dq=self.trellis,
            row_skipping=True,
        )
        return bytes(stream)

    def decode(self, payload: Bytes, layout: Layout, *, seed: int) -> Tensor:
        from nncodec import nnc

        parts = nnc.decompress(bytearray(payload))
        return torch.from_numpy(np.concatenate([parts[str(i)].ravel() for i in range(len(parts))]))


@cache
def _create_eden() -> Any:
    from srrcomp import Eden

    return Eden(gpuacctype="torch", max_padding_overhead=0.02)


@dataclass(frozen=True)
class Eden:
    bits: int

    def encode(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> bytes:
        slices = _create_eden().compress(vector.cpu(), self.bits, seed % 2**31)
        return msgspec.msgpack.encode(
            [
                (s["packed_bins"].numpy().data, float(s["scale"]), s["orig_dim"], s["num_hadamard"])
                for s in slices
            ]
        )

    def decode(self, payload: Bytes, layout: Layout, *, seed: int) -> Tensor:
        shared = {"vec_type": torch.float32, "nbits": self.bits, "seed": seed % 2**31}
        return _create_eden().decompress(
            [
                shared
                | {"packed_bins": torch.frombuffer(bytearray(bins), dtype=torch.int32)}
                | {"scale": scale, "orig_dim": size, "num_hadamard": rotations}
                for bins, scale, size, rotations in msgspec.msgpack.decode(payload)
            ]
        )


class _CopyPublisher(Publisher):
    def __init__(self, codec: Codec, initial_weights: Tensor, layout: Layout, seed: int) -> None:
        self._codec, self._initial_weights, self._layout, self._seed = (
            codec,
            initial_weights,
            layout,
            seed,
        )
        self._copies: dict[int, Tensor] = {}
        self.publish(initial_weights, 0)

    def publish(self, model: Tensor, version: int) -> None:
        self._model, self._version = model, version

    def build_update(self, client: int, client_version: int | None) -> bytes:
        if not self._version:
            return b""
        copy = self._copies.get(client, self._initial_weights)
        seed = derive_seed(self._seed, "download", self._version, client) % 2**31
        payload = self._codec.encode(self._model - copy, self._layout, seed=seed, round=0)
        self._copies[client] = copy + self._codec.decode(payload, self._layout, seed=seed)
        return seed.to_bytes(4) + payload

    def snapshot_state(self) -> StateGetter:
        return dict

    def restore(self, state: Mapping[str, Tensor], model: Tensor, version: int) -> None:
        raise NotImplementedError("the clients' copies are not saved")


@dataclass(frozen=True)
class _DifferenceReceiver:
    codec: Codec
    initial_weights: Tensor
    layout: Layout

    def apply_update(
        self, update: Bytes, state: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if not len(update):
            return self.initial_weights, {}
        change = self.codec.decode(update[4:], self.layout, seed=int.from_bytes(update[:4]))
        model = state.get("model", self.initial_weights) + change
        return model, {"model": model}


@dataclass(frozen=True)
class DifferenceToCopy:
    codec: Codec

    def create_publisher(
        self, initial_weights: Tensor, layout: Layout, seed: int
    ) -> _CopyPublisher:
        return _CopyPublisher(self.codec, initial_weights, layout, seed)

    def create_receiver(self, initial_weights: Tensor, layout: Layout) -> _DifferenceReceiver:
        return _DifferenceReceiver(self.codec, initial_weights, layout)


def nncodec(*, up: int, down: int, feedback: bool, trellis: bool = True) -> Scheme:
    return Scheme(
        upload=NNCodec(up, up - 12, trellis),
        error_feedback=feedback,
        sync=DifferenceToCopy(NNCodec(down, down - 12, trellis)),
    )


def eden(*, up: int, down: int) -> Scheme:
    """One bit a value is the least that the package offers."""
    return Scheme(upload=Eden(up), sync=DifferenceToCopy(Eden(down)))
