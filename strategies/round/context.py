"""What the server and its clients agree on before round 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from compression.codec import Layout, derive_seed
from compression.scheme import Scheme
from strategies.algorithm import Algorithm


class Model(Protocol):
    shapes: tuple[tuple[int, ...], ...]

    def copy_weights(self) -> Tensor: ...

    def copy_buffers(self) -> list[Tensor]: ...


@dataclass(frozen=True, kw_only=True)
class ProtocolContext:
    algorithm: Algorithm
    scheme: Scheme
    layout: Layout
    initial_weights: Tensor
    """The trainable parameters, as a flat float32 vector."""
    initial_buffers: Sequence[Tensor]
    seed: int
    local_momentum: float = 0.0
    """That of our own trainer."""
    is_masked: bool = False
    """Whether the run has secure aggregation."""

    def __post_init__(self) -> None:
        scheme = self.scheme.for_masked_uploads() if self.is_masked else self.scheme
        if scheme is None:
            raise ValueError("secure aggregation can't sum this compression's uploads")
        object.__setattr__(self, "scheme", self.algorithm.adapt_scheme(scheme))

    @classmethod
    def from_model(
        cls,
        model: Model,
        algorithm: Algorithm,
        scheme: Scheme,
        seed: int,
        momentum: float = 0.0,
        *,
        is_masked: bool = False,
    ) -> "ProtocolContext":
        return cls(
            algorithm=algorithm,
            scheme=scheme,
            layout=Layout(model.shapes),
            initial_weights=model.copy_weights(),
            initial_buffers=model.copy_buffers(),
            seed=seed,
            local_momentum=momentum,
            is_masked=is_masked,
        )

    def derive_upload_seed(self, round: int, client: int) -> int:
        """Masked uploads are added before they are decoded, so their cohort shares a seed."""
        return derive_seed(self.seed, "upload", round, 0 if self.is_masked else client)

    def include_momentum(self, lr: float, lr_sum: float) -> float:
        """Return `lr_sum` as the algorithm counts it: see `lr_sum_includes_momentum`."""
        if not self.algorithm.lr_sum_includes_momentum:
            return lr_sum
        # The sum of 1 + momentum + ... + momentum**(k-1), for k from 1 to step_count.
        step_count, momentum = round(lr_sum / lr), self.local_momentum
        deficit = momentum * (1 - momentum**step_count) / (1 - momentum)
        return lr * ((step_count - deficit) / (1 - momentum))

    @cached_property
    def device(self) -> torch.device:
        """The device of all vectors in a round: models, updates and both sides' state."""
        return self.initial_weights.device
