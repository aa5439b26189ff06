"""Encoded examples in a temporary file, and their padded batches."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workloads.language import is_encoder_decoder
from workloads.source import Batch, Description
from workloads.task import IGNORE_INDEX

_BUCKET_BATCH_COUNT = 16
# An evaluation batch has at most this many logits (128 MB), unless one example has more.
_MAX_LOGIT_COUNT = 1 << 25


class TokenExamples:
    """Memory holds 16 bytes for each example. The file has no name, and ends with the process."""

    labels = None
    is_fork_safe = True

    def __init__(
        self, description: Description, vocabulary_size: int, device: torch.device
    ) -> None:
        self._description, self._device = description, device
        self._dtype = np.dtype(np.int16 if vocabulary_size <= 1 << 15 else np.int32)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        """Where each example's input ids and its target ids start, in tokens."""

    def __len__(self) -> int:
        return len(self._offsets) // 2

    def append(self, input_ids: Sequence[int], target_ids: Sequence[int]) -> None:
        for ids in (input_ids, target_ids):
            self._file.write(np.array(ids, self._dtype).tobytes())
            self._offsets.append(self._offsets[-1] + len(ids))

    def flush(self) -> None:
        """Call it after the last `append`."""
        self._file.flush()

    def iterate_batches(
        self, indices: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        """Sort each 16 batches' examples by length, which reduces padding.

        Training then shuffles those batches. Evaluation splits a batch that has too many logits.
        """
        for bucket in indices.split(_BUCKET_BATCH_COUNT * batch_size) if len(indices) else ():
            ordered = sorted(bucket.tolist(), key=self._get_length)
            batches = [ordered[i : i + batch_size] for i in range(0, len(ordered), batch_size)]
            if generator is None:
                batches = [part for batch in batches for part in self._limit_logits(batch)]
            else:
                batches = [batches[i] for i in torch.randperm(len(batches), generator=generator)]
            yield from map(self._read_batch, batches)

    def _get_length(self, index: int) -> int:
        start, middle, end = self._offsets[2 * index : 2 * index + 3]
        return max(middle - start, end - middle)

    def _limit_logits(self, batch: list[int]) -> list[list[int]]:
        logit_count = self._get_length(batch[-1]) * self._description.outputs
        size = max(1, _MAX_LOGIT_COUNT // logit_count)
        return [batch[start : start + size] for start in range(0, len(batch), size)]

    def _read_ids(self, offset_index: int) -> Tensor:
        start, end = (self._dtype.itemsize * self._offsets[offset_index + i] for i in (0, 1))
        content = os.pread(self._file.fileno(), end - start, start)
        return torch.from_numpy(np.frombuffer(content, self._dtype).astype(np.int64))

    def _read_batch(self, indices: list[int]) -> Batch:
        def pad(sequences: list[Tensor], value: int) -> Tensor:
            return pad_sequence(sequences, batch_first=True, padding_value=value).to(self._device)

        sources = [self._read_ids(2 * index) for index in indices]
        targets = pad([self._read_ids(2 * index + 1) for index in indices], IGNORE_INDEX)
        input_ids = pad(sources, 0)
        has_encoder = is_encoder_decoder(self._description)
        if self._description.classes is None and not has_encoder:
            return input_ids, targets  # Causal attention never reaches the padding on the right.
        mask = pad([torch.ones_like(ids) for ids in sources], 0)
        inputs = {"input_ids": input_ids, "attention_mask": mask}
        # The model derives its decoder's inputs from `labels`.
        return (inputs | {"labels": targets} if has_encoder else inputs), targets
