"""Which class names a site reports, for every kind of data.

A directory name or a label can be a person's name, so a name leaves a site only if
`data.min_count` people have it. Without known people, each example counts as one.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from workloads.data.agreement import (
    MAX_CLASSES,
    create_holdout_mask,
    find_class_indices,
    find_disjoint_sites,
    format_list,
    normalize_name,
    require_class_indices,
)
from workloads.source import Data, DataError, Misfit, Source, Survey

log = logging.getLogger("fedcams")

DEFAULT_MIN_COUNT = 5
MAX_SMALL_CATEGORY_COUNT = 20
"""More distinct names than this may be those of people."""
# The mean size of that many classes, in units of data.min_count, below which none is reported.
_MIN_MEAN_CLASS_SIZE = 4


def count_people(codes: np.ndarray, people: np.ndarray | None, class_count: int) -> np.ndarray:
    """Return the number of distinct `people` in each class. A negative code has no class."""
    if people is not None:
        pairs = np.unique(
            (np.unique(people, return_inverse=True)[1] * class_count + codes)[codes >= 0]
        )
        codes = pairs % max(1, class_count)
    return np.bincount(
        codes[codes >= 0] if codes.min(initial=0) < 0 else codes, minlength=class_count
    )


def hold_out_people(people: np.ndarray, fraction: float) -> np.ndarray:
    """Return which examples are for testing. All of a person's examples are in one split."""
    _, first_rows, codes = np.unique(people, return_index=True, return_inverse=True)
    is_test: np.ndarray = create_holdout_mask(len(first_rows), fraction)[
        first_rows.argsort().argsort()[codes]
    ]
    return is_test


@dataclass(frozen=True, kw_only=True)
class NamedClasses:
    """The settings of a source whose examples have named classes."""

    holdout: float = 0.2
    classes: tuple[str | int, ...] | None = None
    min_count: int = DEFAULT_MIN_COUNT
    is_private: bool = False
    """Set by `privacy.epsilon`: a site reports no class, and refuses no data for its classes."""

    def __post_init__(self) -> None:
        if not 0 <= self.holdout < 1:
            raise ValueError(f"holdout={self.holdout} must be at least 0 and below 1")
        if self.classes is not None and len(set(self.classes)) != len(self.classes):
            raise ValueError(f"classes={list(self.classes)} names a class twice")
        if self.min_count < 1:
            raise ValueError(f"min_count={self.min_count} must be at least 1")

    def survey_for_server(self) -> Survey:
        survey: Survey = self.survey()  # type: ignore[attr-defined]
        return survey | {"classes": []} if self.is_private else survey

    def require_public_classes(self, has_server_classes: bool) -> None:
        if not self.is_private or self.classes is not None:
            return
        if not has_server_classes:
            raise DataError(
                "under privacy.epsilon sites don't report their classes: list them as "
                "data.classes=[...]"
            )
        log.warning(
            "The class names come from this machine's data, and privacy.epsilon doesn't cover "
            "them. If they are not public, list those that are as data.classes=[...]"
        )

    def select_reportable(
        self, names: Sequence[str], person_counts: np.ndarray, *, knows_people: bool
    ) -> np.ndarray:
        """Return which of `names` the survey may hold, and log the others."""
        is_present = person_counts > 0
        is_reportable = person_counts >= self.min_count
        reason = f"fewer than data.min_count={self.min_count} examples or people have each"
        if not knows_people and is_present.sum() > MAX_SMALL_CATEGORY_COUNT:
            mean_size = person_counts[is_present].mean()
            if self.min_count > 1 and mean_size < _MIN_MEAN_CLASS_SIZE * self.min_count:
                is_reportable[:] = False
                reason = f"so many classes of {mean_size:.0f} examples may each be a person"
        if withheld := list(compress(names, is_present & ~is_reportable)):
            log.warning(
                "These class names are not reported, as %s: %s", reason, format_list(withheld)
            )
        return is_reportable

    def agree_on_classes(self, reported: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
        """Return the union of the sites' classes. Sites may differ in letter case."""
        if self.classes is not None:
            classes = tuple(normalize_name(str(name)) for name in self.classes)
            reasons = {
                site: f"data.classes lacks its {format_list(unknown)}"
                for site, names in reported.items()
                if (unknown := np.array(names)[find_class_indices(names, classes) < 0].tolist())
            }
        else:
            spellings, reasons = dict[str, str](), {}
            for site, names in reported.items():
                site_spellings: dict[str, str] = {}
                for name in sorted(names):
                    if (other := site_spellings.setdefault(name.casefold(), name)) != name:
                        reasons[site] = (
                            f"its classes {other!r} and {name!r} differ only in letter case. List "
                            "the classes as data.classes=[...]: with one spelling to merge them, "
                            "or with both to keep them apart"
                        )
                spellings = site_spellings | spellings
            for site in find_disjoint_sites(
                {s: set(map(str.casefold, n)) for s, n in reported.items()}
            ):
                reasons[site] = (
                    f"no other site has any of its classes ({format_list(reported[site])}). Rename "
                    "them or, if they are different classes, list all as data.classes=[...]"
                )
            classes = tuple(spellings[key] for key in sorted(spellings, key=_get_sort_key))
        if reasons:
            raise Misfit(reasons)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise DataError(
                f"training needs from 2 to {MAX_CLASSES:,} classes, and the data has "
                f"{format_list(classes) or 'none'}"
            )
        return classes

    def agree_on_reported_classes(self, reported: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
        names = {name for site_names in reported.values() for name in site_names}
        self.require_public_classes(bool(names))
        if self.classes is None and len(names) < 2 and self.min_count > 1:
            raise DataError(
                f"training needs 2 classes, and the data reports {format_list(names) or 'none'}. "
                f"The name of a small class is withheld (data.min_count={self.min_count}): list "
                "the classes as data.classes=[...] or, if no name identifies a person, set "
                "data.min_count=1"
            )
        return self.agree_on_classes(reported)

    def map_class_indices(
        self, names: Sequence[str], person_counts: np.ndarray, classes: Sequence[str] | None
    ) -> np.ndarray:
        """Return the index of each of `names` in `classes`, or -1 for a rare one that they lack.

        Raises:
            DataError: `classes` lack a name that `data.min_count` people have.
        """
        indices = find_class_indices(names, classes or ())
        is_common = (person_counts >= self.min_count) & (not self.is_private)
        require_class_indices(list(compress(names, is_common)), classes)
        if omitted := list(compress(names, (indices < 0) & (person_counts > 0))):
            log.warning(
                "Left out the examples of %s: the run has no such class. To train on them, list "
                "all classes as data.classes=[...]",
                format_list(omitted),
            )
        return indices


def _get_sort_key(name: str) -> tuple[bool, int, str]:
    is_number = name.isascii() and name.isdigit()
    return not is_number, int(name) if is_number else 0, name


def check_test_classes(
    train_targets: np.ndarray, test_targets: np.ndarray, classes: Sequence[str]
) -> None:
    """A separate test split can have placeholder labels, such as `unknown`."""
    test_classes = np.unique(test_targets)
    untrained = [classes[index] for index in np.setdiff1d(test_classes, train_targets)]
    if not untrained or not len(train_targets):
        return
    if len(untrained) == len(test_classes):
        raise DataError(
            f"no training example has any class of the test split ({format_list(untrained)}): "
            "label the test split like the training split, or remove it"
        )
    log.warning("Only test examples have these classes here: %s", format_list(untrained))


def explain_withheld_score(source: Source, data: Data) -> str | None:
    """Return why a site must not report a score of `data.test`, or None if it may."""
    if not isinstance(source, NamedClasses) or data.public or data.test is None:
        return None
    person_count = len(data.test) if data.test_person_count is None else data.test_person_count
    if person_count >= source.min_count:
        return None
    return f"its test data has fewer than data.min_count={source.min_count} people"
