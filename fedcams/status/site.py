"""A site's status, from its node's state directory."""

import time
from pathlib import Path

from msgspec import structs

from fedcams.status.model import MIN_STALL_SECONDS, SiteStatus, State, Status
from server_app.progress import format_duration
from storage.directory_lock import is_locked
from storage.privacy_ledger import LEDGER_FILE, read_ledger
from storage.status_file import NodeStatus

_SILENCE_SECONDS = 10.0  # Over two heartbeats.


def read_site_status(directory: Path, node: NodeStatus, stall_seconds: float | None) -> Status:
    alive, is_running = directory / "alive", is_locked(directory)
    last_contact = alive.stat().st_mtime if alive.exists() else None
    state, reason = _classify_node(node, is_running, last_contact, stall_seconds)
    site = SiteStatus(
        activity=node.activity if is_running else None,
        busy_since=node.busy_since if is_running else None,
        last_contact=last_contact,
        scores=node.scores,
        has_model=node.model_directory is not None,
    )
    site = structs.replace(site, **node.statistics)
    ledger = read_ledger(directory / LEDGER_FILE)
    return Status(
        directory=str(directory),
        state=state,
        reason=reason,
        round=node.round,
        rounds=node.rounds,
        last_round_time=node.round_end_time,
        seconds_per_round=node.seconds_per_round,
        epsilon=node.epsilon,
        total_epsilon=ledger.total_epsilon or None,
        max_total_epsilon=ledger.max_total_epsilon,
        model_directory=node.model_directory and str(directory / node.model_directory),
        sites={node.site: site},
    )


def _classify_node(
    node: NodeStatus, is_running: bool, last_contact: float | None, stall_seconds: float | None
) -> tuple[State, str | None]:
    """A site may not be drawn for many rounds, so only `stall_seconds` limits that time."""
    if node.is_finished:
        return "finished", None
    if not is_running:
        return "stopped", "no node is running"
    now = time.time()
    if (seconds := now - max(node.start_time, last_contact or 0)) > MIN_STALL_SECONDS:
        return "stalled", f"no contact with the server for {format_duration(seconds)}"
    if (
        stall_seconds
        and (seconds := now - (node.round_end_time or node.start_time)) > stall_seconds
    ):
        return "stalled", f"this site has trained no round for {format_duration(seconds)}"
    if now - (last_contact or 0) > _SILENCE_SECONDS:
        return "waiting", "no contact with the server"
    return "running", None
