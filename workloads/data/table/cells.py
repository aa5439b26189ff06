"""Whether a column holds numbers or text, and its cells as categories."""

import math
import re
from collections.abc import Collection
from typing import Any, Literal

import numpy as np
import polars as pl

from workloads.data.agreement import format_list_setting, normalize_name
from workloads.source import DataError

MAX_MAGNITUDE = 1e30
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?")
_MISSING_NUMBERS = (*MISSING_VALUES, "none", "-", "--", ".", "\u2013", "\u2014")
_SAMPLE_SIZE = 1000
_MARKS = (("point", r"\.", ","), ("comma", ",", r"\."))
NUMBER_PATTERNS = {
    name: rf"^[-+]?([1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}({mark}\d*)?"
    rf"|\d*({mark}\d*)?(e[-+]?\d+)?)%?$"
    for name, mark, group in _MARKS
}
VERSION_1_NUMBER_PATTERNS = {
    name: rf"^[-+]?([1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}|\d*)({mark}\d*)?(e[-+]?\d+)?%?$"
    for name, mark, group in _MARKS
}
"""They allow a thousands separator before an exponent."""
INFINITY = r"^[-+]?(inf|infinity|∞)$"
_CODE = r"^\s*[A-Za-z]{1,2}-?\d[\w.]*\s*$"
_MIN_CODE_COUNT = 5
FEET_AND_INCHES = (
    r"^\s*([0-9]{1,2})\s*['\u2019\u2032]\s*"
    r"""(?:(1[01]|0?[0-9])(?:[.,]([0-9]+))?\s*(?:["\u201d\u2033]|''|\u2019\u2019)?)?\s*$"""
)


def strip_formatting(text: pl.Series) -> pl.Series:
    """Remove spaces, apostrophes and currency signs, unify the minus, and null missing values."""
    stripped = (
        text.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"[\s'\u2019$€£¥₹]", "")
    )
    stripped = stripped.str.replace(r"^\((.*)\)$|^\u2212(.*)$|^(.*\d)-$", "-${1}${2}${3}")
    return stripped.set(stripped.is_in(_MISSING_NUMBERS).fill_null(False), None)


def sample_cells(column: pl.Series) -> pl.Series:
    present = column.drop_nulls()
    return present.gather_every(len(present) // _SAMPLE_SIZE | 1)


def detect_kind(column: pl.Series) -> Literal["number", "word", "empty"]:
    """If most cells are numbers, the others are errors. `word` is the survey's name for text."""
    if column.dtype.is_numeric():
        maximum: Any = column.max()  # It is NaN only if all values are.
        return "empty" if maximum is None or math.isnan(maximum) else "number"
    text = sample_cells(cast_to_text(column))
    if not (cells := strip_formatting(text)).count():
        cells = strip_formatting(text := cast_to_text(column).unique())
    if not cells.count():
        return "empty"
    is_number = cells.str.contains("|".join(NUMBER_PATTERNS.values()))
    is_number |= text.str.contains(FEET_AND_INCHES)
    is_number |= cells.str.contains(INFINITY)
    return "number" if 2 * is_number.sum() > cells.count() and not has_codes(column) else "word"


def has_codes(column: pl.Series) -> bool:
    """Whether cells such as `V57` are too frequent for typos, so that `250` is a code too."""
    return column.dtype == pl.String and column.str.contains(_CODE).sum() >= _MIN_CODE_COUNT


def cast_to_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
        raise DataError(
            f"the column {column.name!r} holds {column.dtype}, not numbers or text: "
            f"leave it out with {format_list_setting('data.ignore', [column.name])}"
        )
    return column.cast(pl.String)


def encode_categories(column: pl.Series) -> tuple[list[str], np.ndarray]:
    """Return the normalized values, which may repeat, and each cell's index among them."""
    text = cast_to_text(column).fill_null("")
    # The first rows usually hold all values, and then one pass over the column is enough.
    values = text.head(10 * _SAMPLE_SIZE).unique().sort()
    if (encoded := text.cast(pl.Enum(values), strict=False)).null_count():
        encoded = text.cast(pl.Enum(values := text.unique().sort()))
    codes = encoded.to_physical().to_numpy()
    # A spreadsheet or a float column turns the category 2 into 2.0.
    return [re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalize_name(value)) for value in values], codes


def match_values(column: pl.Series, values: Collection[str]) -> np.ndarray:
    """Return which cells are empty or, apart from letter case and spaces, one of `values`."""
    text = cast_to_text(column)
    spellings = text.unique().drop_nulls()
    matches = spellings.filter(spellings.str.strip_chars().str.to_lowercase().is_in(list(values)))
    if matches.is_empty() and not text.null_count():
        return np.zeros(len(text), bool)
    return text.is_in(matches.to_list()).fill_null(True).to_numpy()


def count_distinct_values(column: pl.Series) -> int:
    """Return the number of distinct values in the first rows."""
    return column.head(10 * _SAMPLE_SIZE).n_unique()
