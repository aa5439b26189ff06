"""A download through any `Codec`, as in `Scheme(sync=codec)`.

Both sides have a base model. Version v is published as `base + scale * C(x_v - base)`. The scale is
the least-squares fit, so the error never exceeds `|x_v - base|` however noisy the codec is.
Once there has been a download for each client, a published model becomes the base, and a client
catches up by replaying those commits. A download therefore averages at most two payloads.
The arithmetic is on the CPU, where a custom codec runs, so all machines get the same bits.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from compression.codec import Codec, Layout, derive_seed
from compression.dense import Dense
from compression.errors import ChecksumMismatchError, WireError
from compression.payload import Bytes, Payload, serialize_payload
from compression.sync import Publisher, Receiver, StateGetter

_HEADER = struct.Struct("<BIQ")  # start, commit count, checksum of the published model
_RECORD = struct.Struct("<IQfQ")  # version, seed, scale, payload length
_FROM_STATE, _FROM_INITIAL_WEIGHTS, _FROM_DENSE_BASE = range(3)


def _compute_checksum(model: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(model.numpy().data)


def _split_records(data: Bytes) -> list[Bytes]:
    records, view = [], memoryview(data)
    while view:
        if len(view) < _RECORD.size or (
            length := _RECORD.size + _RECORD.unpack_from(view)[3]
        ) > len(view):
            raise WireError(f"the download ends in an incomplete record of {len(view):,} bytes")
        records.append(view[:length])
        view = view[length:]
    return list(records)


def _get_version(record: Bytes) -> int:
    return int(_RECORD.unpack_from(record)[0])


@dataclass(frozen=True)
class _CodecReceiver:
    codec: Codec
    initial_weights: Tensor
    layout: Layout

    def apply_record(self, base: Tensor, record: Bytes) -> Tensor:
        _, seed, scale, _ = _RECORD.unpack_from(record)
        change = self.codec.decode(record[_RECORD.size :], self.layout, seed=seed)
        return base + change.float() * float(scale)

    def apply_update(
        self, update: Payload | Bytes, state: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        data = memoryview(serialize_payload(update))
        if len(data) < _HEADER.size:
            raise WireError(f"a download of {len(data)} bytes is too short")
        (start, commit_count, checksum), data = _HEADER.unpack_from(data), data[_HEADER.size :]
        base = (state if start == _FROM_STATE else {}).get("base", self.initial_weights).cpu()
        if start == _FROM_DENSE_BASE:
            base = Dense().decode(data[: 4 * self.layout.size], self.layout)
            data = data[4 * self.layout.size :]
        model = base
        for index, record in enumerate(_split_records(data)):
            model = self.apply_record(model, record)
            base = model if index < commit_count else base
        if _compute_checksum(model) != checksum:
            raise ChecksumMismatchError("the rebuilt model differs from the published one")
        return model.to(self.initial_weights.device), {"base": base}


class _CodecPublisher(Publisher):
    def __init__(self, receiver: _CodecReceiver, seed: int) -> None:
        self._receiver, self._seed = receiver, seed
        self._base = receiver.initial_weights.to("cpu", copy=True)
        self._checksum = _compute_checksum(self._base)
        self._commits: list[Bytes] = []
        """Together no longer than a dense model."""
        self._uncommitted: Bytes = b""
        self._pruned_version = self._download_count = self._client_count = 0
        self._served_clients: set[int] = set()
        """Those of the newest version. As a set, it is the same after a retry or a repair."""

    def publish(self, model: Tensor, version: int) -> None:
        codec, layout = self._receiver.codec, self._receiver.layout
        change, seed = model.cpu() - self._base, derive_seed(self._seed, "download", version)
        payload = bytes(codec.encode(change.clone(), layout, seed=seed, round=version))
        decoded = codec.decode(payload, layout, seed=seed).double().numpy()
        scale = np.sum(change.numpy() * decoded) / (np.sum(decoded**2) or 1)
        if not np.isfinite(scale):
            raise ValueError(f"{type(codec).__name__} decoded a download that is not finite")
        self._uncommitted = _RECORD.pack(version, seed, scale, len(payload)) + payload
        published = self._receiver.apply_record(self._base, self._uncommitted)
        self._checksum = _compute_checksum(published)
        self._download_count += len(self._served_clients)
        self._client_count = max([self._client_count, *(c + 1 for c in self._served_clients)])
        self._served_clients = set()
        if self._download_count >= self._client_count:
            self._commits.append(self._uncommitted)
            self._base, self._uncommitted, self._download_count = published, b"", 0
            while sum(map(len, self._commits)) > published.nbytes:
                self._pruned_version = _get_version(self._commits.pop(0))

    def build_update(self, client: int, client_version: int | None) -> Bytes:
        self._served_clients.add(client)
        start, dense_base = _FROM_STATE if client_version else _FROM_INITIAL_WEIGHTS, b""
        commits = [c for c in self._commits if _get_version(c) > (client_version or 0)]
        if client_version is None or client_version < self._pruned_version:
            start, commits = _FROM_DENSE_BASE, []
            dense_base = Dense().encode(self._base, self._receiver.layout)
        header = _HEADER.pack(start, len(commits), self._checksum)
        return b"".join([header, dense_base, *commits, self._uncommitted])

    def snapshot_state(self) -> StateGetter:
        records = np.frombuffer(b"".join([*self._commits, self._uncommitted]), np.uint8)
        counts = len(self._commits), self._pruned_version, self._download_count, self._client_count
        return {
            "base": self._base,
            "records": torch.from_numpy(records.copy()),
            "counts": torch.tensor([*counts, *sorted(self._served_clients)]),
        }.copy

    def restore(self, state: Mapping[str, Tensor], model: Tensor, version: int) -> None:
        counts, records = state["counts"].tolist(), _split_records(state["records"].numpy().data)
        commit_count, self._pruned_version, self._download_count, self._client_count = counts[:4]
        self._served_clients, self._base = set(counts[4:]), state["base"]
        self._commits, self._uncommitted = records[:commit_count], b"".join(records[commit_count:])
        published = self._base
        if self._uncommitted:
            published = self._receiver.apply_record(published, self._uncommitted)
        self._checksum = _compute_checksum(published)


@dataclass(frozen=True)
class CodecSync:
    codec: Codec

    def create_publisher(self, initial_weights: Tensor, layout: Layout, seed: int) -> Publisher:
        return _CodecPublisher(_CodecReceiver(self.codec, initial_weights, layout), seed)

    def create_receiver(self, initial_weights: Tensor, layout: Layout) -> Receiver:
        return _CodecReceiver(self.codec, initial_weights, layout)
