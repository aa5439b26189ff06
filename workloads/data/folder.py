"""data=folder: a directory of images for each class."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import torch

from workloads.data.agreement import (
    Name,
    Names,
    create_holdout_mask,
    require_path,
    validate_surveys,
)
from workloads.data.class_names import (
    NamedClasses,
    check_test_classes,
    count_people,
    hold_out_people,
)
from workloads.data.image_layout import (
    AmbiguousLayoutError,
    Layout,
    has_shared_classes,
    is_image,
    read_layout,
)
from workloads.data.images import ImageSettings
from workloads.data.pixel_range import SiteRange, ValueKind
from workloads.source import Data, Description, Examples, Misfit, Source, Survey
from workloads.versions import is_version_1

log = logging.getLogger("fedcams")


class _DirectorySurvey(msgspec.Struct, omit_defaults=True):
    classes: Names
    pixel_ranges: dict[ValueKind, SiteRange] = {}
    ambiguity: Name | None = None


@dataclass(frozen=True, kw_only=True)
class ImageFolder(NamedClasses, ImageSettings, Source):
    path: str | None = None
    class_level: Literal[1, 2] | None = None
    split_directories: bool | None = None
    """Whether directories such as `train` and `test` are splits. None infers it."""
    partition: str | None = None
    """The partition's name: with `natural`, two levels are clients and their classes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_image_settings()

    def has_local_data(self) -> bool:
        return self.path is not None

    def survey(self) -> Survey:
        survey: Survey = msgspec.to_builtins(self._create_survey())
        return survey

    def _create_survey(self) -> _DirectorySurvey:
        try:
            layout = self._read_layout(accept_ambiguous=False)
        except AmbiguousLayoutError as error:
            # A node surveys for a resumed run too, so only `describe` may refuse.
            return _DirectorySurvey([], ambiguity=str(error))
        paths = [entry.path for entry in layout.entries]
        pixel_ranges = self.survey_images(lambda index: (paths[index],) * 2, len(paths))
        _log_unused_files(layout.unused_paths)
        names, _, person_counts, people = _count_classes(layout)
        is_reportable = self.select_reportable(
            names, person_counts, knows_people=people is not None
        )
        classes = list(compress(names, is_reportable))
        return _DirectorySurvey(classes, {} if self.is_private else pixel_ranges)

    def describe(self, surveys: Mapping[str, Survey]) -> Description:
        by_site = validate_surveys(surveys, _DirectorySurvey)
        if reasons := {site: s.ambiguity for site, s in by_site.items() if s.ambiguity}:
            raise Misfit(reasons)
        return self.describe_images(
            self.agree_on_reported_classes({site: s.classes for site, s in by_site.items()}),
            {site: survey.pixel_ranges for site, survey in by_site.items()},
        )

    def load(self, description: Description, device: torch.device) -> Data:
        is_current = not is_version_1(description)
        layout = self._read_layout(accept_ambiguous=not is_current)
        names, codes, person_counts, person_ids = _count_classes(layout)
        targets = self.map_class_indices(names, person_counts, description.classes)[codes]
        has_class, is_test = targets >= 0, layout.get_test_mask()
        # With a natural partition the owners are the clients, and each keeps training images.
        people = layout.find_people() if is_current and self.partition != "natural" else None
        if not is_test.any() and people is not None:
            is_test = hold_out_people(people, self.holdout)
        elif not is_test.any():
            is_test = create_holdout_mask(len(targets), self.holdout)
        elif is_current:
            classes = description.classes or ()
            check_test_classes(targets[has_class & ~is_test], targets[has_class & is_test], classes)
        train_rows, test_rows = (np.flatnonzero(has_class & mask) for mask in (~is_test, is_test))

        def create_examples(rows: np.ndarray) -> Examples:
            paths = [layout.entries[row].path for row in rows]
            fraction = len(rows) / len(targets)
            return self.create_image_examples(
                lambda index: (paths[index],) * 2, targets[rows], fraction, description, device
            )

        all_owners = np.array(layout.get_owners(), object)
        owners, test_owners = (all_owners[rows].tolist() for rows in (train_rows, test_rows))
        return Data(
            train=create_examples(train_rows),
            test=create_examples(test_rows) if len(test_rows) else None,
            groups=None if None in owners else np.array(owners),
            test_groups=None if None in test_owners else np.array(test_owners),
            person_ids=None if person_ids is None else person_ids[train_rows],
            test_person_count=None if person_ids is None else len(set(person_ids[test_rows])),
        )

    def _read_layout(self, *, accept_ambiguous: bool) -> Layout:
        return read_layout(
            Path(require_path(self.path, "DIRECTORY")),
            class_level=self.class_level,
            split_directories=self.split_directories,
            is_natural_partition=self.partition == "natural",
            accept_ambiguous=accept_ambiguous,
        )


def _count_classes(layout: Layout) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the class names, each image's index among them, their sizes, and the people."""
    names, codes = np.unique(layout.get_class_names(), return_inverse=True)
    people = layout.find_people()
    if layout.class_index and not has_shared_classes({e.directories[:2] for e in layout.entries}):
        # The second level may hold patients, and a server can set data.class_level=2.
        people = np.array(layout.get_owners())
    return names.tolist(), codes, count_people(codes, people, len(names)), people


def _log_unused_files(paths: list[str]) -> None:
    if images := list(filter(is_image, paths)):
        log.warning(
            "Left out %d image(s) outside the classes of the training and test split, such as %s",
            *(len(images), images[0]),
        )
    if others := [path for path in paths if not is_image(path)]:
        suffixes = Counter(os.path.splitext(path)[1].lower() for path in others)
        counts = ", ".join(f"{count:,} {suffix!r}" for suffix, count in suffixes.most_common(8))
        log.info("Left out files that are not images (%s), such as %s", counts, others[0])
