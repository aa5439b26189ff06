"""FedAdam (Reddi et al., 2021)."""

import math
from dataclasses import dataclass

from torch import Tensor

from strategies.adaptive import MovingAverageAlgorithm
from strategies.algorithm import State


@dataclass(frozen=True, kw_only=True)
class FedAdam(MovingAverageAlgorithm):
    """
    m = beta1*m + (1-beta1)*D;  v = beta2*v + (1-beta2)*D^2
    x += server_lr * m / (sqrt(v) + eps)

    `bias_correction` multiplies the rate of round t by `sqrt(1 - beta2^t) / (1 - beta1^t)`.
    `eps_after_correction` then adds `eps` to the corrected `sqrt(v)`, as `torch.optim.Adam` does.
    """

    eps_after_correction: bool = False

    def compute_eps(self, round: int) -> float:
        is_scaled = self.bias_correction and self.eps_after_correction
        return self.eps * math.sqrt(1 - self.beta2**round) if is_scaled else self.eps

    def compute_denominator(self, state: State, D: Tensor, round: int) -> tuple[Tensor, State]:
        v = self.compute_second_moment(state["v"], D)
        return v.sqrt().add_(self.compute_eps(round)), {"v": v}
