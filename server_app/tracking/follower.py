"""Copies `metrics.jsonl` to a tracker from a thread, so the tracker can't delay or fail a round."""

import json
import logging
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from conf.schema import Settings
from conf.stored import load_stored_settings
from conf.typed import build
from server_app.progress import Record, Summary
from server_app.recorder import Observer
from server_app.run_directory import RunDirectory
from server_app.tracking.tracker import Point, Tracker

log = logging.getLogger("fedcams")

_WRITE_INTERVAL_SECONDS = 1.0
_RETRY_INTERVAL_SECONDS = 30.0
_CLOSE_TIMEOUT_SECONDS = 60.0
_MAX_BATCH_ROUND_COUNT = 1000
_MAX_SITE_COUNT = 100


def build_tracker(settings: Settings, base: Path | None = None) -> Tracker | None:
    """A tracker's local files are in `base`, by default the current directory."""
    if "_target_" not in settings.tracking:
        return None
    tracker: Tracker = build("tracking", settings.tracking, base=base or Path.cwd())
    return tracker


@contextmanager
def track_run(settings: Settings, base: Path | None = None) -> Iterator[list[Observer]]:
    """Yield the observers for `settings.tracking`, for one run."""
    if (tracker := build_tracker(settings, base)) is None:
        yield []
        return
    follower = MetricsFollower(tracker)
    yield [follower]
    # A run that was already complete starts no observer, and its tracker may be behind.
    if not follower.has_started and settings.output is not None:
        directory = Path(settings.output)
        round = json.loads((directory / "summary.json").read_bytes()).get(
            "last_round", settings.rounds
        )
        follower.on_start(
            Summary(settings, directory, round=round, stopped_early=round < settings.rounds)
        )
        follower.on_stop()


@dataclass
class _Cursor:
    """The read position in the file, and the tracker's last round when it was opened."""

    logged_round: int
    round: int = 0
    offset: int = 0
    bytes_total: int = 0


class MetricsFollower:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._cursor: _Cursor | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._follow_metrics, name="tracking", daemon=True)
        self.has_started = False

    def on_start(self, summary: Summary) -> None:
        self._summary, self.has_started = summary, True
        self._thread.start()

    def on_round_saved(self, record: Record) -> None:
        pass

    def on_stop(self) -> None:
        self._stop_event.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        if self._thread.is_alive() or self._cursor is None:
            log.warning(
                "tracking=%s lacks some rounds. `fedcams resume %s` will send them",
                self._summary.settings.tracking["name"],
                shlex.quote(str(self._summary.directory)),
            )

    def _follow_metrics(self) -> None:
        summary, interval, is_last, is_failing = self._summary, 0.0, False, False
        while not is_last:
            is_last = self._stop_event.wait(interval)
            try:
                self._send_new_rounds()
                if is_last:
                    self._tracker.close(finished=summary.is_finished)
                interval, is_failing = _WRITE_INTERVAL_SECONDS, False
            except Exception as error:
                if not is_failing:
                    name = summary.settings.tracking["name"]
                    log.warning("tracking=%s failed, and the run continues: %s", name, error)
                self._cursor, interval, is_failing = None, _RETRY_INTERVAL_SECONDS, True

    def _send_new_rounds(self) -> None:
        directory = self._summary.directory
        if self._cursor is None:
            self._cursor = _Cursor(
                logged_round=self._tracker.open(directory, load_stored_settings(directory))
            )
        # The summary counts checkpointed rounds. A later line may still be truncated by a resume.
        last_round = self._summary.round
        while count := min(last_round - self._cursor.round, _MAX_BATCH_ROUND_COUNT):
            self._send_rounds(self._cursor, count)

    def _send_rounds(self, cursor: _Cursor, count: int) -> None:
        with RunDirectory(self._summary.directory).metrics.open("rb") as file:
            file.seek(cursor.offset)
            records = [_filter_numbers(json.loads(file.readline())) for _ in range(count)]
            cursor.round, cursor.offset = cursor.round + count, file.tell()
        timestamp = time.time() - sum(record["seconds"] for record in records)
        points = []
        for record in records:
            timestamp = record.pop("timestamp", timestamp + record["seconds"])
            cursor.bytes_total += sum(
                record.get(f"bytes_{part}", 0) for part in ("up", "down", "setup")
            )
            if (round := record.pop("round")) > cursor.logged_round:
                points.append(Point(round, timestamp, record | {"bytes_total": cursor.bytes_total}))
        if points:
            self._tracker.write(points)


def _filter_numbers(record: Record) -> Record:
    """A site's numbers are named `sites/SITE/KEY`."""
    values = record | {
        f"sites/{site}/{name}": value
        for sites in (record.get("sites", {}), record.get("site_statistics", {}))
        if len(sites) <= _MAX_SITE_COUNT
        for site, entry in sites.items()
        for name, value in entry.items()
    }
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
