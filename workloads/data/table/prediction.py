"""A new table as a trained model's features, by the reader and the description of its run."""

import logging
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch

from workloads.data.agreement import format_list, format_rows
from workloads.data.table import cells
from workloads.data.table.encoding import Columns, Encoding, Features, encode
from workloads.data.table.options import ReadOptions
from workloads.data.table.reading import Table, read_table
from workloads.source import DataError, Description
from workloads.versions import is_version_1

log = logging.getLogger("fedcams")


def read_features(
    path: Path, description: Description, options: ReadOptions
) -> tuple[Features, np.ndarray]:
    """Return the features of the table's rows, and the rows' numbers."""
    encoding = msgspec.convert(description.preprocessing, Encoding)
    decimals = encoding.decimals
    if is_version_1(description) and options.run_decimal is None:
        decimals = {",": "point"}
    options = replace(
        options,
        training_decimals=decimals,
        training_magnitudes={k: math.hypot(s.mean, s.scale) for k, s in encoding.numbers.items()},
        known_categories=encoding.categories,
        has_header=encoding.column_count is None,
    )
    # All are read as text, because Polars would take a decimal mark from the first rows.
    table = read_table(path, encoding.columns, encoding.columns, options)
    count = encoding.column_count
    # Only a last label may be absent: otherwise the following columns would shift.
    if count and table.frame.width not in (count, count - (encoding.label == str(count))):
        raise DataError(
            f"{path} has {table.frame.width} columns. Like the training files it needs {count} "
            f"and no header; column {encoding.label}, the label, may be empty"
        )
    # A model of version 1 learned its release's reading of a cell such as 5'11.
    table = replace(table, options=replace(options, is_version_1=is_version_1(description)))
    if options.get_expected_decimal(table.separator):  # Other columns can't refute that mark.
        table = replace(
            table, frame=table.frame[[table.get_column(k).name for k in encoding.columns]]
        )
    columns = Columns([table])
    features = encode(columns, encoding, torch.device("cpu"))
    columns.require_units(encoding, encoding.numbers)
    _warn_of_unusable_cells(table, columns, encoding)
    return features, table.rows


def _warn_of_unusable_cells(table: Table, columns: Columns, encoding: Encoding) -> None:
    def list_rows(mask: np.ndarray) -> str:
        return f"{mask.sum():,} row(s): {format_rows(table.rows[mask])}"

    has_value = np.zeros(len(table), bool)
    for key, scaling in encoding.numbers.items():
        is_missing = np.isnan(columns.get_numbers(key))
        has_value |= ~is_missing
        if is_missing.any() and not scaling.has_missing_values:
            log.warning(
                "%s: %r was never missing in training, and counts as its mean in %s",
                *(table.path, key, list_rows(is_missing)),
            )
    for key in encoding.text_columns:
        spellings, codes = columns.parse_categories(key)
        folded = [spelling.casefold() for spelling in spellings]
        values = set(folded).difference(cells.MISSING_VALUES)
        known = values.intersection(encoding.categories.get(key, values))
        has_value |= np.array([value in known for value in folded])[codes]
        if unknown := sorted(values - known):
            _require_file_encoding(table, spellings, encoding.categories[key])
            log.warning(
                "%s: %r has values that count as missing: %s", table.path, key, format_list(unknown)
            )
    if not has_value.all():
        log.warning(
            "%s: every feature is missing, so the prediction is uninformative in %s",
            *(table.path, list_rows(~has_value)),
        )


def _require_file_encoding(table: Table, spellings: list[str], categories: Collection[str]) -> None:
    """An 8-bit encoding decodes almost any bytes, so UTF-8 shows only in garbled categories."""
    encoding = table.options.encoding
    for spelling in spellings:
        with suppress(UnicodeError):
            decoded = spelling.encode(encoding).decode()
            if decoded != spelling and decoded.casefold() in categories:
                raise DataError(
                    f"{table.path} was read as {encoding}, which gives {spelling!r} for "
                    f"{decoded!r}: set {table.options.format_option('encoding', 'utf-8')}"
                )
