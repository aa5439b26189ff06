"""Flower's `ArrayRecord` as a flat vector of parameters, with buffers and frozen arrays apart."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from torch import Tensor

from compression.codec import Layout
from compression.errors import WireError
from compression.payload import Bytes

_STATISTIC_NAME = re.compile(r"(running|moving)_[^.]*$")


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    is_buffer: bool
    is_frozen: bool = False


@dataclass(frozen=True)
class Structure:
    entries: tuple[Entry, ...]

    @classmethod
    def from_record(
        cls, record: ArrayRecord, buffers: Collection[str], frozen: Collection[str]
    ) -> "Structure":
        """A record doesn't say which arrays are buffers, so they are found by name and dtype."""
        names = list(record)
        buffer_names = _match_names("buffers", buffers, names)
        frozen_names = _match_names("frozen", frozen, names)
        for index, name in enumerate(names):
            if not record[name].dtype.startswith("float") or _STATISTIC_NAME.search(name):
                buffer_names.add(name)
            if name.isdigit() and (record[name].dtype, record[name].shape) == ("int64", ()):
                # In a nameless list, BatchNorm's mean and variance come just before its counter.
                buffer_names.update(names[max(0, index - 2) : index])
        buffer_names -= frozen_names
        if len(buffer_names) + len(frozen_names) == len(names):
            raise ValueError("the model has no array to train: all are buffers or frozen")
        return cls(
            tuple(
                Entry(name, a.dtype, tuple(a.shape), name in buffer_names, name in frozen_names)
                for name, a in record.items()
            )
        )

    @cached_property
    def parameters(self) -> list[Entry]:
        return [entry for entry in self.entries if not (entry.is_buffer or entry.is_frozen)]

    @cached_property
    def frozen_entries(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_frozen]

    @cached_property
    def frozen_byte_count(self) -> int:
        return sum(np.dtype(e.dtype).itemsize * math.prod(e.shape) for e in self.frozen_entries)

    @cached_property
    def layout(self) -> Layout:
        return Layout(tuple(entry.shape for entry in self.parameters))

    def create_zero_buffers(self) -> list[Tensor]:
        buffers = (entry for entry in self.entries if entry.is_buffer)
        return [torch.from_numpy(np.zeros(entry.shape, entry.dtype)) for entry in buffers]

    def split_vector(self, vector: Tensor) -> dict[str, Tensor]:
        parts = zip(self.parameters, vector.split(self.layout.sizes), strict=True)
        return {entry.name: part.view(entry.shape) for entry, part in parts}

    def round_vector(self, vector: Tensor) -> Tensor:
        """Return `vector` as a client gets it: 16-bit weights can't hold every value."""
        if all(entry.dtype != "float16" for entry in self.parameters):
            return vector
        parts = zip(self.parameters, vector.split(self.layout.sizes), strict=True)
        return torch.cat([p.half().float() if e.dtype == "float16" else p for e, p in parts])

    def split_record(self, record: ArrayRecord) -> tuple[Tensor, list[Tensor]]:
        """Return the parameters as a vector, and the buffers. Frozen arrays are ignored."""
        mismatched = set(record) ^ {entry.name for entry in self.entries}
        if mismatched := mismatched - {entry.name for entry in self.frozen_entries}:
            raise WireError(f"its arrays differ from the model's in {sorted(mismatched)[:5]}")
        parameters, buffers = [], []
        for entry in self.entries:
            if entry.is_frozen:
                continue
            try:
                values = record[entry.name].numpy()
            except (ValueError, TypeError, EOFError) as error:
                raise WireError(f"its {entry.name} can't be read: {error}") from error
            if values.shape != entry.shape:
                raise WireError(f"its {entry.name} has shape {values.shape}, not {entry.shape}")
            if entry.is_buffer:
                buffers.append(torch.from_numpy(values.astype(entry.dtype)))
            else:
                parameters.append(values.ravel())
        return torch.from_numpy(np.concatenate(parameters, dtype=np.float32)), buffers

    def build_record(
        self, vector: Tensor, buffers: Sequence[Tensor], frozen: Mapping[str, Array]
    ) -> ArrayRecord:
        parameters, remaining_buffers = self.split_vector(vector), iter(buffers)
        record = ArrayRecord()
        for entry in self.entries:
            if entry.is_frozen:
                record[entry.name] = frozen[entry.name]
            else:
                tensor = next(remaining_buffers) if entry.is_buffer else parameters[entry.name]
                record[entry.name] = Array(tensor.numpy().astype(entry.dtype, copy=False))
        return record

    def pack_frozen(self, record: ArrayRecord) -> bytes:
        return b"".join(record[entry.name].numpy().tobytes() for entry in self.frozen_entries)

    def unpack_frozen(self, data: Bytes) -> dict[str, Array]:
        arrays, offset = {}, 0
        for entry in self.frozen_entries:
            values = np.frombuffer(data, entry.dtype, math.prod(entry.shape), offset)
            arrays[entry.name] = Array(values.reshape(entry.shape))
            offset += values.nbytes
        return arrays


def get_only_arrays(content: RecordDict) -> ArrayRecord:
    if len(records := list(content.array_records.values())) != 1:
        raise WireError(f"its reply has {len(records)} ArrayRecords, and a model is one")
    return records[0]


def _match_names(argument: str, patterns: Collection[str], names: Sequence[str]) -> set[str]:
    matched_names = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matches:
            raise ValueError(f"{argument}= has {pattern!r}, which matches no array of the model")
        matched_names.update(matches)
    return matched_names
