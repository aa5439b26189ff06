"""Helpers for all sources of users' data: the holdout split, survey validation, class indices."""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from workloads.source import AMBIGUITY_KEY, DataError, DescriptionMismatchError, Misfit, Survey

MAX_CLASSES = 50_000
Name = Annotated[str, msgspec.Meta(max_length=500)]
Names = Annotated[list[Name], msgspec.Meta(max_length=MAX_CLASSES)]
T = TypeVar("T")
_GOLDEN_RATIO_STEP = 0x9E3779B9


def create_holdout_mask(count: int, fraction: float) -> np.ndarray:
    """Return which examples are for testing. Appending examples moves none between the splits.

    Multiples of the golden ratio are evenly distributed over any range and any stride of indices.
    """
    positions = np.arange(1, count + 1, dtype=np.uint32) * np.uint32(_GOLDEN_RATIO_STEP)
    return positions < np.uint32(fraction * 2**32)


def is_held_out(index: int, fraction: float) -> bool:
    """Return entry `index` of `create_holdout_mask`, for a stream of unknown length."""
    return (index + 1) * _GOLDEN_RATIO_STEP % 2**32 < int(fraction * 2**32)


def validate_surveys(surveys: Mapping[str, Survey], kind: type[T]) -> dict[str, T]:
    """Return the surveys as `kind`, sorted by site. Raise `Misfit` for those that don't convert."""
    result, reasons = {}, {}
    for site in sorted(surveys):
        if isinstance(reason := surveys[site].get(AMBIGUITY_KEY), str):
            reasons[site] = "".join(filter(str.isprintable, reason[:1000]))
            continue
        try:
            result[site] = msgspec.convert(surveys[site], kind)
        except msgspec.ValidationError as error:
            reasons[site] = f"its survey is of another kind of data, or too large ({error})"
    if reasons:
        raise Misfit(reasons)
    if not result:
        raise DataError("no site has described its data")
    return result


def normalize_name(name: str) -> str:
    """macOS stores `é` as two characters, and spreadsheets leave spaces around a value."""
    return unicodedata.normalize("NFC", name).replace("\0", "").strip()


def format_list(names: Iterable[Any], max_count: int = 12) -> str:
    shown = [repr(name)[:60] for name in names]
    omitted_count = len(shown) - max_count
    return ", ".join(shown[:max_count]) + f" and {omitted_count:,} more" * (omitted_count > 0)


def format_rows(row_numbers: np.ndarray) -> str:
    return format_list(row_numbers[:1000].tolist(), 5)


def format_list_setting(key: str, names: Iterable[str]) -> str:
    """Return `key=[names]`, quoted so that it can be pasted into a shell."""
    items = (
        '"{}"'.format(name.replace('"', '\\"')) if re.search(r"""[][,'"\\]""", name) else name
        for name in names
    )
    setting = f"{key}=[{','.join(items)}]"
    return setting if re.fullmatch(r"[\w.,=\[\]-]+", setting) else shlex.quote(setting)


def find_disjoint_sites(names: Mapping[str, set[str]]) -> list[str]:
    """Return the sites with several names, none of which another site has."""
    candidates = [site for site in names if len(names[site]) > 1]
    return [
        site
        for site in candidates
        if len(candidates) > 1 and all(names[site].isdisjoint(names[s]) for s in names if s != site)
    ]


def find_class_indices(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Return each name's index in `classes`, or -1."""
    exact = {name: index for index, name in enumerate(classes)}
    folded = {name.casefold(): index for name, index in exact.items()}
    return np.array([exact.get(n, folded.get(n.casefold(), -1)) for n in names], np.int64)


def require_class_indices(names: Sequence[str], classes: Sequence[str] | None) -> np.ndarray:
    indices = find_class_indices(names, classes or ())
    if unknown := [name for name, index in zip(names, indices, strict=True) if index < 0]:
        raise DescriptionMismatchError(
            f"this data has classes that the run lacks: {format_list(unknown)}. "
            f"The run's classes are {format_list(classes or ())}",
            "it has classes that the run lacks",
        )
    return indices


def require_path(path: str | None, example: str) -> str:
    if path is None:
        raise DataError(f"data.path must be set: add data.path={example}")
    return path
