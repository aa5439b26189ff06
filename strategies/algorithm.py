"""The base class of every algorithm, and the values that its methods exchange."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from compression.scheme import Scheme

State = Mapping[str, Tensor]


def add_prefix(prefix: str, tensors: State) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def strip_prefix(prefix: str, tensors: State) -> dict[str, Tensor]:
    """Return the tensors whose keys have `prefix`, without it."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


@dataclass(frozen=True, kw_only=True)
class Correction:
    """The change to a client's local steps that `Algorithm.correction` returns.

    A local step is `y -= lr * (scale * (g + pull * (y - anchor)) + shift)`. The gradient `g`
    includes clipping and weight decay. Local momentum acts on the inner bracket only.

    Attributes:
        scale: The factor of the client's own gradient.
        pull: The coefficient of the proximal term. It has no effect without `anchor`.
        anchor: The centre of the proximal term: a vector like `x`, or None.
        shift: A vector like `x` that is added to every step's direction, or None.

    Example:
        Correction(pull=0.01, anchor=x)  # FedProx
    """

    scale: float = 1.0
    pull: float = 0.0
    anchor: Tensor | None = None
    shift: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """The summary of a round's accepted updates that `Algorithm.step` receives.

    `d_i` is client i's update as the server decoded it. With a lossy codec it includes the
    compression error, in the norms as in the sums. The server keeps no single `d_i`.

    All tensors are float32, on the device of `x`. The last four have one entry for each client.

    Attributes:
        mean: `sum(weights[i] * d_i) / total_weight`, a vector like `x`.
        side_sum: A second sum, `sum(algorithm.side_weight(weights[i], lr_sums[i]) * d_i)`.
            It is a scalar 0 unless the algorithm overrides `side_weight`.
        total_weight: The sum of `weights`.
        size: The number of accepted updates, at least 1.
        population: The number of clients in the federation.
        weights: The clients' example counts, or ones with `weighting=uniform`.
        squared_norms: The squared Euclidean norm of each `d_i`.
        step_counts: Each client's number of local steps. None in another Flower app, whose
            clients don't report it.
        lr_sums: The sum of each client's learning rates over its steps, before any warm-up. None
            in another Flower app, unless the algorithm sets `corrects_clients`.

    Example:
        mean_squared_norm = cohort.weights @ cohort.squared_norms / cohort.total_weight
    """

    mean: Tensor
    side_sum: Tensor
    total_weight: float
    size: int
    population: int
    weights: Tensor = field(default_factory=lambda: torch.empty(0))
    squared_norms: Tensor = field(default_factory=lambda: torch.empty(0))
    step_counts: Tensor | None = None
    lr_sums: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """A federated optimiser: a server step over explicit state, and a change to local SGD.

    `x` is the global model: all trainable parameters as one flat float32 vector. A client starts
    at `y = x`, takes `K` steps at the rate `lr`, and uploads `d = y - x`. `lr_sum` is `lr * K`.

    Subclass it as a frozen dataclass, whose fields are the hyperparameters, and define `step`.
    Keep whatever changes in the state, which is checkpointed. No method may modify its arguments.

    Attributes:
        server_lr: The server's learning rate, for `step` to use.
        corrects_clients: Set this class variable if `correction` is overridden or `lr_sum` is
            used. Clients of another Flower app must then call `fedcams.correct`.
        remembers: Set this class variable to have `remember` called.
        lr_sum_includes_momentum: Set this class variable to multiply the rate of step k by
            `1 + momentum + ... + momentum**(k-1)` in `side_weight` and `Cohort.lr_sums`. That
            sum is the total coefficient of the gradients in `-d`.
        uses_weighted_means: Set this class variable if `step` uses the fields of `Cohort` that
            have an entry for each client only in means such as `weights @ lr_sums / total_weight`.
            Secure aggregation then gives every client those means. Otherwise it hides the fields.

    Raises:
        ValueError: If `server_lr` is not positive and finite.

    Example:
        @dataclass(frozen=True, kw_only=True)
        class ServerMomentum(fedcams.Algorithm):
            beta: float = 0.9

            def init(self, x):
                return {"m": torch.zeros_like(x)}

            def step(self, x, state, cohort, round):
                m = self.beta * state["m"] + cohort.mean
                return x + self.server_lr * m, {"m": m}
    """

    server_lr: float = 1.0

    corrects_clients: ClassVar[bool] = False
    remembers: ClassVar[bool] = False
    lr_sum_includes_momentum: ClassVar[bool] = False
    uses_weighted_means: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._require_positive("server_lr")

    @property
    def assumes_sgd(self) -> bool:
        """Whether another `local.optimizer`, or a warm-up, makes the rule wrong and is refused.

        Override it as False if `correction` only adds a proximal term and no `lr_sum` is used.
        """
        return self.corrects_clients or type(self).correction is not Algorithm.correction

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name}={getattr(self, name)} must be above 0")

    def _require_decay(self, *names: str) -> None:
        for name in names:
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name}={getattr(self, name)} must be at least 0 and below 1")

    def check_scheme(self, scheme: Scheme) -> None:  # noqa: B027
        """Raise `ValueError` if a new run with this compression would not converge."""

    def adapt_scheme(self, scheme: Scheme) -> Scheme:
        """Return the compression to use in place of `scheme`, on the server and the clients."""
        return scheme.for_clients_that_remember() if self.remembers else scheme

    def init(self, x: Tensor) -> State:
        """Server: return the state before round 1, a dict of tensors on the device of `x`."""
        return {}

    @abstractmethod
    def step(self, x: Tensor, state: State, cohort: Cohort, round: int) -> tuple[Tensor, State]:
        """Server: return the next model and the next state.

        Args:
            x: The current model. If the next one is not finite, the run stops as diverged.
            state: The result of `init`, or of the previous `step`.
            cohort: The round's updates; see `fedcams.Cohort`.
            round: The round's number, from 1.
        """

    def resize_population(self, state: State, old_size: int, new_size: int) -> State:
        """Server: return the state after clients have joined, if it has a mean over all clients."""
        return state

    def side_weight(self, weight: float, lr_sum: float) -> float:
        """Server: return the coefficient of a client's `d` in `Cohort.side_sum`."""
        return 0.0

    def guide(self, state: State) -> Tensor | None:
        """Server: return a vector like `x` to send to clients with the model, or None."""
        return None

    def diagnostics(self, state: State) -> dict[str, float]:
        """Server: return values to log in `metrics.jsonl` and plot in reports, after each step."""
        return {}

    def correction(self, x: Tensor, guide: Tensor | None, memory: Tensor | None) -> Correction:
        """Client: return the change to this round's local steps; see `fedcams.Correction`.

        Args:
            x: The model that the client starts from.
            guide: The result of `guide`, as the client decoded it.
            memory: This client's last result of `remember`, or None in its first round.
        """
        return Correction()

    def guide_share(self, lr_sum: float) -> float:
        """Return `c` such that `Correction.shift` contributes `c * guide` to `d`.

        Where the guide is compressed, clients subtract that term from their upload, and the server
        adds it back from the exact guide.
        """
        return 0.0

    def remember(
        self, memory: Tensor | None, d: Tensor, guide: Tensor | None, lr_sum: float
    ) -> Tensor:
        """Client: return the vector to keep for its next round. `d` is its decoded update."""
        raise NotImplementedError
