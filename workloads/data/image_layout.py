"""What the directories of data=folder mean: splits, classes, clients and people."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workloads.data.agreement import format_list, normalize_name
from workloads.data.class_names import MAX_SMALL_CATEGORY_COUNT
from workloads.data.decoding import SUFFIXES
from workloads.source import DataError

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_SPLIT_NAMES = (*_TRAIN_NAMES, *_TEST_NAMES)
_CLASS_LIKE_NAMES = ("train", "valid")
"""Beside `car` or `invalid`, a directory of images with such a name is a class."""
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


class AmbiguousLayoutError(DataError):
    """A tree that a run of version 1 read by a guess. The message holds no user-chosen name."""


@dataclass(frozen=True)
class ImageEntry:
    path: str
    directories: tuple[str, ...]
    """Below the root, without the split's directory."""
    split: str | None = None


@dataclass(frozen=True)
class Layout:
    entries: list[ImageEntry]
    class_index: int
    """The index of the class among an entry's directories."""
    unused_paths: list[str]

    def get_class_names(self) -> list[str]:
        return [entry.directories[self.class_index] for entry in self.entries]

    def get_test_mask(self) -> np.ndarray:
        return np.array([entry.split in _TEST_NAMES for entry in self.entries])

    def get_owners(self) -> list[str | None]:
        """Return each image's directory at the level that holds no classes, if it has one."""
        return [
            entry.directories[1 - self.class_index] if len(entry.directories) > 1 else None
            for entry in self.entries
        ]

    def find_people(self) -> np.ndarray | None:
        """Return each image's person, or None if the owners are few, as hospitals are.

        An image outside the owners' directories counts as a separate person.
        """
        owners = self.get_owners()
        if len(set(owners) - {None}) <= MAX_SMALL_CATEGORY_COUNT:
            return None
        return np.array([owner or f"/{index}" for index, owner in enumerate(owners)])


def iterate_files(root: Path) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each visible file and its directories below `root`, in the same order on any system."""

    def visit(
        directory: str, parts: tuple[str, ...], ancestors: set[str]
    ) -> Iterator[tuple[str, tuple[str, ...]]]:
        if (real_path := os.path.realpath(directory)) in ancestors:  # A cycle of links.
            return
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: normalize_name(entry.name))
        except OSError as error:
            raise DataError(f"{directory} can't be read: {error.strerror}") from error
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
                continue
            if entry.is_dir():
                yield from visit(
                    entry.path, (*parts, normalize_name(entry.name)), ancestors | {real_path}
                )
            else:
                yield entry.path, parts

    return visit(str(root), (), set())


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def read_layout(
    root: Path,
    *,
    class_level: int | None,
    split_directories: bool | None,
    is_natural_partition: bool,
    accept_ambiguous: bool = False,
) -> Layout:
    """Read the tree under `root`. The keyword arguments are the settings of data=folder.

    `accept_ambiguous` is for a run of version 1, which chose the more probable meaning.

    Raises:
        DataError: The tree has no image of a class, or several meanings.
    """
    if not root.is_dir():
        raise DataError(f"data.path={root} is not a directory")
    files = list(iterate_files(root))
    entries = [ImageEntry(path, parts) for path, parts in files if parts and is_image(path)]
    if split_directories is None:
        has_splits = _has_most_images_in_splits(entries)
        if not accept_ambiguous:
            _require_unambiguous_splits(entries, has_splits)
        entries = _assign_splits(entries, strict=True) if has_splits else entries
    elif split_directories:
        entries = _assign_splits(entries, strict=False)
    # Unpacking an archive often leaves everything inside one more directory.
    while (
        class_level is None
        and len({entry.directories[0] for entry in entries}) == 1
        and all(len(entry.directories) > 1 for entry in entries)
    ):
        entries = [ImageEntry(e.path, e.directories[1:], e.split) for e in entries]
    level = class_level or _infer_class_level(root, entries, is_natural_partition, accept_ambiguous)
    entries = [entry for entry in entries if len(entry.directories) >= level]
    if not entries:
        raise DataError(
            f"{root} has no image in a class directory. Lay them out as {root / 'CLASS/1.jpg'}; "
            f"the suffixes are {' '.join(sorted(SUFFIXES))}"
        )
    used_paths = {entry.path for entry in entries}
    return Layout(entries, level - 1, [path for path, _ in files if path not in used_paths])


def _find_split_index(directories: tuple[str, ...]) -> int | None:
    return next((i for i, name in enumerate(directories) if name.lower() in _SPLIT_NAMES), None)


def _has_most_images_in_splits(entries: list[ImageEntry]) -> bool:
    """Only a directory that holds directories counts. Images directly in `test` have no class."""
    split_count = sum(_find_split_index(entry.directories[:-1]) is not None for entry in entries)
    unlabelled_count = sum(entry.directories[-1].lower() in _TEST_NAMES for entry in entries)
    return split_count > 0 and 2 * split_count > len(entries) - unlabelled_count


def _require_unambiguous_splits(entries: list[ImageEntry], has_splits: bool) -> None:
    """A name such as `test` may be a split, a class or a client. Raise unless only one fits."""
    inner_names, leaf_names, has_other_directory = set(), set(), False
    for directories in {entry.directories for entry in entries}:
        if (index := _find_split_index(directories)) is None:
            has_other_directory = True
        elif index < len(directories) - 1:
            inner_names.add(directories[index].lower())
        else:
            leaf_names.add(directories[index].lower())
    if has_splits:
        has_train_and_test = inner_names & {*_TRAIN_NAMES} and inner_names & {*_TEST_NAMES}
        is_unambiguous = leaf_names.isdisjoint(_TRAIN_NAMES) and (
            has_train_and_test or not has_other_directory
        )
    else:
        is_unambiguous = (
            not inner_names and len(leaf_names) < 2 and leaf_names <= {*_CLASS_LIKE_NAMES}
        )
    if not is_unambiguous:
        raise AmbiguousLayoutError(
            f"data.path has directories named {format_list(sorted(inner_names | leaf_names))}. Set "
            "data.split_directories=true if they separate training and test images, or "
            "data.split_directories=false if they are classes or clients"
        )


def _assign_splits(entries: list[ImageEntry], *, strict: bool) -> list[ImageEntry]:
    """Return the training images and those of one test split.

    If not `strict`, a split may be the last directory, and images in no split are for training.
    """
    assigned = []
    for entry in entries:
        directories = entry.directories
        index = _find_split_index(directories[:-1] if strict else directories)
        if index is None and not strict:
            assigned.append(ImageEntry(entry.path, directories, _TRAIN_NAMES[0]))
        elif index is not None and (rest := directories[:index] + directories[index + 1 :]):
            assigned.append(ImageEntry(entry.path, rest, directories[index].lower()))
    splits = {entry.split for entry in assigned}
    test_name = next((name for name in _TEST_NAMES if name in splits), None)
    return [entry for entry in assigned if entry.split in (*_TRAIN_NAMES, test_name)]


def _infer_class_level(
    root: Path, entries: list[ImageEntry], is_natural_partition: bool, accept_ambiguous: bool
) -> int:
    nested = [entry.directories[:2] for entry in entries if len(entry.directories) > 1]
    direct_parents = {entry.directories[0] for entry in entries if len(entry.directories) == 1}
    if 2 * len(nested) <= len(entries) or direct_parents >= {first for first, _ in nested}:
        return 1
    pairs = set(nested)
    if is_natural_partition and len({second for _, second in pairs}) < len(pairs):
        if accept_ambiguous or has_shared_classes(pairs):
            return 2
        raise AmbiguousLayoutError(
            "data.path has two levels of directories. Set data.class_level=1 if the first holds "
            "the classes, or data.class_level=2 if the second does"
        )
    firsts, seconds = (format_list(sorted(set(names)), 4) for names in zip(*pairs, strict=True))
    raise DataError(
        f"{root} has two levels of directories. Set data.class_level=1 if the classes are "
        f"{firsts}, or data.class_level=2 if they are {seconds}"
    )


def has_shared_classes(pairs: set[tuple[str, ...]]) -> bool:
    """Whether (first, second) directories are unambiguously clients and their classes.

    Otherwise they could be classes and their patients, a few of whom have two classes.
    """
    parent_counts = Counter(second for _, second in pairs).values()
    is_shared = 2 * sum(count > 1 for count in parent_counts) >= len(parent_counts)
    first_count = len({first for first, _ in pairs})
    return is_shared and len(parent_counts) <= max(MAX_SMALL_CATEGORY_COUNT, first_count)
