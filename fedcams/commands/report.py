"""Compare runs: tables in the terminal, and a page of figures that works offline."""

import argparse
import math
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a run directory, or a directory of runs",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the page to write (default: PATH/report.html, or ./report.html for several paths)",
    )
    parser.add_argument(
        "--target",
        metavar="ACCURACY",
        help="the accuracy whose cost is tabulated, as 0.85 or 85%% "
        "(default: one that the better runs all reach)",
    )
    parser.add_argument(
        "--link",
        default="10",
        metavar="MBIT",
        help="each client's link in Mbit/s, as 10 or as down/up, 20/5 (default: 10)",
    )
    parser.add_argument(
        "--last",
        type=int,
        default=1,
        metavar="N",
        help="average final scores over the last N rounds (default: 1)",
    )
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="SELECTOR",
        help="keep only matching runs, as in 'strategy=fedcm,fedavg compression!=none'; "
        "repeat it to add more",
    )
    parser.add_argument(
        "--label",
        action="append",
        default=[],
        nargs=2,
        metavar=("SELECTOR", "NAME"),
        help="rename the matching settings; repeat it in the order of the rows",
    )
    parser.add_argument(
        "--best", action="store_true", help="keep only the best setting of each tuning grid"
    )
    parser.add_argument(
        "--tuned",
        metavar="KEYS",
        help="the keys that --best chooses among (default: 'strategy.*,local.*')",
    )
    parser.add_argument(
        "--export",
        type=Path,
        metavar="DIRECTORY",
        help="also write each figure, the tables and curves as CSV, and a LaTeX table",
    )
    parser.add_argument(
        "--format", choices=("pdf", "svg", "png"), help="of the exported figures (default: pdf)"
    )
    parser.add_argument(
        "--width", type=float, metavar="INCHES", help="of the exported figures (default: 5.5)"
    )


def main(args: argparse.Namespace) -> int:
    from fedcams.report.contents import build_report
    from fedcams.report.page import render_page
    from fedcams.report.terminal import print_tables

    link = _parse_speeds(args.link)
    target = None if args.target is None else _parse_accuracy(args.target)
    if (args.format or args.width is not None) and not args.export:
        raise ValueError("--format and --width apply to exported figures. Add --export DIRECTORY.")
    output = args.output or (args.paths[0] if len(args.paths) == 1 else Path()) / "report.html"
    # A mistyped path must not overwrite a run's metrics or model.
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output {output} must name an .html file. For figures, use --export.")

    report = build_report(
        args.paths,
        select=args.select,
        best=args.tuned.split(",") if args.tuned else args.best,
        labels=dict(args.label),
        last=args.last,
        target=target,
        link=link,
    )
    page = render_page(report, ", ".join(path.resolve().name for path in args.paths))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    if args.export:
        report.export(args.export, args.format or "pdf", args.width)
    print_tables(report.headline, report.terminal_tables)
    print(
        f"\nWrote {output}" + (f", and figures and tables in {args.export}" if args.export else "")
    )
    return 0


def _parse_speeds(text: str) -> tuple[float, float]:
    down, slash, up = text.partition("/")
    speeds = _parse_number(down), _parse_number(up if slash else down)
    if not all(0 < speed < math.inf for speed in speeds):
        raise ValueError(f"--link {text} is not a speed. Give Mbit/s, as 10 or as down/up, 20/5.")
    return speeds


def _parse_accuracy(text: str) -> float:
    # Shifting the exponent is exact, where 85.3 / 100 isn't 0.853.
    accuracy = _parse_number(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    if not 0 < accuracy <= 1:
        raise ValueError(f"--target {text} is not an accuracy. Give it as 0.85 or as 85%.")
    return accuracy


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
