"""FedAMSGrad (Wang, Lin and Chen, 2022, arXiv 2205.02719)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.algorithm import State
from strategies.fedadam import FedAdam


@dataclass(frozen=True, kw_only=True)
class FedAMSGrad(FedAdam):
    """
    m = beta1*m + (1-beta1)*D;  v = beta2*v + (1-beta2)*D^2
    vmax = max(vmax, v);  x += server_lr * m / (sqrt(vmax) + eps)

    `bias_correction` and `eps_after_correction` are as in FedAdam.
    """

    def init(self, x: Tensor) -> State:
        return {**super().init(x), "vmax": torch.zeros_like(x)}

    def compute_denominator(self, state: State, D: Tensor, round: int) -> tuple[Tensor, State]:
        v = self.compute_second_moment(state["v"], D)
        vmax = torch.maximum(state["vmax"], v)
        return vmax.sqrt().add_(self.compute_eps(round)), {"v": v, "vmax": vmax}
