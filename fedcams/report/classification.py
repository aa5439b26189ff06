"""The confusion matrix and the calibration of a setting's models, summed over its seeds."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedcams.report import text
from fedcams.report.groups import Group
from fedcams.report.runs import Floats, Run
from fedcams.report.tables import Cell, Table, Value, build_text_cell


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: NDArray[np.int64]  # [true class, predicted class]
    seed_count: int


@dataclass(frozen=True)
class Calibration:
    """The bins that have examples."""

    counts: Floats
    predicted: Floats
    observed: Floats

    @property
    def expected_error(self) -> float:
        return float(np.average(np.abs(self.observed - self.predicted), weights=self.counts))


class _Description(msgspec.Struct):
    classes: list[str] | None = None


def has_confusion(group: Group) -> bool:
    return any(run.summary and run.summary.confusion for run in group.longest_runs)


def compute_confusion(group: Group) -> Confusion:
    """Sum the seeds that have the same classes as the first. `has_confusion` must hold."""
    matrices = [
        (_read_classes(run, len(run.summary.confusion)), run.summary.confusion)
        for run in group.longest_runs
        if run.summary and run.summary.confusion
    ]
    classes = matrices[0][0]
    counts = [matrix for names, matrix in matrices if names == classes]
    return Confusion(list(map(text.escape_controls, classes)), np.sum(counts, axis=0), len(counts))


def _read_classes(run: Run, class_count: int) -> list[str]:
    path = run.directory / "description.json"
    try:
        document = json.loads(path.read_bytes()) if path.exists() else {}
        classes = msgspec.convert(document, _Description).classes
    except ValueError as error:
        raise ValueError(
            f"{path} can't be read: {error}. Restore it, or remove it to number the classes."
        ) from error
    if classes and len(classes) != class_count:
        raise ValueError(
            f"{path} has {len(classes)} classes, but `confusion` in summary.json has "
            f"{class_count}. Restore both files, or leave this run out."
        )
    return classes or list(map(str, range(class_count)))


def compute_calibration(group: Group) -> Calibration | None:
    """Pool the examples of all seeds in each bin. Return None if there are none."""
    bins = [
        (index, entry.count, entry.predicted, entry.observed)
        for run in group.longest_runs
        if run.summary
        for index, entry in enumerate(run.summary.calibration or ())
        if entry.count
    ]
    if not bins:
        return None
    indices, counts, predicted, observed = np.array(bins).T
    indices = np.unique(indices, return_inverse=True)[1]
    totals = np.bincount(indices, counts).astype(float)
    return Calibration(
        totals, *(np.bincount(indices, counts * means) / totals for means in (predicted, observed))
    )


def build_confusion_table(group: Group, confusion: Confusion) -> Table:
    """Columns are numbered, so that long class names don't widen the table."""
    note = f"Test examples, summed over {text.format_count(confusion.seed_count, 'seed')}."
    if calibration := compute_calibration(group):
        note += f" The expected calibration error is {calibration.expected_error:.2%}."
    is_numbered = confusion.classes == list(map(str, range(len(confusion.classes))))
    return Table(
        "confusion",
        "Confusion matrix",
        note,
        {"True \\ predicted": ("true",)}
        | {str(index): (name,) for index, name in enumerate(confusion.classes)},
        [
            [
                build_text_cell(name if is_numbered else f"{index}: {name}"),
                *(Cell(f"{count:,}", (count,)) for count in confusion.counts[index].tolist()),
            ]
            for index, name in enumerate(confusion.classes)
        ],
        [group] * len(confusion.classes),
        shows_settings=False,
    )


def iterate_confusion_rows(groups: Sequence[Group]) -> Iterator[Sequence[Value]]:
    """Yield a header, then a row for each count that is not 0."""
    yield ("setting", "seeds", "true", "predicted", "count")
    for group in filter(has_confusion, groups):
        confusion, name = compute_confusion(group), group.name
        for row, column in np.argwhere(confusion.counts).tolist():
            classes = confusion.classes[row], confusion.classes[column]
            yield name, confusion.seed_count, *classes, int(confusion.counts[row, column])


def iterate_calibration_rows(groups: Sequence[Group]) -> Iterator[Sequence[Value]]:
    """Yield a header, then a row for each bin that has examples."""
    yield ("setting", "count", "predicted", "observed")
    for group in groups:
        if bins := compute_calibration(group):
            columns = bins.counts.astype(int), bins.predicted, bins.observed
            for row in zip(*(column.tolist() for column in columns), strict=True):
                yield group.name, *row
