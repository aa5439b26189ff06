"""Continue a run from its last checkpoint.

rounds=N extends it, and local.lr=X sets the learning rate from the next round on.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

from client_app.startup import suspend_garbage_collection

if TYPE_CHECKING:
    from conf.schema import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="RUN_DIRECTORY")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--kit",
        type=Path,
        help="for a deployment: the server's kit (default: the one it last used)",
    )


def main(args: argparse.Namespace) -> int:
    deployment = args.directory / "deployment.json"
    args.is_service = deployment.exists()
    settings = _load_settings(args.directory, args.overrides)
    if args.is_service:
        from fedcams.deploy.kits import Kit
        from fedcams.deploy.server import run_server
        from fedcams.terminal import log_to_stderr

        log_to_stderr()
        connection_info = json.loads(deployment.read_bytes())
        if not (kit := args.kit or connection_info.get("kit")):
            raise ValueError(f"{args.directory} was deployed by `flwr run`: add --kit SERVER_KIT")
        state_directory = Path(connection_info.get("state") or kit).absolute()
        run_server(
            Kit(Path(kit), "server"), settings, state_directory, connection_info.get("listen")
        )
        return 0

    with suspend_garbage_collection():
        from fedcams.api import simulate_settings

    simulate_settings(settings, resume=True, verbose=True)
    return 0


def _load_settings(directory: Path, overrides: list[str]) -> "Settings":
    """`local.lr=X` becomes an entry of `local.lr_changes`, so config.yaml describes all rounds."""
    from conf.stored import load_stored_settings

    settings = load_stored_settings(directory, overrides)
    if not any(override.startswith("local.lr=") for override in overrides):
        return settings

    with suspend_garbage_collection():
        from server_app.run_directory import RunDirectory

    round = RunDirectory(directory).checkpoints.get_newest_round() + 1
    local = dataclasses.replace(settings.local, lr=load_stored_settings(directory).local.lr)
    if local.get_base_lr(round) != settings.local.lr:
        changes = [*local.lr_changes, [round, settings.local.lr]]
        local = dataclasses.replace(local, lr_changes=changes)
    return dataclasses.replace(settings, local=local)
