"""data=hf: labelled texts or images, from the Hugging Face Hub or local files, by flwr-datasets."""

import io
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import polars as pl
import torch

from workloads.data.agreement import (
    Names,
    create_holdout_mask,
    format_list,
    normalize_name,
    validate_surveys,
)
from workloads.data.class_names import (
    MAX_SMALL_CATEGORY_COUNT,
    check_test_classes,
    count_people,
)
from workloads.data.column_privacy import ColumnPrivacy, RowPeople
from workloads.data.decoding import ImageFile
from workloads.data.hf_files import (
    Records,
    contains_records,
    load_splits,
    log_split_files,
    read_directory,
    read_records,
)
from workloads.data.images import ImageSettings
from workloads.data.pixel_range import SiteRange, ValueKind
from workloads.data.table import cells
from workloads.data.table.csv_file import normalize_column_name, read_lines
from workloads.data.table.options import ReadOptions
from workloads.data.table.source import TextEncoding
from workloads.data.table.survey import has_identifier_name
from workloads.data.text import TextExamples, Tokenizer
from workloads.hub import get_pinned_revision, import_datasets
from workloads.source import Data, DataError, Description, Examples, Misfit, Source, Survey
from workloads.versions import VERSION_ENTRY, is_version_1

log = logging.getLogger("fedcams")

INPUT_COLUMNS = ("text", "sentence", "image", "img")
_HIDDEN_LABEL = "-1"
"""Benchmarks publish their test split with this in place of each label."""


class _HubSurvey(msgspec.Struct, omit_defaults=True):
    kind: Literal["text", "image"]
    classes: Names
    pixel_ranges: dict[ValueKind, SiteRange] = {}
    input_candidates: list[Literal["text", "sentence", "image", "img"]] = []
    """Set if `data.input` is null and several default columns exist."""
    unmatched_ignore: Names = []


@dataclass(frozen=True)
class _Split:
    records: Records
    inputs: Any
    """A `datasets.Dataset` with the one column `input`."""
    kind: Literal["text", "image"]
    labels: np.ndarray
    """Each row's class name, or '' without a label."""
    owners: np.ndarray | None
    attributes: pl.DataFrame
    """The columns in which people may be detected."""

    def find_labelled_rows(self) -> np.ndarray:
        return np.flatnonzero(self.labels != "")

    def drop_hidden_labels(self) -> "_Split":
        return replace(self, labels=np.where(self.labels == _HIDDEN_LABEL, "", self.labels))

    def locate_image(self, row: int) -> tuple[ImageFile, str]:
        stored = self.inputs[int(row)]["input"] or {"bytes": b"", "path": None}
        file = stored["path"] if stored["bytes"] is None else io.BytesIO(stored["bytes"])
        return file, f"{stored['path'] or 'the image'} in row {row + 1} of {self.records.name}"


@dataclass(frozen=True, kw_only=True)
class HubData(ColumnPrivacy, ImageSettings, Source):
    dataset: str | None = None
    subset: str | None = None
    path: str | None = None
    input: str | None = None
    quoting: bool | None = None
    encoding: TextEncoding = "utf-8"
    sheet_name: str | None = None
    tokenizer: str | None = None
    max_length: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_image_settings()
        if self.max_length < 3:
            raise ValueError(f"max_length={self.max_length} must be at least 3")

    def has_local_data(self) -> bool:
        return self.path is not None or self.dataset is not None

    def survey(self) -> Survey:
        splits = self._read_splits(is_current=True)
        train, people = splits[0], self._find_people(splits)
        names, _, person_counts = _count_classes(splits, people)
        if len(names) > max(MAX_SMALL_CATEGORY_COUNT, len(train.labels) // 2):
            raise DataError(
                f"data.label={self.label} differs in most rows, so it can't hold classes. To "
                "train a model to write it, set data=text"
            )
        self._report_unused_data(splits)
        if self.path is not None:  # The Hub's sets are not private data.
            people.log_summary()
            names = self.report_classes(names, person_counts, people)
        survey = _HubSurvey(train.kind, names)
        column_keys = list(map(normalize_column_name, train.records.dataset.column_names))
        survey.unmatched_ignore = self.find_unmatched_ignore(column_keys)
        if train.kind == "image" and not self.is_private:
            images = [(split, row) for split in splits for row in split.find_labelled_rows()]
            survey.pixel_ranges = self.survey_images(
                lambda index: _Split.locate_image(*images[index]), len(images)
            )
        candidates: Any = list(
            map(normalize_column_name, train.records.find_columns(self._list_inputs()))
        )
        if len(candidates) > 1:
            survey.input_candidates = candidates
        result: Survey = msgspec.to_builtins(survey)
        return result

    def describe(self, surveys: Mapping[str, Survey]) -> Description:
        by_site = validate_surveys(surveys, _HubSurvey)
        if reasons := {
            site: f"it has the columns {format_list(survey.input_candidates)}: choose the model's "
            "input with data.input=..."
            for site, survey in by_site.items()
            if survey.input_candidates
        }:
            raise Misfit(reasons)
        self.require_matched_ignore(survey.unmatched_ignore for survey in by_site.values())
        kind = Counter(survey.kind for survey in by_site.values()).most_common(1)[0][0]
        if sites := [site for site, survey in by_site.items() if survey.kind != kind]:
            raise Misfit(dict.fromkeys(sites, f"other sites' inputs are {kind}s, and its are not"))
        classes = self.agree_on_reported_classes({site: s.classes for site, s in by_site.items()})
        if kind == "image":
            return self.describe_images(classes, {n: s.pixel_ranges for n, s in by_site.items()})
        preprocessing = {"kind": "text", "column": self.input, "max_length": self.max_length}
        return Description(
            input_shape=(self.max_length,),
            outputs=len(classes),
            classes=classes,
            preprocessing=preprocessing | VERSION_ENTRY,
        )

    def load(self, description: Description, device: torch.device) -> Data:
        is_current = not is_version_1(description)
        splits = self._read_splits(is_current=is_current)
        train, test = splits[0], splits[-1]
        if train.kind != description.preprocessing.get("kind"):
            raise DataError(f"this data holds {train.kind}s, and the run's doesn't")
        people = self._find_people(splits)
        names, codes, person_counts = _count_classes(splits, people)
        # The last index is for the code -1 of a row without a label.
        class_indices = np.append(
            self.map_class_indices(names, person_counts, description.classes), -1
        )
        train_targets, test_targets = class_indices[codes[0]], class_indices[codes[-1]]
        train_rows, test_rows = train.find_labelled_rows(), test.find_labelled_rows()
        if train is test:
            is_test = create_holdout_mask(len(train_rows), self.holdout)
            if is_current:
                is_test = people.hold_out(train_rows, self.holdout)
            train_rows, test_rows = train_rows[~is_test], train_rows[is_test]
        train_rows = train_rows[train_targets[train_rows] >= 0]
        test_rows = test_rows[test_targets[test_rows] >= 0]
        if train is not test and is_current:
            classes = description.classes or ()
            check_test_classes(train_targets[train_rows], test_targets[test_rows], classes)
        tokenizer = self._load_tokenizer(description) if train.kind == "text" else None

        def create_examples(split: _Split, rows: np.ndarray, targets: np.ndarray) -> Examples:
            def read_rows(indices: list[int]) -> list[str]:
                return [text or "" for text in split.inputs[rows[indices].tolist()]["input"]]

            if tokenizer is not None:
                return TextExamples(read_rows, torch.from_numpy(targets[rows]), tokenizer, device)
            fraction = len(rows) / max(1, len(train_rows) + len(test_rows))
            return self.create_image_examples(
                lambda i: split.locate_image(rows[i]), targets[rows], fraction, description, device
            )

        return Data(
            train=create_examples(train, train_rows, train_targets),
            test=create_examples(test, test_rows, test_targets) if len(test_rows) else None,
            public=self.path is None,
            groups=None if train.owners is None else train.owners[train_rows],
            test_groups=None if test.owners is None else test.owners[test_rows],
            person_ids=people.get_split_ids(train_rows),
            test_person_count=people.count(test_rows + (0 if train is test else len(train.labels))),
        )

    def _load_tokenizer(self, description: Description) -> Tokenizer:
        if self.tokenizer is None:
            raise DataError("texts need a tokenizer: use model=hf, or set data.tokenizer=NAME")
        revision = get_pinned_revision(description, self.tokenizer)
        return Tokenizer(self.tokenizer, description, revision)

    def _list_inputs(self) -> list[str]:
        """Return the names that the input column may have."""
        ignored_keys = set(map(normalize_column_name, self.ignore))
        return [self.input] if self.input else [n for n in INPUT_COLUMNS if n not in ignored_keys]

    def _read_splits(self, *, is_current: bool) -> list[_Split]:
        """Return the training split and, if one has labels, a test split."""
        if self.path is None and self.dataset is None:
            raise DataError("data=hf needs data.dataset=NAME_ON_THE_HUB or data.path=FILES")
        names = [self.label, self.owner, self.get_group_key(), *self._list_inputs()]
        text_names = list(filter(None, names))
        options = ReadOptions(
            encoding=self.encoding,
            quoting=self.quoting,
            sheet_name=self.sheet_name,
            is_version_1=not is_current,
        )
        if self.path is None:
            name = str(self.dataset)
            all_records = list(load_splits(name, dataset=name, subset=self.subset).values())
        elif (path := Path(self.path)).is_dir():
            all_records = read_directory(path, self.subset, [self.label], text_names, options)
        else:
            all_records = [read_records(path, [self.label], text_names, options)]
        self._check_ignored_columns()
        train = self._read_split(all_records[0])
        if is_current and _hides_labels(train):
            train = train.drop_hidden_labels()
        if not len(train.find_labelled_rows()):
            raise DataError(f"{train.records.name} has no row with a label in {self.label!r}")
        for records in all_records[1:]:
            test = self._read_split(records)
            if is_current and (_hides_labels(test) or _HIDDEN_LABEL not in train.labels):
                test = test.drop_hidden_labels()
            if len(test.find_labelled_rows()):
                return [train, test]
        return [train]

    def _check_ignored_columns(self) -> None:
        ignored_keys = set(map(normalize_column_name, self.ignore))
        used = {"data.label": self.label, "data.input": self.input, "partition.by": self.owner}
        for setting, column in used.items():
            if column is not None and normalize_column_name(column) in ignored_keys:
                raise DataError(f"{setting}={column} names a column that is in data.ignore")

    def _read_split(self, records: Records) -> _Split:
        datasets, _ = import_datasets()
        column = records.require_column(self._list_inputs(), "data.input")
        inputs = records.dataset.select_columns([column])
        inputs = inputs if column == "input" else inputs.rename_column(column, "input")
        kind: Literal["text", "image"] = "text"
        if isinstance(feature := records.dataset.features[column], datasets.Image):
            kind, inputs = "image", inputs.cast_column("input", datasets.Image(decode=False))
        elif "string" not in str(getattr(feature, "dtype", "")):
            raise DataError(
                f"the column {column!r} of {records.name} holds neither texts nor images"
            )
        labels = _read_names(records, records.require_column([self.label], "data.label"))
        owners = None
        if self.owner is not None and (columns := records.find_columns([self.owner])):
            owners = _read_names(records, columns[0])
            owners[owners == ""] = "(none)"
        # Only a site's own files are searched for people.
        names = records.dataset.column_names if self.path is not None else []
        if (group_key := self.get_group_key()) is not None:
            names = [*names, records.require_column([group_key], "data.group_column")]
        attributes = {
            normalize_column_name(name): records.read_column(name)
            for name in names
            if name != column
            and isinstance(records.dataset.features[name], datasets.Value | datasets.ClassLabel)
        }
        attributes[self.label_key] = pl.Series(labels.tolist(), dtype=pl.String)
        return _Split(records, inputs, kind, labels, owners, pl.DataFrame(attributes))

    def _find_people(self, splits: list[_Split]) -> RowPeople:
        """Return the people in the concatenated rows of `splits`."""
        return self.find_people([split.attributes for split in splits], (), has_identifier_name)

    def _report_unused_data(self, splits: list[_Split]) -> None:
        """Log the files, columns and rows that give the run no information."""
        records = splits[0].records
        if self.path is not None and Path(self.path).is_dir():
            log_split_files(Path(self.path), self.subset)
        input_column = records.require_column(self._list_inputs(), "data.input")
        used = {input_column, *records.find_columns([self.label])}
        unused = [column for column in records.dataset.column_names if column not in used]
        log.info(
            "Input: the column %r%s. Test data: %s",
            input_column,
            f", and not {format_list(unused)}" * bool(unused),
            splits[1].records.name if len(splits) > 1 else f"data.holdout={self.holdout}",
        )
        for split in splits:
            split.records.warn_of_rows(split.labels == "", "have no label, and are left out")
            if split.kind == "text":
                texts = replace(split.records, dataset=split.inputs).read_column("input")
                is_empty = ~texts.str.contains(r"\S").fill_null(False).to_numpy()
                if is_empty.all():
                    raise DataError(f"the column {input_column!r} of {split.records.name} is empty")
                split.records.warn_of_rows(is_empty, "have an empty text")


def _hides_labels(split: _Split) -> bool:
    """Beside other labels, -1 is a class, as in sentiment scores of -1, 0 and 1."""
    return set(split.labels) <= {_HIDDEN_LABEL, ""}


def _read_names(records: Records, column: str) -> np.ndarray:
    """Return each row's value as a string, or '' if it is missing."""
    datasets, _ = import_datasets()
    values = records.read_column(column)
    if isinstance(feature := records.dataset.features[column], datasets.ClassLabel):
        names, codes = (
            list(map(normalize_name, feature.names)),
            values.fill_null(-1).to_numpy().clip(min=-1),
        )
    else:
        names, codes = cells.encode_categories(values)
        codes = np.where(
            cells.match_values(values, cells.MISSING_VALUES), -1, codes.astype(np.int64)
        )
    result: np.ndarray = np.array([*names, ""], object)[codes]
    return result


def _count_classes(
    splits: list[_Split], people: RowPeople
) -> tuple[list[str], list[np.ndarray], np.ndarray]:
    """Return the class names, each split's indices into them (-1 for none), and their sizes."""
    names = sorted({name for split in splits for name in split.labels} - {""})
    indices = {name: index for index, name in enumerate(names)} | {"": -1}
    codes = [np.fromiter(map(indices.__getitem__, split.labels), np.int64) for split in splits]
    return names, codes, count_people(np.concatenate(codes), people.ids, len(names))


def read_texts(
    path: Path, description: Description, options: ReadOptions
) -> tuple[list[str], list[int]]:
    """Return a file's texts and their row numbers, for the run that `description` belongs to.

    A table or a JSON file is read as in training. Any other file has one text in each line.
    """
    if not contains_records(path):
        lines = list(read_lines(path, options))
        row_numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
        return [lines[number - 1] for number in row_numbers], row_numbers
    column = description.preprocessing["column"]
    names = [column] if column else INPUT_COLUMNS
    records = read_records(path, names, names, options)
    texts = cells.cast_to_text(records.read_column(records.require_column(names))).fill_null("")
    return texts.to_list(), records.row_numbers.tolist()
