"""FedCM (Xu, Wang, Wang and Yao, 2021, arXiv 2106.10874)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.algorithm import Algorithm, Cohort, Correction, State


@dataclass(frozen=True, kw_only=True)
class FedCM(Algorithm):
    """
    client   y -= lr * (alpha*g + (1-alpha)*M)
    server   M = -mean(d_i / (lr * K_i));  x += server_lr * D

    `server_lr=1` is the paper's `eta_g = K * lr`. `g` includes weight decay.
    """

    alpha: float = 0.2

    corrects_clients = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.alpha <= 1:
            raise ValueError(f"alpha={self.alpha} must be above 0 and at most 1")

    def init(self, x: Tensor) -> State:
        return {"M": torch.zeros_like(x)}

    def side_weight(self, weight: float, lr_sum: float) -> float:
        return weight / lr_sum

    def step(self, x: Tensor, state: State, cohort: Cohort, round: int) -> tuple[Tensor, State]:
        M = cohort.side_sum / -cohort.total_weight
        return x.add(cohort.mean, alpha=self.server_lr), {"M": M}

    def guide(self, state: State) -> Tensor:
        return state["M"]

    def correction(self, x: Tensor, guide: Tensor | None, memory: Tensor | None) -> Correction:
        assert guide is not None
        return Correction(scale=self.alpha, shift=(1 - self.alpha) * guide)

    def guide_share(self, lr_sum: float) -> float:
        return -lr_sum * (1 - self.alpha)
