"""data=custom: a user's `torch.utils.data.Dataset` or `Source`."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, Struct, to_builtins
from torch import Tensor
from torch.utils.data import IterableDataset

from workloads.data.agreement import (
    MAX_CLASSES,
    Name,
    create_holdout_mask,
    find_class_indices,
    format_list,
    require_class_indices,
    validate_surveys,
)
from workloads.data.class_names import (
    DEFAULT_MIN_COUNT,
    NamedClasses,
    count_people,
    hold_out_people,
)
from workloads.data.custom_items import (
    CollatedBatch,
    DatasetExamples,
    ItemScan,
    cache_items,
    collate,
    get_class_names,
    read_first_item,
    scan_items,
    seed_global_generators,
)
from workloads.source import Data, DataError, Description, Misfit, Source, Survey
from workloads.task import IGNORE_INDEX, get_ignore_index, is_multi_label
from workloads.tensors import describe_shapes, is_finite, list_tensors
from workloads.versions import VERSION_ENTRY, is_version_1

_PATH_ARGUMENTS = ("path", "root")
_LABEL_DEFAULTS = {"classes": None, "ignore_index": None, "min_count": DEFAULT_MIN_COUNT}
# So many unused class numbers below the highest suggest that it is a sentinel.
_MIN_SENTINEL_GAP = 32
_MAX_NUMBERED_CLASSES = 1 << 19  # Twice the largest vocabularies.
_Shape = Annotated[tuple[Annotated[int, Meta(ge=0, le=1 << 24)], ...], Meta(max_length=8)]


def adapt(target: Any, component: dict[str, Any], build: Callable[..., Any]) -> Source:
    parameters = inspect.signature(target).parameters
    context = {key: component.pop(key) for key in ("path", "holdout") if key in component}
    label_settings = {key: component.pop(key, value) for key, value in _LABEL_DEFAULTS.items()}
    changed = {k: value for k, value in label_settings.items() if value != _LABEL_DEFAULTS[k]}
    if isinstance(target, type) and issubclass(target, Source):
        source: Source = build(component | changed, **context)
        return source
    # A Dataset that has a parameter of the same name gets the value.
    component |= {key: value for key, value in changed.items() if key in parameters}
    if "classes" in parameters:
        del label_settings["classes"]
    path = context.get("path")
    if path is not None and parameters.keys().isdisjoint(_PATH_ARGUMENTS):
        raise ValueError(f"data.path is set, so {component['_target_']} must take `path` or `root`")

    def create_dataset(train: bool) -> Any:
        paths = {} if path is None else dict.fromkeys(_PATH_ARGUMENTS, path)
        unset = [p for n, p in parameters.items() if n in _PATH_ARGUMENTS and n not in component]
        if path is None and any(parameter.default is parameter.empty for parameter in unset):
            raise DataError(f"{component['_target_']} needs a path: add data.path=...")
        with seed_global_generators(int(train)):
            return build(component, train=train, **paths)

    # `build` checks the settings' types, and names the key of a wrong one.
    adapter: Source = build(
        {"_target_": f"{__name__}.DatasetSource", "holdout": context.get("holdout", 0.2)}
        | label_settings,
        settings=json.dumps(component, sort_keys=True, default=repr),
        path=path,
        has_test_dataset="train" in parameters and "train" not in component,
        create_dataset=create_dataset,
    )
    return adapter


class _DatasetSurvey(Struct):
    shapes: Annotated[dict[Annotated[str, Meta(max_length=200)], _Shape], Meta(max_length=100)]
    """Of each input. A single tensor is named '', and a tuple's are named by index."""
    outputs: Annotated[int, Meta(ge=1, le=1 << 24)]
    regression: bool
    classes: Annotated[list[Name | None], Meta(max_length=MAX_CLASSES)] | None
    """None stands for a withheld name."""
    ignore_index: Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)] | None = None
    has_sentinel: bool = False
    """Whether the highest class number, `outputs - 1`, may mark unlabelled targets."""
    dtypes: Annotated[list[Name], Meta(max_length=100)] = []
    """Of the inputs in `shapes`, if zeros can stand in for all of them."""
    target_shape: _Shape = ()
    """An item's target, if the model decides what it means: see `resolve_output_count`."""

    def format_layout(self) -> str:
        inputs = self.shapes.get("", dict(sorted(self.shapes.items())))
        classes = "numbered classes" if self.classes is None else "named classes"
        targets = f"{self.outputs} float target(s)" if self.regression else classes
        ignored = f" with data.ignore_index={self.ignore_index}" * (self.ignore_index is not None)
        return f"inputs of shape {inputs} and {targets}{ignored}"


@dataclass(frozen=True, kw_only=True)
class DatasetSource(NamedClasses, Source):
    settings: str
    """The Dataset's name and arguments, which distinguish two sources."""
    path: str | None
    ignore_index: int | None = None
    has_test_dataset: bool
    create_dataset: Callable[[bool], Any] = field(compare=False)

    def has_local_data(self) -> bool:
        return self.path is not None

    def survey(self) -> Survey:
        datasets = self._create_datasets()
        item = read_first_item(datasets[0])
        inputs = _name_inputs(item)
        has_fixed_shapes = not hasattr(datasets[0], "collate_fn")
        shapes = {
            name: tuple(value.shape[1:]) if has_fixed_shapes and isinstance(value, Tensor) else ()
            for name, value in inputs.items()
        }
        if item.has_class_targets:
            survey = self._survey_classes(datasets, shapes)
        else:
            value_count = sum(map(Tensor.numel, list_tensors(item.targets)))
            survey = _DatasetSurvey(shapes, value_count, True, None)
            if isinstance(item.targets, Tensor) and item.targets.dim() > 2:
                survey.target_shape = tuple(item.targets.shape[1:])
        if has_fixed_shapes and all(isinstance(value, Tensor) for value in inputs.values()):
            survey.dtypes = [str(value.dtype).removeprefix("torch.") for value in inputs.values()]
        elif survey.regression or any(
            (size,) == survey.target_shape for t in list_tensors(item.inputs) for size in t.shape
        ):
            # The model can't be tried, and a vector as long as an input has a tag for each token.
            survey.target_shape = ()
        result: Survey = to_builtins(survey)
        return result

    def survey_for_server(self) -> Survey:
        survey = self.survey()
        if self.is_private and not survey["regression"]:
            survey |= {"outputs": 1, "has_sentinel": False, "target_shape": ()}
            survey["classes"] = survey["classes"] and []
        return survey

    def _survey_classes(self, datasets: list[Any], shapes: dict[str, _Shape]) -> _DatasetSurvey:
        scans = [scan_items(dataset) for dataset in datasets]
        values = sorted(
            {
                value
                for dataset, scan in zip(datasets, scans, strict=True)
                for value in _list_class_ids(dataset, scan, self.ignore_index)
            }
        )
        if not values:
            raise DataError(f"{type(datasets[0]).__name__} has no labelled target")
        survey = _DatasetSurvey(shapes, values[-1] + 1, False, None, self.ignore_index)
        if (length := scans[0].vector_length) and values[-1] <= 1 and self.classes is None:
            survey.target_shape = (length,)
        if (names := get_class_names(datasets[0])) is None:
            survey.has_sentinel = _has_sentinel(values)
            return survey
        counts = _count_people(datasets[0], scans[0], len(names), self.ignore_index)
        if survey.target_shape and scans[0].positives:
            positive_counts = _count_positive_people(datasets[0], scans[0], len(names))
            # Two names may be those of the values 0 and 1, or of two labels.
            counts = np.minimum(counts, positive_counts) if len(names) == 2 else positive_counts
        # A name that equals its index reveals nothing.
        is_number = np.array(names) == np.arange(len(names)).astype(str)
        is_reportable = is_number | self.select_reportable(
            names, counts * ~is_number, knows_people=hasattr(datasets[0], "person_ids")
        )
        survey.classes = [n if is_reportable[index] else None for index, n in enumerate(names)]
        return survey

    def describe(self, surveys: Mapping[str, Survey]) -> Description:
        by_site = validate_surveys(surveys, _DatasetSurvey)
        layouts = {site: survey.format_layout() for site, survey in by_site.items()}
        layout = Counter(layouts.values()).most_common(1)[0][0]
        reference_site = next(site for site in layouts if layouts[site] == layout)
        if reasons := {
            site: f"it has {actual}, and {reference_site} has {layout}"
            for site, actual in layouts.items()
            if actual != layout
        }:
            raise Misfit(reasons)
        survey, classes = by_site[reference_site], None
        if not survey.regression:
            self.require_public_classes(any(s.outputs > 1 for s in by_site.values()))
        if survey.classes is not None:
            classes = self._agree_on_names({site: s.classes or [] for site, s in by_site.items()})
        elif not survey.regression:
            classes = self._agree_on_numbers(list(by_site.values()))
        preprocessing: dict[str, Any] = {"kind": "tensors", **VERSION_ENTRY}
        if survey.ignore_index is not None:
            preprocessing["ignore_index"] = survey.ignore_index
        if survey.dtypes:
            preprocessing["inputs"] = [
                {"name": name, "shape": list(shape), "dtype": dtype}
                for (name, shape), dtype in zip(survey.shapes.items(), survey.dtypes, strict=False)
            ]
        if survey.target_shape and all(
            s.target_shape == survey.target_shape for s in by_site.values()
        ):
            preprocessing["target_shape"] = list(survey.target_shape)
        shapes = list(survey.shapes.values())
        return Description(
            input_shape=shapes[0] if len(shapes) == 1 else (),
            outputs=survey.outputs if classes is None else len(classes),
            classes=classes,
            preprocessing=preprocessing,
        )

    def _agree_on_names(self, reported: Mapping[str, list[str | None]]) -> tuple[str, ...]:
        """Where all sites agree, the Dataset's numbers stay: a custom loss may rely on them."""
        if self.classes is None and len(set(map(len, reported.values()))) == 1:
            spellings = [set(names) - {None} for names in zip(*reported.values(), strict=True)]
            classes = tuple(
                next(iter(names), None) or _format_withheld_name(number)
                for number, names in enumerate(spellings)
            )
            has_new_duplicate = len(classes) - len(set(classes)) > max(
                len(known) - len(set(known)) for known in map(_drop_withheld, reported.values())
            )
            if all(len(names) <= 1 for names in spellings) and not has_new_duplicate:
                return classes
        return self.agree_on_reported_classes(
            {site: _drop_withheld(names) for site, names in reported.items()}
        )

    def _agree_on_numbers(self, surveys: list[_DatasetSurvey]) -> tuple[str, ...]:
        if self.classes is not None:
            return self.agree_on_classes({})
        highest = max(survey.outputs for survey in surveys) - 1
        if all(survey.has_sentinel for survey in surveys if survey.outputs > highest):
            raise DataError(
                f"the targets hold the number {highest}, far above the others. If it marks "
                f"unlabelled targets, set data.ignore_index={highest}. If it is a class, list "
                f"the numbers of all classes, as in data.classes=[0,{highest}]"
            )
        if not highest and (ignore_index := surveys[0].ignore_index) is not None:
            raise DataError(
                f"data.ignore_index={ignore_index} leaves only the class 0. If {ignore_index} is "
                f"the foreground, set data.classes=[0,{ignore_index}] instead"
            )
        return tuple(map(str, range(min(_MAX_NUMBERED_CLASSES, max(2, highest + 1)))))

    def load(self, description: Description, device: torch.device) -> Data:
        datasets = self._create_datasets()
        scans = [scan_items(dataset) for dataset in datasets]
        if self.has_test_dataset:
            train_rows, test_rows = (np.arange(len(dataset)) for dataset in datasets)
        else:
            is_test = create_holdout_mask(len(datasets[0]), self.holdout)
            people = _get_item_attribute(datasets[0], "person_ids")
            if people is not None and not is_version_1(description):
                is_test = hold_out_people(people, self.holdout)
            train_rows, test_rows = np.flatnonzero(~is_test), np.flatnonzero(is_test)
        mapping = [
            self._translate_classes(dataset, scan, description)
            for dataset, scan in zip(datasets, scans, strict=True)
        ]
        train, test = (
            _create_examples(
                datasets[index], scans[index], mapping[index], rows, description, device, index < 0
            )
            for index, rows in ((0, train_rows), (-1, test_rows))
        )
        has_test_labels = description.classes is None or bool(
            _list_class_ids(datasets[-1], scans[-1], get_ignore_index(description))
        )
        groups = _get_item_attribute(datasets[0], "groups")
        # A test Dataset may carry the training items' groups.
        test_groups = np.asarray(getattr(datasets[-1], "groups", None))
        train_people = _get_item_attribute(datasets[0], "person_ids")
        test_people = _get_item_attribute(datasets[-1], "person_ids")
        return Data(
            train=train,
            test=test if len(test) and has_test_labels else None,
            groups=None if groups is None else groups[train.rows],
            test_groups=test_groups[test.rows]
            if test_groups.shape == (len(datasets[-1]),)
            else None,
            person_ids=None if train_people is None else train_people[train.rows],
            test_person_count=None if test_people is None else len(set(test_people[test.rows])),
        )

    def _translate_classes(
        self, dataset: Any, scan: ItemScan, description: Description
    ) -> np.ndarray | None:
        """Return the run's number for each of the Dataset's, or None if none changes.

        A class that the run omits gets `IGNORE_INDEX`.
        """
        classes, ignore_index = description.classes, get_ignore_index(description)
        if (item := read_first_item(dataset)).has_class_targets == (classes is None):
            raise DataError(f"the targets are {describe_shapes(item.targets)}, unlike the run's")
        if classes is None:
            return None
        values = _list_class_ids(dataset, scan, ignore_index)
        names = get_class_names(dataset)
        if names is not None and len(names) == len(classes):
            names = [
                run_name if run_name == _format_withheld_name(index) else name
                for index, (name, run_name) in enumerate(zip(names, classes, strict=True))
            ]
        if is_multi_label(description):
            has_run_names = not len(scan.positives) or tuple(names or ()) == classes
            if scan.vector_length == len(classes) and set(values) <= {0, 1} and has_run_names:
                return None
            raise DataError(f"each target must hold 0 or 1 for {format_list(classes)}, in order")
        if names is None:
            mapping = np.arange(max(values, default=0) + 1)
            find_indices = find_class_indices if self.is_private else require_class_indices
            mapping[values] = find_indices(list(map(str, values)), classes)
            if np.array_equal(mapping[values], values):
                return None
        else:
            if tuple(names) == classes:
                return None
            counts = _count_people(dataset, scan, len(names), ignore_index)
            mapping = self.map_class_indices(names, counts, classes)
        mapping[mapping < 0] = IGNORE_INDEX
        if ignore_index != IGNORE_INDEX and ignore_index in mapping[values]:
            raise DataError(
                f"data.ignore_index={ignore_index} is also the run's number of the class "
                f"{classes[ignore_index]!r}: mark unlabelled targets with {IGNORE_INDEX}"
            )
        if ignore_index in range(len(mapping)):
            mapping[ignore_index] = ignore_index
        return mapping

    def _create_datasets(self) -> list[Any]:
        """Return the training Dataset and, if there is one, the test Dataset."""
        splits = (True, False) if self.has_test_dataset else (True,)
        datasets = [self.create_dataset(train) for train in splits]
        for dataset in datasets:
            name = type(dataset).__name__
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
                raise DataError(f"{name} must have __len__ and __getitem__")
            if not len(dataset):
                raise DataError(f"{name} is empty")
        return datasets


def _name_inputs(item: CollatedBatch) -> dict[str, Any]:
    if type(item.inputs) is tuple:
        return {str(index): value for index, value in enumerate(item.inputs)}
    return item.inputs if isinstance(item.inputs, dict) else {"": item.inputs}


def _create_examples(
    dataset: Any,
    scan: ItemScan,
    class_mapping: np.ndarray | None,
    rows: np.ndarray,
    description: Description,
    device: torch.device,
    is_test: bool,
) -> DatasetExamples:
    inputs, _, omitted_keys = read_first_item(dataset)
    shape = tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else ()
    if shape and description.input_shape and shape != description.input_shape:
        raise DataError(f"the inputs have shape {shape}, and the run's {description.input_shape}")
    labels = None
    if scan.labels is not None:
        rows = rows[~np.isin(scan.labels[rows], _list_ignored(get_ignore_index(description)))]
        labels = scan.labels[rows] if class_mapping is None else class_mapping[scan.labels[rows]]
        rows, labels = rows[labels != IGNORE_INDEX], labels[labels != IGNORE_INDEX]
    cached_items = cache_items(dataset, rows) if is_test else None
    non_finite_rows = scan.non_finite_rows
    if non_finite_rows is None and cached_items:
        with seed_global_generators(0):
            non_finite_rows = [
                row
                for row, item in cached_items.items()
                if not is_finite(collate(dataset, [item]).list_tensors())
            ]
    non_finite_indices = np.flatnonzero(np.isin(rows, non_finite_rows or []))
    return DatasetExamples(
        dataset=dataset,
        cached_items=cached_items,
        rows=rows,
        labels=labels,
        class_mapping=None if class_mapping is None else torch.from_numpy(class_mapping),
        device=device,
        omitted_keys=omitted_keys,
        non_finite_items={int(index): int(rows[index]) for index in non_finite_indices},
        is_scanned=non_finite_rows is not None,
    )


def _list_ignored(ignore_index: int | None) -> list[int]:
    return [IGNORE_INDEX] if ignore_index is None else [IGNORE_INDEX, ignore_index]


def _list_class_ids(dataset: Any, scan: ItemScan, ignore_index: int | None) -> list[int]:
    """Return the class numbers that occur, in ascending order, after checking their range."""
    values = sorted(scan.item_counts.keys() - _list_ignored(ignore_index))
    class_count = len(get_class_names(dataset) or ()) or _MAX_NUMBERED_CLASSES
    for value in values[:1] + values[-1:]:
        if not 0 <= value < class_count:
            item = "a target" if scan.labels is None else f"item {np.argmax(scan.labels == value)}"
            raise DataError(
                f"{item} has the class number {value}, outside 0 to {class_count - 1:,}. If it "
                f"marks unlabelled targets, set data.ignore_index={value}. For regression, return "
                "the target as a float"
            )
    return values


def _has_sentinel(values: Sequence[int]) -> bool:
    """Whether the last of the ascending `values` is isolated, as 255 is in many masks.

    Token ids have gaps too, but then most lower numbers are unused as well.
    """
    if len(values) < 2:
        return values[-1] == 255
    gap = values[-1] - values[-2]
    if values[-1] == 255:
        return gap > 1
    return gap > _MIN_SENTINEL_GAP and 2 * (len(values) - 1) > values[-2]


def _format_withheld_name(number: int) -> str:
    return f"(class {number})"


def _drop_withheld(names: Sequence[str | None]) -> list[str]:
    return [name for name in names if name is not None]


def _get_item_attribute(dataset: Any, name: str) -> np.ndarray | None:
    """Return an attribute that has one value for each item."""
    if (values := getattr(dataset, name, None)) is None:
        return None
    if len(values) != len(dataset):
        raise DataError(
            f"{type(dataset).__name__}.{name} has {len(values):,} values for {len(dataset):,} items"
        )
    return np.asarray(values)


def _count_people(
    dataset: Any, scan: ItemScan, class_count: int, ignore_index: int | None
) -> np.ndarray:
    if scan.labels is None:
        counts = np.array([scan.item_counts[number] for number in range(class_count)])
        return counts * (np.arange(class_count) != ignore_index)
    codes = np.where(scan.labels == ignore_index, -1, scan.labels)
    return count_people(codes, _get_item_attribute(dataset, "person_ids"), class_count)


def _count_positive_people(dataset: Any, scan: ItemScan, label_count: int) -> np.ndarray:
    if (people := _get_item_attribute(dataset, "person_ids")) is not None:
        people = np.repeat(people, list(map(len, scan.positives)))
    return count_people(np.concatenate(scan.positives), people, label_count)
