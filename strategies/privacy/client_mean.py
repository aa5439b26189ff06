"""DP-FedAvg's mean (McMahan et al., arXiv 1710.06963), for `privacy.unit=client`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from strategies.algorithm import Algorithm, Cohort
from strategies.privacy.randomness import draw_gaussian
from strategies.round.aggregation import ClientUpdate, WeightedMean


class NoisyMean(WeightedMean):
    """The algorithm and the codec learn only the noisy sum: no weight, count, norm or buffer.

    Updates are clipped after decoding, because a codec can lengthen a vector.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: Tensor,
        buffers: Sequence[Tensor],
        *,
        clip_norm: float,
        noise_multiplier: float,
        expected_count: int,
    ) -> None:
        super().__init__(algorithm, model, buffers)
        self._clip_norm, self.update_count = clip_norm, expected_count
        self._delta_sum += draw_gaussian(len(model), noise_multiplier * clip_norm).to(model.device)

    def add_update(self, update: ClientUpdate) -> None:
        scale = (self._clip_norm / update.squared_norm.sqrt()).clamp(max=1)
        self._delta_sum.addcmul_(update.delta, scale)

    def compute_cohort(self, population: int) -> Cohort:
        weights = torch.ones(self.update_count, device=self._delta_sum.device)
        return Cohort(
            mean=self._delta_sum / self.update_count,
            side_sum=self._side_sum,
            total_weight=self.update_count,
            size=self.update_count,
            population=population,
            weights=weights,
            squared_norms=weights * self._clip_norm**2,
            step_counts=None,
            lr_sums=None,
        )

    def compute_effective_size(self) -> float:
        return self.update_count

    def compute_loss(self) -> float:
        return 0.0
