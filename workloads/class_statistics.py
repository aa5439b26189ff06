"""Counts from which a classifier's AUROC, confusion matrix and calibration follow.

Sites' counts add up to those of their pooled examples, which a mean of their AUROCs doesn't give.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_CLASS_COUNT = 100
_BIN_COUNT = 4096
_CALIBRATION_BIN_COUNT = 10
# Bins are even in asinh(log-odds): 0.004 wide near a probability of 0.5, and up to +-1,490.
_MAX_POSITION = 8.0


def _get_shapes(class_count: int) -> list[tuple[int, ...]]:
    histogram_shape = (1 if class_count == 2 else class_count, 2, _BIN_COUNT)
    return [histogram_shape, (class_count, class_count), (3, _CALIBRATION_BIN_COUNT)]


@dataclass(frozen=True)
class ClassStatistics:
    histograms: np.ndarray
    """For each class, or for class 1 of two: its log-odds in other examples, and in its own."""
    confusion: np.ndarray
    calibration: np.ndarray
    """For each bin: the count, the sum of the probabilities, and the number that came true."""

    @classmethod
    def from_logits(cls, logits: Tensor, targets: Tensor) -> "ClassStatistics":
        """`logits` has shape (examples, classes). Both are on the CPU."""
        class_count, log_p = logits.shape[1], logits.double().log_softmax(1).nan_to_num(0)
        predicted, probabilities = logits.argmax(1), log_p.exp()
        if class_count == 2:
            log_odds, is_own = log_p.diff(dim=1), targets[:, None] == 1
            confidence, came_true = probabilities[:, 1], targets == 1
        else:
            log_odds = log_p - (-log_p.expm1()).log()
            is_own = targets[:, None] == torch.arange(class_count)
            confidence, came_true = probabilities.amax(1), predicted == targets
        position = (log_odds.nan_to_num(0).asinh() / _MAX_POSITION + 1) * (_BIN_COUNT / 2)
        rows = 2 * torch.arange(is_own.shape[1]) + is_own
        cells = rows * _BIN_COUNT + position.clamp(0, _BIN_COUNT - 1).long()
        bins = (confidence * _CALIBRATION_BIN_COUNT).long().clamp(max=_CALIBRATION_BIN_COUNT - 1)
        counts = [
            np.bincount(cells.ravel().numpy(), minlength=2 * is_own.shape[1] * _BIN_COUNT),
            np.bincount((targets * class_count + predicted).numpy(), minlength=class_count**2),
            np.stack(
                [
                    np.bincount(bins.numpy(), weights, _CALIBRATION_BIN_COUNT)
                    for weights in (None, confidence.numpy(), came_true.numpy())
                ]
            ),
        ]
        shapes = _get_shapes(class_count)
        return cls(*(c.reshape(s).astype(float) for c, s in zip(counts, shapes, strict=True)))

    def __add__(self, other: "ClassStatistics") -> "ClassStatistics":
        return ClassStatistics(*map(np.add, vars(self).values(), vars(other).values()))

    def serialize(self) -> bytes:
        return zlib.compress(np.concatenate([*vars(self).values()], None).astype("<f4").tobytes())

    @classmethod
    def deserialize(cls, data: bytes | memoryview, class_count: int) -> "ClassStatistics":
        """Raises `ValueError`."""
        if not 2 <= class_count <= MAX_CLASS_COUNT:
            raise ValueError(f"a run of {class_count} classes has no class statistics")
        shapes = _get_shapes(class_count)
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        try:
            raw = zlib.decompressobj().decompress(data, 4 * int(ends[-1]) + 1)
        except zlib.error as error:
            raise ValueError(f"its class statistics are malformed: {error}") from error
        values = np.frombuffer(raw, "<f4", len(raw) // 4)
        if len(raw) != 4 * ends[-1] or not ((values >= 0) & (values < np.inf)).all():
            raise ValueError(f"its class statistics are not counts for {class_count} classes")
        parts = np.split(values.astype(float), ends[:-1])
        return cls(*(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)))

    def compute_scores(self, prefix: str = "test_") -> dict[str, float]:
        """Return the AUROC, if it is defined: the mean over classes, each against the rest."""
        negative, positive = self.histograms[:, 0], self.histograms[:, 1]
        pair_counts = negative.sum(1) * positive.sum(1)
        ordered_counts = (positive * (negative.cumsum(1) - negative / 2)).sum(1)
        if not (is_defined := pair_counts > 0).any():
            return {}
        return {
            f"{prefix}auroc": float(np.mean(ordered_counts[is_defined] / pair_counts[is_defined]))
        }

    def compute_details(self) -> dict[str, Any]:
        """Return the entries of summary.json."""
        if not (totals := self.confusion.sum(1)).any():
            return {}
        recalls = self.confusion.diagonal()[totals > 0] / totals[totals > 0]
        return self.compute_scores() | {
            "test_balanced_accuracy": float(recalls.mean()),
            "confusion": [list(map(int, row)) for row in self.confusion],
            "calibration": [
                {
                    "count": int(n),
                    "predicted": p / n if n else None,
                    "observed": o / n if n else None,
                }
                for n, p, o in self.calibration.T.tolist()
            ],
        }
