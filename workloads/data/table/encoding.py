"""The sites' column surveys, and the feature encoding that is derived from them."""

import logging
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
import torch
from msgspec import UNSET, Meta, Struct, UnsetType, field
from torch import Tensor

from workloads.data.agreement import (
    Name,
    Names,
    T,
    find_disjoint_sites,
    format_list,
    format_list_setting,
)
from workloads.data.table import cells
from workloads.data.table.binning import hash_bins
from workloads.data.table.csv_file import MAX_COLUMNS
from workloads.data.table.hashing import PROBE_COUNT, choose_width, hash_values
from workloads.data.table.numbers import (
    NumberParser,
    NumericColumn,
    Unit,
    describe_unit,
    have_same_scale,
)
from workloads.data.table.options import Decimal
from workloads.data.table.reading import Table
from workloads.source import SERVER, AmbiguousDataError, DataError, DescriptionMismatchError, Misfit

log = logging.getLogger("fedcams")

MAX_FEATURES = 200_000
_MIN_PARALLEL_ROW_COUNT = 50_000
_KIND_NAMES = {"number": "numbers", "word": "text"}
_Bounded = Annotated[float, Meta(ge=-1e70, le=1e70)]


class Moments(Struct, frozen=True):
    count: Annotated[int, Meta(ge=1, le=1 << 40)]
    mean: _Bounded
    variance: Annotated[float, Meta(ge=0, le=1e70)]


class ColumnSurvey(Struct, frozen=True, omit_defaults=True):
    kind: Literal["number", "word", "empty", "identifier"]
    moments: Moments | None = None
    has_missing_values: bool = field(default=False, name="gaps")
    categories: Names = []
    hashed_count: Annotated[int, Meta(ge=0, le=MAX_FEATURES)] = 0
    """In place of `categories`, if they could be people: their rounded number."""


class TableSurvey(Struct, frozen=True, omit_defaults=True):
    columns: Annotated[dict[Name, ColumnSurvey], Meta(max_length=MAX_COLUMNS)]
    classes: Names | None
    label: Moments | None
    unmatched_ignore: Names = []
    """The names in the server's `data.ignore` that match no column of this site."""
    has_ambiguous_test_files: bool = False
    units: dict[Name, Unit | None] = {}
    """Of each column or label with moments, unless it holds plain numbers."""
    decimals: list[tuple[Literal[",", ";", "\t", "|"], Decimal]] = []
    """The separators and decimal marks of the site's files."""
    column_count: Annotated[int, Meta(ge=1, le=MAX_COLUMNS)] | None = None
    """Set if the files have no header."""


class Scaling(Struct, frozen=True):
    mean: float
    scale: float
    has_missing_values: bool = field(default=False, name="gaps")
    """Whether the column has a missing-value indicator."""


class Encoding(Struct, frozen=True, tag_field="kind", tag="table"):
    """The features: numbers, their missing-value indicators, one-hot and hashed categories."""

    label: str
    numbers: dict[str, Scaling]
    categories: dict[str, list[str]]
    target: Scaling | None = None
    hashed: dict[str, int] = {}
    """The number of features of each column whose values stay at the sites."""
    units: dict[str, Unit | None] | None = None
    """As in `TableSurvey`. None if the run did not record them."""
    decimals: dict[str, Decimal] = {}
    """For each separator, the decimal mark of the training files, if they agree."""
    column_count: int | None = None
    """Set if the training files had no header."""
    bins_numbers: bool | UnsetType = UNSET
    """Under `privacy.epsilon` all columns are `hashed`, and their numbers are binned first."""

    @property
    def text_columns(self) -> tuple[str, ...]:
        return (*self.categories, *self.hashed)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.numbers, *self.text_columns)

    @property
    def width(self) -> int:
        numeric = sum(1 + scaling.has_missing_values for scaling in self.numbers.values())
        return numeric + sum(map(len, self.categories.values())) + sum(self.hashed.values())


def pool_moments(parts: Iterable[Moments | None], has_missing_values: bool = False) -> Scaling:
    """Return the mean and standard deviation of all sites' rows together."""
    known = [part for part in parts if part is not None]
    count = sum(part.count for part in known)
    mean = sum(part.count * part.mean for part in known) / count
    scale = math.sqrt(sum(p.count * (p.variance + (p.mean - mean) ** 2) for p in known) / count)
    return Scaling(mean, scale if scale > 1e-13 * abs(mean) + 1e-30 else 1.0, has_missing_values)


def create_encoding(
    surveys: Mapping[str, TableSurvey], label: str, declared: Collection[str]
) -> Encoding:
    """`declared` is `data.categorical`: in those columns, sites may have no value in common."""

    def format_categorical(key: str) -> str:
        return format_list_setting("data.categorical", sorted({*declared, key}))

    reasons: dict[str, list[str]] = {}
    numbers, categories, hashed, unused = {}, {}, {}, []
    for key in sorted({key for survey in surveys.values() for key in survey.columns}):
        by_site = {s: survey.columns[key] for s, survey in surveys.items() if key in survey.columns}
        training = {site: column for site, column in by_site.items() if site != SERVER}
        kinds: list[str] = [column.kind for column in by_site.values()]
        reported = {site: set(column.categories) for site, column in training.items()}
        kind = max(("number", "word"), key=kinds.count)
        is_hashed = any(column.hashed_count for column in training.values())
        if "identifier" in kinds:
            unused.append(f"{key!r} (an identifier)")
        elif 2 * len(by_site) < len(surveys):
            unused.append(f"{key!r} (most sites lack it)")
        elif "number" not in kinds and not any(reported.values()) and not is_hashed:
            unused.append(f"{key!r} (no value is common)")
        elif kind == "number" and not any(column.moments for column in training.values()):
            unused.append(f"{key!r} (fewer than data.min_count people have a value)")
        else:
            if kind == "number":
                has_missing_values = any(column.has_missing_values for column in training.values())
                numbers[key] = pool_moments(
                    (column.moments for column in training.values()), has_missing_values
                )
            elif is_hashed:
                counts = [c.hashed_count or len(c.categories) for c in training.values()]
                hashed[key] = choose_width(counts)
            else:
                categories[key] = sorted(set().union(*reported.values()))
            errors = {
                site: f"it lacks the column {key!r}: add it, or set "
                + format_list_setting("data.ignore", [key])
                for site in sorted(surveys.keys() - by_site.keys())
            }
            for site, column in by_site.items():
                if column.kind not in (kind, "empty"):
                    errors[site] = (
                        f"its column {key!r} holds {_KIND_NAMES[column.kind]}, and other sites' "
                        f"holds {_KIND_NAMES[kind]}: correct it, or set {format_categorical(key)}"
                    )
            for site in (
                find_disjoint_sites(reported) if key not in declared and not is_hashed else ()
            ):
                errors[site] = (
                    f"no other site has any value of its column {key!r} "
                    f"({format_list(sorted(reported[site]))}): rename them or, if they are "
                    f"different categories, set {format_categorical(key)}"
                )
            for site, error in errors.items():
                reasons.setdefault(site, []).append(error)
    for site, survey in surveys.items():
        if survey.classes is None and any(other.classes for other in surveys.values()):
            reasons.setdefault(site, []).append(
                f"its {label!r} looks like a regression target, and other sites' like classes: set "
                "data.regression=true or data.regression=false"
            )
    column_counts = {site: s.column_count for site, s in surveys.items() if s.column_count}
    column_count = max(column_counts.values(), key=[*column_counts.values()].count, default=None)
    for site, count in column_counts.items():
        if count != column_count:
            reasons[site] = [f"it has {count} unnamed columns, and other sites have {column_count}"]
    units = _agree_on_units(surveys, {*numbers, label}, label, reasons)
    if reasons:
        raise Misfit({site: "; ".join(errors[:10]) for site, errors in reasons.items()})
    is_regression = any(survey.classes is None for survey in surveys.values())
    labels = [survey.label for site, survey in surveys.items() if site != SERVER]
    if is_regression and not any(labels):
        raise DataError(f"no site has data.min_count people to train on, so {label!r} has no scale")
    pairs = {pair for survey in surveys.values() for pair in survey.decimals}
    mark_counts = Counter(separator for separator, _ in pairs)
    decimals: dict[str, Decimal] = {s: mark for s, mark in sorted(pairs) if mark_counts[s] == 1}
    target = pool_moments(labels) if is_regression else None
    encoding = Encoding(label, numbers, categories, target, hashed, units, decimals, column_count)
    unused_text = f" Left out: {', '.join(unused[:20])}." if unused else ""
    if not 0 < encoding.width <= MAX_FEATURES:
        raise DataError(
            f"the table gives {encoding.width:,} features, and may give from 1 to "
            f"{MAX_FEATURES:,}.{unused_text}"
        )
    task_name = "regression" if is_regression else "classes"
    log.info(
        "Label: %r (%s). Features: %s.%s",
        label,
        task_name,
        format_list(encoding.columns),
        unused_text,
    )
    return encoding


def _agree_on_units(
    surveys: Mapping[str, TableSurvey], keys: set[str], label: str, reasons: dict[str, list[str]]
) -> dict[str, Unit | None]:
    """Return the unit that most sites have for each of `keys`, and add the others to `reasons`."""
    units: dict[str, Unit | None] = {}
    for key in sorted(keys & {key for survey in surveys.values() for key in survey.units}):
        by_site = {
            site: survey.units.get(key, "")
            for site, survey in surveys.items()
            if (
                survey.label
                if key == label
                else key in survey.columns and survey.columns[key].moments
            )
        }
        ranked = [unit for unit, _ in Counter(by_site.values()).most_common() if unit is not None]
        # Amounts without a sign take the currency that other sites state.
        stated = [unit for unit in ranked if unit and have_same_scale(unit, ranked[0])]
        units[key] = expected = next(iter(stated + ranked), None)
        for site, actual in by_site.items():
            if not have_same_scale(actual, expected):
                reasons.setdefault(site, []).append(_describe_mismatch(key, actual, expected))
    return units


def _describe_mismatch(key: str, actual: Unit | None, expected: Unit | None) -> str:
    return (
        f"its column {key!r} holds {describe_unit(actual)}, and the run's holds "
        f"{describe_unit(expected)}: write them in the same way"
    )


def run_in_parallel(jobs: Iterable[Callable[[], T]], row_count: int) -> list[T]:
    """NumPy and Polars release the GIL, so long columns can use all cores."""
    if row_count < _MIN_PARALLEL_ROW_COUNT:
        return list(map(operator.call, jobs))
    with ThreadPoolExecutor(pl.thread_pool_size(), "columns") as pool:
        return list(pool.map(operator.call, jobs))


class Columns:
    """The concatenated rows of several files. Each column is parsed once."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self._parsers = list(map(NumberParser, tables))
        self._kinds: dict[str, Literal["number", "word", "empty"]] = {}
        self._numbers: dict[str, NumericColumn] = {}
        self._categories: dict[str, tuple[list[str], np.ndarray]] = {}
        self.decimals: set[tuple[Any, Decimal]] = set()
        """The separator and decimal mark of each CSV column that has been parsed."""

    def __len__(self) -> int:
        return sum(map(len, self.tables))

    def detect_kind(self, key: str) -> Literal["number", "word", "empty"]:
        if key not in self._kinds:
            kinds = {cells.detect_kind(table.get_column(key)) for table in self.tables}
            self._kinds[key] = (
                "number" if "number" in kinds else "word" if "word" in kinds else "empty"
            )
        return self._kinds[key]

    def get_numbers(self, key: str) -> np.ndarray:
        return self.parse_numbers(key).values

    def parse_numbers(self, key: str) -> NumericColumn:
        if key not in self._numbers:
            parts = [parser.parse_column(key) for parser in self._parsers]
            unit: Unit | None = None
            for table, part in zip(self.tables, parts, strict=True):
                if not have_same_scale(part.unit, unit):
                    reason = _describe_mismatch(key, part.unit, unit)
                    raise AmbiguousDataError(f"{table.path}: {reason}", reason)
                unit = unit if unit or part.unit is None else part.unit
                if table.separator and (decimal := table.options.decimal or part.decimal):
                    self.decimals.add((table.separator, decimal))
            values = np.concatenate([p.values for p in parts]) if parts[1:] else parts[0].values
            self._numbers[key] = NumericColumn(values, None, unit)
        return self._numbers[key]

    def require_units(self, encoding: Encoding, keys: Iterable[str]) -> None:
        """Raise `DescriptionMismatchError` unless the columns `keys` have the run's units."""
        for key in keys if encoding.units is not None else ():
            actual, expected = self.parse_numbers(key).unit, (encoding.units or {}).get(key, "")
            if not have_same_scale(actual, expected):
                reason = _describe_mismatch(key, actual, expected)
                raise DescriptionMismatchError(f"{self.tables[0].path}: {reason}", reason)

    def parse_categories(self, key: str) -> tuple[list[str], np.ndarray]:
        if key not in self._categories:
            texts = [cells.cast_to_text(table.get_column(key)) for table in self.tables]
            self._categories[key] = cells.encode_categories(pl.concat(texts))
        return self._categories[key]


@dataclass(frozen=True)
class Features:
    """Maps row indices to features. Only the requested rows are one-hot encoded."""

    numbers: Tensor
    """(numeric features, rows)"""
    one_hot_indices: Tensor
    """(categorical columns, rows): the feature to set, or `width` for none."""
    width: int

    def __call__(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        features = self.numbers.new_zeros(len(rows), self.width + 1)
        features[:, : len(self.numbers)] = self.numbers.index_select(1, rows).T
        features.scatter_(1, self.one_hot_indices.index_select(1, rows).T.long(), 1.0)
        return features[:, :-1].contiguous()


def encode(columns: Columns, encoding: Encoding, device: torch.device) -> Features:
    """A missing number becomes the mean. A missing or unknown category sets no feature."""
    width = encoding.width
    start = width - sum(map(len, encoding.categories.values())) - sum(encoding.hashed.values())
    numbers = np.empty((start, len(columns)), np.float32)
    index_count = len(encoding.categories) + PROBE_COUNT * len(encoding.hashed)
    one_hot = np.empty((index_count, len(columns)), np.int32)

    def encode_numbers(key: str, row: np.ndarray, flag: np.ndarray | None) -> None:
        scaling = encoding.numbers[key]
        np.subtract(columns.get_numbers(key), scaling.mean, out=row, casting="same_kind")
        row /= scaling.scale
        missing = np.isnan(row)
        row[missing] = 0
        if flag is not None:
            flag[:] = missing

    def encode_one_hot(key: str, row: np.ndarray, offset: int) -> None:
        indices = {name: offset + index for index, name in enumerate(encoding.categories[key])}
        values, codes = columns.parse_categories(key)
        row[:] = np.array([indices.get(v.casefold(), width) for v in values], np.int32)[codes]

    def encode_hashed(key: str, rows: np.ndarray, offset: int) -> None:
        values, codes = columns.parse_categories(key)
        indices = (hash_bins if encoding.bins_numbers else hash_values)(
            values, encoding.hashed[key]
        )
        rows[:] = np.where(indices < 0, width, offset + indices)[:, codes]

    jobs, flags = [], iter(numbers[len(encoding.numbers) :])
    for row, key in zip(numbers, sorted(encoding.numbers), strict=False):
        flag = next(flags) if encoding.numbers[key].has_missing_values else None
        jobs.append(partial(encode_numbers, key, row, flag))
    for indices, key in zip(one_hot, sorted(encoding.categories), strict=False):
        jobs.append(partial(encode_one_hot, key, indices, start))
        start += len(encoding.categories[key])
    hashed_rows = one_hot[len(encoding.categories) :].reshape(-1, PROBE_COUNT, len(columns))
    for rows, key in zip(hashed_rows, sorted(encoding.hashed), strict=True):
        jobs.append(partial(encode_hashed, key, rows, start))
        start += encoding.hashed[key]
    run_in_parallel(jobs, len(columns))
    number_rows, index_rows = (torch.from_numpy(rows).to(device) for rows in (numbers, one_hot))
    return Features(number_rows, index_rows, width)
