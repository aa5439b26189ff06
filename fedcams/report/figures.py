"""Draw metrics' curves, confusion matrices and calibration, with Matplotlib."""

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedcams.report import text
from fedcams.report.classification import Calibration, Confusion
from fedcams.report.measures import ACCURACY, Curve, compute_mean_curve
from fedcams.report.panels import COLOURS, GREY, Panel

AXES = {
    "rounds": "Round",
    "bytes": "Bytes sent, both ways",
    "upload": "Bytes uploaded",
    "time": "Time",
}
FORMATS = ("pdf", "svg", "png")
MAX_CURVE_POINTS = 400
MAX_FIGURE_POINTS = 12_000

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a user's setting is a dollar
    "svg.fonttype": "none",
    "svg.hashsalt": "fedcams",  # instead of a random one
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a9099",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "xtick.bottom": False,
    "ytick.left": False,
}
_DASHES = ("-", "--", "-.", ":")
_KEPT_ROUND_STYLE: dict[str, Any] = {
    "marker": "D",
    "markersize": 5.5,
    "markerfacecolor": "white",
    "markeredgewidth": 1.3,
    "linestyle": "",
}
_MIN_PLOT_WIDTH = 1.0
_MAX_CLASS_NAME_LENGTH = 18
# In inches. Margins are fixed because Matplotlib's own layout would double the time to draw.
_LEFT, _RIGHT, _BOTTOM, _GAP = 0.7, 0.25, 0.5, 0.35
_LINE_HEIGHT, _CHARACTER_WIDTH = 0.19, 0.072


class _StyledFigure(Figure):
    """Matplotlib reads its style again when it saves, and the caller's must stay unchanged."""

    def savefig(self, fname: Any, **options: Any) -> None:
        suffix = Path(fname).suffix[1:] if isinstance(fname, str | Path) else None
        file_format = options.get("format") or suffix
        # Without a date, the same runs give the same file.
        if date_key := {"svg": "Date", "pdf": "CreationDate"}.get(file_format or ""):
            options.setdefault("metadata", {date_key: None})
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            if file_format == "svg":  # The viewer's fonts draw an SVG's text.
                warnings.filterwarnings("ignore", "Glyph .* missing from font")
            super().savefig(fname, **options)

    def _repr_png_(self) -> bytes:
        """A notebook shows only pyplot's figures without this."""
        self.savefig(output := io.BytesIO(), format="png", dpi=130)
        return output.getvalue()


def render_svg(panels: Sequence[Panel], metric: str, axes: Sequence[str]) -> bytes:
    return encode_svg(draw_figure(panels, metric, axes))


def encode_svg(figure: Figure) -> bytes:
    figure.savefig(output := io.BytesIO(), format="svg")
    return output.getvalue()


def downsample_curve(curve: Curve, points: int) -> Curve:
    """Return at most `points` points, each the mean of its neighbours. Both ends stay exact."""
    length = len(curve.mean)
    if length <= points:
        return curve
    # Early rounds stay apart: curves are steep there, and a logarithmic axis spreads them out.
    spacing = np.linspace(0, 1, points - 1) ** 2 * (length - points) + np.arange(points - 1)
    starts = np.concatenate([[0], 1 + spacing.astype(int)])
    widths = np.diff(starts, append=length)
    return Curve(*(np.add.reduceat(column, starts) / widths for column in astuple(curve)))


@matplotlib.rc_context(_STYLE)
def draw_figure(
    panels: Sequence[Panel],
    metric: str,
    axes: Sequence[str],
    width: float | None = None,
    *,
    is_dashed: bool = False,
) -> Figure:
    """Draw each panel against each of `axes`, under one legend. Dashes survive grey printing."""
    lines = [line for panel in panels for line in panel.lines]
    points = max(20, min(MAX_CURVE_POINTS, MAX_FIGURE_POINTS // (len(lines) * len(axes))))
    curves = {
        line.group.name: downsample_curve(curve, points)
        for line in lines
        if (curve := compute_mean_curve(line.group.runs, metric))
    }
    cells = [(panel, axis) for panel in panels for axis in axes]
    styles = _create_line_styles(is_dashed)
    legend = {line.label: styles[line.colour] for line in lines if line.group.name in curves}
    kept_rounds = {
        line.group.name: [run.kept_round for run in line.group.runs if run.kept_round is not None]
        for line in lines
        if line.colour != GREY and line.group.name in curves
    }
    if any(kept_rounds.values()):
        legend.setdefault("Kept round", {"color": "black", **_KEPT_ROUND_STYLE})
    figure, plots, columns = _create_layout([panel.title for panel, _ in cells], legend, width)
    for index, (plot, (panel, axis)) in enumerate(zip(plots, cells, strict=True)):
        unit = _scale_x(plot, axis, list(curves.values()))
        _scale_y(plot, metric, list(curves.values()))
        if index % columns == 0:
            plot.set_ylabel(text.format_metric_name(metric))
            plot.yaxis.set_label_coords(-0.5 / _get_inches(plot)[0], 0.5)
        else:
            plot.tick_params(labelleft=False)
        for line in panel.lines:
            if curve := curves.get(line.group.name):
                x = _get_x_values(curve, axis) / unit
                _plot_curve(plot, x, curve, styles[line.colour])
                if rounds := kept_rounds.get(line.group.name):
                    markers = (np.interp(rounds, curve.rounds, v) for v in (x, curve.mean))
                    plot.plot(*markers, color=line.colour, zorder=4, **_KEPT_ROUND_STYLE)
    return figure


@matplotlib.rc_context(_STYLE)
def draw_calibration(
    calibrations: Mapping[str, tuple[Calibration, str]],
    width: float | None = None,
    *,
    is_dashed: bool = False,
) -> Figure:
    """Draw a reliability diagram. `calibrations` has the bins and the colour of each label."""
    styles = _create_line_styles(is_dashed)
    legend = {
        f"{label} (error {bins.expected_error:.1%})": styles[colour]
        for label, (bins, colour) in calibrations.items()
    }
    figure, (plot,), _ = _create_layout([""], legend, width)
    plot.plot([0, 1], [0, 1], color="#8a9099", linewidth=0.8)
    for bins, colour in calibrations.values():
        plot.plot(bins.predicted, bins.observed, linewidth=1.2, **styles[colour])
        areas = 4 + 90 * bins.counts / bins.counts.max()
        plot.scatter(bins.predicted, bins.observed, areas, color=colour, linewidth=0, zorder=3)
    plot.set(xlabel="Predicted probability", ylabel="Observed frequency")
    plot.set(xlim=(-0.03, 1.03), ylim=(-0.04, 1.04))
    return figure


@matplotlib.rc_context(_STYLE)
def draw_confusion(confusion: Confusion, width: float | None = None) -> Figure:
    """Shade each count by its fraction of the true class, so that rare classes stay visible."""
    counts, class_count = confusion.counts, len(confusion.classes)
    width = _check_width(5.5 if width is None else width, 2)
    max_length = min(_MAX_CLASS_NAME_LENGTH, int(0.3 * width / _CHARACTER_WIDTH))
    names = [
        name if len(name) <= max_length else f"{name[: max_length - 1]}…"
        for name in confusion.classes
    ]
    name_width = _CHARACTER_WIDTH * max(map(len, names))
    side = min(width - name_width - 0.6, max(2.4, 0.5 * class_count))
    cell_width = side / class_count
    is_rotated = name_width > max(cell_width, _LINE_HEIGHT)
    bottom = _BOTTOM + is_rotated * name_width
    height = bottom + side + 0.1
    figure = _StyledFigure(figsize=(width, height))
    left = (width - side + name_width + 0.4) / 2
    plot = figure.add_axes((left / width, bottom / height, side / width, side / height))
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    plot.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    plot.grid(False)
    plot.spines[:].set_visible(True)
    step = math.ceil(0.15 / cell_width)
    plot.set_xticks(range(0, class_count, step), names[::step], rotation=90 * is_rotated)
    plot.set_yticks(range(0, class_count, step), names[::step])
    plot.set(xlabel="Predicted class", ylabel="True class")
    font_size = min(9, 9 * cell_width / (_CHARACTER_WIDTH * (len(f"{counts.max():,}") + 1)))
    if font_size >= 5 and class_count <= 20:
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if fractions[row, column] > 0.55 else "black"
            label = f"{counts[row, column]:,}"
            plot.text(column, row, label, color=colour, size=font_size, ha="center", va="center")
    return figure


def _create_line_styles(is_dashed: bool) -> dict[str, dict[str, Any]]:
    styles: dict[str, dict[str, Any]] = {GREY: {"color": GREY}}
    for colour, dashes in zip(COLOURS, cycle(_DASHES if is_dashed else "-")):
        styles[colour] = {"color": colour, "linestyle": dashes}
    return styles


def _check_width(width: float, min_width: float) -> float:
    if not min_width <= width <= 100:
        raise ValueError(f"width={width:g} must be from {min_width:g} to 100 inches")
    return width


def _create_layout(
    titles: list[str], styles: dict[str, dict[str, Any]], width: float | None
) -> tuple[Figure, list[Axes], int]:
    columns = len(titles) if len(titles) <= 4 else 3 if len(titles) in (5, 6, 9) else 4
    rows = math.ceil(len(titles) / columns)
    if width is None:
        width = 5.5 if len(titles) == 1 else 12.0
    _check_width(width, _LEFT + _RIGHT + columns * _MIN_PLOT_WIDTH)
    plot_width = (width - _LEFT - _RIGHT - (columns - 1) * _GAP) / columns
    plot_height = min(3.0, max(1.6, plot_width * (0.62 if len(titles) == 1 else 0.85)))
    titles = [_wrap_text(title, plot_width) for title in titles]
    top = 0.1 + _LINE_HEIGHT * max(len(title.splitlines()) for title in titles)

    styles = {_wrap_text(label, width - 0.7): style for label, style in styles.items()}
    longest = max(len(part) for label in styles for part in label.splitlines())
    legend_columns = max(1, int(width / (0.65 + _CHARACTER_WIDTH * longest)))
    legend_rows = math.ceil(len(styles) / legend_columns)
    legend = 0.15 + _LINE_HEIGHT * legend_rows * max(len(label.splitlines()) for label in styles)

    height = legend + rows * (top + plot_height + _BOTTOM)
    figure = _StyledFigure(figsize=(width, height))
    grid = figure.add_gridspec(
        rows,
        columns,
        left=_LEFT / width,
        right=1 - _RIGHT / width,
        bottom=_BOTTOM / height,
        top=1 - (legend + top) / height,
        wspace=_GAP / plot_width,
        hspace=(top + _BOTTOM) / plot_height,
    )
    figure.legend(
        [Line2D([], [], linewidth=1.8, **style) for style in styles.values()],
        list(styles),
        loc="upper center",
        ncols=math.ceil(len(styles) / legend_rows),
        frameon=False,
        handlelength=2.4,
        columnspacing=1.5,
    )
    plots = [figure.add_subplot(grid[index], title=title) for index, title in enumerate(titles)]
    return figure, plots, columns


def _plot_curve(plot: Axes, x: Any, curve: Curve, style: dict[str, Any]) -> None:
    colour = style["color"]
    is_background = colour == GREY
    plot.plot(
        x,
        curve.mean,
        linewidth=0.8 if is_background else 1.4,
        zorder=1 if is_background else 3,
        marker="o" if len(x) <= 12 else "",
        markersize=3,
        **style,
    )
    if not is_background and np.any(curve.deviation > 0):
        low, high = curve.mean - curve.deviation, curve.mean + curve.deviation
        plot.fill_between(x, low, high, color=colour, alpha=0.17, linewidth=0, zorder=2)


def _scale_x(plot: Axes, axis: str, curves: list[Curve]) -> int:
    """Give every panel the same range. Return the divisor of the values."""
    values = np.concatenate([_get_x_values(curve, axis) for curve in curves])
    label, unit, end = AXES[axis], 1, values.max() or 1
    if axis == "time":
        name, unit = text.choose_time_unit(end)
        label += f" ({name})"
    plot.set_xlabel(label)
    plot_width, plot_height = _get_inches(plot)
    plot.xaxis.set_label_coords(0.5, -0.28 / plot_height)
    tick_count = int(min(6, max(2, plot_width / 0.6)))
    start, is_bytes = max(values.min(), 1), axis in ("bytes", "upload")
    if is_bytes and end > 30 * start:
        plot.set(xscale="log", xlim=(start / 1.3, end * 1.3))
        plot.xaxis.set_major_locator(ticker.LogLocator(numticks=tick_count + 1))
        plot.minorticks_off()
    else:
        plot.set_xlim(0, 1.02 * end / unit)
        steps = [1, 2, 5, 10]
        plot.xaxis.set_major_locator(
            ticker.MaxNLocator(tick_count, steps=steps, integer=axis == "rounds")
        )
    plot.xaxis.set_major_formatter(lambda x, _: text.format_bytes(x) if is_bytes else f"{x:,g}")
    return unit


def _scale_y(plot: Axes, metric: str, curves: list[Curve]) -> None:
    # The first few rounds of a long run would take most of the height from the rest.
    shown = [curve.mean[curve.rounds > 0.02 * curve.rounds[-1]] for curve in curves]
    shown = [finite for values in shown if len(finite := values[np.isfinite(values)])]
    low = min((values.min() for values in shown), default=0)
    high = max((values.max() for values in shown), default=1)
    if metric.endswith(("_loss", "_mae")):
        # A diverging run leaves the plot at the top, so that it doesn't flatten the others.
        typical_max = 3 * min((values.max() for values in shown), default=1)
        improving = [values[0] for values in shown if values[-1] <= values[0]]
        if typical_max > low:
            high = min(high, max([typical_max, *improving]))
    elif metric == ACCURACY:
        high = min(1, max(np.nan_to_num(curve.mean + curve.deviation).max() for curve in curves))
    margin = 0.05 * ((high - low) or abs(high) or 1)
    plot.set_ylim(low - margin, high + margin)
    plot.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    plot.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%" if metric == ACCURACY else f"{y:g}")


def _get_x_values(curve: Curve, axis: str) -> Any:
    return {
        "rounds": curve.rounds,
        "bytes": curve.bytes,
        "upload": curve.bytes_up,
        "time": curve.seconds,
    }[axis]


def _get_inches(plot: Axes) -> tuple[float, float]:
    return plot.bbox.width / plot.figure.dpi, plot.bbox.height / plot.figure.dpi


def _wrap_text(content: str, inches: float) -> str:
    return textwrap.fill(content, int(inches / _CHARACTER_WIDTH), break_on_hyphens=False)
