"""Run one site. It connects to the server, trains on request, and exits after the run.

Its settings take precedence over the server's: device, threads, local.batch_size,
data.path, and any key of data, model or task, such as model._target_=my_module.Net.
"""

import argparse
from pathlib import Path

from fedcams.commands import add_config_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kit", type=Path, metavar="KIT", help="DIRECTORY/SITE, from `fedcams init`")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--server", metavar="HOST[:PORT]", help="default: the one in the kit")
    parser.add_argument(
        "--state",
        type=Path,
        metavar="DIRECTORY",
        help="for state that survives a restart (default: KIT/state)",
    )
    parser.add_argument("--stay", action="store_true", help="after a run, wait for the next")
    parser.add_argument(
        "--check",
        action="store_true",
        help="test the data, device, clock and connection, and print what the site would send",
    )
    add_config_dir(parser)
    parser.set_defaults(is_service=True)


def main(args: argparse.Namespace) -> int:
    from fedcams.deploy.kits import Address, Kit
    from fedcams.deploy.node import run_node
    from fedcams.terminal import log_to_stderr

    log_to_stderr()
    kit = Kit(args.kit, "site")
    server = Address.parse(args.server, kit.server.port) if args.server else kit.server
    state_directory = (args.state or args.kit / "state").absolute()
    if args.check:
        from fedcams.deploy.node_check import NodeCheck

        check = NodeCheck(kit, args.overrides, state_directory, args.config_dir)
        return 0 if check.run_checks(server) else 1
    run_node(
        kit,
        args.overrides,
        server=server,
        state_directory=state_directory,
        config_dir=args.config_dir,
        stay=args.stay,
    )
    return 0
