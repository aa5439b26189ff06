"""The `fedcams` command."""

import argparse
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version

from fedcams import commands


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which unwind a run just as Ctrl-C does. Its argument is the name."""


def unwind_on_sigterm() -> None:
    """SIGHUP is treated alike."""

    def raise_terminated(number: int, _: object) -> None:
        # A closing session sends SIGHUP twice, and the second would interrupt the saving.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise Terminated(signal.Signals(number).name)

    signal.signal(signal.SIGTERM, raise_terminated)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, raise_terminated)


def _create_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="fedcams", description="Federated PyTorch training over slow links."
    )
    parser.add_argument("--version", action="version", version=version("fedcams"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module_info in pkgutil.iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{module_info.name}")
        doc = command.__doc__ or ""
        subparser = subparsers.add_parser(
            module_info.name,
            help=doc.partition("\n")[0],
            description=doc,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(main=command.main, is_service=False)
        command.add_arguments(subparser)
    return parser, dict(subparsers.choices)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser, subparsers = _create_parser()
    if arguments and arguments[0] in subparsers:
        args = subparsers[arguments[0]].parse_intermixed_args(arguments[1:])
    else:
        args = parser.parse_args(arguments)
    for name, value in (("FLWR_TELEMETRY_ENABLED", "0"), ("FLWR_DISABLE_UPDATE_CHECK", "1")):
        os.environ.setdefault(name, value)
    sys.path.append(os.getcwd())  # For `model._target_=my_module.Net`.
    unwind_on_sigterm()
    try:
        status: int = args.main(args)
    except KeyboardInterrupt as stop:
        cause = signal.Signals[str(stop)] if isinstance(stop, Terminated) else signal.SIGINT
        with suppress(OSError):  # The terminal may have closed.
            print(f"Stopped by {cause.name}.", *getattr(stop, "__notes__", ()), file=sys.stderr)
        return 128 + cause
    except (ValueError, OSError, RuntimeError) as error:
        if os.environ.get("FEDCAMS_TRACEBACK"):
            traceback.print_exc()
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        is_permanent = getattr(error, "is_permanent", isinstance(error, ValueError))
        return os.EX_CONFIG if args.is_service and is_permanent else 1
    return status
