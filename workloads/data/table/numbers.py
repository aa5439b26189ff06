"""A column's cells as numbers. A cell that can be read in two ways raises an error."""

import logging
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NoReturn

import numpy as np
import polars as pl

from workloads.data.agreement import format_list_setting, format_rows
from workloads.data.table import cells
from workloads.data.table.options import Decimal
from workloads.data.table.reading import Table
from workloads.source import AmbiguousDataError, DataError

log = logging.getLogger("fedcams")

Unit = Literal["", "%", "feet", "$", "€", "£", "¥", "₹"]
_UNIT = "[%$€£¥₹]"
_AMBIGUOUS_NUMBER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}%?$"
_SPACED_THOUSANDS = r"(^|[^\d.,])\d{1,3}([\s'\u2019]\d{2,3})*[\s'\u2019]\d{3}\b"
# Removing these signs would join two numbers, as in 5'13, 120 80 or 12€50.
_JOINED_NUMBERS = r"[\d.,][\s$€£¥₹]+\d|\d\s*['\u2019]"
_SUPERSCRIPT = r"\p{No}"
# Beside whole numbers, this many values with exactly three decimals indicate a thousands separator.
_MIN_GROUPED_VALUE_COUNT = 10
_MIN_GROUPED_VALUE = 1000
_MAX_EVIDENCE_ROW_COUNT, _MAX_EVIDENCE_COLUMN_COUNT = 200, 100


@dataclass(frozen=True)
class NumericColumn:
    values: np.ndarray
    """float64, with NaN for a missing value."""
    decimal: Decimal | None
    """None if no cell depends on the decimal mark."""
    unit: Unit | None
    """None if every value is zero or missing, and so fits any unit."""


def have_same_scale(first: Unit | None, second: Unit | None) -> bool:
    """An amount may lack its currency sign, but `45` beside `45%` could be 45 or 0.45."""
    if first is None or second is None or first == second:
        return True
    return "" in (first, second) and {"%", "feet"}.isdisjoint((first, second))


def describe_unit(unit: Unit | None) -> str:
    return f"numbers with {unit}" if unit else "plain numbers"


class NumberParser:
    def __init__(self, table: Table) -> None:
        self._table, self._options = table, table.options
        is_version_1 = table.options.is_version_1
        self._patterns = cells.VERSION_1_NUMBER_PATTERNS if is_version_1 else cells.NUMBER_PATTERNS

    def parse_column(self, key: str) -> NumericColumn:
        """Raise `DataError`, which names the cell, unless each cell has exactly one reading."""
        column = self._table.get_column(key)
        unit: Unit = ""
        if (dtype := column.dtype).is_numeric():
            decimal = self._table.float_decimal if dtype.is_float() else None
        else:
            text = cells.cast_to_text(column)
            decimal = self._options.decimal or self._infer_decimal(key, text)
            column, unit = self._parse_text(key, text, decimal or "point")
        column = column if isinstance(dtype, pl.Float64) else column.cast(pl.Float64)
        values: np.ndarray = column.to_numpy()
        bounds: Any = column.min() or 0, column.max() or 0  # Both are NaN only if all values are.
        magnitude = max(0, -bounds[0], bounds[1])
        if magnitude == np.inf:
            rows = self._table.rows[np.isinf(values)]
            log.warning(
                "%s: %r is infinite, which counts as missing, in %d row(s): %s",
                *(self._table.path, key, len(rows), format_rows(rows)),
            )
            values = np.where(np.isinf(values), np.nan, values)
            magnitude = np.fmax.reduce(abs(values), initial=0)
        if magnitude > cells.MAX_MAGNITUDE:
            cell = self._table.describe_cell(int(np.argmax(abs(values) > cells.MAX_MAGNITUDE)), key)
            raise DataError(f"{cell} is beyond the limit of {cells.MAX_MAGNITUDE:g}")
        return NumericColumn(values, decimal, unit if magnitude else None)

    def _parse_text(self, key: str, text: pl.Series, decimal: Decimal) -> tuple[pl.Series, Unit]:
        # Most cells are plain, and only the others are matched against the patterns.
        plain = text.str.replace(",", ".", literal=True) if decimal == "comma" else text
        values = plain.cast(pl.Float64, strict=False)
        is_formatted = values.is_null()
        if decimal == "comma":
            is_formatted |= text.str.contains(".", literal=True)
        indices = (is_formatted & text.is_not_null()).arg_true()
        if indices.is_empty():
            return values, ""
        formatted = text.gather(indices)
        stripped = cells.strip_formatting(formatted)
        digits = stripped.str.replace_all("[,%]" if decimal == "point" else "[.%]", "")
        parsed = digits.str.replace(",", ".").cast(pl.Float64, strict=False)
        is_valid = parsed.is_not_null() & stripped.str.contains(self._patterns[decimal])
        is_feet = formatted.str.contains(cells.FEET_AND_INCHES) & (not self._options.is_version_1)
        is_infinite = stripped.str.contains(cells.INFINITY).fill_null(False)
        parsed, is_valid = parsed.set(is_infinite, np.inf), is_valid | is_infinite
        if is_feet.any():
            parsed, is_valid = (
                _parse_inches(formatted).zip_with(is_feet, parsed),
                is_valid | is_feet,
            )
        if (is_invalid := stripped.is_not_null() & ~is_valid).any():
            cell = self._table.describe_cell(indices[is_invalid.arg_true()[0]], key)
            raise DataError(
                f"{cell} is not a number with a decimal {decimal}. Correct or empty it"
                + self._suggest_categorical(key)
            )
        values.scatter(indices, parsed.zip_with(~stripped.str.ends_with("%"), parsed / 100))
        if self._options.is_version_1:
            return values, ""
        normalized = formatted.str.normalize("NFKC")
        is_joined = normalized.str.replace(_SPACED_THOUSANDS, "${1}0").str.contains(_JOINED_NUMBERS)
        if (is_joined := (is_joined & ~is_feet) | formatted.str.contains(_SUPERSCRIPT)).any():
            self._refuse_cell(
                key,
                indices[is_joined.arg_true()[0]],
                "is not a single number. Convert the column to plain numbers of one unit"
                + self._suggest_categorical(key),
            )
        units = pl.repeat("", len(text), eager=True)
        units.scatter(indices, normalized.str.extract(_UNIT, 0).fill_null("").set(is_feet, "feet"))
        return values, self._find_unit(key, units, (values.fill_nan(0) != 0).arg_true())

    def _suggest_categorical(self, key: str) -> str:
        if self._options.option_template.startswith("data."):
            setting = format_list_setting("data.categorical", [*self._options.categorical, key])
            return f" or, if the column holds categories, set {setting}"
        return ""

    def _find_unit(self, key: str, units: pl.Series, indices: pl.Series) -> Unit:
        """Return the one unit of the cells at `indices`."""
        first_indices = indices.gather(units.gather(indices).arg_unique())
        unit: Unit | None = None
        for index in first_indices:
            if not have_same_scale(unit, units[index]):
                self._refuse_cell(
                    key,
                    index,
                    f"is in a column of {describe_unit(unit)}. Use one unit in all of its cells",
                )
            unit = unit or units[index]
        return unit or ""

    def _infer_decimal(self, key: str, text: pl.Series) -> Decimal | None:
        expected = self._options.get_expected_decimal(self._table.separator)
        detected = self._detect_decimal(cells.strip_formatting(cells.sample_cells(text)))
        magnitude = self._options.training_magnitudes.get(key)
        is_training = expected is None and magnitude is None
        if detected and (is_training or detected == expected):
            return detected
        indices = text.str.contains("[.,\uff0c\uff0e]").arg_true()
        marked = cells.strip_formatting(text.gather(indices))
        detected = detected or self._detect_decimal(marked)
        is_ambiguous = marked.str.contains(_AMBIGUOUS_NUMBER)
        if is_training and self._options.is_version_1 and not (detected or is_ambiguous.any()):
            return self._table_decimal
        if not is_ambiguous.any() or (detected and is_training):
            return detected
        if expected is None and magnitude is not None:
            decimal = self._match_magnitude(detected, marked.filter(is_ambiguous), magnitude)
        elif expected is None:
            decimal = self._infer_from_other_columns(text, marked.filter(is_ambiguous))
        else:  # Other cells can refute the run's mark, but must not change this cell's value.
            decimal = expected if (detected or self._table_decimal) in (None, expected) else None
        if decimal is None:
            self._refuse_cell(
                key,
                indices[is_ambiguous.arg_true()[0]],
                "may have three decimals or a thousands separator: set "
                + self._options.format_option("decimal", "point", "comma"),
            )
        return decimal

    def _match_magnitude(
        self, detected: Decimal | None, ambiguous: pl.Series, magnitude: float
    ) -> Decimal | None:
        """Return the file's mark if it gives the `ambiguous` cells the run's `magnitude`.

        So `9.500` has one possible value for each run and column, whatever the other rows hold.
        """
        table, options = self._table, self._options
        has_comma = ambiguous.str.contains(",")
        if has_comma.n_unique() > 1:
            return None
        is_fraction = magnitude < _MIN_GROUPED_VALUE
        required: Decimal = "comma" if has_comma[0] == is_fraction else "point"
        if file_decimal := detected or self._table_decimal:
            return required if file_decimal == required else None
        candidates = {options.run_decimal}
        if table.frame.width == 1:  # The file shows no separator.
            candidates.update(options.training_decimals.values())
        point_separators = (",", "\t", "|") if options.is_version_1 else (",",)
        if not has_comma[0] and table.separator in point_separators:
            candidates.add("point")
        return required if required in candidates else None

    def _infer_from_other_columns(self, text: pl.Series, ambiguous: pl.Series) -> Decimal | None:
        """Return the mark of a column in which every cell with a point or comma is `ambiguous`."""
        literal: Decimal = "comma" if ambiguous.str.contains(",").any() else "point"
        decimal, separator = self._table_decimal, self._table.separator
        if self._options.is_version_1:
            return decimal or ("point" if literal == "point" and separator != ";" else None)
        if decimal not in (None, literal):
            return decimal
        # Decimals would be written as 850.000, or else some of them would have fewer digits.
        is_whole = cells.strip_formatting(text.unique()).str.contains(r"^[-+]?[1-9]\d*%?$")
        if decimal is None:
            is_standard = separator == "," and literal == "point" and not is_whole.any()
            return "point" if is_standard else None
        is_grouped = is_whole.any() and ambiguous.n_unique() >= _MIN_GROUPED_VALUE_COUNT
        return None if is_grouped else decimal

    @cached_property
    def _table_decimal(self) -> Decimal | None:
        """The mark on which the table's first columns agree."""
        table, votes = self._table, Counter[Decimal | None]()
        for column in table.frame[:_MAX_EVIDENCE_ROW_COUNT, :_MAX_EVIDENCE_COLUMN_COUNT]:
            if column.dtype == pl.String:
                votes[self._detect_decimal(cells.strip_formatting(column))] += 1
            elif column.dtype.is_float() and (column % 1 != 0).any():
                votes[table.float_decimal] += 1
        del votes[None]
        if len(votes) == 1 or (votes and self._options.is_version_1):
            return "point" if votes["point"] >= votes["comma"] else "comma"
        return None

    def _detect_decimal(self, stripped: pl.Series) -> Decimal | None:
        """Return the decimal mark of most of the cells that can be read in only one way."""
        point, comma = (stripped.str.contains(self._patterns[m]) for m in ("point", "comma"))
        point_count, comma_count = (point & ~comma).sum(), (comma & ~point).sum()
        if point_count == comma_count == 0:
            return None
        return "point" if point_count >= comma_count else "comma"

    def _refuse_cell(self, key: str, index: int, predicate: str) -> NoReturn:
        raise AmbiguousDataError(
            f"{self._table.describe_cell(index, key)} {predicate}",
            f"a cell of its column {key!r} {predicate}",
        )


def _parse_inches(text: pl.Series) -> pl.Series:
    feet, inches, decimals = (text.str.extract(cells.FEET_AND_INCHES, n) for n in (1, 2, 3))
    inches = inches.fill_null("0") + "." + decimals.fill_null("0")
    return 12 * feet.cast(pl.Float64) + inches.cast(pl.Float64)
