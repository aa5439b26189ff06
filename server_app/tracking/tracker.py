"""The interface of a tracker."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from conf.schema import Settings


@dataclass(frozen=True)
class Point:
    round: int
    time: float
    """Seconds since the epoch."""
    values: dict[str, float]


class Tracker(Protocol):
    """Its constructor writes and sends nothing. After any error, it is opened again."""

    def open(self, directory: Path, settings: Settings) -> int:
        """Return the number of the run's rounds that it already has."""

    def write(self, points: Sequence[Point]) -> None: ...

    def close(self, *, finished: bool) -> None: ...
