"""Run a federation's server: Flower's SuperLink, with TLS and site keys, and one run.

Settings are those of `fedcams run`. The same command continues the same run after any stop.
"""

import argparse
from contextlib import suppress
from pathlib import Path

from fedcams.commands import add_config_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kit", type=Path, metavar="KIT", help="DIRECTORY/server, from `fedcams init`"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--listen",
        metavar="HOST[:PORT]",
        help="default: the kit's port on every interface, or on loopback if the kit names that",
    )
    parser.add_argument(
        "--state",
        type=Path,
        metavar="DIRECTORY",
        help="without output=, runs go in DIRECTORY/runs (default: KIT)",
    )
    parser.add_argument(
        "--stay", action="store_true", help="after the run, serve its model until stopped"
    )
    add_config_dir(parser)
    parser.set_defaults(is_service=True)


def main(args: argparse.Namespace) -> int:
    from fedcams.deploy.kits import Kit
    from fedcams.deploy.server import compose_server_settings, run_server
    from fedcams.terminal import log_to_stderr

    log_to_stderr()
    kit = Kit(args.kit, "server")
    state_directory = (args.state or args.kit).absolute()
    settings = compose_server_settings(kit, args.overrides, state_directory, args.config_dir)
    with suppress(OSError):  # For status.json. With output=, the run doesn't need it.
        state_directory.mkdir(parents=True, exist_ok=True)
    run_server(kit, settings, state_directory, args.listen, stay=args.stay)
    return 0
