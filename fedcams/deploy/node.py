"""A site's resident process, which keeps its data, model and CUDA context between rounds."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from client_app.site import LocalSite
from client_app.startup import suspend_garbage_collection
from fedcams.deploy.certificates import parse_private_key
from fedcams.deploy.kits import Address, Kit
from fedcams.deploy.node_monitor import NodeMonitor
from storage.directory_lock import lock_directory
from storage.status_file import publish_status

if TYPE_CHECKING:
    from transport.grpc.connection import Connection

log = logging.getLogger("fedcams")


def create_site(
    kit: Kit, overrides: Sequence[str], state_directory: Path, config_dir: Path | None
) -> LocalSite:
    return LocalSite(
        kit.site,
        state_directory,
        overrides,
        config_dir,
        shares_machine=kit.server.is_loopback,
        kit_directory=kit.directory,
    )


def create_state_directory(directory: Path) -> None:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(f"can't write {directory}: {error.strerror}. --state sets another") from error


def create_connection(
    kit: Kit, server: Address, on_heartbeat: Callable[[], object] = lambda: None
) -> "Connection":
    private_key = kit.read_secret("site.key", parse_private_key)
    for name in ("HTTPS_PROXY", "NO_PROXY"):  # gRPC reads only the lowercase names.
        if name in os.environ:
            os.environ.setdefault(name.lower(), os.environ[name])
    with suspend_garbage_collection():
        from transport.grpc.connection import Connection

    return Connection(
        str(server), kit.ca_certificate, private_key, on_heartbeat, use_proxy=not server.is_loopback
    )


def run_node(
    kit: Kit,
    overrides: Sequence[str],
    *,
    server: Address,
    state_directory: Path,
    config_dir: Path | None = None,
    stay: bool = False,
) -> None:
    """Serve requests until the run has finished or, with `stay`, indefinitely."""
    site = create_site(kit, overrides, state_directory, config_dir)
    create_state_directory(state_directory)
    conflict_message = f"another node is running with the state in {state_directory}"
    with (
        lock_directory(state_directory, conflict_message),
        closing(create_connection(kit, server, (state_directory / "alive").touch)) as connection,
    ):
        with suspend_garbage_collection():
            from client_app.handler import RequestHandler
            from workloads.device import choose_device, get_device_name

        device = get_device_name(choose_device(site.overrides.get("device", "auto")))
        log.info(
            "Site %s trains on %s, and keeps its state in %s", site.name, device, state_directory
        )
        handler = RequestHandler(site)
        monitor = NodeMonitor(handler, site.name)
        with publish_status(lambda: monitor.status, [state_directory]):
            connection.serve_requests(
                monitor.handle_request,
                is_done=lambda: (
                    not stay and (handler.is_run_finished or handler.rejection_error is not None)
                ),
            )
    if (error := handler.rejection_error) is not None:
        kind = ValueError if isinstance(error, ValueError) else RuntimeError
        raise kind(f"site {site.name} can't take part in this run: {error}")
