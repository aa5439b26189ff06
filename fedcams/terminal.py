"""What a run shows in a terminal: its log, and a progress bar."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from server_app.log_file import LOG_FORMATTER

if TYPE_CHECKING:
    from conf.schema import Settings
    from server_app.progress import Record, Summary
    from server_app.recorder import Observer


class _StderrHandler(logging.Handler):
    """Looks the stream up each time, because a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "fedcams.progress" and sys.stderr.isatty():
            return  # The progress bar shows it.
        with suppress(OSError):  # The terminal may have closed.
            print(LOG_FORMATTER.format(record), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    log = logging.getLogger("fedcams")
    log.handlers = [_StderrHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def show_log() -> Iterator[None]:
    log = logging.getLogger("fedcams")
    handlers, level, propagate = log.handlers, log.level, log.propagate
    log_to_stderr()
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)


class _ProgressBar:
    def on_start(self, summary: "Summary") -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        self._summary = summary
        self._progress = Progress(
            TextColumn("round {task.completed}/{task.total}"),
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            refresh_per_second=4,
            speed_estimate_period=3600,
            transient=True,
        )
        self._task = self._progress.add_task(
            "", total=summary.settings.rounds, completed=summary.round
        )
        self._progress.start()

    def on_round_saved(self, record: "Record") -> None:
        from server_app.progress import format_status

        self._progress.update(
            self._task, completed=record["round"], description=format_status(self._summary)
        )

    def on_stop(self) -> None:
        self._progress.stop()


@contextmanager
def observe_run(
    settings: "Settings", base: Path | None = None, *, verbose: bool
) -> Iterator[list["Observer"]]:
    """Yield one run's observers: its tracker and, with `verbose`, its progress.

    The tracker's local files are in `base`, by default the current directory.
    """
    from server_app.progress import ProgressLogger
    from server_app.tracking.follower import track_run

    with track_run(settings, base) as trackers:
        has_bar = verbose and sys.stderr.isatty()
        yield [*trackers, ProgressLogger(), *([_ProgressBar()] if has_bar else [])]
