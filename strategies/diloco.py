"""DiLoCo (Douillard et al., 2023, arXiv 2311.08105)."""

from dataclasses import dataclass

from torch import Tensor

from strategies.algorithm import Cohort, State
from strategies.fedavgm import FedAvgM


@dataclass(frozen=True, kw_only=True)
class DiLoCo(FedAvgM):
    """m = beta*m + D;  x += server_lr * (D + beta*m)

    That is `torch.optim.SGD(nesterov=True)` on the outer gradient `-D`. The clients' AdamW is in
    `conf/optimizer_defaults.py`.
    """

    server_lr: float = 0.7
    beta: float = 0.9

    def step(self, x: Tensor, state: State, cohort: Cohort, round: int) -> tuple[Tensor, State]:
        m = cohort.mean.add(state["m"], alpha=self.beta)
        return x.add(cohort.mean.add(m, alpha=self.beta), alpha=self.server_lr), {"m": m}
