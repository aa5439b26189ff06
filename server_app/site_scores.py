"""Combines the sites' evaluations into a round's scores."""

import logging
import math
from collections import defaultdict
from typing import Any

from server_app.coverage import SITE_MEAN_SUFFIX
from strategies.round.coordinator import RoundCoordinator
from strategies.round.wire import (
    BASELINE_PREFIX,
    NO_EXAMPLES,
    TARGET_COUNT_KEY,
    VALIDATION_COUNT_KEY,
    VALIDATION_LOSS_KEY,
    EvaluatedInDetail,
)
from workloads.class_statistics import ClassStatistics
from workloads.language import compute_perplexity

log = logging.getLogger("fedcams")

# Each is a mean over targets, so the sites' weighted mean is its value on all their data.
_DECOMPOSABLE_METRICS = ("test_loss", "test_accuracy", "test_mae")


def build_site_scores(
    coordinator: RoundCoordinator, class_count: int, *, is_simulated: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the entries for the round's row, and the details that only summary.json has.

    A mean of AUCs is not the AUC of the pooled data, so a custom metric's name says what it is.
    """
    names, sites, detailed_sites = coordinator.names, {}, {}
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    pooled, pooled_count = None, 0
    for client, reply in coordinator.evaluations.items():
        metrics = {key: value for key, value in reply.metrics.items() if math.isfinite(value)}
        weight = max(1, metrics.get(TARGET_COUNT_KEY, reply.examples))
        scores = {f"test_{key}": value for key, value in metrics.items() if key[:1] != "#"}
        for name, value in scores.items():
            is_exact = len(names) == 1 or name in _DECOMPOSABLE_METRICS
            key = name if is_exact else name + SITE_MEAN_SUFFIX
            sums[key] += value * weight
            weights[key] += weight
        auroc = {}
        if isinstance(reply, EvaluatedInDetail):
            try:
                statistics = ClassStatistics.deserialize(reply.statistics.data, class_count)
            except ValueError as error:
                log.warning("Round %d, site %s: %s", coordinator.round, names[client], error)
            else:
                pooled, pooled_count = (
                    pooled + statistics if pooled else statistics,
                    pooled_count + 1,
                )
                auroc = statistics.compute_scores()
        entry = {"examples": reply.examples, **scores}
        sites[names[client]] = auroc | entry if class_count == 2 else entry
        baseline = {k[1:]: value for k, value in metrics.items() if k.startswith(BASELINE_PREFIX)}
        detailed_sites[names[client]] = auroc | entry | baseline
    pooled = pooled if pooled_count == len(sites) else None
    row: dict[str, Any] = {**pooled.compute_scores()} if pooled and class_count == 2 else {}
    row |= {key: total / weights[key] for key, total in sums.items()} | {"sites": sites}
    if "test_loss" in row and row.pop(f"test_perplexity{SITE_MEAN_SUFFIX}", None):
        row["test_perplexity"] = compute_perplexity(row["test_loss"])
    # If a simulated client has no test examples, the others have them all.
    if missing_names := [
        name
        for client, name in enumerate(names)
        if name not in sites
        and not (is_simulated and coordinator.dropped.get(client) == NO_EXAMPLES)
    ]:
        row["missing_sites"] = missing_names
    return row, (pooled.compute_details() if pooled else {}) | row | {"sites": detailed_sites}


def build_validation_scores(coordinator: RoundCoordinator) -> dict[str, Any]:
    """Return the row's `validation_loss`, and `validation_by_site` with each loss and weight."""
    by_site = {}
    for client, reply in coordinator.evaluations.items():
        loss, count = (
            reply.metrics.get(k, math.nan) for k in (VALIDATION_LOSS_KEY, VALIDATION_COUNT_KEY)
        )
        if math.isfinite(loss) and 0 < count < math.inf:
            by_site[coordinator.names[client]] = [loss, count]
    if not by_site:
        return {}
    total = sum(loss * count for loss, count in by_site.values())
    mean = total / sum(count for _, count in by_site.values())
    return {"validation_loss": mean, "validation_by_site": by_site}
