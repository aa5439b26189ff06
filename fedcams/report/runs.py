"""Find run directories and read them, finished or not."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from conf.stored import fill_added_defaults
from fedcams.report.summary import ModelSummary, read_summary
from server_app.coverage import find_uncovered_sites
from server_app.discounts import DiscountCounts
from server_app.progress import find_absent_sites

Floats = NDArray[np.float64]
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_ACCOUNTING_KEYS = {
    *("round", "clients", "drawn", "answered", "attempts", "seconds", "timestamp"),
    *("bytes_up", "bytes_down", "bytes_setup", "validation_by_site"),
}
_NUMBER_TYPES = (float, int, type(None))


@dataclass(frozen=True)
class Series:
    """A metric in the rounds that measured it. A value that wasn't finite is NaN."""

    rounds: NDArray[np.int64]
    values: Floats


@dataclass(frozen=True)
class Run:
    """The contents of one run directory.

    Attributes:
        settings: The values in `config.yaml`, by dotted key: "strategy.name", "local.lr".
        metrics: A `Series` for `train_loss`, each `test_NAME` and each of the algorithm's
            diagnostics: `run.metrics["test_accuracy"].values[-1]`.
        bytes_up, bytes_down, bytes_setup, seconds: One entry for each round; not cumulative.
        provenance: The lines of `provenance.jsonl`, one for each start or resume.
        summary: The contents of `summary.json`, unless it is absent or a resume has outdated it.
    """

    directory: Path
    settings: dict[str, Any]
    metrics: dict[str, Series]
    bytes_up: Floats
    bytes_down: Floats
    bytes_setup: Floats
    seconds: Floats
    sender_counts: Floats
    receiver_counts: Floats
    drawn: Counter[str]
    answered: Counter[str]
    last_drop: dict[str, str]
    sites: dict[str, dict[str, Any]]  # each site's newest evaluation
    partial_evaluations: list[dict[str, Any]]  # the rows in which some score lacks a site
    missed_rounds: Counter[str]
    has_diverged_marker: bool
    provenance: list[dict[str, Any]]
    summary: ModelSummary | None = None
    discounts: DiscountCounts = field(default_factory=DiscountCounts)

    @property
    def rounds(self) -> int:
        return len(self.seconds)

    @property
    def finished(self) -> bool:
        return bool(self.rounds >= self.settings["rounds"]) or self.stopped_early

    @property
    def stopped_early(self) -> bool:
        return self.summary is not None and self.summary.stopped_early

    @property
    def kept_round(self) -> int | None:
        """The round of the model that validation selected, or None if the run keeps its last."""
        losses = self.metrics.get("validation_loss")
        if self.summary and (losses or self.summary.round < self.rounds):
            return self.summary.round
        if losses is None or np.isnan(losses.values).all():
            return None
        return int(losses.rounds[np.nanargmin(losses.values)])

    @property
    def diverged(self) -> bool:
        losses = (self.metrics.get(name) for name in ("train_loss", "test_loss"))
        has_nan_loss = any(loss is not None and np.isnan(loss.values[-1]) for loss in losses)
        return has_nan_loss or (self.has_diverged_marker and not self.finished)

    @property
    def bytes_total(self) -> Floats:
        return self.bytes_up + self.bytes_down + self.bytes_setup


def read_runs(paths: Paths) -> list[Run]:
    """Read every run at or under `paths`, which is one directory or several. Each is read once.

    Raises:
        OSError: If a path is not a readable directory.
        ValueError: If a path contains no run, or a run's file is damaged.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    directories = {found.resolve(): found for path in paths for found in find_runs(Path(path))}
    return [read_run(directory) for directory in directories.values()]


def find_runs(path: Path) -> list[Path]:
    """Return the run directories at or under `path`, without searching inside them."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} doesn't exist. Name a run directory or a sweep's directory."
        )
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Name a run directory or a sweep's directory.")
    found, visited = [], set()
    for name, subdirectories, files in os.walk(path, followlinks=True, onerror=_raise_error):
        directory = Path(name)
        if directory.resolve() in visited:
            subdirectories.clear()
        elif "config.yaml" in files and ("metrics.jsonl" in files or _is_unstarted_run(directory)):
            found.append(directory)
            subdirectories.clear()
        else:
            # Hydra keeps copies of config.yaml in .hydra.
            subdirectories[:] = sorted(sub for sub in subdirectories if not sub.startswith("."))
        visited.add(directory.resolve())
    if not found:
        raise ValueError(
            f"There is no run in {path}. A run directory is the `output` of `fedcams run`, "
            "and holds config.yaml and metrics.jsonl."
        )
    return found


def read_run(directory: Path) -> Run:
    """Read a run's settings and all the rounds that it has completed."""
    settings = _read_settings(directory / "config.yaml")
    path = directory / "metrics.jsonl"
    costs: list[tuple[float, ...]] = []
    measured: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    drawn: list[str] = []
    answered: list[str] = []
    last_drop: dict[str, str] = {}
    sites: dict[str, dict[str, Any]] = {}
    partial_evaluations = []
    missed_rounds: Counter[str] = Counter()
    discounts = DiscountCounts()
    for number, row in _read_lines(path):
        try:
            if row["round"] != len(costs) + 1:
                raise ValueError(f"it holds round {row['round']!r}, not round {len(costs) + 1}")
            costs.append(
                (
                    float(row["bytes_up"]),
                    float(row["bytes_down"]),
                    float(row.get("bytes_setup", 0)),
                    float(row["seconds"]),
                    len(row["answered"]),
                    len(row["drawn"]),
                )
            )
            for key, value in row.items():
                if key not in _ACCOUNTING_KEYS and (type(value) in _NUMBER_TYPES or is_score(key)):
                    rounds, values = measured[key]
                    rounds.append(len(costs))
                    values.append(np.nan if value is None else float(value))
            drawn += row["drawn"]
            answered += row["answered"]
            last_drop.update(row.get("dropped", ()))
            sites.update(row.get("sites", ()))
            if "dropped" in row or "absent" in row:
                missed_rounds.update(find_absent_sites(row))
            if "discounted" in row:
                discounts.add_row(row)
            if "sites" in row and find_uncovered_sites(row):
                partial_evaluations.append(row)
        except KeyError as error:
            raise _create_line_error(path, number, f"it has no {error}") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise _create_line_error(path, number, str(error)) from error
    up, down, setup, seconds, sender_counts, receiver_counts = (
        np.array(costs, dtype=float).reshape(-1, 6).T
    )
    return Run(
        directory=directory,
        settings=settings,
        metrics={
            key: Series(np.array(rounds), np.where(np.isfinite(values), values, np.nan))
            for key, (rounds, values) in measured.items()
        },
        bytes_up=up,
        bytes_down=down,
        bytes_setup=setup,
        seconds=seconds,
        sender_counts=sender_counts,
        receiver_counts=receiver_counts,
        drawn=Counter(drawn),
        answered=Counter(answered),
        last_drop=last_drop,
        sites=sites,
        partial_evaluations=partial_evaluations,
        missed_rounds=missed_rounds,
        has_diverged_marker=_read_diverged_round(directory) == str(len(costs) + 1),
        provenance=_read_provenance(directory / "provenance.jsonl"),
        summary=read_summary(directory, len(costs)),
        discounts=discounts,
    )


def is_score(metric: str) -> bool:
    """Return whether `metric` measures the model, and is not an algorithm's diagnostic."""
    return metric.startswith(("test_", "train_loss", "validation_"))


def _read_provenance(path: Path) -> list[dict[str, Any]]:
    rows = []
    for number, row in _read_lines(path):
        sources = row.get("sources") if isinstance(row, dict) else None
        if not isinstance(sources, dict) or not all(isinstance(s, str) for s in sources.values()):
            raise _create_line_error(path, number, "it has no 'sources' with a hash for each name")
        rows.append(row)
    return rows


def _read_diverged_round(directory: Path) -> str | None:
    path = directory / "diverged"
    return path.read_text() if path.is_file() else None


def _read_lines(path: Path) -> Iterator[tuple[int, Any]]:
    if not path.exists():
        return
    decode = json.JSONDecoder().decode
    # A truncated line may end inside a character.
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield number, decode(line)
            except json.JSONDecodeError as error:
                # Only the line that a run is still writing, or died writing, lacks its newline.
                if not line.endswith("\n"):
                    return
                if line.strip():
                    raise _create_line_error(path, number, "it isn't JSON") from error


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), Loader=yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} isn't valid YAML: {error}") from error
    settings = dict(_flatten(config)) if isinstance(config, dict) else {}
    if not isinstance(settings.get("rounds"), int) or "strategy.name" not in settings:
        raise ValueError(f"{path} isn't a run's settings: it needs `rounds` and `strategy.name`.")
    return fill_added_defaults(settings)


def _is_unstarted_run(directory: Path) -> bool:
    try:
        _read_settings(directory / "config.yaml")
    except ValueError:
        return False
    return True


def _flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _create_line_error(path: Path, line: int, cause: str) -> ValueError:
    return ValueError(
        f"Line {line} of {path} can't be read: {cause}. Restore the file, or leave this run out."
    )


def _raise_error(error: OSError) -> None:
    raise error
