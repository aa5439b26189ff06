"""Tells from a row of metrics.jsonl which sites a figure lacks."""

from collections.abc import Mapping, Sequence
from typing import Any

SITE_MEAN_SUFFIX = "_site_mean"
_MAX_LISTED_NAME_COUNT = 5


def count_sites(row: Mapping[str, Any]) -> int:
    """Return the number of sites that the row's scores should cover; 0 for the server's scores."""
    return len(row.get("sites", ())) + len(row.get("missing_sites", ()))


def find_missing_sites(row: Mapping[str, Any], metric: str) -> list[str]:
    """Return the sites that sent no score, and those at which `metric` is undefined."""
    if metric in ("test_auroc", "test_balanced_accuracy"):  # These pool all sites' counts.
        metric = "test_loss"
    names = {metric, metric.removesuffix(SITE_MEAN_SUFFIX)}
    undefined = [site for site, scores in row.get("sites", {}).items() if names.isdisjoint(scores)]
    return [*row.get("missing_sites", ()), *undefined]


def find_uncovered_sites(row: Mapping[str, Any]) -> list[str]:
    """Return the sites that any score of the row lacks."""
    metrics = (key for key in row if key.startswith("test_"))
    names = (name for metric in metrics for name in find_missing_sites(row, metric))
    return list(dict.fromkeys([*row.get("missing_sites", ()), *names]))


def join_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAME_COUNT
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAME_COUNT]) + suffix


def describe_missed_rounds(missed_counts: Mapping[str, int], round_count: int) -> str:
    ranked = sorted(missed_counts.items(), key=lambda item: -item[1])
    return join_names(
        [f"{site} missed {count:,} of {round_count:,} rounds" for site, count in ranked]
    )
