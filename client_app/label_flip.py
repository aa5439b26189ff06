"""The training examples of a simulation's bad clients under `attack=label_flip`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workloads.source import Batch, Examples


@dataclass(frozen=True)
class FlippedExamples:
    examples: Examples
    class_count: int

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def labels(self) -> np.ndarray | None:
        labels = self.examples.labels
        return None if labels is None else self.class_count - 1 - labels

    def iterate_batches(
        self, indices: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        for inputs, targets in self.examples.iterate_batches(indices, batch_size, generator):
            yield inputs, self.class_count - 1 - targets
