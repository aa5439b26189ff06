"""Select runs by their settings, keep the best of a tuning grid, and apply custom labels."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from conf.typed import suggest_choice
from fedcams.report import text
from fedcams.report.groups import (
    Group,
    add_default_labels,
    find_varying_keys,
    format_all_settings,
    format_overrides,
    format_settings,
    is_object,
)
from fedcams.report.runs import Run

DEFAULT_TUNED_KEYS = ("strategy.*", "local.*")


def match_runs(selector: str, runs: Sequence[Run]) -> list[bool]:
    """Return whether each run meets all of the selector's conditions. At least one must."""
    settings = [format_all_settings(run) for run in runs]
    known_keys = dict.fromkeys(key for values in settings for key in values)
    try:
        conditions = shlex.split(selector)
    except ValueError as error:
        raise ValueError(f"the selector {selector!r} can't be parsed: {error}") from error
    matches = [True] * len(runs)
    for condition in conditions or [""]:
        if not (parsed := re.fullmatch(r"([^=!]+)(!?=)(.+)", condition, re.DOTALL)):
            raise ValueError(f"{condition!r} is not a condition: write KEY=VALUE or KEY!=VALUE")
        key, operator, choices = parsed.groups()
        if key not in known_keys:
            raise ValueError(f"no run has the setting {key}. {suggest_choice(key, known_keys)}")
        # A comma inside brackets belongs to a list.
        allowed = set(map(_normalize_value, [choices, *re.split(r",(?![^[]*\])", choices)]))
        for index, values in enumerate(settings):
            is_allowed = key in values and _normalize_value(values[key]) in allowed
            matches[index] &= is_allowed == (operator == "=")
    if not any(matches):
        raise ValueError(f"no run matches {selector!r}")
    return matches


def _normalize_value(value: str) -> str | float:
    with suppress(ValueError):
        return float(value)
    return value


def select_runs(runs: Sequence[Run], selectors: Sequence[str]) -> list[Run]:
    """Return the runs that match any selector, or all runs if there is none."""
    matches = [match_runs(selector, runs) for selector in selectors]
    return [run for i, run in enumerate(runs) if not matches or any(row[i] for row in matches)]


def select_best(
    groups: Sequence[Group], patterns: Sequence[str], get_rank: Callable[[Group], float]
) -> list[Group]:
    """Of groups that differ only in keys that match `patterns`, keep the one of lowest rank."""
    settings = [group.differences | format_settings(group.runs[0]) for group in groups]
    settings = [
        {k: v for k, v in values.items() if k != "strategy._target_" or not is_object(v)}
        for values in settings
    ]
    keys = {key for values in settings for key in values if not key.endswith("._target_")}
    tuned_keys = []
    for pattern in patterns:
        matches = [key for key in keys if fnmatchcase(key, pattern)]
        if not matches and pattern not in DEFAULT_TUNED_KEYS:
            hint = suggest_choice(pattern, sorted(keys))
            raise ValueError(f"no run has the setting {pattern}. {hint}")
        # Personalisation is a method to compare, unless its key is named.
        tuned_keys += [k for k in matches if k == pattern or k != "local.personalized_parameters"]
    grids = defaultdict(list)
    for group, values in zip(groups, settings, strict=True):
        grids[frozenset((k, v) for k, v in values.items() if k not in tuned_keys)].append(group)
    return add_default_labels([min(grid, key=get_rank) for grid in grids.values()], tuned_keys)


def apply_labels(groups: Sequence[Group], labels: Mapping[str, str]) -> list[Group]:
    """Return the labelled groups in the order of `labels`, then the others.

    Groups that share a selector keep, after its label, the settings in which they differ.
    """
    labelled: dict[int, Group] = {}
    for selector, label in labels.items():
        matches = match_runs(selector, [group.runs[0] for group in groups])
        indices = [i for i, is_match in enumerate(matches) if is_match and i not in labelled]
        keys = find_varying_keys([groups[index].differences for index in indices])
        for index in indices:
            suffix = format_overrides(
                {k: v for k, v in groups[index].differences.items() if k in keys}
            )
            full_label = ", ".join(filter(None, (text.escape_controls(label), suffix)))
            labelled[index] = replace(groups[index], label=full_label, has_custom_label=True)
    result = [*labelled.values(), *(g for index, g in enumerate(groups) if index not in labelled)]
    label, count = Counter(group.label for group in result).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} settings have the label {label!r}: give each its own")
    return result
