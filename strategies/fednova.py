"""FedNova (Wang, Liu, Liang, Joshi and Poor, 2020, arXiv 2007.07481)."""

from dataclasses import dataclass

from torch import Tensor

from strategies.algorithm import Algorithm, Cohort, State


@dataclass(frozen=True, kw_only=True)
class FedNova(Algorithm):
    """x += server_lr * mean(a_i) * mean(d_i / a_i), with weighted means

    `a_i` is the total coefficient of client i's gradients: the paper's `lr * |a_i|_1`.
    """

    corrects_clients = True
    lr_sum_includes_momentum = True
    uses_weighted_means = True

    def side_weight(self, weight: float, lr_sum: float) -> float:
        return weight / lr_sum

    def step(self, x: Tensor, state: State, cohort: Cohort, round: int) -> tuple[Tensor, State]:
        assert cohort.lr_sums is not None
        mean_lr_sum = cohort.weights @ cohort.lr_sums / cohort.total_weight
        rate = mean_lr_sum * (self.server_lr / cohort.total_weight)
        return x.addcmul(cohort.side_sum, rate), state
