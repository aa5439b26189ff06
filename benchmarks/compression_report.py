"""The table and the plot of docs/compression.md, from the results of compression_bytes.py."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import matplotlib as mpl
from compression_bytes import SCHEMES, WORKLOADS
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MASKED_TARGETS = {"cnn": 64, "mlp": 64, "Ratings": 1, "Surface": 1}
STYLES = {
    "none": ("float32", "#444444", "s"),
    "twoway": ("twoway", "#0072b2", "o"),
    "masked": ("twoway, masked", "#56b4e9", "X"),
    "sign": ("sign (FedCAMS)", "#d55e00", "^"),
    "topk": ("top-k, 1/64", "#e69f00", "v"),
    "nncodec": ("NNCodec", "#009e73", "D"),
    "EDEN": ("EDEN", "#cc79a7", "P"),
}


class Row(NamedTuple):
    """Means over the seeds that ran with both this scheme and `none`."""

    workload: str
    scheme: str
    up: float
    down: float
    ratio: float
    baseline: float
    changes: list[float]
    """For each seed: points of accuracy, or percent of loss."""


def summarize_results(results: Sequence[dict[str, Any]]) -> list[Row]:
    groups: dict[tuple[str, str], dict[int, dict[str, Any]]] = defaultdict(dict)
    for run in results:
        groups[run["workload"], run["scheme"]][run["seed"]] = run

    def count_bytes(runs: list[dict[str, Any]]) -> int:
        return sum(run["up"] + run["down"] + run["setup"] for run in runs)

    rows = []
    for workload, scheme in product(WORKLOADS, SCHEMES):
        pair, metric = (
            (groups[workload, scheme], groups[workload, "none"]),
            WORKLOADS[workload].metric,
        )
        if seeds := sorted(pair[0].keys() & pair[1].keys()):
            runs, baselines = ([by_seed[seed] for seed in seeds] for by_seed in pair)
            scores = [(a[metric], b[metric]) for a, b in zip(runs, baselines, strict=True)]
            rows.append(
                Row(
                    workload,
                    scheme,
                    up=mean(run["up"] for run in runs) / 1e6,
                    down=mean(run["down"] + run["setup"] for run in runs) / 1e6,
                    ratio=count_bytes(baselines) / count_bytes(runs),
                    baseline=mean(run[metric] for run in baselines),
                    changes=[100 * (a / b - 1) if metric == "loss" else a - b for a, b in scores],
                )
            )
    return rows


def format_table(rows: Sequence[Row]) -> str:
    lines = [
        "| Workload | Compression | Up (MB) | Down (MB) | Fewer bytes | Uncompressed | Change "
        "| By seed | Target |",
        "|---|---|--:|--:|--:|--:|--:|---|---|",
    ]
    for row in rows:
        workload, change, target = WORKLOADS[row.workload], mean(row.changes), ""
        if workload.metric == "loss":
            quality, is_close = f"loss {row.baseline:#.3g} | {change:+.1f}%", change <= 3
        else:
            quality, is_close = f"{row.baseline:.2f}% | {change:+.2f}", change >= -0.5
        if workload.min_ratio and row.scheme == "twoway":
            is_met = is_close and row.ratio >= workload.min_ratio
            target = f"{workload.min_ratio}x, {'met' if is_met else '**missed**'}"
        elif row.scheme == "masked twoway" and row.workload in MASKED_TARGETS:
            min_ratio = MASKED_TARGETS[row.workload]
            is_met = is_close and row.ratio >= min_ratio
            target = f"{f'{min_ratio}x, ' * (min_ratio > 1)}{'met' if is_met else '**missed**'}"
        ratio = f"{row.ratio:.2f}x" if row.ratio < 10 else f"{int(row.ratio)}x"
        if row.scheme != "none":
            lines.append(
                f"| {row.workload} | {row.scheme} | {row.up:.2f} | {row.down:.2f} | {ratio} "
                f"| {quality} | {', '.join(f'{c:+.1f}' for c in row.changes)} | {target} |"
            )
    return "\n".join(lines)


def draw_panel(axes: Axes, rows: Sequence[Row]) -> None:
    axes.axhspan(-0.5, 0.5, color="#eeeeee", label="within 0.5 point")
    for family, (label, color, marker) in STYLES.items():
        members = sorted((r for r in rows if r.scheme.split()[0] == family), key=lambda r: r.ratio)
        points = [(row.up + row.down, mean(row.changes)) for row in members]
        if points:
            line = "-" if family == "twoway" else ""
            axes.plot(*zip(*points, strict=True), marker + line, color=color, label=label)
        for row, point in zip(members, points, strict=True):
            if row.scheme == "twoway":
                axes.annotate(
                    f"default: {int(row.ratio)}x",
                    point,
                    (0, 12),
                    textcoords="offset points",
                    ha="center",
                    color=color,
                )
    axes.set(xscale="log", xlim=(1.5, 2500), xlabel="all traffic of 150 rounds (MB)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)


def write_report(rows: Sequence[Row]) -> None:
    table = format_table(rows)
    page = DOCS / "compression.md"
    text = re.sub(r"^\| Workload .*\n(\|.*\n)+", table + "\n", page.read_text(), flags=re.M)
    page.write_text(text)

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, model in zip(panels, ("cnn", "mlp"), strict=True):
        draw_panel(axes, [row for row in rows if row.workload == model])
        axes.set_title(f"{model}, Fashion-MNIST, 10 of 100 clients", fontsize=10)
    panels[0].set_ylabel("accuracy against float32 (points)")
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    with mpl.rc_context({"svg.hashsalt": "fedcams"}):
        figure.savefig(DOCS / "accuracy-vs-bytes.svg", metadata={"Date": None})
