"""FedYogi (Reddi et al., 2021)."""

from dataclasses import dataclass

from torch import Tensor

from strategies.adaptive import MovingAverageAlgorithm
from strategies.algorithm import State


@dataclass(frozen=True, kw_only=True)
class FedYogi(MovingAverageAlgorithm):
    """
    m = beta1*m + (1-beta1)*D;  v -= (1-beta2) * D^2 * sign(v - D^2)
    x += server_lr * m / (sqrt(v) + eps)

    `bias_correction` multiplies the rate of round t by `sqrt(1 - beta2^t) / (1 - beta1^t)`.
    """

    def compute_denominator(self, state: State, D: Tensor, round: int) -> tuple[Tensor, State]:
        square = D.square()
        v = state["v"].addcmul(square, (state["v"] - square).sign_(), value=self.beta2 - 1)
        return v.sqrt().add_(self.eps), {"v": v}
