"""A CSV file, Parquet file or workbook as named columns, without its empty rows and its footer."""

import csv
import logging
import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from workloads.data.agreement import format_list, format_rows, normalize_name
from workloads.data.table import cells
from workloads.data.table.csv_file import CsvFile, normalize_column_name
from workloads.data.table.options import Decimal, ReadOptions
from workloads.data.table.workbook import read_sheet
from workloads.source import DataError

__all__ = ["SUFFIXES", "WORKBOOK_SUFFIXES", "Table", "normalize_column_name", "read_table"]

log = logging.getLogger("fedcams")

SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TOTAL = re.compile(r"(grand )?total:?|sum:?", re.I)
_MAX_FOOTER_ROW_COUNT = 20
# With this many positive addends, no record equals their sum by chance.
_MIN_UNNAMED_ADDEND_COUNT = 10
_MAX_HEADER_BYTES = 1 << 22
_TEXT_LINE = re.compile(rb"[^\x00-\x08\x0a-\x1f]*[\r\n]")


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    frame: pl.DataFrame
    """Its columns are named by `normalize_column_name`."""
    titles: dict[str, str]
    """Each column's name as the file spells it."""
    rows: np.ndarray
    """Each row's number, as a spreadsheet shows it."""
    options: ReadOptions
    separator: str | None = None
    """None unless the file is CSV."""
    float_decimal: Decimal = "point"
    """The mark with which the file spells the float columns of `frame`."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _columns(self) -> dict[str, pl.Series]:
        return self.frame.to_dict()

    def get_column(self, key: str) -> pl.Series:
        if key not in self.titles:
            raise DataError(
                f"{self.path} has no column {key!r}. It has {format_list(self.titles.values(), 30)}"
            )
        return self._columns[key]

    def describe_cell(self, index: int, key: str) -> str:
        value = str(self.frame[index, key])[:60]
        return f"{self.path}, row {self.rows[index]}, column {self.titles[key]!r}: {value!r}"

    def drop_rows(self, mask: np.ndarray, reason: str | None = None) -> "Table":
        if not mask.any():
            return self
        if reason:
            rows = format_rows(self.rows[mask])
            log.warning("%s: left out %d row(s) %s: %s", self.path, mask.sum(), reason, rows)
        return replace(self, frame=self.frame.filter(~mask), rows=self.rows[~mask])


def read_table(
    path: Path, header_keys: Collection[str], text_keys: Collection[str], options: ReadOptions
) -> Table:
    """The header is the row with most of `header_keys`. Columns `text_keys` keep their spelling."""
    try:
        with path.open("rb") as file:
            first_line = file.readline(_MAX_HEADER_BYTES)
        magic = first_line[:4]
        if magic == b"PAR1" and not _TEXT_LINE.match(first_line):
            frame = pl.read_parquet(path, glob=False)
            table = _create_table(path, frame, frame.columns, 1, options)
        elif magic in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
            table = _create_table(path, *read_sheet(path, header_keys, options), options)
            table = _drop_non_data_rows(table)
        elif magic[:2] == b"\x1f\x8b":
            raise DataError(f"{path} is a gzip archive: unpack it")
        else:
            table = _read_csv(path, header_keys, text_keys, options)
    except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
        raise DataError(f"{path} can't be read: {error}") from error
    if not len(table):
        raise DataError(f"{path} has no rows below its header")
    return table


def _read_csv(
    path: Path, header_keys: Collection[str], text_keys: Collection[str], options: ReadOptions
) -> Table:
    file = CsvFile(path, header_keys, options)
    frame = file.read_frame(set(text_keys).__contains__)
    table = _create_table(path, frame, file.header, file.first_row, options)
    table = replace(table, separator=file.separator, float_decimal=file.float_decimal)
    table = _drop_non_data_rows(table)
    if len(table) and table.frame.width:
        file.warn_of_short_rows(table.frame.to_series(-1), table.rows)
    return table


def _create_table(
    path: Path, frame: pl.DataFrame, header: list[str], first_row: int, options: ReadOptions
) -> Table:
    """A column without a name is left out: it is a saved index, or a margin."""
    keys = list(map(normalize_column_name, header))
    if duplicates := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise DataError(f"{path} has several columns named {format_list(duplicates)}: rename them")
    rows = np.arange(first_row, first_row + len(frame))
    if "" in keys:
        frame = frame[:, [index for index, key in enumerate(keys) if key]]
    frame.columns = list(filter(None, keys))
    titles = {key: normalize_name(title) for key, title in zip(keys, header, strict=True) if key}
    return Table(path, frame, titles, rows, options)


def _drop_non_data_rows(table: Table) -> Table:
    """Drop empty rows, repeated headers and the footer."""
    frame = table.frame
    if not len(table) or not frame.width:
        return table
    complete_columns = (column for column in frame if not column.null_count())
    if len(list(islice(complete_columns, 2))) < min(2, frame.width):
        is_empty = [
            column.fill_null("").str.strip_chars() == ""
            if column.dtype == pl.String
            else column.is_null()
            for column in frame
        ]
        table = table.drop_rows(np.logical_and.reduce([column.to_numpy() for column in is_empty]))
    if table.options.has_header and all(column.dtype == pl.String for column in frame):
        is_header = pl.all_horizontal(pl.col(k) == title for k, title in table.titles.items())
        mask = table.frame.select(is_header.fill_null(False)).to_series()
        table = table.drop_rows(mask.to_numpy())
    return _drop_footer(table)


def _drop_footer(table: Table) -> Table:
    is_footer = np.zeros(len(table), bool)
    for index in reversed(range(len(table))[-_MAX_FOOTER_ROW_COUNT:]):
        if not _is_footer_row(table, index):
            break
        is_footer[index] = True
    if is_footer.all():
        return table
    return table.drop_rows(is_footer, "that hold a total or a note")


def _is_footer_row(table: Table, index: int) -> bool:
    """Whether the row is a total or a note, and doesn't merely start with such a value."""
    frame, options = table.frame, table.options
    filled = {key: cell for key, cell in frame.row(index, named=True).items() if cell is not None}
    key, first_cell = next(iter(filled.items()), ("", ""))
    text = str(first_cell).strip()
    is_total = bool(_TOTAL.fullmatch(text))
    is_note = len(filled) == 1 and frame.width > 2 and isinstance(frame[index, 0], str)
    if options.is_version_1:
        return is_total or is_note
    if _holds_sums(frame, index, is_named_total=is_total):
        return True
    if not (is_total or is_note):
        return False
    return not (
        normalize_name(text).casefold() in options.known_categories.get(key, ())
        or cells.detect_kind(pl.Series([text])) == "number"
        or (frame[key].head(index).str.strip_chars().str.to_lowercase() == text.lower()).any()
    )


def _holds_sums(frame: pl.DataFrame, index: int, *, is_named_total: bool) -> bool:
    """A row that is named a total may also hold means. Any other must hold only sums."""
    has_sum = False
    for column in frame:
        if (total := _cast_to_float(column[index : index + 1])[0]) is None:
            continue
        addends = _cast_to_float(column.head(index)).drop_nulls().to_numpy()
        addend_count = int(np.count_nonzero(addends))
        is_sum = math.isclose(addends.sum(), total, rel_tol=1e-4)
        if is_named_total:
            # In a sparse column, a single earlier value can equal this one by chance.
            has_sum |= bool(is_sum and addend_count > 2 and abs(addends).max() < abs(total))
        elif not is_sum:
            return False
        elif addend_count >= _MIN_UNNAMED_ADDEND_COUNT:
            has_sum |= bool(addends.min() >= 0 and addends.max() < total)
    return has_sum


def _cast_to_float(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        column = column.str.strip_chars().str.replace(",", ".", literal=True)
    return column.cast(pl.Float64, strict=False)
