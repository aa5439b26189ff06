"""A report's results as a LaTeX `tabular`, for the package booktabs."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from fedcams.report import tables, text
from fedcams.report.groups import Group

_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After `\\` or a rule, `[` and `*` would start an argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "\N{EN DASH}": "--",
    # pdfLaTeX has Greek letters only in mathematics.
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
}


def escape_latex(content: str) -> str:
    """Return LaTeX that typesets `content` literally."""
    without_ligatures = re.split(r"(?<=-)(?=-)", content)
    return "{}".join(part.translate(str.maketrans(_REPLACEMENTS)) for part in without_ligatures)


def format_tabular(groups: Sequence[Group], metrics: Sequence[str], last: int) -> str:
    columns = {"Method": [group.label for group in groups]}
    # A count is shown only if the caption could not state it for all rows.
    for heading, cells in (
        ("Seeds", [tables.build_seed_cell(group) for group in groups]),
        ("Rounds", [tables.build_progress_cell(group.longest_runs) for group in groups]),
    ):
        counts = [cell.text for cell in cells]
        if len(set(counts)) > 1 or " " in counts[0]:
            columns[heading] = counts
    for metric in metrics:
        cells = [tables.build_score_cell(group.longest_runs, metric, last) for group in groups]
        columns[text.format_metric_name(metric)] = [cell.text for cell in cells]
    for heading, attribute in (("Upload", "bytes_up"), ("Download", "bytes_down")):
        sums = ([getattr(run, attribute).sum() for run in group.longest_runs] for group in groups)
        columns[heading] = [text.format_bytes(float(np.mean(values))) for values in sums]
    header, *rows = (
        " & ".join(map(escape_latex, row)) + r" \\"
        for row in (list(columns), *zip(*columns.values(), strict=True))
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
