"""Write a report as one HTML file that needs no network."""

import base64
import gzip
import json
from typing import Any

import jinja2
import numpy as np

from fedcams.report import text
from fedcams.report.clients import read_clients
from fedcams.report.contents import MAX_DETAILED_COUNT, Report
from fedcams.report.figures import AXES, draw_calibration, encode_svg, render_svg
from fedcams.report.groups import find_varying_keys, format_settings, get_seed
from fedcams.report.panels import COLOURS


def render_page(report: Report, title: str) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fedcams.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = _encode_base64
    settings = [format_settings(group.runs[0]) for group in report.groups]
    differing = find_varying_keys(settings)
    colours = {line.group.name: line.colour for panel in report.panels for line in panel.lines}
    # Each matrix is slow to draw, so a sweep's page has only the best. An export has all counts.
    confusion_count = MAX_DETAILED_COUNT if len(report.groups) <= MAX_DETAILED_COUNT else 1
    return templates.get_template("page.html").render(
        title=text.escape_controls(title),
        report=report,
        colours=colours,
        figures=[
            (text.format_metric_name(metric), _render_views(report, metric))
            for metric in report.metrics
        ],
        confusions={
            group.row_name: encode_svg(report.plot_confusion(group.label))
            for group in report.classifier_groups[:confusion_count]
        },
        calibration=_render_calibration(report, colours),
        shared={key: value for key, value in settings[0].items() if key not in differing},
        clients=_pack_client_data(report),
    )


def _render_views(report: Report, metric: str) -> dict[str, bytes]:
    """Return a metric's figures, by their horizontal axis."""
    if len(report.panels) == 1:
        return {"rounds, bytes and time": render_svg(report.panels, metric, list(AXES))}
    # Panels are slow to draw, so minor metrics get one view here. An export has them all.
    axes = list(AXES) if metric in report.metrics[:2] else ["rounds"]
    return {axis: render_svg(report.panels, metric, [axis]) for axis in axes}


def _render_calibration(report: Report, colours: dict[str, str]) -> bytes | None:
    line_colours = [colours[group.name] for group, _ in report.calibrations]
    if len(set(line_colours)) < len(line_colours):  # Groups in different panels share colours.
        line_colours = list(COLOURS)
    lines = {
        group.row_name: (bins, colour)
        for (group, bins), colour in zip(report.calibrations, line_colours, strict=False)
    }
    return encode_svg(draw_calibration(lines)) if lines else None


def _pack_client_data(report: Report) -> bytes:
    """Compress the data of page.js: there may be 10,000 clients in each of many runs."""
    partitions: dict[str, int] = {}
    runs = []
    for group in report.groups:
        for run in group.runs:
            clients = read_clients(run)
            # Runs with the same seed usually share a partition, which is most of the data.
            partition = _dump_json(
                [clients.classes, clients.names, clients.examples, clients.labels]
            )
            permille = np.nan_to_num(1000 * np.array(clients.accuracy, dtype=float), nan=-1)
            runs.append(
                {
                    "name": f"{group.row_name} seed={get_seed(run)}",
                    "partition": partitions.setdefault(partition, len(partitions)),
                    "drawn": clients.drawn,
                    "missed": np.subtract(clients.drawn, clients.answered).tolist(),
                    "permille": permille.round().astype(int).tolist(),
                    "estimated": clients.is_estimated,
                    "drops": list(run.last_drop.items()),
                }
            )
    data = f"[{_dump_json(COLOURS)},[{','.join(partitions)}],{_dump_json(runs)}]"
    return gzip.compress(data.encode(), compresslevel=4, mtime=0)


def _dump_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _encode_base64(content: str | bytes) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
