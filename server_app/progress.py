"""A run's totals and newest scores, for its log and for summary.json."""

import logging
import statistics
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.schema import Settings
from server_app.coverage import (
    count_sites,
    describe_missed_rounds,
    find_missing_sites,
    join_names,
)
from server_app.discounts import DiscountCounts
from strategies.round.wire import NO_EXAMPLES

log = logging.getLogger("fedcams")
progress_log = log.getChild("progress")

DELIVERY_FILE = "delivery.json"
RECENT_ROUND_COUNT = 100
"""The time remaining is estimated from the median of this many rounds."""

Record = dict[str, Any]
"""A row of metrics.jsonl."""


def find_absent_sites(row: Mapping[str, Any]) -> list[str]:
    """Return the sites whose turn it was, and whose update the round lacks."""
    dropped = [site for site, reason in row.get("dropped", {}).items() if reason != NO_EXAMPLES]
    return [*row.get("absent", ()), *dropped]


@dataclass
class Summary:
    """A run so far, over all its resumes."""

    settings: Settings
    directory: Path
    round: int = 0
    has_trained: bool = False
    """False if no round was left at this start."""
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0
    epsilon: float | None = None
    evaluated_row: dict[str, Any] = field(default_factory=dict)
    """The newest row of metrics.jsonl in which the server or the sites were asked for scores."""
    missed_round_counts: Counter[str] = field(default_factory=Counter)
    discounts: DiscountCounts = field(default_factory=DiscountCounts)

    best_row: Record | None = None
    """That of the lowest validation loss."""
    stopped_early: bool = False
    details: Record = field(default_factory=dict)
    """The saved model's scores from the run's last round, and the `last_round` that was."""
    initial_row: Record = field(default_factory=dict)
    """The scores from before round 1."""

    def add_row(self, row: Record) -> None:
        self.stopped_early = self.should_stop
        self.round = row["round"]
        self.bytes_up += row["bytes_up"]
        self.bytes_down += row["bytes_down"]
        self.seconds += row["seconds"]
        self.epsilon = row.get("epsilon")
        self.missed_round_counts.update(find_absent_sites(row))
        if "discounted" in row:
            self.discounts.add_row(row)
        if "sites" in row or "test_loss" in row:
            self.evaluated_row = row
        if self.is_best(row):
            self.best_row = row

    def is_best(self, row: Record) -> bool:
        """Rounds are compared on the sites that validated both, so an absence changes nothing."""
        if "validation_loss" not in row or self.best_row is None:
            return "validation_loss" in row
        new, old = (
            r.get("validation_by_site", {"": (r["validation_loss"], 1)})
            for r in (row, self.best_row)
        )
        changes = [(loss - old[site][0], size) for site, (loss, size) in new.items() if site in old]
        if changes and self.is_robust:  # Or one site's claim could choose the model.
            return bool(statistics.median(change for change, _ in changes) < 0)
        return not changes or sum(change * size for change, size in changes) < 0

    @property
    def is_robust(self) -> bool:
        return bool(self.settings.aggregation["name"] != "mean")

    @property
    def should_stop(self) -> bool:
        """Whether the next round is the last. It starts before this one has been evaluated."""
        limit, best, newest = (
            self.settings.validation.early_stopping_rounds,
            self.best_row,
            self.evaluated_row,
        )
        return bool(limit and best and newest.get("round", 0) - best["round"] >= limit)

    @property
    def is_finished(self) -> bool:
        return self.stopped_early or self.round >= self.settings.rounds

    def get_saved_row(self) -> Record:
        """Return the scores of the model that is saved. Those of an earlier model are left out."""
        if self.details.get("last_round") == self.round:
            return self.details
        is_current = self.evaluated_row.get("round") == self.round
        return self.best_row or (self.evaluated_row if is_current else {"round": self.round})

    def to_json(self) -> dict[str, Any]:
        row = self.get_saved_row()
        scores, missing_sites = select_scores(row), row.get("missing_sites", [])
        by_metric = {metric: find_missing_sites(row, metric) for metric in scores}
        selection = {"last_round": self.round, "stopped_early": self.stopped_early}
        discounted = self.discounts.find_sites()
        initial = select_scores(self.initial_row) | {
            key: value for key, value in self.initial_row.items() if key == "missing_sites"
        }
        return {
            "round": row["round"],
            **(selection if self.best_row else {}),
            **scores,
            **{f"initial_{key}": value for key, value in initial.items()},
            **({} if self.epsilon is None else {"epsilon": self.epsilon}),
            "missing_sites": missing_sites,
            "missing_sites_by_metric": {k: v for k, v in by_metric.items() if v != missing_sites},
            "missed_rounds": dict(self.missed_round_counts),
            **({"discounted_sites": discounted} if discounted else {}),
            **{key: row[key] for key in ("confusion", "calibration", "sites") if key in row},
        }


def select_scores(row: Record) -> dict[str, float]:
    return {key: value for key, value in row.items() if key.startswith("test_")}


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def format_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2f} s"


def format_scores(row: Record) -> str:
    if not (scores := select_scores(row)):
        return "no site sent a score" if row else "not evaluated"
    parts = []
    for name in ["test_accuracy"] if "test_accuracy" in scores else scores:
        value = format(scores[name], ".2%" if name == "test_accuracy" else ".4g")
        parts.append(f"{name.removeprefix('test_')} {value}")
        if missing_sites := find_missing_sites(row, name):
            fraction = f"{count_sites(row) - len(missing_sites):,} of {count_sites(row):,}"
            parts[-1] += f" on {fraction} sites (missing: {join_names(missing_sites)})"
    return ", ".join(parts)


def format_status(summary: Summary) -> str:
    up, down = map(format_bytes, (summary.bytes_up, summary.bytes_down))
    row = summary.get_saved_row() if summary.is_finished else summary.evaluated_row
    if summary.epsilon is not None and not select_scores(row):
        row = {}  # Private sites are not asked for scores.
    is_selected = summary.best_row and summary.is_finished and select_scores(row)
    suffix = f" in round {row['round']}, the best" if is_selected else ""
    text = f"{format_scores(row)}{suffix}, {up} up, {down} down"
    if summary.epsilon is not None:
        text += f", epsilon {summary.epsilon:.3g}"
    if summary.missed_round_counts:
        text += f"; {describe_missed_rounds(summary.missed_round_counts, summary.round)}"
    if summary.is_robust and summary.discounts.find_sites():
        text += f"; discounted: {summary.discounts.describe_sites()}"
    return text


def format_result(summary: Summary) -> str:
    return (
        f"Finished {summary.round} rounds in {summary.seconds:.1f} s: {format_status(summary)}\n"
        f"Run directory: {summary.directory}"
    )


class ProgressLogger:
    """A line for the first round, the last, and otherwise at most one a second."""

    def on_start(self, summary: Summary) -> None:
        self._summary, self._due = summary, 0.0
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_ROUND_COUNT)
        log.info("Writing to %s", summary.directory)

    def on_round_saved(self, record: Record) -> None:
        summary, round, rounds = self._summary, record["round"], self._summary.settings.rounds
        self._recent_seconds.append(record["seconds"])
        if time.monotonic() < self._due and not summary.is_finished:
            return
        self._due, parts = time.monotonic() + 1, [format_status(summary)]
        if len(sites := record.get("site_statistics", {})) > 1:
            seconds, site = max((entry.get("seconds", 0), site) for site, entry in sites.items())
            parts.append(f"slowest: {site}, {format_duration(seconds)}")
        if not summary.is_finished:
            remaining_seconds = (rounds - round) * statistics.median(self._recent_seconds)
            parts.append(f"{format_duration(remaining_seconds)} remaining")
        progress_log.info("Round %d/%d: %s", round, rounds, "; ".join(parts))

    def on_stop(self) -> None:
        pass
