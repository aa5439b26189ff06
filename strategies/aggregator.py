"""The base class of the rules that replace the weighted mean."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from compression.scheme import Scheme
from strategies.algorithm import Algorithm

_COVERED_COHORT_PERCENT = 95


@dataclass(frozen=True, kw_only=True)
class Aggregator(ABC):
    """A rule that turns a cohort's updates into one, in place of their weighted mean.

    Subclass it as a frozen dataclass, whose fields are the hyperparameters, and define
    `aggregate`. It gets no example counts and keeps no state. Its result becomes `Cohort.mean`,
    and a second call gives `Cohort.side_sum` if the algorithm has one. Buffers and the training
    loss take a trimmed mean, which stays within the range of the honest clients' values.

    Attributes:
        fraction: The largest fraction of all clients that may be bad.
        bad_count: The number of bad updates to tolerate in each cohort. None derives it from
            `fraction`: a number that at least 95% of random cohorts don't exceed.

    Raises:
        ValueError: If `fraction` is not above 0 and below 0.5, or `bad_count` is below 1.

    Example:
        @dataclass(frozen=True, kw_only=True)
        class Krum(fedcams.Aggregator):
            def aggregate(self, updates, bad_count):
                distances = torch.cdist(updates, updates).square().sort().values
                return updates[distances[:, : len(updates) - bad_count - 1].sum(1).argmin()]

        fedcams.run_simulation("attack=sign_flip", aggregation=Krum())
    """

    fraction: float = 0.2
    bad_count: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.fraction < 0.5:
            raise ValueError(f"fraction={self.fraction} must be above 0 and below 0.5")
        if self.bad_count is not None and self.bad_count < 1:
            raise ValueError(f"bad_count={self.bad_count} must be at least 1")

    @abstractmethod
    def aggregate(self, updates: Tensor, bad_count: int) -> Tensor:
        """Return a vector like a row of `updates`.

        Args:
            updates: Finite float32 values on the run's device: a row for each of at least three
                clients, and a column for each trainable parameter.
            bad_count: The number of rows that may be bad: at least 1, and less than half.
        """

    def aggregate_blocks(self, blocks: Sequence[Tensor], bad_count: int) -> Tensor:
        """Like `aggregate`, for consecutive blocks of its columns, each loaded when it is indexed.

        Override it if all of a cohort's updates don't fit in memory.
        """
        return self.aggregate(torch.cat(list(blocks), dim=1), bad_count)

    @property
    def min_cohort_size(self) -> int:
        """The fewest updates among which the honest ones are a majority. A round needs as many."""
        return 2 * (self.bad_count or 1) + 1

    def count_bad_updates(self, cohort_size: int, population: int) -> int:
        """Return `bad_count` for `cohort_size` updates from a federation of `population`."""
        count = self.bad_count or _compute_quantile(self.fraction, cohort_size, population)
        return min(max(count, 1), (cohort_size - 1) // 2)

    def check_combination(self, algorithm: Algorithm, scheme: Scheme) -> None:  # noqa: B027
        """Raise `ValueError` if the rule can't protect a run with `algorithm` and `scheme`."""


@cache
def _compute_quantile(fraction: float, cohort_size: int, population: int) -> int:
    """The number of bad clients in a random cohort has a hypergeometric distribution."""
    bad_total = math.ceil(fraction * population - 1e-9)
    cohort_counts = accumulate(
        math.comb(bad_total, count) * math.comb(population - bad_total, cohort_size - count)
        for count in range(cohort_size + 1)
    )
    required = _COVERED_COHORT_PERCENT * math.comb(population, cohort_size)
    return next(count for count, total in enumerate(cohort_counts) if 100 * total >= required)
