"""The server's process: the SuperLink, and one run that a restart continues."""

import dataclasses
import gc
import hashlib
import json
import logging
import os
import shlex
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from client_app.startup import suspend_garbage_collection
from conf.compose import compose
from conf.schema import Clients, Settings, SettingsError
from conf.stored import (
    get_identity_values,
    has_general_defaults,
    list_differences,
    load_stored_settings,
    log_general_defaults,
)
from fedcams.deploy.identity import watch_identity
from fedcams.deploy.kits import Address, Kit
from fedcams.status.run import read_run_status
from workloads.cores import get_threads_per_process

log = logging.getLogger("fedcams")


def compose_server_settings(
    kit: Kit, overrides: Sequence[str], state_directory: Path, config_dir: Path | None = None
) -> Settings:
    """`clients.total` defaults to the kit's number of sites at the start of the run."""
    manifest = kit.read_manifest()
    if not (site_count := len(manifest.list_active_sites())):
        raise SettingsError("every site has been revoked: register one with `fedcams add`")

    def compose_with_output(*, data_defaults: bool) -> Settings:
        arguments = [f"clients.total={len(manifest.members)}", *overrides]
        composed = compose(arguments, config_dir, data_defaults=data_defaults)
        output = composed.output or state_directory / "runs" / _build_run_name(composed, overrides)
        return dataclasses.replace(composed, output=str(output))

    settings = compose_with_output(data_defaults=True)
    general = compose_with_output(data_defaults=False)
    has_current_run = general.output != settings.output and Path(str(settings.output)).exists()
    if not has_current_run and has_general_defaults(general, settings):
        log_general_defaults(general.output)
        settings = general
    if settings.engine != "flower":
        raise SettingsError(f"engine={settings.engine} is for `fedcams run`")
    output = Path(str(settings.output))
    is_resumed = (output / "config.yaml").exists()
    if any(override.lstrip("+").startswith("clients.total=") for override in overrides):
        total = settings.clients.total
        if total < site_count and not is_resumed:
            raise SettingsError(f"clients.total={total}, but the kit has {site_count} sites")
    else:
        total = load_stored_settings(output).clients.total if is_resumed else site_count
    clients = Clients(total=total, per_round=settings.clients.per_round)
    settings = dataclasses.replace(settings, clients=clients)
    if not is_resumed:
        _warn_of_unfinished_runs(state_directory / "runs", settings)
    return settings


def _warn_of_unfinished_runs(parent: Path, settings: Settings) -> None:
    for directory in sorted(path.parent for path in parent.glob("*/config.yaml")):
        with suppress(ValueError, OSError):  # A damaged run must not prevent a new one.
            status = read_run_status(directory, None)
            if status.state == "stopped" and status.round:
                differences = list_differences(load_stored_settings(directory), settings)
                log.warning(
                    "This starts a new run at round 1. An earlier one stopped at round %d of %d%s. "
                    "To continue it, also with another local.lr: fedcams resume %s",
                    *(status.round, status.rounds),
                    f" (this one changes {', '.join(differences[:4])})" if differences else "",
                    shlex.quote(str(directory)),
                )


def _build_run_name(settings: Settings, overrides: Sequence[str]) -> str:
    """Hash the settings that identify a run, so that the same command finds its directory."""
    values = get_identity_values(settings, overrides)
    del values["clients.total"]
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    return f"{settings.strategy['name']}-{digest[:8]}"


def run_server(
    kit: Kit,
    settings: Settings,
    state_directory: Path,
    listen: str | None = None,
    *,
    stay: bool = False,
) -> None:
    """With `stay`, serve the model until a signal: a container would otherwise restart."""
    default_address = kit.server if kit.server.is_loopback else Address("::", kit.server.port)
    address = Address.parse(listen, kit.server.port) if listen else default_address
    if kit.server.is_loopback and settings.threads is None:
        threads = get_threads_per_process(settings.clients.max_cohort_size)
        settings = dataclasses.replace(settings, threads=threads)

    with suspend_garbage_collection():
        from fedcams.terminal import observe_run, show_log
        from server_app.clients.site_registry import MAX_SURVEY_BYTES, create_hello
        from server_app.deployment import deploy
        from server_app.progress import format_result
        from transport.grpc.superlink import SuperLink, serve_superlink

    # Each checkpoint leaves reference cycles, which Python collects once they number a quarter of
    # the objects in its last full collection. So that collection must exclude PyTorch's.
    gc.freeze()
    gc.collect()
    with ExitStack() as exits:

        def connect() -> SuperLink:
            identity = exits.enter_context(watch_identity(kit))
            _require_free_port(address)
            superlink = serve_superlink(
                str(address),
                get_key_pair=identity.get_key_pair,
                settings_frame=bytes(create_hello(settings)),
                read_members=lambda: kit.read_manifest().members,
                max_survey_bytes=MAX_SURVEY_BYTES,
            )
            link = exits.enter_context(superlink)
            log.info("Listening on %s for %s", address, ", ".join(link.list_members()))
            return link

        connection_info = {"kit": str(kit.directory), "listen": listen}
        if state_directory != kit.directory:
            connection_info["state"] = str(state_directory)
        # A container's working directory is read-only.
        tracker_directory = Path.cwd() if os.access(".", os.W_OK) else state_directory
        with show_log(), observe_run(settings, tracker_directory, verbose=True) as observers:
            deploy(
                settings,
                connect,
                observers,
                resume=True,
                connection_info=connection_info,
                state_directory=state_directory,
                on_finish=lambda summary: print(format_result(summary), flush=True),
                stay=stay,
            )


def _require_free_port(address: Address) -> None:
    """gRPC doesn't report why it can't listen."""
    host = "" if address.host == "::" else address.host
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, address.port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise OSError(f"can't listen on {address}: {reason}. --listen sets another") from error
