"""Each site's local-only, federated and personalised scores, side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedcams.report import text
from fedcams.report.groups import Group, format_overrides, format_settings, get_seed
from fedcams.report.measures import ACCURACY, AUROC
from fedcams.report.runs import Floats
from fedcams.report.tables import ABSENT, Cell, Table, Value, build_text_cell

PERSONALIZATION_KEY = "local.personalized_parameters"
MAX_SITE_ROWS = 30
_METRICS = {ACCURACY: "accuracy", "test_mae": "MAE", AUROC: "AUROC", "test_loss": "loss"}
_LOCAL, _FEDERATED, _PERSONALIZED = "Local only", "Federated", "Personalised"

SiteScores = dict[str, dict[str, float]]


@dataclass(frozen=True)
class SiteComparison:
    """Groups that differ only in `local.personalized_parameters`.

    Attributes:
        models: For each column's heading, the sites' scores in each seed.
    """

    groups: list[Group]
    models: dict[str, list[SiteScores]]


def find_site_comparisons(groups: Sequence[Group]) -> list[SiteComparison]:
    """Combine the groups that have scores by site, in the order of each one's first group."""
    by_settings = defaultdict(list)
    for group in groups:
        if scores_by_seed := _get_scores_by_seed(group):
            settings = group.differences | format_settings(group.runs[0])
            settings.pop(PERSONALIZATION_KEY, None)
            by_settings[frozenset(settings.items())].append((group, scores_by_seed))
    return [_combine_groups(members) for members in by_settings.values()]


def _get_scores_by_seed(group: Group) -> dict[str, SiteScores]:
    runs = group.longest_runs
    return {get_seed(run): run.summary.sites for run in runs if run.summary and run.summary.sites}


def _combine_groups(members: list[tuple[Group, dict[str, SiteScores]]]) -> SiteComparison:
    members = sorted(members, key=lambda member: _get_personalized_parameters(member[0]))
    # A seed may determine the partition, so the columns use the same seeds where there are any.
    common_seeds = set.intersection(*(set(by_seed) for _, by_seed in members))
    models: dict[str, list[SiteScores]] = {_LOCAL: []}
    for group, by_seed in members:
        seeds = [by_seed[seed] for seed in by_seed if seed in common_seeds or not common_seeds]
        parameters = _get_personalized_parameters(group)
        models[f"{_PERSONALIZED} {parameters}" if parameters else _FEDERATED] = seeds
        models[_LOCAL] = models[_LOCAL] or [
            sites
            for sites in seeds
            if any(key.startswith("local_") for scores in sites.values() for key in scores)
        ]
    return SiteComparison([group for group, _ in members], {k: v for k, v in models.items() if v})


def _get_personalized_parameters(group: Group) -> str:
    parameters = group.runs[0].settings.get(PERSONALIZATION_KEY)
    return text.format_setting(parameters) if parameters else ""


def build_site_tables(comparison: SiteComparison, name_suffix: str = "") -> list[Table]:
    """Return a table for each of accuracy, MAE, AUROC and loss that some site has."""
    seeds = [sites for seeds in comparison.models.values() for sites in seeds]
    names = sorted({name for sites in seeds for name in sites}, key=text.get_natural_key)
    examples = np.nan_to_num(_average_seeds(seeds, names, "examples"))
    tables = []
    for metric, metric_name in _METRICS.items():
        columns = {}
        for heading, model_seeds in comparison.models.items():
            key = metric.replace("test_", "local_") if heading == _LOCAL else metric
            if not np.isnan(values := _average_seeds(model_seeds, names, key)).all():
                columns[heading] = values
        if columns:
            name = f"sites_{metric_name.lower()}{name_suffix}"
            tables.append(_build_table(name, comparison.groups, metric, names, examples, columns))
    return tables


def _average_seeds(seeds: Sequence[SiteScores], names: Sequence[str], key: str) -> Floats:
    """Return each site's mean over the seeds in which it has `key`, or NaN if there is none."""
    values = np.array([[sites.get(name, {}).get(key) for name in names] for sites in seeds], float)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0))


def _build_table(
    name: str,
    groups: list[Group],
    metric: str,
    site_names: list[str],
    examples: Floats,
    columns: dict[str, Floats],
) -> Table:
    def build_row(row_name: str, example_count: float, scores: Floats) -> list[Cell]:
        return [
            build_text_cell(text.escape_controls(row_name)),
            Cell(f"{example_count:,.0f}", (example_count,)),
            *(
                Cell(ABSENT, (None,))
                if np.isnan(score)
                else Cell(text.format_score(metric, score), (score,))
                for score in scores.tolist()
            ),
        ]

    scores = np.stack(list(columns.values()), axis=1)
    shown = sorted(np.argsort(-examples, kind="stable")[:MAX_SITE_ROWS].tolist())
    rows = [build_row(site_names[index], float(examples[index]), scores[index]) for index in shown]
    # Totals over different sites could not be compared.
    is_complete = ~np.isnan(scores).any(axis=1)
    weights = examples[is_complete]
    with np.errstate(invalid="ignore", over="ignore"):
        totals = weights @ scores[is_complete] / weights.sum()
    total_name = "All sites" if is_complete.all() else f"{len(weights):,} of {len(scores):,} sites"
    rows.append(build_row(total_name, float(weights.sum()), totals))

    note = "On each site's own test rows, averaged over seeds. The total is weighted by examples"
    note += ", so it is not the pooled AUROC." if metric == AUROC else "."
    if len(shown) < len(site_names):
        note += f" These are the {len(shown)} largest sites; --export writes all to sites.csv."
    setting = {k: v for k, v in groups[0].differences.items() if k != PERSONALIZATION_KEY}
    title = f"{text.format_metric_name(metric)} by site"
    return Table(
        name,
        f"{title}: {format_overrides(setting)}" if setting else title,
        note,
        {"Site": ("site",), "Examples": ("examples",)}
        | {heading: (heading[0].lower() + heading[1:].replace(" ", "_"),) for heading in columns},
        rows,
        [groups[0]] * len(rows),
        shows_settings=False,
        has_total=True,
        conclusion=" ".join(_describe_gains(metric, columns)),
    )


def _describe_gains(metric: str, columns: dict[str, Floats]) -> Iterator[str]:
    """Yield a sentence for each model: the sites at which it beats each simpler model."""
    sign = 1 if metric in (ACCURACY, AUROC) else -1
    for heading, scores in columns.items():
        baselines = {_LOCAL: "training alone"} if heading != _LOCAL else {}
        if heading not in (_LOCAL, _FEDERATED):
            baselines[_FEDERATED] = "the federated model"
        clauses = []
        for baseline in filter(columns.__contains__, baselines):
            gains = sign * (scores - columns[baseline])
            gains = np.round(gains[~np.isnan(gains)], 12)
            clause = f"than {baselines[baseline]} at {(gains > 0).sum():,} of "
            clause += text.format_count(len(gains), "site")
            tie_count = (gains == 0).sum()
            clauses.append(f"{clause} (equal at {tie_count:,})" if tie_count else clause)
        if clauses:
            subject = heading.replace(_PERSONALIZED, "Personalising", 1)
            subject = "Federating" if heading == _FEDERATED else subject
            yield f"{subject} gives better {_METRICS[metric]} {', and '.join(clauses)}."


def iterate_site_rows(groups: Sequence[Group]) -> Iterator[Sequence[Value]]:
    """Yield a header, then a row for each score of each site of each run."""
    yield ("setting", "seed", "site", "examples", "metric", "value")
    for group in groups:
        name = group.name
        for run in group.runs:
            for site, scores in run.summary.sites.items() if run.summary else ():
                example_count = int(scores.get("examples", 0))
                for metric, value in scores.items():
                    if metric != "examples":
                        yield name, run.settings.get("seed"), site, example_count, metric, value
