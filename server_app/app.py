"""The Flower `ServerApp`, as `flwr run` starts it."""

import logging
import os
import shlex
import sys
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

log = logging.getLogger("fedcams")
app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("flwr").propagate = False
    log.setLevel(logging.INFO)
    try:
        _run_app(grid, shlex.split(str(context.run_config["overrides"])))
    except Exception as error:
        # `flwr run --stream` exits with 0 whatever happens, and buries the cause in a traceback.
        log.error("\nThe run FAILED: %s\n", error)
        raise RuntimeError(f"the run FAILED: {error}") from None


def _run_app(grid: Grid, overrides: list[str]) -> None:
    from client_app.handler import RequestHandler
    from conf.compose import compose
    from conf.schema import Settings, SettingsError
    from server_app.deployment import deploy
    from server_app.progress import ProgressLogger, format_result
    from server_app.simulation import simulate, trains_in_process
    from server_app.tracking.follower import track_run
    from storage.client_state import CachedStateStore
    from transport.base import InProcessTransport, Transport
    from transport.grid import GridTransport

    # The SuperLink keeps the directory of whichever command first started it.
    base = Path(os.environ.get("FEDCAMS_HOME") or Path.cwd())
    sys.path.append(str(base))
    transport = GridTransport(grid)
    if not transport.is_simulated and not any(o.startswith("clients.total=") for o in overrides):
        raise SettingsError("say how many SuperNodes take part: add clients.total=N to overrides")
    settings = compose(overrides, base=base)
    if settings.engine != "flower":
        raise SettingsError(f"engine={settings.engine} is for `fedcams run`, not `flwr run`")

    def connect(settings: Settings, store: CachedStateStore) -> Transport:
        if trains_in_process(settings):
            return InProcessTransport(RequestHandler(None, lambda _: store).handle_request)
        return transport

    with track_run(settings, base) as trackers:
        observers = [*trackers, ProgressLogger()]
        if transport.is_simulated:
            summary = simulate(settings, connect, observers, base=base)
        else:
            summary = deploy(settings, lambda: transport, observers, base=base)
    log.info(format_result(summary))
