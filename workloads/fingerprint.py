"""The tensors whose checksum detects a change to a run's data."""

from collections.abc import Iterator

import torch
from torch import Tensor

from workloads.source import Data, Examples
from workloads.tensors import PixelTransform, TensorExamples, list_tensors

_SAMPLE_COUNT = 128
_BATCH_SIZE = 1024


def iterate_fingerprint(data: Data) -> Iterator[Tensor]:
    """Yield all data that is in memory as tensors; of other data, the labels and a sample."""
    for examples in (data.train, data.test):
        if examples is not None:
            yield from _iterate_tensors(examples)


def _iterate_tensors(examples: Examples) -> Iterator[Tensor]:
    indices, batch_size = torch.arange(len(examples)), _BATCH_SIZE
    if not isinstance(examples, TensorExamples):
        yield torch.tensor(len(examples) if examples.labels is None else examples.labels)
        indices, batch_size = indices[:: max(1, len(indices) // _SAMPLE_COUNT)], 1
    elif isinstance(examples.prepare, PixelTransform):
        yield from (examples.inputs, examples.targets)
        return
    for batch in examples.iterate_batches(indices, batch_size):
        yield from (tensor.to_dense() for tensor in list_tensors(batch))
