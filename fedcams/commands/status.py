"""Show the progress of a run, its server or a site.

The exit status is 3 if the run has stalled or has stopped before its end, and otherwise 0.
"""

import argparse
from pathlib import Path

_STALLED_EXIT_STATUS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        metavar="DIRECTORY",
        help="a run directory, a kit, or a --state directory",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--stall-seconds",
        type=float,
        metavar="SECONDS",
        help="the time without a round that is a stall (default: 5 slow rounds, and at least 60)",
    )


def main(args: argparse.Namespace) -> int:
    import msgspec

    from fedcams.status.locate import read_path_status
    from fedcams.status.text import format_status_text

    if args.stall_seconds is not None and not args.stall_seconds > 0:
        raise ValueError(f"--stall-seconds {args.stall_seconds:g} must be above 0")
    status = read_path_status(args.path, args.stall_seconds)
    print(msgspec.json.encode(status).decode() if args.json else format_status_text(status))
    return _STALLED_EXIT_STATUS if status.state in ("stalled", "stopped") else 0
