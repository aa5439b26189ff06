"""FedAMS (Wang, Lin and Chen, 2022, arXiv 2205.02719).

FedCAMS is this algorithm with error feedback on the upload, which `compression.codec` provides.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.adaptive import MovingAverageAlgorithm
from strategies.algorithm import State


@dataclass(frozen=True, kw_only=True)
class FedAMS(MovingAverageAlgorithm):
    """
    m = beta1*m + (1-beta1)*D;  v = beta2*v + (1-beta2)*D^2
    vmax = max(vmax, v, eps);  x += server_lr * m / sqrt(vmax)

    `bias_correction` multiplies the rate of round t by `sqrt(1 - beta2^t) / (1 - beta1^t)`.
    """

    server_lr: float = 0.1

    def init(self, x: Tensor) -> State:
        return {**super().init(x), "vmax": torch.zeros_like(x)}

    def compute_denominator(self, state: State, D: Tensor, round: int) -> tuple[Tensor, State]:
        v = self.compute_second_moment(state["v"], D)
        vmax = torch.maximum(state["vmax"], v).clamp_(min=self.eps)
        return vmax.sqrt(), {"v": v, "vmax": vmax}

    def diagnostics(self, state: State) -> dict[str, float]:
        """Return the fraction of coordinates whose `vmax` is `eps`: their step doesn't adapt."""
        vmax = state["vmax"]
        return {"floor_share": int(torch.count_nonzero(vmax <= self.eps)) / len(vmax)}
