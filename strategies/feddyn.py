"""FedDyn (Acar et al., 2021)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compression.scheme import Scheme
from compression.topk import TopK
from strategies.algorithm import Algorithm, Cohort, Correction, State


@dataclass(frozen=True, kw_only=True)
class FedDyn(Algorithm):
    """
    client   adds alpha * (y - x + h_i) to g;  then h_i += d
    server   x += server_lr * (D + h), where h is the mean of h_i over all clients

    The paper has no `server_lr`; the default of 1 is its rule.
    """

    alpha: float = 0.1

    corrects_clients = True
    remembers = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("alpha")

    def check_scheme(self, scheme: Scheme) -> None:
        if isinstance(scheme.upload, TopK) and scheme.upload.ratio < 1:
            raise ValueError(
                "strategy=feddyn diverges with compression=topk: it adds h to the model in every "
                "round, and top-k corrects few coordinates of h. Use compression=twoway or sign, "
                "or strategy=scaffold"
            )

    def adapt_scheme(self, scheme: Scheme) -> Scheme:
        """`h_i` already feeds an upload's error back. With a residual too, the model oscillates."""
        return super().adapt_scheme(replace(scheme, error_feedback=False))

    def init(self, x: Tensor) -> State:
        return {"h": torch.zeros_like(x)}

    def resize_population(self, state: State, old_size: int, new_size: int) -> State:
        return {"h": state["h"] * (old_size / new_size)}

    def side_weight(self, weight: float, lr_sum: float) -> float:
        return 1.0

    def step(self, x: Tensor, state: State, cohort: Cohort, round: int) -> tuple[Tensor, State]:
        h = state["h"] + cohort.side_sum / cohort.population
        return x.add(cohort.mean + h, alpha=self.server_lr), {"h": h}

    def correction(self, x: Tensor, guide: Tensor | None, memory: Tensor | None) -> Correction:
        return Correction(pull=self.alpha, anchor=x if memory is None else x - memory)

    def remember(
        self, memory: Tensor | None, d: Tensor, guide: Tensor | None, lr_sum: float
    ) -> Tensor:
        return d if memory is None else memory + d
