"""The tables of a report, each built once for the page, the terminal and CSV."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedcams.report import text
from fedcams.report.groups import Group, find_varying_keys, format_settings, get_seed
from fedcams.report.measures import (
    AUROC,
    BALANCED_ACCURACY,
    Link,
    compute_final_value,
    find_final_rounds,
    find_target_round,
    is_read_from_summary,
    list_metrics,
)
from fedcams.report.runs import Run, is_score
from fedcams.spreadsheet import write_csv
from server_app.coverage import (
    count_sites,
    describe_missed_rounds,
    find_missing_sites,
    find_uncovered_sites,
    join_names,
)

Value = str | float | None


@dataclass(frozen=True)
class Cell:
    """The displayed text, and the unrounded values for CSV."""

    text: str
    values: tuple[Value, ...]


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    columns: dict[str, tuple[str, ...]]  # a heading, and the CSV columns for its cells' values
    rows: list[list[Cell]]
    groups: list[Group]  # for each row
    shows_settings: bool = True  # if not, each row's first cell is its name
    has_total: bool = False  # whether the last row is the total
    conclusion: str = ""

    def format_csv(self) -> str:
        header = [name for names in self.columns.values() for name in names]
        rows = (
            [group.name, *(value for cell in row for value in cell.values), group.label]
            for group, row in zip(self.groups, self.rows, strict=True)
        )
        return format_csv([["setting", *header, "label"], *rows])


def format_csv(rows: Iterable[Sequence[Value]]) -> str:
    """Return CSV in which a spreadsheet finds no formula."""
    output = io.StringIO()
    write_csv(output, rows, "\r\n")
    return output.getvalue()


def list_main_scores(groups: Sequence[Group]) -> list[str]:
    return list(filter(is_score, list_final_metrics(groups)))[:2]


def list_final_metrics(groups: Sequence[Group]) -> list[str]:
    return list_metrics([run for group in groups for run in group.runs], include_summaries=True)


def build_results_table(groups: Sequence[Group], link: Link, last: int) -> Table:
    additional = [m for m in list_final_metrics(groups) if m in (AUROC, BALANCED_ACCURACY)]
    metrics = list(dict.fromkeys(list_main_scores(groups) + additional))
    has_epsilon = any("epsilon" in run.metrics for group in groups for run in group.runs)
    kept_rounds = [run.kept_round for group in groups for run in group.runs if run.rounds]
    has_kept_rounds = any(kept_round is not None for kept_round in kept_rounds)
    window = "the newest evaluation" if last == 1 else f"the mean of the last {last:,} rounds"
    if has_kept_rounds:
        fallback = f", or else {window}" if None in kept_rounds else ""
        window = f"those of the kept round, which has the lowest validation loss{fallback}"
    return Table(
        "results",
        "Results",
        f"Scores are {window}: the mean ± one standard deviation over the seeds that finished, "
        "or else ran longest. Link time is the time to send the bytes, if each client has "
        f"{link}.",
        {
            "Seeds": ("seeds", "seeds_diverged"),
            "Rounds": ("rounds", "rounds_planned"),
        }
        | (_KEPT_ROUND_COLUMN if has_kept_rounds else {})
        | {text.format_metric_name(metric): (metric, f"{metric}_std") for metric in metrics}
        | (_EPSILON_COLUMN if has_epsilon else {})
        | _COST_COLUMNS,
        [
            [
                build_seed_cell(group),
                build_progress_cell(group.longest_runs),
                *([_build_kept_round_cell(group.longest_runs)] if has_kept_rounds else []),
                *(build_score_cell(group.longest_runs, metric, last) for metric in metrics),
                *([_build_epsilon_cell(group.longest_runs)] if has_epsilon else []),
                *_build_cost_cells([(run, run.rounds) for run in group.longest_runs], link),
            ]
            for group in groups
        ],
        list(groups),
    )


def build_target_table(groups: Sequence[Group], link: Link, target: float) -> Table:
    rows = []
    for group in groups:
        target_rounds = [(run, find_target_round(run, target)) for run in group.runs if run.rounds]
        reached = [(run, first) for run, first in target_rounds if first is not None]
        # The mean of only the seeds that reached it would favour an unreliable setting.
        counted = reached if len(reached) == len(target_rounds) else []
        rows.append(
            [
                Cell(
                    f"{len(reached)} of {len(target_rounds)}",
                    (len(reached), len(target_rounds), target),
                ),
                _build_mean_cell(
                    [first for _, first in counted], lambda n: f"{n:,.1f}".removesuffix(".0")
                ),
                *_build_cost_cells(counted, link),
            ]
        )
    return Table(
        "target",
        f"Cost of reaching {100 * target:g}% accuracy",
        "Up to the first evaluation at or above the target. The mean over seeds is given once "
        "all that have started have reached it.",
        {
            "Seeds at target": ("seeds_reached", "seeds", "target"),
            "Rounds": ("rounds",),
        }
        | _COST_COLUMNS,
        rows,
        list(groups),
    )


def build_runs_table(groups: Sequence[Group], link: Link, last: int) -> Table:
    metrics = list_final_metrics(groups)
    has_kept_rounds = any(run.kept_round is not None for group in groups for run in group.runs)
    return Table(
        "runs",
        "Every run",
        "One row for each seed.",
        {
            "Seed": ("seed",),
            "State": ("state",),
            "Rounds": ("rounds", "rounds_planned"),
        }
        | (_KEPT_ROUND_COLUMN if has_kept_rounds else {})
        | {text.format_metric_name(metric): (metric,) for metric in metrics}
        | _COST_COLUMNS
        | {"Directory": ("folder",)},
        [
            [
                Cell(get_seed(run), (run.settings.get("seed"),)),
                build_text_cell(
                    "diverged" if run.diverged else "finished" if run.finished else "unfinished"
                ),
                build_progress_cell([run]),
                *([_build_kept_round_cell([run])] if has_kept_rounds else []),
                *(
                    Cell(cell.text, cell.values[:1])
                    for cell in (build_score_cell([run], metric, last) for metric in metrics)
                ),
                *_build_cost_cells([(run, run.rounds)], link),
                build_text_cell(text.escape_controls(str(run.directory))),
            ]
            for group in groups
            for run in group.runs
        ],
        [group for group in groups for _ in group.runs],
    )


def build_coverage_table(groups: Sequence[Group]) -> Table:
    def list_missing_sites(run: Run) -> str:
        names = (name for row in run.partial_evaluations for name in find_uncovered_sites(row))
        return text.escape_controls(join_names(list(dict.fromkeys(names))))

    pairs = [(g, r) for g in groups for r in g.runs if r.partial_evaluations or r.missed_rounds]
    return Table(
        "coverage",
        "Missing sites",
        "A score that lacks a site can't be compared with one that has it. That holds for these "
        "runs' curves, and for their cost of reaching an accuracy.",
        {
            "Seed": ("seed",),
            "Partial evaluations": ("partial_evaluations",),
            "Sites that they lack": ("missing_sites",),
            "Training": ("missed_rounds",),
        },
        [
            [
                Cell(get_seed(run), (run.settings.get("seed"),)),
                Cell(f"{len(run.partial_evaluations):,}", (len(run.partial_evaluations),)),
                build_text_cell(list_missing_sites(run)),
                build_text_cell(
                    text.escape_controls(describe_missed_rounds(run.missed_rounds, run.rounds))
                ),
            ]
            for _, run in pairs
        ],
        [group for group, _ in pairs],
    )


def build_discount_table(groups: Sequence[Group]) -> Table:
    pairs = [(group, run) for group in groups for run in group.runs if run.discounts.find_sites()]
    return Table(
        "discounted",
        "Discounted sites",
        "In most of their rounds, these sites' updates were far from the robust aggregate. A site "
        "may be broken or dishonest, or its data may differ from the others'.",
        {"Seed": ("seed",), "Sites": ("discounted_sites",)},
        [
            [
                Cell(get_seed(run), (run.settings.get("seed"),)),
                build_text_cell(text.escape_controls(run.discounts.describe_sites())),
            ]
            for _, run in pairs
        ],
        [group for group, _ in pairs],
    )


def build_code_table(groups: Sequence[Group]) -> Table:
    starts = [
        (group, run, line)
        for group in groups
        if group.changed_components
        for run in group.runs
        for line in run.provenance
    ]

    def format_hashes(group: Group, sources: dict[str, str]) -> str:
        names = (name for name in group.changed_components if name in sources)
        return text.escape_controls(" ".join(f"{name}={sources[name][:8]}" for name in names))

    return Table(
        "code",
        "Code changes",
        "One row for each start or resume, with the source hashes that differ. "
        "Unless the edit changed no result, repeat these runs in a new output directory.",
        {"Seed": ("seed",), "Round": ("round",), "Version": ("version",), "Sources": ("sources",)},
        [
            [
                Cell(get_seed(run), (run.settings.get("seed"),)),
                *(build_text_cell(text.format_setting(line.get(k))) for k in ("round", "version")),
                build_text_cell(format_hashes(group, line["sources"])),
            ]
            for group, run, line in starts
        ],
        [group for group, _, _ in starts],
    )


def build_settings_table(groups: Sequence[Group]) -> Table:
    settings = [format_settings(group.runs[0]) for group in groups]
    keys = [key for key in find_varying_keys(settings) if not key.endswith("._target_")]
    return Table(
        "settings",
        "Settings that differ",
        "Including the keys that a name omits because a choice implies them.",
        {key: (key,) for key in keys},
        [[build_text_cell(values.get(key, "")) for key in keys] for values in settings],
        list(groups),
    )


_COST_COLUMNS: dict[str, tuple[str, ...]] = {
    "Bytes": ("bytes_total", "bytes_up", "bytes_down", "bytes_setup"),
    "Time": ("seconds",),
    "Link time": ("link_seconds",),
}
_KEPT_ROUND_COLUMN: dict[str, tuple[str, ...]] = {"Kept round": ("kept_round",)}
_EPSILON_COLUMN: dict[str, tuple[str, ...]] = {"Epsilon": ("epsilon",)}
ABSENT = "\N{EN DASH}"


def _build_cost_cells(round_counts: Sequence[tuple[Run, int]], link: Link) -> list[Cell]:
    """Average the cost of each run's first rounds, up to the count that is paired with it."""
    total = _build_mean_cell(
        [run.bytes_total[:end].sum() for run, end in round_counts], text.format_bytes
    )
    up = _build_mean_cell(
        [run.bytes_up[:end].sum() for run, end in round_counts], text.format_bytes
    )
    down = _build_mean_cell(
        [run.bytes_down[:end].sum() for run, end in round_counts], text.format_bytes
    )
    setup = _build_mean_cell(
        [run.bytes_setup[:end].sum() for run, end in round_counts], text.format_bytes
    )
    return [
        Cell(total.text, total.values + up.values + down.values + setup.values),
        _build_mean_cell(
            [run.seconds[:end].sum() for run, end in round_counts], text.format_duration
        ),
        _build_mean_cell(
            [link.compute_seconds(run)[:end].sum() for run, end in round_counts],
            text.format_duration,
        ),
    ]


def _build_epsilon_cell(runs: Sequence[Run]) -> Cell:
    """Return the most that one of `runs` has spent."""
    values = [value for run in runs if (value := compute_final_value(run, "epsilon")) is not None]
    return Cell(f"{max(values):.3g}", (max(values),)) if values else Cell(ABSENT, (None,))


def build_score_cell(runs: Sequence[Run], metric: str, last: int) -> Cell:
    values = [
        value for run in runs if (value := compute_final_value(run, metric, last)) is not None
    ]
    if not values:
        return Cell(ABSENT, (None, None))
    mean = float(np.mean(values))
    with np.errstate(over="ignore"):
        deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    coverage = _describe_coverage(runs, metric, last)
    return Cell(text.format_score(metric, mean, deviation) + coverage, (mean, deviation))


def _describe_coverage(runs: Sequence[Run], metric: str, last: int) -> str:
    """Return the fewest sites behind any value in a final score, or '' if each has all sites."""
    counts = []
    for run in runs:
        if (summary := run.summary) and is_read_from_summary(run, metric):
            if missing_sites := summary.missing_sites_by_metric.get(metric, summary.missing_sites):
                site_count = len({*summary.sites, *run.sites, *run.drawn, *missing_sites})
                counts.append((site_count - len(missing_sites), site_count))
        elif metric.startswith("test_") and metric in run.metrics:
            rounds = find_final_rounds(run, metric, last)
            counts += (
                (count_sites(row) - len(missing_sites), count_sites(row))
                for row in run.partial_evaluations
                if metric in row and row["round"] in rounds
                if (missing_sites := find_missing_sites(row, metric))
            )
    return " ({:,} of {:,} sites)".format(*min(counts)) if counts else ""


def _build_mean_cell(values: Sequence[float], format_value: Callable[[float], str]) -> Cell:
    if not values:
        return Cell(ABSENT, (None,))
    mean = float(np.mean(values))
    return Cell(format_value(mean), (mean,))


def build_seed_cell(group: Group) -> Cell:
    counted, diverged = len(group.longest_runs), sum(run.diverged for run in group.runs)
    warning = f", {diverged} diverged" if diverged else ""
    return Cell(_format_fraction(counted, len(group.runs)) + warning, (counted, diverged))


def build_progress_cell(runs: Sequence[Run]) -> Cell:
    """`runs` have all finished, or all have the same number of rounds."""
    planned, cell = runs[0].settings["rounds"], _build_range_cell([run.rounds for run in runs])
    content = cell.text if runs[0].finished else _format_fraction(runs[0].rounds, planned)
    return Cell(content, (*cell.values, planned))


def _build_kept_round_cell(runs: Sequence[Run]) -> Cell:
    return _build_range_cell([run.kept_round for run in runs if run.kept_round is not None])


def _build_range_cell(rounds: Sequence[int]) -> Cell:
    """Display the range of `rounds`. The value for CSV is their mean."""
    if not rounds:
        return Cell(ABSENT, (None,))
    if min(rounds) == max(rounds):
        return Cell(f"{rounds[0]:,}", (rounds[0],))
    return Cell(f"{min(rounds):,} to {max(rounds):,}", (sum(rounds) / len(rounds),))


def _format_fraction(part: int, whole: int) -> str:
    return f"{part:,}" if part >= whole else f"{part:,} of {whole:,}"


def build_text_cell(content: str) -> Cell:
    return Cell(content, (content,))
