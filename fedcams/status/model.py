"""The result of `fedcams status`, which `--json` prints. Times are in Unix seconds."""

from typing import Literal

from msgspec import Struct

State = Literal["running", "waiting", "finished", "stalled", "stopped"]
MIN_STALL_SECONDS = 60.0


class SiteStatus(Struct, kw_only=True):
    activity: str | None = None
    busy_since: float | None = None
    last_contact: float | None = None
    seconds: float | None = None
    bytes_up: float | None = None
    bytes_down: float | None = None
    train_loss: float | None = None
    scores: dict[str, float] = {}
    missed_rounds: int | None = None
    has_model: bool = False


class Status(Struct, kw_only=True):
    directory: str
    state: State
    reason: str | None = None
    round: int = 0
    rounds: int | None = None
    last_round_time: float | None = None
    seconds_per_round: float | None = None
    remaining_seconds: float | None = None
    scores: dict[str, float] = {}
    epsilon: float | None = None
    """Spent in this run: by this site, or by the site that has spent most."""
    total_epsilon: float | None = None
    """At a site: what all its runs count against `max_total_epsilon`."""
    max_total_epsilon: float | None = None
    model_directory: str | None = None
    sites: dict[str, SiteStatus] = {}

    def __post_init__(self) -> None:
        if self.state == "finished":
            self.remaining_seconds = 0.0
        elif self.rounds is not None and self.seconds_per_round is not None:
            self.remaining_seconds = max(0, self.rounds - self.round) * self.seconds_per_round
