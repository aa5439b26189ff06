"""One module for each subcommand, with `add_arguments` and `main`."""

import argparse
from pathlib import Path


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir",
        type=lambda text: Path(text).resolve(),
        help="a directory of further YAML choices",
    )
