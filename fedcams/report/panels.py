"""Distribute a report's curves over panels, so that the curves of each can be distinguished."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedcams.report.groups import Group, find_varying_keys, format_overrides
from fedcams.report.text import get_natural_key

# Paul Tol's "vibrant" and "muted" colours, which colour-blind readers can distinguish.
COLOURS = (
    *("#0077bb", "#ee7733", "#009988", "#cc3311", "#332288", "#33bbee"),
    *("#ee3377", "#999933", "#882255", "#117733", "#aa4499", "#555555"),
)
GREY = "#c8ccd2"
MAX_PANEL_COUNT = 12
MAX_LINE_COUNT = 8


@dataclass(frozen=True)
class Line:
    group: Group
    label: str
    colour: str


@dataclass(frozen=True)
class Panel:
    title: str
    lines: list[Line]


def arrange_panels(
    groups: Sequence[Group], get_label: Callable[[Group], str], get_rank: Callable[[Group], float]
) -> list[Panel]:
    """Colour more than `MAX_LINE_COUNT` groups by one setting, and split them by the others.

    If no setting splits them well, or they have custom labels, the best groups get the colours.
    """
    if len(groups) > MAX_LINE_COUNT and not any(group.has_custom_label for group in groups):
        keys = find_varying_keys([group.differences for group in groups])
        splits = (_split_by_key(groups, key) for key in keys)
        if panels := min(filter(None, splits), key=len, default=None):
            return panels
    others: Sequence[Group] = ()
    if len(groups) > len(COLOURS):
        ranking = sorted(groups, key=get_rank)
        groups, others = ranking[:MAX_LINE_COUNT], ranking[MAX_LINE_COUNT:]
    lines = [Line(g, get_label(g), colour) for g, colour in zip(groups, COLOURS, strict=False)]
    return [Panel("", lines + [Line(group, f"{len(others)} others", GREY) for group in others])]


def _split_by_key(groups: Sequence[Group], key: str) -> list[Panel] | None:
    if not all(key in group.differences for group in groups):
        return None
    values = sorted({group.differences[key] for group in groups}, key=get_natural_key)
    if len(values) > len(COLOURS):
        return None
    lines = defaultdict(list)
    for group in groups:
        others = dict(group.differences)
        value = others.pop(key)
        line = Line(group, f"{key}={value}", COLOURS[values.index(value)])
        lines[format_overrides(others)].append(line)
    if len(lines) > min(MAX_PANEL_COUNT, len(groups) / 2):
        return None
    return [Panel(title, lines[title]) for title in sorted(lines, key=get_natural_key)]
