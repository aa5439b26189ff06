"""The built-in robust rules. Each holds one block of columns in memory at a time."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from compression.lowrank import LowRankRotation
from compression.scheme import Scheme
from compression.sign import ScaledSign
from compression.topk import TopK
from strategies.aggregator import Aggregator
from strategies.algorithm import Algorithm


def compute_trimmed_mean(values: Tensor, trimmed_count: int) -> Tensor:
    """Return each column's mean without its `trimmed_count` lowest and highest values."""
    # On a CPU, NumPy's vectorised sort is several times as fast as PyTorch's.
    ordered = torch.from_numpy(np.sort(values.numpy(), 0)) if values.is_cpu else values.sort(0)[0]
    return ordered[trimmed_count : len(values) - trimmed_count].mean(0)


@dataclass(frozen=True, kw_only=True)
class _BlockRule(Aggregator):
    mixes_updates: ClassVar[bool] = False

    def aggregate(self, updates: Tensor, bad_count: int) -> Tensor:
        return self.aggregate_blocks([updates], bad_count)

    @abstractmethod
    def aggregate_blocks(self, blocks: Sequence[Tensor], bad_count: int) -> Tensor: ...

    def check_combination(self, algorithm: Algorithm, scheme: Scheme) -> None:
        """docs/robust-aggregation.md has the measurement behind each refusal."""
        if algorithm.remembers:
            raise ValueError(
                f"robust aggregation can't protect {type(algorithm).__name__}: its server state "
                "must be the exact mean of the clients' states, so each discounted update leaves a "
                "permanent error. Use a strategy such as fedams, fedavg or fedprox"
            )
        if isinstance(scheme.upload, LowRankRotation | ScaledSign):
            raise ValueError(
                "robust aggregation can't protect compression=twoway or sign (the default of "
                "fedcams): a bad update hides within their noise. Use compression=none, or "
                "compression=topk with aggregation=nnm_trimmed_mean"
            )
        if isinstance(scheme.upload, TopK) and scheme.upload.ratio < 1 and not self.mixes_updates:
            raise ValueError(
                f"{type(self).__name__} discards each coordinate that few clients send, which is "
                "most of them with compression=topk. Use aggregation=nnm_trimmed_mean"
            )


@dataclass(frozen=True, kw_only=True)
class Median(_BlockRule):
    """Each coordinate's median (Yin et al., 2018, arXiv 1803.01498)."""

    def aggregate_blocks(self, blocks: Sequence[Tensor], bad_count: int) -> Tensor:
        return torch.cat([compute_trimmed_mean(block, (len(block) - 1) // 2) for block in blocks])


@dataclass(frozen=True, kw_only=True)
class TrimmedMean(_BlockRule):
    """Each coordinate's mean without its f lowest and f highest values (Yin et al., 2018)."""

    def aggregate_blocks(self, blocks: Sequence[Tensor], bad_count: int) -> Tensor:
        return torch.cat([compute_trimmed_mean(block, bad_count) for block in blocks])


@dataclass(frozen=True, kw_only=True)
class NNMTrimmedMean(_BlockRule):
    """Three steps for n updates, of which f may be bad (Allouah et al.).

    1. Clip the floor(2f(n-f)/n) longest to the length of the next (arXiv 2405.14432).
    2. Replace each by the mean of its n-f nearest, itself included (arXiv 2302.01772).
    3. Take the trimmed mean.
    """

    mixes_updates = True

    def aggregate_blocks(self, blocks: Sequence[Tensor], bad_count: int) -> Tensor:
        gram = torch.stack([wide @ wide.T for wide in map(Tensor.double, blocks)]).sum(0)
        mixing = _compute_mixing(gram.cpu(), bad_count).to(gram.device, torch.float32)
        return torch.cat([compute_trimmed_mean(mixing @ block, bad_count) for block in blocks])


def _compute_mixing(gram: Tensor, bad_count: int) -> Tensor:
    """Return steps 1 and 2 as a matrix, from the updates' inner products."""
    count, norms = len(gram), gram.diagonal().sqrt()
    clipped_count = 2 * bad_count * (count - bad_count) // count
    threshold = norms.sort().values[count - clipped_count - 1]
    scales = torch.where(norms > threshold, threshold / norms, 1)
    clipped = gram * scales.outer(scales)
    squared_distances = clipped.diagonal()[:, None] + clipped.diagonal() - 2 * clipped
    neighbors = squared_distances.argsort(dim=1, stable=True)[:, : count - bad_count]
    return torch.zeros_like(gram).scatter_(1, neighbors, 1 / (count - bad_count)) * scales


RULES: dict[str, type[Aggregator]] = {
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "nnm_trimmed_mean": NNMTrimmedMean,
}
