"""The files and Hub names of data=hf as `datasets.Dataset`s. Training and predict both use it."""

import glob
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from workloads.data.agreement import format_list, format_rows
from workloads.data.table.options import ReadOptions
from workloads.data.table.reading import (
    SUFFIXES,
    WORKBOOK_SUFFIXES,
    normalize_column_name,
    read_table,
)
from workloads.hub import import_datasets
from workloads.source import DataError

log = logging.getLogger("fedcams")

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_SUFFIXES = (".json", *_JSON_LINES_SUFFIXES)
_SPLITS = ("train", "test", "validation")
_MAX_SNIFFED_BYTES = 1 << 22


@dataclass(frozen=True)
class Records:
    """One split of a data set."""

    name: str
    dataset: Any
    """A `datasets.Dataset`."""
    row_numbers: np.ndarray
    """A table's rows as a spreadsheet numbers them. Other records count from 1."""

    def find_columns(self, names: Sequence[str]) -> list[str]:
        """Return the columns that match `names`, in the order of `names`."""
        columns = {normalize_column_name(column): column for column in self.dataset.column_names}
        return [columns[key] for key in map(normalize_column_name, names) if key in columns]

    def require_column(self, names: Sequence[str], setting: str | None = None) -> str:
        """Return the first column that matches `names`. `setting` is the key that selects it."""
        if not (columns := self.find_columns(names)):
            advice = f"Name one with {setting}=...: it" if setting else "It"
            raise DataError(
                f"{self.name} has no column {' or '.join(map(repr, names))}. "
                f"{advice} has {format_list(self.dataset.column_names)}"
            )
        return columns[0]

    def read_column(self, column: str) -> pl.Series:
        values = self.dataset.select_columns([column]).with_format("arrow")[:][column]
        return pl.Series(column, values)

    def warn_of_rows(self, mask: np.ndarray, predicate: str) -> None:
        if len(rows := self.row_numbers[mask]):
            log.warning("%s: %d row(s) %s: %s", self.name, len(rows), predicate, format_rows(rows))


def contains_records(path: Path) -> bool:
    """Whether the file is a table or JSON, as opposed to plain text."""
    if any(suffix.lower() in _JSON_SUFFIXES for suffix in path.suffixes[-2:]):
        return True
    if path.suffix.lower() in SUFFIXES + WORKBOOK_SUFFIXES:
        return True
    # Training reads JSON Lines under any suffix.
    with path.open("rb") as file:
        first_line = file.read(_MAX_SNIFFED_BYTES).strip().partition(b"\n")[0]
    try:
        return isinstance(json.loads(first_line), dict)
    except ValueError:
        return False


def read_records(
    path: Path,
    header_names: Collection[str],
    text_names: Collection[str],
    options: ReadOptions,
) -> Records:
    """Read a table or a JSON file.

    A table's header is the row with most of `header_names`. Its columns `text_names` are not
    parsed as numbers. Except in version 1, the class names and image types that `datasets`
    stores in a Parquet file apply.
    """
    if not path.exists():
        raise DataError(f"data.path={path} does not exist")
    if not path.stat().st_size:
        raise DataError(f"{path} is empty")
    if path.suffix.lower() not in SUFFIXES + WORKBOOK_SUFFIXES:
        return _read_json(path)
    if not options.is_version_1 and _has_dataset_features(path):
        return load_splits(str(path), dataset="parquet", data_files=_escape(path))["train"]
    header_keys, text_keys = (
        [*map(normalize_column_name, names)] for names in (header_names, text_names)
    )
    table = read_table(path, header_keys, text_keys, options)
    return _create_records(str(path), table.frame, table.rows)


def _read_json(path: Path) -> Records:
    try:
        return load_splits(str(path), dataset="json", data_files=_escape(path))["train"]
    except DataError:
        if path.suffix.lower() in _JSON_LINES_SUFFIXES:
            _require_json_lines(path)
        raise


def _require_json_lines(path: Path) -> None:
    """Raise `DataError` with the number of the first invalid line, which `datasets` omits."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            try:
                msgspec.json.decode(line.strip() or "{}", type=dict)
            except msgspec.DecodeError as error:
                raise DataError(f"{path}, line {line_number} is no JSON object: {error}") from error


def read_directory(
    directory: Path,
    subset: str | None,
    header_names: Collection[str],
    text_names: Collection[str],
    options: ReadOptions,
) -> list[Records]:
    """Return the splits of a directory, in the order of `load_splits`.

    Its CSV and TSV files are read by `read_records`, as in a prediction, unless a dataset card
    says how to read them.
    """
    datasets, _ = import_datasets()
    if _is_saved_dataset(directory):
        with _translate_errors(str(directory)):
            saved = datasets.load_from_disk(str(directory))
        saved_splits = saved if isinstance(saved, dict) else {"train": saved}
        if "train" not in saved_splits:
            raise DataError(f"{directory} has no split `train`, only {format_list(saved_splits)}")
        return list(_wrap_splits(str(directory), saved_splits).values())
    with _translate_errors(str(directory)):
        builder = datasets.load_dataset_builder(str(directory), subset)
    split_files = {
        split: list(map(Path, files))
        for split in _SPLITS
        if (files := (builder.config.data_files or {}).get(split))
    }
    suffixes = {path.suffix.lower() for paths in split_files.values() for path in paths}
    is_plain = builder.name == "csv" and suffixes <= set(SUFFIXES) and "train" in split_files
    if options.is_version_1 or not is_plain or _has_dataset_card(directory):
        return list(load_splits(str(directory), dataset=str(directory), subset=subset).values())
    splits = []
    for paths in split_files.values():
        parts = [read_records(path, header_names, text_names, options) for path in paths]
        frame = pl.concat([part.dataset.to_polars() for part in parts], how="diagonal_relaxed")
        name = " + ".join(part.name for part in parts)
        row_numbers = np.concatenate([part.row_numbers for part in parts])
        splits.append(_create_records(name, frame, row_numbers))
    return splits


def _is_saved_dataset(directory: Path) -> bool:
    """Whether `save_to_disk` wrote `directory`."""
    is_one_split = all((directory / name).is_file() for name in ("state.json", "dataset_info.json"))
    return is_one_split or (directory / "dataset_dict.json").is_file()


def _has_dataset_card(directory: Path) -> bool:
    path = directory / "README.md"
    return path.is_file() and path.read_bytes().lstrip().startswith(b"---")


def _create_records(name: str, frame: pl.DataFrame, row_numbers: np.ndarray) -> Records:
    datasets, _ = import_datasets()
    arrow_table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
    return Records(name, datasets.Dataset(arrow_table), row_numbers)


def _escape(path: Path) -> str:
    """`datasets` takes a file name as a glob pattern."""
    return glob.escape(str(path))


def _has_dataset_features(path: Path) -> bool:
    import pyarrow.parquet

    try:
        return b"huggingface" in (pyarrow.parquet.read_schema(path).metadata or {})
    except (OSError, pyarrow.ArrowException):  # It is no Parquet file.
        return False


def log_split_files(directory: Path, subset: str | None) -> None:
    """Log which files `datasets` takes for each split. It decides that by words in their names."""
    if _is_saved_dataset(directory):
        return
    datasets, _ = import_datasets()
    with _translate_errors(str(directory)):
        data_files = datasets.load_dataset_builder(str(directory), subset).config.data_files or {}
    used_paths = set()
    for split, files in data_files.items():
        used_paths.update(paths := [Path(file).resolve() for file in files])
        log.info("The split %s is %s", split, format_list((path.name for path in paths), 5))
    suffixes = {path.suffix for path in used_paths}
    if unused := sorted(
        str(path.relative_to(directory))
        for path in directory.rglob("*")
        if path.suffix in suffixes and path.resolve() not in used_paths
    ):
        log.warning(
            "Left out files of %s that are in no split: %s", directory, format_list(unused, 5)
        )


def load_splits(source_name: str, **arguments: Any) -> dict[str, Records]:
    """Return the split `train` and, where they exist, `test` and `validation`, in that order."""
    _, flwr_datasets = import_datasets()
    federated = flwr_datasets.FederatedDataset(**arguments, partitioners={}, shuffle=False)
    with _translate_errors(source_name):
        splits = {"train": federated.load_split("train")}
    for name in _SPLITS[1:]:
        try:
            splits[name] = federated.load_split(name)
        except ValueError:  # The split does not exist.
            continue
    return _wrap_splits(source_name, splits)


def _wrap_splits(source_name: str, splits: dict[str, Any]) -> dict[str, Records]:
    splits = {name: splits[name] for name in _SPLITS if name in splits}
    return {
        name: Records(
            source_name if len(splits) == 1 else f"the split {name} of {source_name}",
            dataset,
            np.arange(1, len(dataset) + 1),
        )
        for name, dataset in splits.items()
    }


@contextmanager
def _translate_errors(source_name: str) -> Iterator[None]:
    datasets, _ = import_datasets()
    try:
        yield
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise DataError(f"{source_name} can't be loaded: {error.__cause__ or error}") from error
