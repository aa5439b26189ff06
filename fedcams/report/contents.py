"""`build_report`, and the `Report` that it returns."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matplotlib.figure import Figure

from fedcams.report import classification, figures, latex, selection, sites, tables, text
from fedcams.report.clients import iterate_client_rows
from fedcams.report.groups import Group, group_runs
from fedcams.report.measures import (
    ACCURACY,
    Curve,
    Link,
    choose_default_target,
    compute_mean_curve,
    compute_rank,
    list_metrics,
)
from fedcams.report.panels import COLOURS, Panel, arrange_panels
from fedcams.report.runs import Paths, Run, read_runs
from fedcams.report.terminal import format_lines

log = logging.getLogger("fedcams")

MAX_DETAILED_COUNT = 3
"""The most settings that get a confusion matrix, a calibration curve and tables by site."""
MAX_TERMINAL_CLASS_COUNT = 10


@dataclass(frozen=True, repr=False)
class Report:
    """Runs grouped by setting, as `build_report` returns them. Printing it shows its tables.

    Attributes:
        groups: One `Group` for each setting, in the order of rows and legends.
        metrics: The names of all scores and diagnostics, the main score first.
    """

    groups: list[Group]
    metrics: list[str]
    last: int
    summaries: list[tables.Table]
    details: list[tables.Table]

    def plot(
        self,
        metric: str | None = None,
        axis: str | Sequence[str] = "rounds",
        *,
        width: float | None = None,
    ) -> Figure:
        """Return a Matplotlib figure of each setting's mean, with a band of one deviation.

        Args:
            metric: One of `metrics`; by default the first.
            axis: "rounds", "bytes" (both directions), "upload" or "time". A list of them gives
                panels side by side.
            width: In inches, with 9-point text. By default 5.5, or 12 for several panels.

        Raises:
            ValueError: For an unknown metric or axis, or a width that is too small.

        Example:
            report.plot("test_accuracy", "upload", width=3.25).savefig("accuracy.pdf")
        """
        axes = [axis] if isinstance(axis, str) else list(axis)
        if not axes or not figures.AXES.keys() >= set(axes):
            raise ValueError(f"axis={axis!r} must be one or more of {', '.join(figures.AXES)}")
        panels = arrange_panels(self.groups, lambda group: group.label, self._compute_rank)
        return figures.draw_figure(panels, self._check_metric(metric), axes, width, is_dashed=True)

    def plot_confusion(self, label: str | None = None, *, width: float | None = None) -> Figure:
        """Return a Matplotlib figure of one setting's confusion matrix, summed over its seeds.

        Args:
            label: That of one of `groups`; by default the best.
            width: In inches; by default 5.5.

        Raises:
            ValueError: If no setting with that label has a confusion matrix.
        """
        groups = {group.label: group for group in self.classifier_groups}
        if not groups:
            raise ValueError("no run has a confusion matrix in its summary.json")
        if label is not None and label not in groups:
            raise ValueError(f"label={label!r} must be one of {', '.join(map(repr, groups))}")
        group = self.classifier_groups[0] if label is None else groups[label]
        return figures.draw_confusion(classification.compute_confusion(group), width)

    def plot_calibration(self, *, width: float | None = None) -> Figure:
        """Return a Matplotlib figure of observed frequency against predicted probability.

        It has the best three settings, and their expected calibration errors in its legend.

        Args:
            width: In inches; by default 5.5.

        Raises:
            ValueError: If no run has measured its calibration.
        """
        if not self.calibrations:
            raise ValueError("no run has a calibration in its summary.json")
        lines = {
            group.label: (bins, colour)
            for (group, bins), colour in zip(self.calibrations, COLOURS, strict=False)
        }
        return figures.draw_calibration(lines, width, is_dashed=True)

    def format_latex(self, metrics: str | Sequence[str] | None = None) -> str:
        """Return a `tabular` for the package booktabs: final scores, upload and download.

        Args:
            metrics: The scores, from `metrics` or summary.json; by default the first two.

        Raises:
            ValueError: For an unknown metric.
        """
        if metrics is None:
            metrics = tables.list_main_scores(self.groups)
        names = [metrics] if isinstance(metrics, str) else metrics
        known_metrics = tables.list_final_metrics(self.groups)
        names = [self._check_metric(name, known_metrics) for name in names]
        return latex.format_tabular(self.groups, names, self.last)

    def compute_curves(self, metric: str | None = None) -> dict[str, Curve]:
        """Return the curve of each label that has `metric`, for your own plots.

        A curve has the arrays `mean`, `deviation` and `seed_counts`, and the cumulative `rounds`,
        `bytes`, `bytes_up` and `seconds`, with one entry for each round that measured `metric`.
        """
        metric = self._check_metric(metric)
        curves = {group.label: compute_mean_curve(group.runs, metric) for group in self.groups}
        return {label: curve for label, curve in curves.items() if curve is not None}

    def export(
        self, directory: str | os.PathLike[str], format: str = "pdf", width: float | None = None
    ) -> None:
        """Write the tables and curves as CSV, `results.tex`, and each figure.

        Args:
            directory: It is created if necessary.
            format: Of the figures: "pdf", "svg" or "png".
            width: Of the figures, as in `plot`.
        """
        if format not in figures.FORMATS:
            raise ValueError(f"format={format!r} must be one of {', '.join(figures.FORMATS)}")
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        for metric in self.metrics:
            # A custom metric's name may contain a slash.
            stem = re.sub(r"[^\w@.-]", lambda match: f"%{ord(match[0]):02X}", metric)
            for axis in figures.AXES:
                figure = self.plot(metric, axis, width=width)
                figure.savefig(directory / f"{stem}_by_{axis}.{format}")
        files = {f"{table.name}.csv": table.format_csv() for table in self.summaries + self.details}
        files["clients.csv"] = tables.format_csv(iterate_client_rows(self.groups))
        files["curves.csv"] = tables.format_csv(self._iterate_curve_rows())
        if self.classifier_groups:
            self.plot_confusion(width=width).savefig(directory / f"confusion.{format}")
            rows = classification.iterate_confusion_rows(self.groups)
            files["confusion.csv"] = tables.format_csv(rows)
        if self.calibrations:
            self.plot_calibration(width=width).savefig(directory / f"calibration.{format}")
            rows = classification.iterate_calibration_rows(self.groups)
            files["calibration.csv"] = tables.format_csv(rows)
        if any(run.summary and run.summary.sites for run in _list_runs(self.groups)):
            files["sites.csv"] = tables.format_csv(sites.iterate_site_rows(self.groups))
        files["results.tex"] = self.format_latex()
        for name, content in files.items():
            (directory / name).write_bytes(content.encode())

    @property
    def headline(self) -> str:
        runs = _list_runs(self.groups)
        run_count = text.format_count(len(runs), "run")
        parts = [f"{run_count} of {text.format_count(len(self.groups), 'setting')}"]
        if unfinished_count := sum(not run.finished and not run.diverged for run in runs):
            parts.append(f"{unfinished_count:,} unfinished")
        if diverged_count := sum(run.diverged for run in runs):
            parts.append(f"{diverged_count:,} diverged")
        return ", ".join(parts)

    @cached_property
    def panels(self) -> list[Panel]:
        """The page's panels, whose legends have the names of the tables' rows."""
        return arrange_panels(self.groups, lambda group: group.row_name, self._compute_rank)

    @cached_property
    def classifier_groups(self) -> list[Group]:
        """The groups that have a confusion matrix, the best first."""
        return sorted(filter(classification.has_confusion, self.groups), key=self._compute_rank)

    @cached_property
    def calibrations(self) -> list[tuple[Group, classification.Calibration]]:
        """The calibration of the best `MAX_DETAILED_COUNT` groups that have one."""
        pairs = [(g, bins) for g in self.groups if (bins := classification.compute_calibration(g))]
        return sorted(pairs, key=lambda pair: self._compute_rank(pair[0]))[:MAX_DETAILED_COUNT]

    @cached_property
    def terminal_tables(self) -> list[tables.Table]:
        """The summaries and, for a single setting with few classes, its confusion matrix."""
        if len(self.groups) == 1 and self.classifier_groups:
            confusion = classification.compute_confusion(group := self.groups[0])
            if len(confusion.classes) <= MAX_TERMINAL_CLASS_COUNT:
                return [*self.summaries, classification.build_confusion_table(group, confusion)]
        return self.summaries

    def __repr__(self) -> str:
        blocks = (
            "\n".join([table.title, *format_lines(table), table.conclusion]).rstrip()
            for table in self.terminal_tables
        )
        return "\n\n".join([self.headline, *blocks])

    def _compute_rank(self, group: Group) -> float:
        return compute_rank(group, self.metrics[0], self.last) if self.metrics else 0

    def _check_metric(self, metric: str | None, known_metrics: Sequence[str] = ()) -> str:
        known_metrics = known_metrics or self.metrics
        if not known_metrics:
            raise ValueError("no run has finished a round yet")
        if metric is not None and metric not in known_metrics:
            raise ValueError(f"metric={metric!r} must be one of {', '.join(known_metrics)}")
        return metric or self.metrics[0]

    def _iterate_curve_rows(self) -> Iterator[Sequence[tables.Value]]:
        yield (
            *("setting", "label", "metric", "round", "seeds"),
            *("bytes_total", "bytes_up", "seconds", "mean", "std"),
        )
        for group in self.groups:
            for metric in list_metrics(group.runs):
                curve = compute_mean_curve(group.runs, metric)
                assert curve is not None
                counts = curve.rounds.astype(int), curve.seed_counts.astype(int)
                values = curve.bytes, curve.bytes_up, curve.seconds, curve.mean, curve.deviation
                for row in zip(*(column.tolist() for column in (*counts, *values)), strict=True):
                    yield (group.name, group.label, metric, *row)


def build_report(
    paths: Paths,
    *,
    select: str | Sequence[str] = (),
    best: bool | str | Sequence[str] = False,
    labels: Mapping[str, str] | None = None,
    last: int = 1,
    target: float | None = None,
    link: float | tuple[float, float] = 10,
) -> Report:
    """Read the runs under `paths`, and group those that differ only in their seed.

    A selector is a string of conditions that must all hold, such as
    `"strategy=fedcm,fedavg compression!=none"`.

    Args:
        paths: One directory or several: of a run, or with runs at any depth.
        select: Keep only the runs that match this selector, or any of these.
        best: Reduce a tuning grid: of the settings that differ only in tuned keys, keep the one
            with the best final score. True tunes `strategy.*` and `local.*`; or list the keys.
        labels: A name for the settings that match each selector, in the order of the rows.
        last: Average final scores over this many rounds, in runs that keep their last model.
        target: The accuracy whose cost is tabulated; by default one that the better runs reach.
        link: Each client's speed in Mbit/s, or its (download, upload) speeds.

    Returns:
        A `Report`, with `plot`, `plot_confusion`, `plot_calibration`, `format_latex`,
        `compute_curves` and `export`.

    Raises:
        OSError: If a path is not a readable directory.
        ValueError: If a file is damaged, an argument is out of range, or a selector matches no run.

    Example:
        report = build_report("sweep", best=True, labels={"strategy=fedcm": "Ours"}, last=20)
        report.plot("test_accuracy", "upload").savefig("accuracy.pdf")
        print(report.format_latex())
    """
    if last < 1:
        raise ValueError(f"last={last} must be a number of rounds: 1 or more")
    if target is not None and not 0 < target <= 1:
        raise ValueError(f"target={target} must be an accuracy above 0 and at most 1")
    speeds = Link(link, link) if isinstance(link, int | float) else Link(*link)
    runs = selection.select_runs(read_runs(paths), [select] if isinstance(select, str) else select)
    groups, metrics = group_runs(runs), list_metrics(runs)
    if changed_names := [group.name for group in groups if group.changed_components]:
        log.warning("These settings mix versions of their code: %s", "; ".join(changed_names))
    if best and metrics:
        keys = selection.DEFAULT_TUNED_KEYS if best is True else best
        groups = selection.select_best(
            groups,
            [keys] if isinstance(keys, str) else keys,
            lambda group: compute_rank(group, metrics[0], last),
        )
    groups = selection.apply_labels(groups, labels or {})
    runs = _list_runs(groups)
    metrics = list_metrics(runs)
    summaries = [tables.build_results_table(groups, speeds, last)]
    if target is None:
        target = choose_default_target(groups)
    elif ACCURACY not in metrics and any(run.finished for run in runs):
        raise ValueError("the target is an accuracy, but these runs measured none: leave it out")
    if target is not None:
        summaries.append(tables.build_target_table(groups, speeds, target))
    warnings = [tables.build_coverage_table(groups), tables.build_discount_table(groups)]
    warnings.append(tables.build_code_table(groups))
    summaries += (table for table in warnings if table.rows)
    details = []
    ranking = sorted(groups, key=lambda g: compute_rank(g, metrics[0], last)) if metrics else []
    comparisons = sites.find_site_comparisons(ranking)
    comparisons.sort(key=lambda comparison: len(comparison.models) == 1)
    for number, comparison in enumerate(comparisons[:MAX_DETAILED_COUNT], 1):
        site_tables = sites.build_site_tables(comparison, f"_{number}" if number > 1 else "")
        if site_tables and site_tables[0].conclusion:
            summaries.append(site_tables.pop(0))
        details += site_tables
    details += tables.build_runs_table(groups, speeds, last), tables.build_settings_table(groups)
    return Report(groups, metrics, last, summaries, [table for table in details if table.columns])


def _list_runs(groups: Sequence[Group]) -> list[Run]:
    return [run for group in groups for run in group.runs]
