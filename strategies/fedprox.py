"""FedProx (Li et al., 2020)."""

import math
from dataclasses import dataclass

from torch import Tensor

from strategies.algorithm import Correction
from strategies.fedavg import FedAvg


@dataclass(frozen=True, kw_only=True)
class FedProx(FedAvg):
    """FedAvg whose clients add `mu * (y - x)` to `g`."""

    mu: float = 0.01

    corrects_clients = True
    assumes_sgd = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.mu < math.inf:
            raise ValueError(f"mu={self.mu} must be at least 0")

    def correction(self, x: Tensor, guide: Tensor | None, memory: Tensor | None) -> Correction:
        return Correction(pull=self.mu, anchor=x)
