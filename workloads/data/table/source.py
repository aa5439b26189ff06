"""data=csv: a table, or a directory of tables."""

import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import torch

from workloads.data.agreement import (
    MAX_CLASSES,
    create_holdout_mask,
    format_list,
    require_path,
    validate_surveys,
)
from workloads.data.class_names import check_test_classes, count_people
from workloads.data.column_privacy import ColumnPrivacy
from workloads.data.table import cells
from workloads.data.table.binning import choose_column_width, parse_number
from workloads.data.table.encoding import (
    Columns,
    ColumnSurvey,
    Encoding,
    Moments,
    TableSurvey,
    create_encoding,
    encode,
    run_in_parallel,
)
from workloads.data.table.numbers import Unit
from workloads.data.table.options import Decimal, ReadOptions
from workloads.data.table.reading import (
    SUFFIXES,
    WORKBOOK_SUFFIXES,
    normalize_column_name,
    read_table,
)
from workloads.data.table.split_files import (
    AmbiguousTestFilesError,
    find_training_file,
    has_test_word,
    select_test_files,
)
from workloads.data.table.survey import (
    SplitRows,
    compute_moments,
    has_identifier_name,
    is_row_counter,
    require_header,
    survey_categories,
    survey_numbers,
)
from workloads.source import (
    Data,
    DataError,
    Description,
    DescriptionMismatchError,
    Misfit,
    Source,
    Survey,
)
from workloads.tensors import TensorExamples
from workloads.versions import VERSION_ENTRY, add_preprocessing, is_version_1

log = logging.getLogger("fedcams")

TextEncoding = Literal["utf-8", "utf-16", "cp1250", "cp1251", "cp1252", "cp932", "gbk", "latin-1"]

# One entry, from `survey` to the `load` that follows it, so that a file is read once.
_survey_cache: dict[object, SplitRows] = {}


@dataclass(frozen=True, kw_only=True)
class _Selection:
    """The columns that the settings name, by their keys."""

    features: frozenset[str] | None
    categorical: frozenset[str]
    declared: frozenset[str]
    """The columns in `data.features` or `data.categorical`."""
    excluded: frozenset[str]
    server_declared: frozenset[str]

    def is_offered(self, key: str) -> bool:
        return key not in self.excluded and (self.features is None or key in self.features)


@dataclass(frozen=True, kw_only=True)
class Tables(ColumnPrivacy, Source):
    path: str | None = None
    regression: bool | None = None
    label_range: tuple[float, float] | None = None
    """Under `privacy.epsilon`, it scales a regression's label in place of its moments."""
    features: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    test_files: tuple[str, ...] | None = None
    decimal: Decimal | None = None
    quoting: bool | None = None
    encoding: TextEncoding = "utf-8"
    has_header: bool = True
    sheet_name: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_key in map(normalize_column_name, self.features or ()):
            raise ValueError(f"features={list(self.features or ())} must not hold the label")
        if (
            self.label_range is not None
            and not -1e30 < self.label_range[0] < self.label_range[1] < 1e30
        ):
            raise ValueError(f"label_range={list(self.label_range)} must be [low,high], low < high")

    def _select_columns(self) -> _Selection:
        def to_keys(*names: str) -> frozenset[str]:
            return frozenset(map(normalize_column_name, names))

        return _Selection(
            features=None if self.features is None else to_keys(*self.features),
            categorical=to_keys(*self.categorical),
            declared=to_keys(*self.categorical, *(self.features or ())),
            excluded=to_keys(*self.ignore, self.label, self.owner or ""),
            server_declared=to_keys(*self.server_columns),
        )

    def has_local_data(self) -> bool:
        return self.path is not None

    def survey_for_server(self) -> Survey:
        return self.survey(is_sent=True)

    def survey(self, *, is_sent: bool = False) -> Survey:
        try:
            survey = self._create_survey(self._read_rows(()), is_sent)
        except AmbiguousTestFilesError as error:
            # A node surveys for a resumed run too, so only `describe` may refuse.
            log.warning("%s", error)
            survey = TableSurvey({}, [], None, has_ambiguous_test_files=True)
        result: Survey = msgspec.to_builtins(survey)
        return result

    def _create_survey(self, rows: SplitRows, is_sent: bool) -> TableSurvey:
        columns, label = rows.columns, self.label_key
        titles, selection = _get_titles(columns), self._select_columns()
        for table in columns.tables if self.has_header else ():
            require_header(table)
        for key in sorted(selection.declared):
            columns.tables[0].get_column(key)
        ignored_keys = set(map(normalize_column_name, self.ignore))
        for key in ignored_keys - titles.keys():  # Another spelling would send the column.
            if matches := difflib.get_close_matches(key, titles.keys() - ignored_keys, 1, 0.85):
                raise DataError(f"data.ignore names {key!r}, and the table has {matches[0]!r}")
        unmatched_ignore = self.find_unmatched_ignore(titles)
        self._log_split(rows)
        keys = list(filter(selection.is_offered, titles))
        column_count = None if self.has_header else len(titles)
        if self.is_private:
            structure = self._survey_structure(selection, {key: titles[key] for key in keys})
            classes, moments = self._survey_label_privately(rows, is_sent)
            return TableSurvey(
                structure, classes, moments, unmatched_ignore, column_count=column_count
            )
        # Without a person column, a threshold on rows can't tell a patient from a ward.
        may_be_people = is_sent and rows.people.ids is None and self.group_column is not False
        survey_column = partial(self._survey_column, rows, selection, may_be_people)
        jobs = (partial(survey_column, key, titles[key]) for key in keys)
        column_surveys = dict(zip(keys, run_in_parallel(jobs, len(columns)), strict=True))
        classes = moments = None
        if not self._is_regression(columns):
            names, _, person_counts = _count_classes(rows, label)
            if len(names) > max(20, min(MAX_CLASSES, len(columns) // 2)):
                raise DataError(
                    f"data.label={self.label} has {len(names):,} different values in "
                    f"{len(columns):,} rows, so they can't be classes"
                )
            classes = self.report_classes(names, person_counts, rows.people)
        elif label not in rows.people.personal_columns:
            moments = compute_moments(columns.get_numbers(label), rows.train, rows, self.min_count)
        _survey_cache.clear()
        _survey_cache[self._get_cache_key()] = rows
        # Only with the moments, because the unit None says that all values are zero.
        numeric_keys = [key for key, survey in column_surveys.items() if survey.moments]
        units: dict[str, Unit | None] = {
            key: unit
            for key in numeric_keys + [label] * bool(moments)
            if (unit := columns.parse_numbers(key).unit) != ""
        }
        return TableSurvey(
            column_surveys,
            classes,
            moments,
            unmatched_ignore,
            units=units,
            decimals=sorted(columns.decimals),
            column_count=column_count,
        )

    def _survey_structure(
        self, selection: _Selection, titles: Mapping[str, str]
    ) -> dict[str, ColumnSurvey]:
        """Return the columns' surveys under `privacy.epsilon`, from their names alone."""
        return {
            key: ColumnSurvey("word", hashed_count=1)
            for key, title in titles.items()
            if key != self.get_group_key()
            and (key in selection.declared or not has_identifier_name(key, title))
        }

    def _survey_label_privately(
        self, rows: SplitRows, is_sent: bool
    ) -> tuple[list[str] | None, Moments | None]:
        """Return the survey's classes and label moments. A site's come from the settings alone."""
        if self.label_range is not None:
            low, high = self.label_range
            return None, Moments(1, (low + high) / 2, ((high - low) / 4) ** 2)
        if self.regression or (not is_sent and self._is_regression(rows.columns)):
            raise DataError(
                "under privacy.epsilon a regression needs the range of its label: set "
                "data.label_range=[LOW,HIGH]"
            )
        if is_sent or self.classes is not None:
            return [], None
        names, _, person_counts = _count_classes(rows, self.label_key)
        return self.report_classes(names, person_counts, rows.people), None

    def _log_split(self, rows: SplitRows) -> None:
        if (path := Path(str(self.path))).is_dir():
            workbooks = {f for f in path.glob("[!.~]*") if f.suffix.lower() in WORKBOOK_SUFFIXES}
            if unused := sorted(f.name for f in workbooks.difference(self._list_files())):
                log.warning("Workbooks beside other tables are not read: %s", format_list(unused))
        rows.people.log_summary()
        test_source = (
            format_list(file.name for file in rows.test_files) or f"data.holdout={self.holdout}"
        )
        log.info(
            "Test data: %d of %d rows, from %s", len(rows.test), len(rows.columns), test_source
        )
        ids = rows.people.split_ids
        if ids is not None and (count := len(np.intersect1d(ids[rows.train], ids[rows.test]))):
            log.warning("%d people are in both the training and the test files", count)

    def describe(self, surveys: Mapping[str, Survey]) -> Description:
        by_site = validate_surveys(surveys, TableSurvey)
        self._check_settings(by_site)
        encoding = create_encoding(by_site, self.label_key, self._select_columns().categorical)
        if self.is_private:
            widths = dict.fromkeys(encoding.hashed, choose_column_width(len(encoding.hashed)))
            encoding = msgspec.structs.replace(encoding, hashed=widths, bins_numbers=True)
        classes = None
        if encoding.target is None:
            classes = self.agree_on_reported_classes(
                {site: survey.classes or [] for site, survey in by_site.items()}
            )
        return Description(
            input_shape=(encoding.width,),
            outputs=1 if classes is None else len(classes),
            classes=classes,
            preprocessing=msgspec.to_builtins(encoding) | VERSION_ENTRY,
        )

    def adopt_description(
        self, description: Description, surveys: Mapping[str, Survey]
    ) -> Description:
        """A description of version 1 may hold names, which a new run must not send to its sites."""
        by_site = validate_surveys(surveys, TableSurvey)
        self._check_settings(by_site)
        encoding = msgspec.convert(description.preprocessing, Encoding)
        self._require_private_encoding(encoding)
        if personal := [
            key
            for key in encoding.columns
            if ColumnSurvey("identifier") in (s.columns.get(key) for s in by_site.values())
        ]:
            raise DataError(
                f"the run in model.weights has features that may identify people "
                f"({format_list(personal)}): train a new model without them"
            )
        heights = {key for s in by_site.values() for key, unit in s.units.items() if unit == "feet"}
        if encoding.units is None and (keys := sorted(heights.intersection(encoding.numbers))):
            raise DataError(
                f"the run in model.weights read 5'11 in {format_list(keys)} as 511: "
                "train a new model"
            )
        return add_preprocessing(description, **VERSION_ENTRY)

    def _require_private_encoding(self, encoding: Encoding) -> None:
        if self.is_private and (encoding.numbers or encoding.categories):
            raise DescriptionMismatchError(
                "privacy.epsilon doesn't cover the scales and categories of a run without it: "
                "model.weights must be a private run"
            )

    def _check_settings(self, by_site: Mapping[str, TableSurvey]) -> None:
        if sites := [site for site, survey in by_site.items() if survey.has_ambiguous_test_files]:
            reason = "a file may be test or training data: list the test files as data.test_files"
            raise Misfit(dict.fromkeys(sites, reason))
        self.require_matched_ignore(survey.unmatched_ignore for survey in by_site.values())

    def load(self, description: Description, device: torch.device) -> Data:
        encoding = msgspec.convert(description.preprocessing, Encoding)
        self._require_private_encoding(encoding)
        is_current = self.is_private or not is_version_1(description)
        rows = _survey_cache.pop(self._get_cache_key(), None)
        if rows is None or not is_current:
            rows = self._read_rows(encoding.text_columns, is_current=is_current)
        self._require_offered(rows, encoding, is_current=is_current)
        if is_current:
            self._require_same_meaning(rows, encoding)
        columns, label = rows.columns, self.label_key
        train_rows, test_rows = rows.train, rows.test
        if encoding.target is None:
            names, codes, person_counts = _count_classes(rows, label)
            targets = self.map_class_indices(names, person_counts, description.classes)[codes]
            train_rows, test_rows = (part[targets[part] >= 0] for part in (train_rows, test_rows))
            if rows.test_files and is_current and not self.is_private:
                classes = description.classes or ()
                check_test_classes(targets[train_rows], targets[test_rows], classes)
        else:
            scaled = (self._parse_labels(columns) - encoding.target.mean) / encoding.target.scale
            targets = scaled.astype(np.float32)
            if self.is_private:
                train_rows, test_rows = (
                    p[np.isfinite(targets[p])] for p in (train_rows, test_rows)
                )
        features = encode(columns, encoding, device)
        if not self.is_private:
            columns.require_units(encoding, [*encoding.numbers] + [label] * bool(encoding.target))

        def create_examples(part: np.ndarray) -> TensorExamples:
            indices, part_targets = (torch.from_numpy(a).to(device) for a in (part, targets[part]))
            return TensorExamples(indices, part_targets, features, features.width)

        groups, test_groups = self._find_owners(rows, train_rows, test_rows)
        return Data(
            train=create_examples(train_rows),
            test=create_examples(test_rows) if len(test_rows) else None,
            groups=groups,
            test_groups=test_groups,
            person_ids=rows.people.get_split_ids(train_rows),
            test_person_count=rows.people.count(test_rows),
        )

    def _parse_labels(self, columns: Columns) -> np.ndarray:
        if not self.is_private:
            return columns.get_numbers(self.label_key)
        spellings, codes = columns.parse_categories(self.label_key)
        labels: np.ndarray = np.array(list(map(parse_number, spellings)))[codes]
        return labels

    def _require_offered(self, rows: SplitRows, encoding: Encoding, *, is_current: bool) -> None:
        """A run of version 1 keeps its features, also those that are now known to be personal."""
        selection = self._select_columns()
        if withheld := [
            key
            for key in encoding.columns
            if not selection.is_offered(key)
            or (has_identifier_name(key) and key not in selection.declared)
            or (is_current and not encoding.bins_numbers and key in rows.people.personal_columns)
        ]:
            raise DescriptionMismatchError(
                f"the run uses columns that this site leaves out: {format_list(withheld)}"
            )
        if personal := sorted(rows.people.personal_columns.intersection(encoding.categories)):
            log.warning(
                "This run's description holds values of %s, which may identify people. A new run "
                "would leave them out",
                format_list(personal),
            )

    def _require_same_meaning(self, rows: SplitRows, encoding: Encoding) -> None:
        """Repeat the checks of `create_encoding`, which a site that joins later has not passed."""
        selection, reasons = self._select_columns(), []
        width = rows.columns.tables[0].frame.width
        if not self.has_header and encoding.column_count not in (None, width):
            reasons.append(f"it has {width} unnamed columns, and the run {encoding.column_count}")
        for key in encoding.columns:
            if any(key not in table.titles for table in rows.columns.tables):
                reasons.append(f"it lacks the column {key!r}")
            elif key in encoding.numbers:
                if rows.columns.detect_kind(key) == "word":
                    reasons.append(f"its column {key!r} holds text, and the run's holds numbers")
            elif key in encoding.categories and key not in selection.categorical:
                expected = encoding.categories[key]
                if {*map(str.casefold, rows.columns.parse_categories(key)[0])} <= {*expected}:
                    continue
                actual = survey_categories(rows, key, self.min_count, is_exempt=False).categories
                if len(actual) > 1 and set(actual).isdisjoint(expected):
                    reasons.append(
                        f"its column {key!r} has none of the run's values "
                        f"({format_list(expected)}): "
                        "rename its values"
                    )
                elif unknown := sorted(set(actual).difference(expected)):
                    log.warning("These values of %r set no feature: %s", key, format_list(unknown))
        if reasons:
            raise DescriptionMismatchError("; ".join(reasons[:10]))

    def _list_files(self) -> list[Path]:
        path = Path(require_path(self.path, "table.csv"))
        if not path.exists():
            raise DataError(f"data.path={path} does not exist")
        if not path.is_dir():
            return [path]
        files = sorted(file for file in path.iterdir() if file.name[0] not in ".~")
        # Beside CSV or Parquet files, a workbook is usually their source or their documentation.
        for suffixes in (SUFFIXES, WORKBOOK_SUFFIXES):
            if tables := [file for file in files if file.suffix.lower() in suffixes]:
                return tables
        raise DataError(f"{path} holds no {', '.join(SUFFIXES + WORKBOOK_SUFFIXES)} file")

    def _get_cache_key(self) -> object:
        return self, *((file, file.stat().st_mtime_ns) for file in self._list_files())

    def _read_rows(self, categorical: tuple[str, ...], *, is_current: bool = True) -> SplitRows:
        label, files, selection = self.label_key, self._list_files(), self._select_columns()
        test_files = []
        if Path(str(self.path)).is_dir() and not is_current:
            test_files = list(filter(has_test_word, files))
        elif Path(str(self.path)).is_dir() or self.test_files:
            test_files = select_test_files(files, self.test_files)
        text_keys = {label, *categorical, *selection.categorical, self.owner_key}
        text_keys.add(self.get_group_key() or label)
        missing_values = {*cells.MISSING_VALUES} - {str(c).casefold() for c in self.classes or ()}
        options = ReadOptions(
            encoding=self.encoding,
            decimal=self.decimal,
            quoting=self.quoting,
            has_header=self.has_header,
            sheet_name=self.sheet_name,
            categorical=self.categorical,
            is_version_1=not is_current,
        )
        tables = []
        for file in files:
            table = read_table(file, [label], text_keys, options)
            if label not in table.titles:
                raise DataError(
                    f"{file} has no column {self.label!r}. Name the one to predict with "
                    f"data.label=...: it has {format_list(table.titles.values(), 30)}"
                    + ". If those are values, set data.has_header=false"
                    * self.has_header
                )
            is_unlabelled = cells.match_values(table.get_column(label), missing_values)
            table = table.drop_rows(is_unlabelled, "without a label")
            if not len(table):
                raise DataError(f"{file} has no row with a value in {self.label!r}")
            tables.append(table)
        if not self.has_header and len({table.frame.width for table in tables}) > 1:
            raise DataError(f"the files in {self.path} have no header, and differ in their width")
        columns = Columns(tables)
        titles = _get_titles(columns)
        people = self.find_people(
            [table.frame for table in tables],
            selection.declared,
            lambda key: has_identifier_name(key, titles[key]),
        )
        if test_files:
            is_test = np.repeat([file in test_files for file in files], list(map(len, tables)))
        elif is_current and people.split_ids is not None:
            is_test = people.hold_out(np.arange(len(columns)), self.holdout)
        else:
            is_test = np.concatenate([create_holdout_mask(len(t), self.holdout) for t in tables])
        train_rows, test_rows = np.flatnonzero(~is_test), np.flatnonzero(is_test)
        return SplitRows(columns, train_rows, test_rows, people, test_files)

    def _is_regression(self, columns: Columns) -> bool:
        label, is_regression = self.label_key, self.regression
        if is_regression is None:
            is_numeric = self.classes is None and columns.detect_kind(label) == "number"
            is_regression = is_numeric and not _are_class_numbers(columns.get_numbers(label))
        if is_regression and (is_missing := np.isnan(columns.get_numbers(label))).any():
            index = int(is_missing.argmax())
            for table in columns.tables:
                if index < len(table):
                    raise DataError(f"{table.describe_cell(index, label)} is not a number")
                index -= len(table)
        return is_regression

    def _survey_column(
        self, rows: SplitRows, selection: _Selection, may_be_people: bool, key: str, title: str
    ) -> ColumnSurvey:
        is_declared = key in selection.declared
        if key in rows.people.personal_columns or (
            not is_declared and has_identifier_name(key, title)
        ):
            return ColumnSurvey("identifier")
        kind = "word" if key in selection.categorical else rows.columns.detect_kind(key)
        if kind == "empty":
            return ColumnSurvey(kind, has_missing_values=True)
        if kind == "word":
            # Only the site itself can exempt a column from the rule for mostly rare values.
            is_exempt = is_declared and key not in selection.server_declared
            return survey_categories(
                rows, key, self.min_count, is_exempt=is_exempt, may_be_people=may_be_people
            )
        if not is_declared and is_row_counter(key, rows.columns.get_numbers(key)):
            return ColumnSurvey("identifier")
        return survey_numbers(rows, key, self.min_count, may_be_people=may_be_people)

    def _find_owners(
        self, rows: SplitRows, train_rows: np.ndarray, test_rows: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the natural owners of `train_rows` and of `test_rows`, where they are known."""
        tables = rows.columns.tables
        has_test_owners = True
        if self.owner is None:
            if len(tables) == 1:
                return None, None
            files = [table.path for table in tables]
            training_files = {file: find_training_file(file, files) for file in rows.test_files}
            has_test_owners = None not in training_files.values()
            names = [(training_files.get(file) or file).stem for file in files]
            codes = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        elif all(self.owner_key in table.titles for table in tables):
            names, codes = rows.columns.parse_categories(self.owner_key)
            spellings = {name.casefold(): name or "(none)" for name in reversed(names)}
            names = [spellings[name.casefold()] for name in names]
        else:
            return None, None
        owners = np.array(names, object)
        return owners[codes[train_rows]], owners[codes[test_rows]] if has_test_owners else None


def _are_class_numbers(values: np.ndarray) -> bool:
    if values.round().tobytes() != values.tobytes():
        return False
    count = len(distinct := np.unique(values))
    is_consecutive = distinct[0] in (0, 1) and distinct[-1] - distinct[0] < count
    return bool((count <= 20 or is_consecutive) and count <= max(2, len(values) / 2))


def _get_titles(columns: Columns) -> dict[str, str]:
    return {key: title for table in columns.tables for key, title in table.titles.items()}


def _count_classes(rows: SplitRows, label: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the class names, each row's index among them, and each class's number of people."""
    spellings, codes = rows.columns.parse_categories(label)
    names, indices = np.unique(np.array(spellings, object), return_inverse=True)
    codes = indices.take(codes)
    return names.tolist(), codes, count_people(codes, rows.people.ids, len(names))
