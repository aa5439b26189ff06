"""The arithmetic of a report: means over seeds, and what an accuracy costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedcams.report.groups import Group
from fedcams.report.runs import Floats, Run, is_score

ACCURACY = "test_accuracy"
AUROC = "test_auroc"
BALANCED_ACCURACY = "test_balanced_accuracy"


@dataclass(frozen=True)
class Link:
    """Each client's link, in Mbit/s."""

    down: float
    up: float

    def __post_init__(self) -> None:
        if not (0 < self.down < math.inf and 0 < self.up < math.inf):
            raise ValueError(f"link=({self.down}, {self.up}) must be speeds above 0, in Mbit/s")

    def __str__(self) -> str:
        if self.down == self.up:
            return f"{self.down:g} Mbit/s"
        return f"{self.down:g} Mbit/s down and {self.up:g} up"

    def compute_seconds(self, run: Run) -> Floats:
        """Return each round's transfer time, if its clients all transfer at once."""
        down = run.bytes_down / np.maximum(run.receiver_counts, 1)
        up = run.bytes_up / np.maximum(run.sender_counts, 1)
        return 8e-6 * (down / self.down + up / self.up)


@dataclass(frozen=True)
class Curve:
    """A metric's mean over seeds, with the cumulative rounds, bytes and seconds at each point."""

    rounds: Floats
    bytes: Floats
    bytes_up: Floats
    seconds: Floats
    mean: Floats
    deviation: Floats  # the sample standard deviation; 0 where there is one seed
    seed_counts: Floats


def compute_mean_curve(runs: Sequence[Run], metric: str) -> Curve | None:
    """Average, at each round, the runs that have reached it. Return None if none has `metric`."""
    runs = [run for run in runs if metric in run.metrics]
    if not runs:
        return None
    rounds = np.concatenate([run.metrics[metric].rounds for run in runs])
    values = np.concatenate([run.metrics[metric].values for run in runs])
    rounds, indices, seeds = np.unique(rounds, return_inverse=True, return_counts=True)
    mean = np.bincount(indices, values) / seeds
    with np.errstate(over="ignore"):
        variance = np.bincount(indices, (values - mean[indices]) ** 2) / np.maximum(seeds - 1, 1)
    return Curve(
        rounds=rounds.astype(float),
        bytes=_accumulate_mean([run.bytes_total for run in runs])[rounds - 1],
        bytes_up=_accumulate_mean([run.bytes_up for run in runs])[rounds - 1],
        seconds=_accumulate_mean([run.seconds for run in runs])[rounds - 1],
        mean=mean,
        deviation=np.sqrt(variance),
        seed_counts=seeds.astype(float),
    )


def compute_final_value(run: Run, metric: str, last: int = 1) -> float | None:
    """Return a metric of the kept model, or else its mean over the `last` rounds."""
    if run.summary and is_read_from_summary(run, metric):
        return run.summary.scores[metric]
    series = run.metrics.get(metric)
    if series is None:
        return None
    rounds = find_final_rounds(run, metric, last)
    values = series.values[(series.rounds >= rounds.start) & (series.rounds < rounds.stop)]
    return float(values.mean()) if len(values) else None


def is_read_from_summary(run: Run, metric: str) -> bool:
    """Return whether the final value of `metric` is that of summary.json, not metrics.jsonl."""
    if run.summary is None or metric not in run.summary.scores:
        return False
    return run.kept_round is not None or metric not in run.metrics


def find_final_rounds(run: Run, metric: str, last: int) -> range:
    """Return a score's kept round, or the `last` rounds that end at the newest evaluation."""
    if is_score(metric) and (kept_round := run.kept_round) is not None:
        return range(kept_round, kept_round + 1)
    end = int(run.metrics[metric].rounds[-1]) + 1
    return range(end - last, end)


def find_target_round(run: Run, target: float) -> int | None:
    """Return the first round whose test accuracy is at least `target`."""
    series = run.metrics.get(ACCURACY)
    if series is None:
        return None
    reached = series.rounds[series.values >= target]
    return int(reached[0]) if len(reached) else None


def choose_default_target(groups: Sequence[Group]) -> float | None:
    """Return the highest whole percentage that all groups within 10% of the best always reach."""
    peaks = []
    for group in groups:
        if runs := [run for run in group.runs if ACCURACY in run.metrics]:
            peaks.append(min(map(_find_peak_accuracy, runs)))
    if not peaks:
        return None
    lowest = min(peak for peak in peaks if peak >= 0.9 * max(peaks))
    # 100 * 0.57 is just under 57.
    percent = math.floor(100 * lowest) + 1
    return percent / 100 if percent / 100 <= lowest else (percent - 1) / 100


def _find_peak_accuracy(run: Run) -> float:
    """The models after the kept round were discarded, so their accuracies don't count."""
    series = run.metrics[ACCURACY]
    values = series.values[series.rounds <= (run.kept_round or run.rounds)]
    return float(np.nan_to_num(values).max(initial=0))


def list_metrics(runs: Sequence[Run], *, include_summaries: bool = False) -> list[str]:
    """Return every metric that some run has: the main score first, and diagnostics last.

    `include_summaries` adds the scores that only summary.json has, and which have no curve.
    """
    present = {metric for run in runs for metric in run.metrics}
    if include_summaries:
        present.update(metric for run in runs if run.summary for metric in run.summary.scores)
    rank = {ACCURACY: 0, "test_mae": 1, "test_loss": 2, "train_loss": 4}
    return sorted(
        present, key=lambda metric: (rank.get(metric, 3 if is_score(metric) else 5), metric)
    )


def compute_rank(group: Group, metric: str, last: int) -> float:
    """Return a sort key that puts the best group first, and one with a diverged seed last."""
    values = [compute_final_value(run, metric, last) for run in group.longest_runs]
    mean = float(np.mean(np.array(values, dtype=float)))
    if math.isnan(mean) or any(run.diverged for run in group.runs):
        return math.inf
    return -mean if metric == ACCURACY else mean


def _accumulate_mean(costs: Sequence[Floats]) -> Floats:
    # Averaging before summing keeps the total rising where a seed stops early.
    rounds = np.concatenate([np.arange(len(cost)) for cost in costs])
    return np.cumsum(np.bincount(rounds, np.concatenate(costs)) / np.bincount(rounds))
