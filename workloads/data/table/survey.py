"""What a site reports about each column of its table. Every threshold counts people."""

import re
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import polars as pl

from workloads.data.class_names import DEFAULT_MIN_COUNT, MAX_SMALL_CATEGORY_COUNT, count_people
from workloads.data.column_privacy import RowPeople, drop_contacts
from workloads.data.people import MAX_USUAL_ROWS_PER_PERSON
from workloads.data.personal_values import match_full_names
from workloads.data.table import cells
from workloads.data.table.encoding import Columns, ColumnSurvey, Moments
from workloads.data.table.hashing import round_count
from workloads.data.table.reading import Table
from workloads.source import DataError

_MAX_CATEGORY_COUNT = 1000
_MAX_CATEGORY_LENGTH = 500
_IDENTIFIER = re.compile(r"(.*[_.])?(id|uuid|guid|mrn)|id_.*|index|patient|rownames|unnamed:_\d+")
_CAMEL_CASE_IDENTIFIER = re.compile(r".*[a-z]I[dD]")
_IDENTIFIER_IF_UNIQUE = re.compile(r".*id|(.*[_.])?(no|nr|number|key|code)\.?")


@dataclass(frozen=True)
class SplitRows:
    columns: Columns
    train: np.ndarray
    """The indices of the training rows."""
    test: np.ndarray
    people: RowPeople
    test_files: list[Path]
    """Empty if the test rows are held out."""


def has_identifier_name(key: str, title: str = "") -> bool:
    return bool(_IDENTIFIER.fullmatch(key) or _CAMEL_CASE_IDENTIFIER.fullmatch(title))


def is_row_counter(key: str, values: np.ndarray) -> bool:
    """Whether a column counts the rows, or is named like a code and differs in each."""
    if len(values) < 20 or values[0] % 1 or (values[:20] % 1 != 0).any():
        return False
    if _IDENTIFIER_IF_UNIQUE.fullmatch(key):
        return len(np.unique(values)) == len(values)
    return bool(values[0] in (0, 1) and values[19] - values[0] < 40 and (np.diff(values) > 0).all())


def require_header(table: Table) -> None:
    """Column names are reported, so they must not be a person's record.

    The reader takes the row that holds `data.label` as the header, and a server chooses that.
    """
    titles = list(table.titles.values())
    text_columns = table.frame.select(pl.col(pl.String)).head(1000)
    repeated_count = sum((column == table.titles[column.name]).any() for column in text_columns)
    numeric_count = pl.Series(titles).cast(pl.Float64, strict=False).count()
    # One title among its own values is usual, as in a column `smoker`. So are numbered columns.
    is_record = repeated_count >= 2 or (
        repeated_count and numeric_count and not titles[0].isdigit()
    )
    if is_record or any(re.search(r"\S@\S+\.[a-z]{2}", title) for title in titles):
        raise DataError(
            f"{table.path}: the row that was taken as the header holds data ({titles[0]!r}, ...). "
            "Check that data.label names a column, and that the file has a header"
        )


def compute_moments(
    values: np.ndarray, indices: np.ndarray, rows: SplitRows, min_count: int
) -> Moments | None:
    """Return the moments of `values[indices]`, or None if they are those of too few people."""
    if rows.people.count(indices) < min_count:
        return None
    values = values.take(indices)
    mean = float(values.sum()) / len(values)  # On a short column, `mean` takes twice as long.
    values -= mean
    return Moments(len(values), mean, float(np.square(values, out=values).sum()) / len(values))


def _has_few_runs(values: np.ndarray, min_count: int) -> bool:
    """Whether `values` could be an attribute of fewer than `min_count` people in adjacent rows."""
    if len(values) > MAX_USUAL_ROWS_PER_PERSON * min_count:
        return False
    run_count = 1 + int(np.count_nonzero(values[1:] != values[:-1]))
    return run_count < min_count and len(values) <= MAX_USUAL_ROWS_PER_PERSON * run_count


def survey_numbers(
    rows: SplitRows, key: str, min_count: int, *, may_be_people: bool = False
) -> ColumnSurvey:
    values = rows.columns.get_numbers(key)
    is_missing = np.isnan(values)
    indices = rows.train[~is_missing[rows.train]] if is_missing.any() else rows.train
    is_withheld = may_be_people and _has_few_runs(values[~is_missing], min_count)
    moments = None if is_withheld else compute_moments(values, indices, rows, min_count)
    return ColumnSurvey("number", moments, has_missing_values=len(indices) < len(rows.train))


def survey_categories(
    rows: SplitRows, key: str, min_count: int, *, is_exempt: bool, may_be_people: bool = False
) -> ColumnSurvey:
    """Report the values that `min_count` people have, and that occur in a training row.

    Unless `is_exempt` or the people are known, a column of many rare values reports none: its
    frequent values may be the names of people with many rows. If the values `may_be_people`, and
    are as many or as infrequent as people usually are, or are spelled like full names, only their
    rounded number is reported.
    """
    if (
        not is_exempt
        and cells.count_distinct_values(rows.columns.tables[0].get_column(key))
        > 2 * _MAX_CATEGORY_COUNT
    ):
        return ColumnSurvey("word")
    spellings, codes = rows.columns.parse_categories(key)
    folded = np.array([spelling.casefold() for spelling in spellings], object)
    names, indices = np.unique(folded, return_inverse=True)
    codes = indices.take(codes)
    person_counts = count_people(codes, rows.people.ids, len(names))
    person_counts[[name in cells.MISSING_VALUES for name in names]] = 0
    is_common = person_counts >= min_count
    distinct_count = np.count_nonzero(person_counts)
    is_sparse = distinct_count > max(MAX_SMALL_CATEGORY_COUNT, len(rows.train) // 10)
    is_mostly_rare = (
        is_sparse and rows.people.ids is None and is_common.sum() < 0.75 * distinct_count
    )
    if not is_exempt and (is_mostly_rare or distinct_count > _MAX_CATEGORY_COUNT):
        return ColumnSurvey("word")
    is_like_people = distinct_count > MAX_SMALL_CATEGORY_COUNT or (
        distinct_count >= DEFAULT_MIN_COUNT
        and np.median(person_counts[person_counts > 0]) <= MAX_USUAL_ROWS_PER_PERSON
    )
    if may_be_people and not is_like_people:
        is_full_name = match_full_names(pl.Series(spellings, dtype=pl.String)).to_numpy()
        has_full_names = 2 * len(set(folded[is_full_name])) > distinct_count
        is_like_people = has_full_names or _has_few_runs(codes, min_count)
    if may_be_people and is_like_people and is_common.any() and not is_exempt:
        return ColumnSurvey("word", hashed_count=round_count(int(distinct_count)))
    is_common &= np.bincount(codes.take(rows.train), minlength=len(names)) > 0
    order = np.argsort(-person_counts, kind="stable")
    common = list(compress(names[order], is_common[order]))[:_MAX_CATEGORY_COUNT]
    categories = drop_contacts([name for name in common if len(name) <= _MAX_CATEGORY_LENGTH])
    return ColumnSurvey("word", categories=sorted(categories))
