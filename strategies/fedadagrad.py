"""FedAdagrad (Reddi et al., 2021)."""

from dataclasses import dataclass

from torch import Tensor

from strategies.adaptive import AdaptiveAlgorithm
from strategies.algorithm import State


@dataclass(frozen=True, kw_only=True)
class FedAdagrad(AdaptiveAlgorithm):
    """m = beta1*m + (1-beta1)*D;  v += D^2;  x += server_lr * m / (sqrt(v) + eps)"""

    server_lr: float = 0.05

    def compute_denominator(self, state: State, D: Tensor, round: int) -> tuple[Tensor, State]:
        v = state["v"].addcmul(D, D)
        return v.sqrt().add_(self.eps), {"v": v}
