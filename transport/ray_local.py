"""Keeps the Ray under Flower's simulation engine on this machine.

By default Ray listens on the machine's network address, and its dashboard process asks cloud
metadata addresses where it runs, even with the dashboard and usage statistics off. No setting
stops that, so the process is never started. Neither is the autoscaler, which has nothing to scale.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A late call, after shutdown, would start Ray again.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Workers that reserve no GPU still see it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",  # At its default of 15, any other busy program stalls a run.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}
_WITHOUT_A_CLUSTER = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, on Linux too.
    "RAY_gcs_rpc_server_reconnect_timeout_s": "5",  # Ray's agents outlive a killed run this long.
    # Below this size, a message costs less inside its call than through the object store.
    "RAY_max_direct_call_object_size": str(8 << 20),
    "RAY_enable_metrics_collection": "0",  # Only the dashboard would read these two.
    "RAY_task_events_report_interval_ms": "0",
}
_DISABLED_METHODS = ("start_api_server", "start_monitor")


def uses_ray_cluster() -> bool:
    """Return whether the user has named a running Ray cluster."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def keep_flwr_run_local() -> None:
    """`flwr run` loads the ClientApp in its simulation process just before it starts Ray."""
    if "flwr.simulation.app" in sys.modules and "ray" not in sys.modules:
        keep_ray_local()


def keep_ray_local() -> Callable[[], None]:
    """Call before Ray starts. Returns a function that restores what it has replaced in Ray."""
    for name, value in (ENVIRONMENT | ({} if uses_ray_cluster() else _WITHOUT_A_CLUSTER)).items():
        os.environ.setdefault(name, value)
    # Without an address, Ray would join whichever cluster was last started on this machine.
    if not uses_ray_cluster():
        os.environ["RAY_ADDRESS"] = "local"

    from ray._private import ray_constants
    from ray._private.node import Node

    replacements: list[tuple[object, str, object]] = [
        (Node, name, lambda *args, **kwargs: None) for name in _DISABLED_METHODS
    ]
    # When Ray removes its handler, SIGTERM gets the default action in place of the caller's.
    replacements.append((ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0":  # Ray reads it on import.
        replacements.append((ray_constants, "ENABLE_RAY_CLUSTER", False))
    restorers = ExitStack()
    for owner, name, replacement in replacements:
        if not hasattr(owner, name):
            raise RuntimeError(f"this Ray has no {name}, so fedcams can't keep it on this machine")
        restorers.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)
    return restorers.close
