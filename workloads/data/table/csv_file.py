"""A CSV file's header and cells, whatever its separator, and wherever its header is."""

import csv
import itertools
import logging
import mmap
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from workloads.data.agreement import format_rows, normalize_name
from workloads.data.table.csv_syntax import (
    Content,
    RecordSizes,
    UnclosedQuoteError,
    measure_records,
    normalize_quotes,
)
from workloads.data.table.options import Decimal, ReadOptions
from workloads.source import AmbiguousDataError, DataError

log = logging.getLogger("fedcams")

MAX_COLUMNS = 50_000
MAX_HEADER_INDEX = 50
_SEPARATORS = ",;\t|"
_HEAD_LINES, _HEAD_CHARACTERS = 200, 1 << 22
_COMMON_MISSING_VALUES = {"NA", "N/A", "null", "NULL", "?"}
_WORD_SEPARATORS = re.compile(r"[\s_-]+")
_DECIMAL_COMMA = re.compile(r"^-?\d+,(\d\d?|\d{4,})$", re.M)
_PLAIN_NUMBER = re.compile(r"(-?\d+[.,]?\d*([eE][-+]?\d+)?)?", re.ASCII)
_PLAIN_COLUMN = re.compile(r"(?:-?\d++[.,]?\d*+\0|\0)*+", re.ASCII)
_INTEGER = re.compile(r"(-?\d{1,18})?", re.ASCII)
_INTEGER_OR_GROUPED = re.compile(r"(-?\d+|-?[1-9]\d{0,2}[.,]\d{3})?", re.ASCII)

_ColumnTypes = dict[str, tuple[type[pl.DataType], str]]


def normalize_column_name(name: str) -> str:
    """`Body Mass`, `body_mass` and `BODY-MASS ` are one column."""
    return _WORD_SEPARATORS.sub("_", normalize_name(name).casefold())


def read_lines(path: Path, options: ReadOptions) -> Iterator[str]:
    encoding = options.encoding
    try:
        with path.open(
            encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline=""
        ) as file:
            yield from iter(lambda: file.readline(_HEAD_CHARACTERS), "")
    except UnicodeError as error:
        examples = [name for name in ("utf-8", "cp1252", "utf-16") if name != encoding]
        raise DataError(
            f"{path} is not {encoding} text. Name its encoding, as in "
            + options.format_option("encoding", *examples)
        ) from error
    except LookupError as error:
        raise DataError(f"{options.format_option('encoding', encoding)} is unknown") from error


def find_header(
    records: list[list[str]], header_keys: set[str]
) -> tuple[tuple[int, ...], int] | None:
    """Return the rank and index of the record with most `header_keys`, or else of the widest."""
    filled_counts = [len(record) - record.count("") for record in records]
    min_width = max(1, max(filled_counts, default=0) / 2)
    matches = []
    for index, record in enumerate(records[:MAX_HEADER_INDEX]):
        key_count = len(header_keys.intersection(map(normalize_column_name, record)))
        is_wide = filled_counts[index] > min_width
        width = len(record) * (not key_count and is_wide)
        if filled_counts[index]:
            matches.append(((key_count > 0, is_wide, key_count, width, -index), index))
        if is_wide and key_count == len(header_keys) > 0:  # No later record can rank higher.
            break
    return max(matches, default=None)


def number_columns(count: int) -> list[str]:
    """Return the header of a table that has none."""
    return [str(number) for number in range(1, count + 1)]


class CsvFile:
    def __init__(self, path: Path, header_keys: Collection[str], options: ReadOptions) -> None:
        """The header is the row that has most of `header_keys`."""
        self._path, self._options = path, options
        self._quoting = options.quoting is not False
        self._head, size = [], 0
        for line in itertools.islice(read_lines(path, options), _HEAD_LINES):
            self._head.append(line)
            if (size := size + len(line)) > _HEAD_CHARACTERS:
                break
        self.separator, index, records = self._find_header(
            header_keys if options.has_header else ()
        )
        self._has_line_feeds = self._head[index].endswith("\n")
        self.header = records[index] if options.has_header else number_columns(len(records[index]))
        self._header_index = index if options.has_header else -1
        self._sample = records[self._header_index + 1 :]
        if len(self.header) > MAX_COLUMNS:
            raise DataError(f"{path} has more than {MAX_COLUMNS:,} columns")
        self.first_row = self._header_index + 2
        """The number of the row below the header, as a spreadsheet shows it."""
        self.float_decimal: Decimal = "point"
        """The decimal mark of the float columns that `read_frame` returns."""
        self._names = self.header

    def _parse_records(self, lines: Iterable[str], separator: str) -> Iterator[list[str]]:
        csv.field_size_limit(1 << 30)  # Its default refuses a long text, and a wide table's line.
        return csv.reader(
            lines,
            delimiter=separator,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if self._quoting else csv.QUOTE_NONE,
        )

    def _find_header(self, header_keys: Collection[str]) -> tuple[str, int, list[list[str]]]:
        """Return the separator, the header's index, and the records of the first lines."""
        candidates = []
        for separator in _SEPARATORS:
            records = list(self._parse_records(self._head, separator))
            if match := find_header(records, set(header_keys)):
                candidates.append((match[0], separator, match[1], records))
                if match[0] == (True, True, len(set(header_keys)), 0, 0):  # The highest rank.
                    break
        if not candidates:
            raise DataError(f"{self._path} is empty")
        return max(candidates, key=lambda candidate: candidate[0])[1:]

    def read_frame(self, is_text: Callable[[str], bool]) -> pl.DataFrame:
        """Return the cells below the header. `is_text(key)` keeps a column's spelling."""
        options = self._options
        has_padded_quotes = re.search(f'{re.escape(self.separator)} +"', "".join(self._head))
        self._content = self._load_content(is_irregular=bool(has_padded_quotes))
        if self._quoting and not options.is_version_1:
            self._normalize_quotes()
        typed_columns = self._choose_types(is_text)
        if not options.is_version_1 or (self._has_line_feeds and not has_padded_quotes):
            for types in (typed_columns, {}) if typed_columns else ({},):
                with suppress(pl.exceptions.PolarsError):
                    return self._parse_with_polars(types)
        if options.is_version_1:
            rows = list(self._iterate_rows())
            frame = pl.DataFrame(rows, dict.fromkeys(self._names, pl.String), orient="row")
            return frame.select(pl.all().replace("", None))
        deque(self._iterate_rows(), maxlen=0)  # It raises unless all surplus cells are empty.
        return self._parse_with_polars({}, truncate=True)

    def _load_content(self, *, is_irregular: bool) -> Content:
        """Return UTF-8 whose first line holds distinct column names."""
        header, has_line_feeds = self.header, self._has_line_feeds
        if (
            self._options.encoding == "utf-8"
            and not (is_irregular or self._header_index)
            and has_line_feeds
            and not self._head[0].startswith("x^")  # Polars takes these bytes for zlib.
            and all(header[1:])
            and len(set(header)) == len(header)
            and not re.search('["\n]', "".join(header))
        ):
            with self._path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        lines = read_lines(self._path, self._options)
        records = self._parse_records(lines, self.separator)
        deque(itertools.islice(records, self._header_index + 1), maxlen=0)
        self._names = list(map(str, range(len(header))))
        text = f"{self.separator.join(self._names)}\n{''.join(lines)}"
        return (text if has_line_feeds else re.sub("\r\n?", "\n", text)).encode()

    def _normalize_quotes(self) -> None:
        option = self._options.format_option("quoting", "false")
        try:
            self._content = normalize_quotes(self._content, self.separator)
        except UnclosedQuoteError as error:
            raise self._create_error(
                self.first_row + error.record_index - 1,
                "opens a quote and doesn't close it at the end of a cell. Write a quote in a "
                f'quoted cell as "" or, if quotes are ordinary characters, set {option}',
            ) from None
        width = len(self.header)
        if self._options.quoting or width == 1 or self._content.find(b'"') < 0:
            return
        # A text that starts with a quote absorbs the rows up to one that ends with a quote.
        sizes = self._record_sizes
        indices = np.flatnonzero(sizes.quoted_line_break_counts)
        line_counts = sizes.quoted_line_break_counts[indices]
        separator_counts = sizes.quoted_separator_counts[indices]
        predicate = "has a quoted cell that seems to contain the following rows"
        if self.separator == "\t" and len(indices := indices[separator_counts >= width - 1]):
            raise self._create_error(
                self.first_row + indices[0],
                f"{predicate}. If quotes are ordinary characters, set {option}, and otherwise "
                + self._options.format_option("quoting", "true"),
            )
        # Other separators are usual in a text, and files with them are usually quoted correctly.
        if len(indices) and (separator_counts == line_counts * (width - 1)).all():
            log.warning(
                "%s, row %d %s. If quotes are ordinary characters, set %s",
                *(self._path, self.first_row + indices[0], predicate, option),
            )

    def _create_error(self, row: int, predicate: str) -> AmbiguousDataError:
        return AmbiguousDataError(f"{self._path}, row {row} {predicate}", f"a row {predicate}")

    @cached_property
    def _record_sizes(self) -> RecordSizes:
        return measure_records(self._content, self.separator, quoting=self._quoting)

    def _choose_types(self, is_text: Callable[[str], bool]) -> _ColumnTypes:
        """Return the type and the missing value of each column that Polars may parse itself.

        That is fastest, and safe if it can't take a thousands separator for the decimal mark.
        """
        options, separator = self._options, self.separator
        sample = "\n".join(map("\n".join, self._sample))
        if separator != "," and _DECIMAL_COMMA.search(sample) and self._content.find(b".") < 0:
            self.float_decimal = "comma"
        elif separator == ";" or ("," in sample and re.search(r"\d,\d", sample)):
            return {}
        is_expected = options.get_expected_decimal(separator) in (None, self.float_decimal)
        types: _ColumnTypes = {}
        columns = itertools.zip_longest(self._names, self.header, *self._sample, fillvalue="")
        for name, title, *column in columns:
            tokens = set[str]()
            if not _PLAIN_COLUMN.fullmatch("\0".join(column) + "\0"):  # One match is faster.
                tokens = {cell for cell in column if not _PLAIN_NUMBER.fullmatch(cell)}
            if (
                not title
                or not tokens <= _COMMON_MISSING_VALUES
                or is_text(normalize_column_name(title))
            ):
                continue
            numbers = set(column) - tokens if tokens else column
            missing_value = min(tokens, default="NA")
            shows_mark = not all(map(_INTEGER_OR_GROUPED.fullmatch, numbers))
            if is_expected and (shows_mark or options.is_version_1):
                types[name] = pl.Float64, missing_value
            elif any(numbers) and all(map(_INTEGER.fullmatch, numbers)):
                types[name] = pl.Int64, missing_value
        return types

    def _parse_with_polars(self, types: _ColumnTypes, *, truncate: bool = False) -> pl.DataFrame:
        return pl.read_csv(
            self._content if isinstance(self._content, bytes) else self._path,
            separator=self.separator,
            quote_char='"' if self._quoting else None,
            infer_schema=False,
            schema_overrides={name: dtype for name, (dtype, _) in types.items()},
            null_values={name: value for name, (_, value) in types.items()} or None,
            decimal_comma=self.float_decimal == "comma",
            truncate_ragged_lines=truncate,
            glob=False,
        )

    def _iterate_rows(self) -> Iterator[list[str]]:
        """Python's reader is slow, but gives the row number of an error."""
        width, path = len(self.header), self._path
        lines = itertools.chain(read_lines(path, self._options), ["\n"])
        records = self._parse_records(lines, self.separator)
        row, record = 0, list[str]()
        for row, record in enumerate(
            itertools.islice(records, self._header_index + 1, None), self.first_row
        ):
            if any(record[width:]):
                raise DataError(
                    f"{path}, row {row} has {len(record)} cells, and the header has {width}: "
                    f"put quotes around a value that holds {self.separator!r}"
                )
            yield record[:width] + [""] * (width - len(record))
        if any(record):  # The empty line that was added above is inside a cell.
            raise DataError(f"{path}, row {row} opens a quote and doesn't close it")

    def warn_of_short_rows(self, last_column: pl.Series, rows: np.ndarray) -> None:
        """Polars pads a short row, so a cell that it lacks in the middle shifts the others.

        `last_column` is the last named column of the data rows, whose numbers are `rows`.
        """
        if self._options.is_version_1 or not last_column.null_count():
            return
        width = max(
            index for index, title in enumerate(self.header, 1) if normalize_column_name(title)
        )
        short_rows = np.flatnonzero(self._record_sizes.cell_counts < width) + self.first_row
        if len(short_rows := short_rows[np.isin(short_rows, rows)]):
            log.warning(
                "%s: %d row(s) have fewer cells than the header, and their last columns count "
                "as missing: %s",
                *(self._path, len(short_rows), format_rows(short_rows)),
            )
