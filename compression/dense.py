"""Exact transfers: vectors and the whole model as little-endian float32, and changed buffers.

Buffers (BatchNorm statistics, counters, masks) are exact under every scheme.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from compression.codec import DeviceCodec, Layout, decompress_vector, require_length
from compression.errors import WireError
from compression.payload import Bytes, Payload
from compression.sync import Publisher, Receiver, StateGetter


@dataclass(frozen=True, eq=False)
class DensePayload(Payload):
    vector: Tensor

    @property
    def byte_count(self) -> int:
        return 4 * len(self.vector)

    @cached_property
    def _host_bytes(self) -> Bytes:
        """Cached, because all clients of a round download the same payload."""
        return np.ascontiguousarray(self.vector.cpu().numpy(), "<f4").view(np.uint8).data

    def serialize(self) -> Bytes:
        return self._host_bytes


@dataclass(frozen=True)
class Dense(DeviceCodec[DensePayload]):
    def compress(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> DensePayload:
        return DensePayload(vector.float())

    def decompress(self, payload: DensePayload, layout: Layout) -> Tensor:
        return payload.vector

    def deserialize(self, data: Bytes, layout: Layout, device: torch.device) -> DensePayload:
        require_length(data, 4 * layout.size, "the float32 vector")
        values = np.frombuffer(data, "<f4").astype(np.float32)
        return DensePayload(torch.from_numpy(values).to(device))


class _DensePublisher(Publisher):
    def __init__(self, initial_weights: Tensor) -> None:
        self.publish(initial_weights, 0)

    def publish(self, model: Tensor, version: int) -> None:
        self._update = DensePayload(model.float())

    def build_update(self, client: int, client_version: int | None) -> Payload:
        return self._update

    def snapshot_state(self) -> StateGetter:
        return dict

    def restore(self, state: Mapping[str, Tensor], model: Tensor, version: int) -> None:
        self.publish(model, version)


@dataclass(frozen=True)
class _DenseReceiver:
    layout: Layout
    device: torch.device

    def apply_update(
        self, update: Payload | Bytes, state: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return decompress_vector(Dense(), update, self.layout, self.device), {}


@dataclass(frozen=True)
class WholeModel:
    """Every client gets the whole float32 model every time, and keeps no state."""

    def create_publisher(self, initial_weights: Tensor, layout: Layout, seed: int) -> Publisher:
        return _DensePublisher(initial_weights)

    def create_receiver(self, initial_weights: Tensor, layout: Layout) -> Receiver:
        return _DenseReceiver(layout, initial_weights.device)


def _view_as_bytes(tensor: Tensor) -> Tensor:
    # The explicit stride is for tensors of one value or none, which may have any stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def find_changed_buffers(
    buffers: Sequence[Tensor], known: Sequence[Tensor], device: torch.device
) -> Tensor:
    """Return, on `device`, whether each buffer differs from the known one in any bit."""
    pairs = (map(_view_as_bytes, pair) for pair in zip(buffers, known, strict=True))
    if device.type == "cpu" or not buffers:
        flags = [not np.array_equal(new.numpy(), old.numpy()) for new, old in pairs]
        return torch.tensor(flags, dtype=torch.bool, device=device)
    return torch.stack([(new != old).any() for new, old in pairs])


@dataclass(frozen=True, eq=False)
class BufferPayload(Payload):
    """One bit for each buffer, then the raw bytes of those whose bit is set."""

    changed: Sequence[Tensor | None]
    """None for each buffer that equals the receiver's."""

    @classmethod
    def from_flags(cls, buffers: Sequence[Tensor], flags: Sequence[float]) -> "BufferPayload":
        return cls([buffer if flag else None for buffer, flag in zip(buffers, flags, strict=True)])

    @cached_property
    def byte_count(self) -> int:
        return (len(self.changed) + 7) // 8 + sum(b.nbytes for b in self.changed if b is not None)

    @cached_property
    def _host_bytes(self) -> bytes:
        flags = np.packbits(np.array([b is not None for b in self.changed], bool)).tobytes()
        parts = [_view_as_bytes(buffer) for buffer in self.changed if buffer is not None]
        return flags + (torch.cat(parts).cpu().numpy().tobytes() if parts else b"")

    def serialize(self) -> bytes:
        return self._host_bytes


def compress_buffers(
    buffers: Sequence[Tensor], known: Sequence[Tensor], device: torch.device
) -> BufferPayload:
    return BufferPayload.from_flags(buffers, find_changed_buffers(buffers, known, device).tolist())


def decompress_buffers(data: Payload | Bytes, known: Sequence[Tensor]) -> list[Tensor]:
    """Return all buffers. An unchanged one is the identical object from `known`."""
    payload = data if isinstance(data, Payload) else _deserialize_buffers(data, known)
    assert isinstance(payload, BufferPayload)
    return [old if new is None else new for new, old in zip(payload.changed, known, strict=True)]


def _deserialize_buffers(data: Bytes, known: Sequence[Tensor]) -> BufferPayload:
    offset = (len(known) + 7) // 8
    if len(data) < offset:
        raise WireError(f"the buffers have {len(data)} bytes, too few for {len(known)} buffers")
    array = np.frombuffer(data, np.uint8)
    indices = np.flatnonzero(np.unpackbits(array[:offset], count=len(known))).tolist()
    require_length(data, offset + sum(known[index].nbytes for index in indices), "the buffers")
    changed: list[Tensor | None] = [None] * len(known)
    for index in indices:
        old = known[index]
        if old.numel():
            raw = torch.from_numpy(array[offset : offset + old.nbytes].copy())
            values = raw != 0 if old.dtype == torch.bool else raw.view(old.dtype)
            changed[index] = values.view(old.shape).to(old.device)
            offset += old.nbytes
    return BufferPayload(changed)
