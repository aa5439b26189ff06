"""Applies an `Aggregator` to all that a round would otherwise average."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import IO

import torch
from torch import Tensor

from strategies.aggregator import Aggregator
from strategies.algorithm import Cohort
from strategies.robust_rules import compute_trimmed_mean
from strategies.round.aggregation import ClientUpdate, WeightedMean, apply_buffer_changes
from strategies.round.coordinator import RoundPolicy
from strategies.round.server import ServerProtocol
from strategies.round.update_matrix import UpdateMatrix

_MIN_OUTLIER_RATIO, _OUTLIER_MARGIN = 1.5, 1.25
_MAX_FLOAT32 = torch.finfo(torch.float32).max


@dataclass
class RobustAggregation:
    aggregator: Aggregator
    discounted_clients: list[int] = field(default_factory=list)
    """Those whose updates were outliers in the newest round."""

    def adapt_policy(self, policy: RoundPolicy) -> RoundPolicy:
        return replace(
            policy,
            min_update_count=self.aggregator.min_cohort_size,
            create_mean=lambda server: RobustMean(self, server, policy.open_spill_file),
        )


class RobustMean(WeightedMean):
    """Every client has weight 1. What a client claims is limited to the range of the others."""

    def __init__(
        self,
        aggregation: RobustAggregation,
        server: ServerProtocol,
        open_file: Callable[[], IO[bytes]],
    ) -> None:
        self._aggregation, self._server = aggregation, server
        self._deltas, self._side_terms = UpdateMatrix(open_file), UpdateMatrix(open_file)
        self._updates: list[ClientUpdate] = []
        self._squared_norms = []
        self.update_count = 0

    def add_update(self, update: ClientUpdate) -> None:
        self._deltas.append_row(update.delta)
        if side_weight := self._server.context.algorithm.side_weight(1, update.lr_sum):
            delta = update.delta if update.lr_ratios is None else update.delta / update.lr_ratios
            # A false lr_sum can make the product overflow.
            self._side_terms.append_row(delta.mul(min(side_weight, _MAX_FLOAT32)).nan_to_num_())
        self._squared_norms.append(update.squared_norm)
        self._updates.append(replace(update, delta=torch.empty(0), lr_ratios=None))
        self.update_count += 1

    @property
    def _bad_count(self) -> int:
        population = self._server.state_index.population
        return self._aggregation.aggregator.count_bad_updates(self.update_count, population)

    def compute_cohort(self, population: int) -> Cohort:
        model, updates, count = self._server.model, self._updates, self.update_count
        with closing(self._deltas), closing(self._side_terms):
            mean, side_sum = self._aggregate_rows(self._deltas), model.new_zeros(())
            self._aggregation.discounted_clients = self._find_outliers(mean)
            if side_count := self._side_terms.row_count:
                side_sum = side_count * self._aggregate_rows(self._side_terms)
        claims = torch.tensor([(update.step_count or 0, update.lr_sum) for update in updates])
        step_counts, lr_sums = self._winsorize(claims.float().to(model.device)).unbind(1)
        has_step_counts = all(update.step_count is not None for update in updates)
        has_lr_sums = has_step_counts or self._server.context.algorithm.corrects_clients
        return Cohort(
            mean=mean,
            side_sum=side_sum,
            total_weight=count,
            size=count,
            population=population,
            weights=model.new_ones(count),
            squared_norms=self._winsorize(torch.stack(self._squared_norms)),
            step_counts=step_counts if has_step_counts else None,
            lr_sums=lr_sums if has_lr_sums else None,
        )

    def _aggregate_rows(self, matrix: UpdateMatrix) -> Tensor:
        aggregator, model = self._aggregation.aggregator, self._server.model
        result = aggregator.aggregate_blocks(matrix, self._bad_count)
        if not isinstance(result, Tensor) or result.shape != model.shape:
            actual = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"{type(aggregator).__name__}.aggregate must return a tensor of shape "
                f"{list(model.shape)}, not {actual}"
            )
        return result.to(model)

    def _find_outliers(self, mean: Tensor) -> list[int]:
        """Return the clients that are much farther from `mean` than the median client is."""
        pairs = zip(self._deltas, mean.split(self._deltas.block_width), strict=True)
        distances = torch.stack([(block - part).norm(dim=1) for block, part in pairs]).norm(dim=0)
        # A mean of k equally noisy updates is nearer to them than to the others, by this ratio.
        honest_count = self.update_count - self._bad_count
        expected_ratio = math.sqrt((honest_count + 1) / (honest_count - 1))
        ratio = max(_MIN_OUTLIER_RATIO, _OUTLIER_MARGIN * expected_ratio)
        flags = (distances > ratio * distances.median()).tolist()
        return sorted(u.client for u, flag in zip(self._updates, flags, strict=True) if flag)

    def _winsorize(self, values: Tensor) -> Tensor:
        ordered = values.sort(0).values
        return values.clamp(ordered[self._bad_count], ordered[-1 - self._bad_count])

    def _trim_scalars(self, values: list[float]) -> float:
        column = torch.tensor(values, dtype=torch.float64)
        return float(compute_trimmed_mean(column, self._bad_count))

    def compute_effective_size(self) -> float:
        return self.update_count

    def compute_lr_sum(self) -> float:
        return self._trim_scalars([update.lr_sum for update in self._updates])

    def compute_loss(self) -> float:
        return self._trim_scalars([update.loss for update in self._updates])

    def compute_buffers(self) -> list[Tensor]:
        """Mixing would let a part of a bad update through, enough to make a variance negative."""
        changes_by_index = defaultdict(list)
        for changes in (update.buffer_changes for update in self._updates):
            for index, change in zip(
                changes.indices, changes.values.split(changes.sizes), strict=True
            ):
                changes_by_index[index].append(change)
        means = {}
        for index, rows in changes_by_index.items():
            rows += [torch.zeros_like(rows[0])] * (self.update_count - len(rows))
            means[index] = compute_trimmed_mean(torch.stack(rows), self._bad_count)
        return apply_buffer_changes(self._server.buffers, means)
