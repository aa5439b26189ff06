"""What the adaptive server optimisers share: two moments of `D` that start at zero."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.algorithm import Algorithm, Cohort, State


@dataclass(frozen=True, kw_only=True)
class AdaptiveAlgorithm(Algorithm):
    """m = beta1*m + (1-beta1)*D;  x += server_lr * m / denominator"""

    server_lr: float = 0.01
    beta1: float = 0.9
    eps: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_decay("beta1")
        self._require_positive("eps")

    def init(self, x: Tensor) -> State:
        return {"m": torch.zeros_like(x), "v": torch.zeros_like(x)}

    @abstractmethod
    def compute_denominator(self, state: State, D: Tensor, round: int) -> tuple[Tensor, State]:
        """Return the step's denominator, and the new second moments."""

    def compute_rate(self, round: int) -> float:
        return self.server_lr

    def step(self, x: Tensor, state: State, cohort: Cohort, round: int) -> tuple[Tensor, State]:
        m = state["m"].mul(self.beta1).add_(cohort.mean, alpha=1 - self.beta1)
        denominator, moments = self.compute_denominator(state, cohort.mean, round)
        return x.addcdiv(m, denominator, value=self.compute_rate(round)), {"m": m, **moments}


@dataclass(frozen=True, kw_only=True)
class MovingAverageAlgorithm(AdaptiveAlgorithm):
    """v = beta2*v + (1-beta2)*D^2

    `bias_correction` multiplies the rate of round t by `sqrt(1 - beta2^t) / (1 - beta1^t)`.
    """

    beta2: float = 0.99
    bias_correction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_decay("beta2")

    def compute_second_moment(self, v: Tensor, D: Tensor) -> Tensor:
        return v.mul(self.beta2).addcmul_(D, D, value=1 - self.beta2)

    def compute_rate(self, round: int) -> float:
        if not self.bias_correction:
            return self.server_lr
        return self.server_lr * math.sqrt(1 - self.beta2**round) / (1 - self.beta1**round)
