"""The typed settings of a run. Defaults live in `config.yaml`; this file holds types and ranges."""

import math
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Component = dict[str, Any]
"""A group's choice: its `name`, the `_target_` that builds it, and that target's arguments."""

COMPONENTS = ("strategy", "compression", "data", "model", "partition", "task")
MAX_CLIENTS = 1_000_000
DEFAULT_COHORT_SIZE = 10
DEFAULT_MIN_COHORT_SIZE = 3
MASKING_KEY, MIN_COHORT_KEY = "privacy.secure_aggregation", "privacy.min_cohort_size"
_OPTIMIZER_KEYS = ("lr", "weight_decay", "momentum")
ADDED_LOCAL_DEFAULTS: dict[str, Any] = {
    "lr_changes": [],
    "personalized_parameters": [],
    "optimizer": "sgd",
    "optimizer_arguments": {},
    "steps": None,
    "warmup_steps": 0,
    "accumulation_steps": 1,
    "gradient_checkpointing": False,
}
"""The keys of `local` that release 0.1.0 lacked, at the values that it trained with."""


class SettingsError(ValueError):
    """A setting that can't be used, found before anything starts."""


def _require_at_least(key: str, value: float | None, minimum: int) -> None:
    if value is not None and not minimum <= value < math.inf:
        raise SettingsError(f"{key}={value} must be at least {minimum}")


def _require_positive(key: str, value: float | None, maximum: float = math.inf) -> None:
    if value is not None and not (0 < value <= maximum and math.isfinite(value)):
        limit = f" and at most {maximum:,}" if math.isfinite(maximum) else ""
        raise SettingsError(f"{key}={value} must be above 0{limit}")


def _require_range(key: str, value: float | None, minimum: float, maximum: float) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise SettingsError(f"{key}={value} must be from {minimum:g} to {maximum:g}")


@dataclass(frozen=True, kw_only=True)
class Clients:
    total: int
    per_round: int | None

    def __post_init__(self) -> None:
        _require_positive("clients.total", self.total, MAX_CLIENTS)
        _require_at_least("clients.per_round", self.per_round, 1)
        if self.per_round is not None and self.per_round > self.total:
            raise SettingsError(
                f"clients.per_round={self.per_round} is more than clients.total={self.total}"
            )

    @property
    def max_cohort_size(self) -> int:
        return self.per_round or self.total


@dataclass(frozen=True, kw_only=True)
class Local:
    epochs: int
    batch_size: int
    lr: float
    lr_decay: float = 1.0
    cosine_rounds: int | None = None
    lr_changes: list[list[int | float]] = field(default_factory=list)
    """Pairs of a round and the value that replaces `lr` from that round on."""
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    cuda_graphs: bool = True
    personalized_parameters: list[str | int] = field(default_factory=list)
    optimizer: str = "sgd"
    optimizer_arguments: dict[str, bool | int | float | list[float] | None] = field(
        default_factory=dict
    )
    """No strings, so a site needn't check them for paths or code."""
    steps: int | None = None
    warmup_steps: int = 0
    accumulation_steps: int = 1
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        _require_at_least("local.epochs", self.epochs, 1)
        _require_at_least("local.batch_size", self.batch_size, 1)
        _require_positive("local.lr", self.lr)
        _require_positive("local.lr_decay", self.lr_decay, 1)
        for change in self.lr_changes:
            if len(change) != 2 or not isinstance(change[0], int):
                raise SettingsError(f"local.lr_changes has {change}, which is not [ROUND,LR]")
            _require_at_least("local.lr_changes: round", change[0], 1)
            _require_positive("local.lr_changes: lr", change[1])
        _require_at_least("local.cosine_rounds", self.cosine_rounds, 1)
        _require_at_least("local.weight_decay", self.weight_decay, 0)
        _require_positive("local.clip_norm", self.clip_norm)
        if not 0 <= self.momentum < 1:
            raise SettingsError(f"local.momentum={self.momentum} must be at least 0 and below 1")
        _require_at_least("local.steps", self.steps, 1)
        _require_at_least("local.warmup_steps", self.warmup_steps, 0)
        _require_at_least("local.accumulation_steps", self.accumulation_steps, 1)
        if self.optimizer_arguments and self.optimizer == "sgd":
            raise SettingsError(
                "local.optimizer=sgd takes no local.optimizer_arguments: torch.optim.SGD does"
            )
        if names := sorted(self.optimizer_arguments.keys() & _OPTIMIZER_KEYS):
            raise SettingsError(f"set local.{names[0]}, not local.optimizer_arguments.{names[0]}")

    def get_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `optimizer`."""
        return {key: getattr(self, key) for key in _OPTIMIZER_KEYS} | self.optimizer_arguments

    def get_base_lr(self, round: int) -> float:
        """Return `lr`, or the entry of `lr_changes` that has replaced it in `round`."""
        return max((c for c in self.lr_changes if c[0] <= round), default=[0, self.lr])[1]

    def get_lr(self, round: int) -> float:
        """Return the rate in `round`, counted from 1. It never depends on the length of the run."""
        base_lr = self.get_base_lr(round)
        rate = base_lr * self.lr_decay ** (round - 1)
        if self.cosine_rounds is not None:
            progress = (min(round, self.cosine_rounds) - 1) / self.cosine_rounds
            rate *= (1 + math.cos(math.pi * progress)) / 2
        # FedCM and SCAFFOLD divide by the rate, so it may not decay to zero.
        return max(rate, base_lr * 1e-9)


@dataclass(frozen=True, kw_only=True)
class Validation:
    fraction: float = 0.0
    early_stopping_rounds: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.fraction <= 0.5:
            raise SettingsError(f"validation.fraction={self.fraction} must be from 0 to 0.5")
        _require_at_least("validation.early_stopping_rounds", self.early_stopping_rounds, 1)
        if self.early_stopping_rounds and not self.fraction:
            raise SettingsError(
                "validation.early_stopping_rounds needs validation.fraction above 0"
            )


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    every: int
    where: Literal["auto", "server", "sites"]
    batch_size: int | None = None
    local_baselines: bool = False

    def __post_init__(self) -> None:
        _require_at_least("eval.every", self.every, 1)
        _require_at_least("eval.batch_size", self.batch_size, 1)


@dataclass(frozen=True, kw_only=True)
class Faults:
    quorum: float
    deadline: float | None
    grace: float
    patience: float
    max_examples: int

    def __post_init__(self) -> None:
        _require_positive("faults.quorum", self.quorum, 1)
        _require_positive("faults.deadline", self.deadline)
        _require_at_least("faults.grace", self.grace, 0)
        _require_positive("faults.patience", self.patience)
        _require_at_least("faults.max_examples", self.max_examples, 1)


@dataclass(frozen=True, kw_only=True)
class Privacy:
    secure_aggregation: Literal["auto"] | bool = "auto"
    min_cohort_size: int | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    clip_norm: float = 1.0
    unit: Literal["example", "client"] = "example"
    max_total_epsilon: float | None = None

    def __post_init__(self) -> None:
        _require_at_least("privacy.min_cohort_size", self.min_cohort_size, 2)
        # Outside these ranges the accountant or a float32 norm loses its precision.
        _require_range("privacy.epsilon", self.epsilon, 0.1, 100)
        _require_range("privacy.delta", self.delta, 1e-10, 0.01)
        _require_range("privacy.clip_norm", self.clip_norm, 1e-6, 1e6)
        _require_positive("privacy.max_total_epsilon", self.max_total_epsilon)

    @property
    def protects_examples(self) -> bool:
        """Whether clients run DP-SGD."""
        return self.epsilon is not None and self.unit == "example"


PRIVACY_DEFAULTS = asdict(Privacy())


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    """The settings that clients need."""

    seed: int
    device: str
    threads: int | None
    clients: Clients
    local: Local
    validation: Validation = Validation()
    privacy: Privacy = Privacy()
    strategy: Component
    compression: Component
    data: Component
    model: Component
    partition: Component
    task: Component

    def __post_init__(self) -> None:
        _require_at_least("seed", self.seed, 0)
        _require_at_least("threads", self.threads, 1)
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise SettingsError(f"device={self.device} must be auto, cpu, cuda, cuda:N or mps")
        if self.privacy.epsilon is not None and self.validation.fraction:
            raise SettingsError(
                "privacy.epsilon doesn't cover a validation loss, which would choose the model: "
                "set validation.fraction=0"
            )


@dataclass(frozen=True, kw_only=True)
class Settings(ClientSettings):
    rounds: int
    output: str | None
    engine: Literal["flower", "inprocess"]
    workers: int | None
    weighting: Literal["examples", "uniform"]
    eval: Evaluation
    faults: Faults
    tracking: Component
    aggregation: Component = field(default_factory=lambda: {"name": "mean"})
    attack: Component = field(default_factory=lambda: {"name": "none"})

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive("rounds", self.rounds, 2**31 - 1)
        _require_at_least("workers", self.workers, 1)
        if self.eval.where == "server" and self.has_site_models:
            raise SettingsError(
                "eval.where=server can't score local.personalized_parameters or "
                "eval.local_baselines, whose models stay at the sites"
            )

    @property
    def has_site_models(self) -> bool:
        return bool(self.local.personalized_parameters) or self.eval.local_baselines

    @property
    def requires_site_scores(self) -> bool:
        return self.eval.where == "sites" or self.has_site_models
