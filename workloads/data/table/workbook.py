"""One sheet of an Excel or OpenDocument workbook, as typed columns."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import polars as pl
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from workloads.data.agreement import format_list
from workloads.data.table.csv_file import MAX_HEADER_INDEX, find_header, number_columns
from workloads.data.table.options import ReadOptions
from workloads.source import DataError

_MAX_EXACT_INTEGER = 2**53


def read_sheet(
    path: Path, header_keys: Collection[str], options: ReadOptions
) -> tuple[pl.DataFrame, list[str], int]:
    """Return the cells below the header, the header, and the number of the row below it.

    A formula gives its stored result. An error value, such as `#DIV/0!`, is missing.
    """
    try:
        with CalamineWorkbook.from_object(path) as workbook:
            rows = _select_sheet(path, workbook, options).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise DataError(
            f"{path} can't be read as a workbook ({error}). Unpack an archive, and remove a "
            "password"
        ) from error
    head = [[_format_cell(cell) for cell in row] for row in rows[:MAX_HEADER_INDEX]]
    if (match := find_header(head, set(header_keys))) is None:
        raise DataError(f"{path} has no header in its first {MAX_HEADER_INDEX} rows")
    index = match[1] if options.has_header else -1
    header = head[index] if options.has_header else number_columns(len(head[0]))
    columns = zip(*rows[index + 1 :], strict=True) if rows[index + 1 :] else [()] * len(header)
    series = [_create_series(cells, options).alias(str(i)) for i, cells in enumerate(columns)]
    return pl.DataFrame(series), header, index + 2


def _select_sheet(path: Path, workbook: CalamineWorkbook, options: ReadOptions) -> Any:
    if options.sheet_name in workbook.sheet_names:
        return workbook.get_sheet_by_name(str(options.sheet_name), load_merged_cells=False)
    sheets = [
        sheet
        for metadata in workbook.sheets_metadata
        if (metadata.typ, metadata.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        and (sheet := workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)).height
    ]
    # A sheet of one row or one column holds notes, if another holds more.
    sheets = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1] or sheets
    if not sheets:
        raise DataError(f"{path} is empty")
    if len(sheets) > 1 or options.sheet_name is not None:
        raise DataError(
            f"{path} has the sheets {format_list(sheet.name for sheet in sheets)}: choose one "
            f"with {options.format_option('sheet_name', 'NAME')}"
        )
    return sheets[0]


def _is_number(cell: object) -> bool:
    return type(cell) in (int, float)


def _is_integer(number: float) -> bool:
    return number % 1 == 0 and abs(number) < _MAX_EXACT_INTEGER


def _format_cell(cell: Any) -> str:
    return str(int(cell) if _is_number(cell) and _is_integer(cell) else cell)


def _create_series(cells: Sequence[Any], options: ReadOptions) -> pl.Series:
    if all(_is_number(cell) or cell == "" for cell in cells):
        numbers = pl.Series(
            [None if cell == "" else float(cell) for cell in cells], dtype=pl.Float64
        )
        is_integer = all(map(_is_integer, numbers.drop_nulls()))
        return numbers.cast(pl.Int64) if is_integer else numbers

    def format_number(number: float) -> str:
        # As text, 3.447 could have a thousands separator, and 3.4470 can't.
        text = _format_cell(number)
        text += "0" * (text[-4:-3] == "." and "e" not in text)
        return text.replace(".", ",") if options.decimal == "comma" else text

    texts = [format_number(cell) if _is_number(cell) else str(cell) or None for cell in cells]
    return pl.Series(texts, dtype=pl.String)
