"""Simulate a federation on this machine.

Settings are Hydra overrides:  fedcams run strategy=fedcm rounds=20 local.lr=0.1
A sweep runs each combination: fedcams run -m strategy=fedams,fedcm seed=0,1,2
"""

import argparse
import shlex
import textwrap

from client_app.startup import suspend_garbage_collection
from conf.groups import list_groups
from fedcams.commands import add_config_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="sweep; the same command again skips finished runs and resumes the others",
    )
    parser.add_argument("--ablation", metavar="NAME", help="one of the sweeps that a preset names")
    add_config_dir(parser)
    parser.add_argument(
        "--show", action="store_true", help="print every setting, or a sweep's runs, and don't run"
    )
    lines = (
        textwrap.fill(
            ", ".join(choices), 96, initial_indent=f"  {group:<13}", subsequent_indent=" " * 15
        )
        for group, choices in list_groups().items()
    )
    parser.epilog = "groups and their choices:\n" + "\n".join(lines)


def main(args: argparse.Namespace) -> int:
    return _run_sweep(args) if args.multirun or args.ablation else _run_single(args)


def _run_sweep(args: argparse.Namespace) -> int:
    from conf.sweep import plan_sweep

    sweep = plan_sweep(args.overrides, args.config_dir, args.ablation)
    if args.show:
        for member in sweep.members:
            print(member.name, member.directory, sep="\t")
        return 0

    with suspend_garbage_collection():
        from fedcams.api import simulate_sweep

    result = simulate_sweep(sweep, verbose=True)
    print(f"Finished {len(result.runs)} of {len(result.runs) + len(result.failures)} runs.")
    for name in result.failures:
        print(f"Failed: {name}")
    if result.runs:
        print(f"Compare them with: fedcams report {shlex.quote(str(result.output_directory))}")
    return 1 if result.failures else 0


def _run_single(args: argparse.Namespace) -> int:
    from conf.compose import compose
    from conf.stored import to_yaml

    settings = compose(args.overrides, args.config_dir)  # Before PyTorch's import, which is slow.
    if args.show:
        print(to_yaml(settings), end="")
        return 0

    with suspend_garbage_collection():
        from fedcams.api import simulate_settings

    simulate_settings(settings, verbose=True)
    return 0
