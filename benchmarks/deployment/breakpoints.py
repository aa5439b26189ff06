"""Stops a node's process at a chosen step of a round, so that a fault can be injected there."""

import os
import signal
from itertools import product
from pathlib import Path

import psutil

from tests.processes import Process

PLAIN_STEPS = ("before Work", "after Work")
MASKED_STEPS = tuple(
    map(" ".join, product(("before", "after"), ("Work", "MaskRequest", "SeedRequest")))
)


def install_breakpoints() -> None:
    """Call it in the node's process, whose working directory is the deployment's."""
    from client_app.handler import RequestHandler
    from strategies.round.wire import Request, unpack

    handle_request, path = RequestHandler.handle_request, Path(f"breakpoint-{os.getpid()}")

    def stop_at(step: str) -> None:
        if path.exists() and path.read_text() == step:
            path.unlink()
            os.kill(os.getpid(), signal.SIGSTOP)

    def handle_with_breakpoints(handler: RequestHandler, frame: bytes) -> object:
        name = type(unpack(frame, Request)).__name__
        stop_at(f"before {name}")
        response = handle_request(handler, frame)
        stop_at(f"after {name}")
        return response

    RequestHandler.handle_request = handle_with_breakpoints


def stop_node(node: Process, directory: Path, step: str) -> None:
    """Return once `node` has stopped at `step`. SIGCONT continues it."""
    (directory / f"breakpoint-{node.pid}").write_text(step)
    node.wait_until(lambda: psutil.Process(node.pid).status() == psutil.STATUS_STOPPED)
