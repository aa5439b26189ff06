"""Which columns of a table identify people, and which rows belong to one person.

There are two kinds of evidence. Values can have a personal format, such as e-mail addresses. And a
person's rows repeat that person's attributes, so a column that identifies people determines other
columns, such as an age. A clinic or a ward determines none, or only a coarser category. The label
is no evidence, because a useful feature determines it too.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from workloads.data.class_names import DEFAULT_MIN_COUNT, MAX_SMALL_CATEGORY_COUNT
from workloads.data.personal_values import ValueFormat, detect_format
from workloads.data.table import cells

_MIN_SAMPLE_ROW_COUNT = 5000
_MAX_FORMAT_ROW_COUNT = 200
# Comparing columns takes quadratic time, so of a wider table only both ends are compared.
_MAX_COMPARED_COLUMN_COUNT = 128
# Within one person an attribute varies by at most this fraction of its overall variation.
_MAX_VARIATION_RATIO = 0.03
# A dependency counts if independent columns would differ in this many of the compared row pairs.
_MIN_EXPECTED_DIFFERENCE_COUNT = 6
MAX_USUAL_ROWS_PER_PERSON = 50
# Many values that each fill this few adjacent rows are people, without further evidence.
_MAX_SHORT_RUN_LENGTH = 12
_MIN_LONG_CODE = 1e8
_UNIX_SECONDS = (6e8, 2.2e9)


@dataclass(frozen=True)
class DetectedPeople:
    formatted_columns: frozenset[str]
    """The columns whose values have a personal format."""
    key_columns: frozenset[str]
    """The columns whose values may each stand for a person, whatever their format."""
    column: str | None = None
    """The column that best identifies a person. Without one, each row is a person."""


class _Column:
    """A column's values in a sample of rows."""

    def __init__(self, values: pl.Series) -> None:
        self.name, self._values, self._is_numeric = values.name, values, values.dtype.is_numeric()
        maximum: Any = values.max() if self._is_numeric else None
        self._maximum = math.nan if maximum is None else float(maximum)

    @cached_property
    def _texts(self) -> pl.Series:
        texts = self._values.cast(pl.String).str.strip_chars()
        return texts.set(
            texts.str.to_lowercase().is_in(cells.MISSING_VALUES).fill_null(False), None
        )

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The values, with NaN for a missing one, or None for a text column."""
        values = self._values
        if not self._is_numeric:
            values = self._texts.str.replace(",", ".").cast(pl.Float64, strict=False)
            if values.count() <= 0.9 * self._texts.count() or cells.has_codes(self._texts):
                if cells.detect_kind(self._texts) != "number":
                    return None
                # With units or separators, the digits still tell equal values from others.
                values = self._texts.str.replace_all(r"\D", "").cast(pl.Float64, strict=False)
        numbers = values.cast(pl.Float64).to_numpy()
        return np.where(abs(numbers) <= cells.MAX_MAGNITUDE, numbers, np.nan)

    @cached_property
    def codes(self) -> np.ndarray:
        """The rank of each row's value among the distinct values, or -1 for a missing one."""
        if self.numbers is None:
            ranks = self._texts.str.to_lowercase().rank("dense")
            return ranks.fill_null(0).to_numpy().astype(np.int64) - 1
        return np.where(np.isnan(self.numbers), -1, np.unique(self.numbers, return_inverse=True)[1])

    @cached_property
    def value_counts(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0])

    @property
    def distinct_count(self) -> int:
        return len(self.value_counts)

    @property
    def has_values(self) -> bool:
        return abs(self._maximum) <= cells.MAX_MAGNITUDE or self.distinct_count > 0

    @property
    def has_many_values(self) -> bool:
        return self.distinct_count > MAX_SMALL_CATEGORY_COUNT

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether equal values are adjacent."""
        return int(np.count_nonzero(np.diff(self.codes))) < 1.1 * self.distinct_count

    @cached_property
    def is_ascending(self) -> bool:
        return int(np.count_nonzero(np.diff(self.codes) < 0)) <= self.distinct_count / 20

    @cached_property
    def is_integer(self) -> bool:
        return self.numbers is not None and not (self.numbers % 1 > 0).any()

    @cached_property
    def value_format(self) -> ValueFormat | None:
        if not self._is_numeric:
            texts = self._texts.drop_nulls()
            texts = texts.gather_every(len(texts) // _MAX_FORMAT_ROW_COUNT + 1)
            if value_format := detect_format(texts):
                return value_format
        elif self._maximum < _MIN_LONG_CODE:
            return None
        return "code" if self._has_long_codes() else None

    def _has_long_codes(self) -> bool:
        """Phone and record numbers have about one length. Large amounts vary, or are rounded."""
        if self.numbers is None or not self.is_integer:
            return False
        numbers = self.numbers[~np.isnan(self.numbers)]
        if not len(numbers) or not _MIN_LONG_CODE <= numbers.min() >= numbers.max() / 10:
            return False
        seconds = numbers / 1000 ** (int(math.log10(numbers.max())) // 3 - 3)
        is_time = _UNIX_SECONDS[0] < seconds.min() and seconds.max() < _UNIX_SECONDS[1]
        return not is_time and bool((numbers % 100).any())

    @cached_property
    def _mismatch_probability(self) -> float:
        """The probability that two random rows have different values."""
        return 1 - float(np.square(self.value_counts / self.value_counts.sum()).sum())

    def measure_variation(self, pairs: np.ndarray) -> tuple[float, float]:
        """Return how much the (2, N) row `pairs` differ, relative to random pairs.

        The first result counts unequal values. The second uses a numeric column's distances. Both
        are NaN if the pairs are too few to tell.
        """
        codes = self.codes.take(pairs)
        is_present = (codes[0] | codes[1]) >= 0
        expected_count = np.count_nonzero(is_present) * self._mismatch_probability
        if expected_count < _MIN_EXPECTED_DIFFERENCE_COUNT:
            return math.nan, math.nan
        ratio = np.count_nonzero((codes[0] != codes[1]) & is_present) / expected_count
        if self.numbers is None:
            return ratio, ratio
        # Ranks, because a few outliers would dominate the variance of the values.
        distances = np.square(codes[0] - codes[1])[is_present]
        return ratio, float(distances.mean() / self._random_rank_distance)

    @cached_property
    def _random_rank_distance(self) -> float:
        return 2 * float(self.codes[self.codes >= 0].var())


def _count_attributes(key: _Column, others: Sequence[_Column], file_indices: np.ndarray) -> int:
    """Return how many of `others` are constant, or nearly so, within each value of `key`."""
    # In random order within a value, because neighbours in a file are often alike.
    shuffled = np.random.default_rng(0).permutation(len(file_indices))
    rows = shuffled[np.argsort((file_indices * len(shuffled) + key.codes)[shuffled])]
    rows = rows[key.codes[rows] >= 0]
    pairs = np.stack([rows[:-1], rows[1:]])
    is_same = (np.diff(key.codes[rows]) == 0) & (np.diff(file_indices[rows]) == 0)
    within, between = (pairs.compress(mask, axis=1) for mask in (is_same, ~is_same))

    def is_attribute(other: _Column) -> bool:
        if key.distinct_count == 1:
            return other.distinct_count == 1
        mismatches, distance = other.measure_variation(within)
        # A row counter or a time is nearly constant in any block of rows.
        if (
            not (mismatches if other.is_ascending else min(mismatches, distance))
            <= _MAX_VARIATION_RATIO
        ):
            return False
        if key.numbers is None:
            # A coarser category may be a clinic's region, so it needs adjacent rows as well.
            is_coarser = other.numbers is None and 2 < other.distinct_count < key.distinct_count
            return not is_coarser or (key.has_many_values and key.is_contiguous)
        # A number such as an age determines an age group too, but adjacent ages share that.
        mismatches, distance = other.measure_variation(between)
        return distance > 0.3 or (key.is_contiguous and mismatches > 0.5)

    return sum(is_attribute(other) for other in others if other is not key)


def _has_few_people(
    key: _Column, attribute_count: int, other_count: int, rows_per_value: float
) -> bool:
    """Whether up to 20 values are people. Most such columns are categories, so this needs more."""
    is_personal = key.value_format in ("contact", "name", "code")
    has_few_rows = rows_per_value <= MAX_USUAL_ROWS_PER_PERSON
    is_mostly_attributes = attribute_count >= max(2, other_count / 2)
    if key.distinct_count == 1:  # A site's name and address are constant too.
        return is_personal + has_few_rows + is_mostly_attributes >= 2
    if key.distinct_count < DEFAULT_MIN_COUNT and not (is_personal or is_mostly_attributes):
        return False
    indications = (has_few_rows, key.is_contiguous, key.value_format == "capitalized")
    return 2 * is_personal + min(attribute_count, 2) + sum(indications) >= 3


def detect_people(
    frames: Sequence[pl.DataFrame],
    label: str,
    *,
    exempt_columns: Collection[str] = (),
    is_identifier: Callable[[str], bool] = lambda name: False,
) -> DetectedPeople:
    """Detect the people in the rows of `frames`, which are one site's files.

    Args:
        frames: Columns that some frame lacks, and columns of nested values, are skipped.
        label: The label's column. It can be personal, but is never the result's `column`.
        exempt_columns: Columns that the site has declared as categories or features.
        is_identifier: Whether a column is known to hold identifiers of some kind.
    """
    row_count = sum(map(len, frames))
    columns, file_indices = _sample_columns(frames)
    columns = [column for column in columns if column.has_values]
    candidates = [column for column in columns if column.name not in exempt_columns]
    formatted = frozenset(
        column.name
        for column in candidates
        if column.value_format in ("contact", "name", "code")
        or (column.value_format == "date" and column.has_many_values and column.name != label)
    )
    others = [column for column in columns if column.name != label]
    if len(others) > _MAX_COMPARED_COLUMN_COUNT:
        half = _MAX_COMPARED_COLUMN_COUNT // 2
        others = others[:half] + others[-half:]
    compared = {column.name for column in others} | formatted | {label}
    categories = [c for c in columns if c.name in exempt_columns and c.numbers is None]

    attribute_counts: dict[_Column, int] = {}
    key_names = set()
    for key in candidates:
        is_known = key.value_format is not None or is_identifier(key.name)
        if (
            key.name not in compared
            or key.value_format == "date"
            or 2 * key.value_counts.sum() < len(file_indices)
            or not (
                is_known or key.numbers is None or _may_number_people(key, categories, file_indices)
            )
        ):
            continue
        count = _count_attributes(key, others, file_indices)
        rows_per_value = row_count / key.distinct_count
        if not key.has_many_values:
            is_key = _has_few_people(key, count, len(others) - 1, rows_per_value)
        elif key.distinct_count == key.value_counts.sum():
            is_key = _has_direct_format(key)
        else:
            has_short_runs = key.is_contiguous and 2 <= rows_per_value <= _MAX_SHORT_RUN_LENGTH
            is_key = count > 0 or is_known or (has_short_runs and key.numbers is None)
        if is_key and key.name != label:
            attribute_counts[key] = count
        elif is_key and key.numbers is None and key.distinct_count >= DEFAULT_MIN_COUNT:
            key_names.add(label)
    keys = _select_keys(attribute_counts, is_identifier) if attribute_counts else []
    # A numeric key may be an attribute that differs for each person, unless it counts up.
    key_names |= {key.name for key in keys if key.numbers is None or key.is_ascending}
    return DetectedPeople(formatted, frozenset(key_names), keys[0].name if keys else None)


def _may_number_people(
    key: _Column, categories: Sequence[_Column], file_indices: np.ndarray
) -> bool:
    """An attribute of one of the declared `categories`, such as a clinic's beds, can't."""
    if not key.is_integer or not key.has_many_values:
        return False
    return not any(_count_attributes(category, [key], file_indices) for category in categories)


def _has_direct_format(column: _Column) -> bool:
    return column.value_format in ("contact", "name")


def _select_keys(
    attribute_counts: dict[_Column, int], is_identifier: Callable[[str], bool]
) -> list[_Column]:
    """Return the candidates that may be people, the one to count first."""
    keys = [key for key in attribute_counts if key.has_many_values] or list(attribute_counts)
    # Repeated names that determine nothing may be those of the staff.
    if direct := [
        key
        for key in keys
        if _has_direct_format(key)
        and (attribute_counts[key] or key.distinct_count > 0.9 * key.value_counts.sum())
    ]:
        best = max(direct, key=lambda key: key.distinct_count)
        aliases = [k for k in keys if k is not best and 2 * k.distinct_count > best.distinct_count]
        return [best, *(key for key in aliases if key.numbers is None)]
    coded = [k for k in keys if k.numbers is None or k.value_format or is_identifier(k.name)]
    if not coded:
        return [max(keys, key=lambda key: key.distinct_count)]
    # A visit has its patient's attributes too, so the coarsest key is the safe one.
    keys = [key for key in coded if attribute_counts[key]] or coded
    return sorted(keys, key=lambda key: key.distinct_count)


def _sample_columns(frames: Sequence[pl.DataFrame]) -> tuple[list[_Column], np.ndarray]:
    """Return the columns in a seeded sample of rows, and the index of each row's frame."""
    sizes = np.array(list(map(len, frames)))
    # With two rows for each person, a sample of this size holds about 200 pairs.
    fraction = max(_MIN_SAMPLE_ROW_COUNT, 20 * math.sqrt(sizes.sum())) / sizes.sum()
    rng = np.random.default_rng(0)
    samples = [
        frame[np.sort(rng.choice(len(frame), math.ceil(fraction * len(frame)), replace=False))]
        if fraction < 1
        else frame
        for frame in frames
    ]
    scalar_columns = [
        {name: column for name, column in sample.to_dict().items() if is_scalar_type(column.dtype)}
        for sample in samples
    ]
    columns = []
    for name in scalar_columns[0]:
        parts = [by_name[name] for by_name in scalar_columns if name in by_name]
        if len(parts) == len(samples):
            if any(part.dtype != parts[0].dtype for part in parts[1:]):
                parts = [part.cast(pl.String) for part in parts]
            columns.append(_Column(pl.concat(parts) if parts[1:] else parts[0]))
    return columns, np.repeat(np.arange(len(samples)), list(map(len, samples)))


def is_scalar_type(dtype: pl.DataType) -> bool:
    return not dtype.is_nested() and not isinstance(dtype, pl.Binary | pl.Duration | pl.Object)


def assign_person_ids(values: pl.Series) -> np.ndarray:
    """Return each row's person id. Each row without a value gets a separate id."""
    spellings = values.drop_nulls().unique()
    texts = cells.cast_to_text(spellings).str.strip_chars().str.normalize("NFC").str.to_lowercase()
    texts = texts.str.replace(r"^(\d+)\.0+$", "${1}")  # As a float column spells a whole number.
    ranks = texts.set(texts.is_in(cells.MISSING_VALUES), None).rank("dense").cast(pl.Int64)
    ids = values.replace_strict(spellings, ranks, default=None, return_dtype=pl.Int64)
    return ids.fill_null(pl.Series(len(ids) + 1 + np.arange(len(ids)))).to_numpy()
