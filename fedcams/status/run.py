"""A run's status, from its directory and its server's status.json."""

import json
import os
import shlex
import statistics
import time
from collections import defaultdict
from pathlib import Path

import yaml

from fedcams.status.model import MIN_STALL_SECONDS, SiteStatus, State, Status
from server_app.progress import (
    DELIVERY_FILE,
    RECENT_ROUND_COUNT,
    Record,
    find_absent_sites,
    format_duration,
    select_scores,
)
from storage.directory_lock import is_locked
from storage.status_file import ServerStatus

_STALL_FACTOR = 5  # The server waits up to four times its usual time for a site.
_TAIL_BYTES = 2 << 20
_EXIT_DETECTION_SECONDS = 10.0


def read_recent_rows(path: Path) -> list[Record]:
    """Return the last complete rows, in a time that doesn't depend on the file's length."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        size, byte_count = file.seek(0, os.SEEK_END), _TAIL_BYTES
        while True:
            start = file.seek(max(0, size - byte_count))
            lines = file.read(size - start).split(b"\n")[bool(start) : -1]
            if lines or not start:
                break
            byte_count *= 4
    try:
        return list(map(json.loads, lines[-RECENT_ROUND_COUNT:]))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _read_json(path: Path) -> Record:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _read_round_limit(directory: Path) -> int:
    try:
        return int(yaml.safe_load((directory / "config.yaml").read_bytes())["rounds"])
    except (yaml.YAMLError, TypeError, KeyError) as error:
        raise ValueError(f"{directory / 'config.yaml'} does not hold settings: {error}") from error


def _is_finished(directory: Path, round: int, rounds: int) -> bool:
    """`round` is that of the last row. Release 0.1.0 wrote no summary.json."""
    summary = _read_json(directory / "summary.json")
    is_saved = summary.get("last_round", summary.get("round", round)) == round
    is_last = round >= rounds or bool(summary.get("stopped_early"))
    return is_last and is_saved and (directory / "model.safetensors").exists()


def read_run_status(
    directory: Path, server: ServerStatus | None, stall_seconds: float | None = None
) -> Status:
    """`directory` doesn't exist yet if `server` is waiting for its first sites."""
    now, metrics = time.time(), directory / "metrics.jsonl"
    has_started = (directory / "config.yaml").exists()
    if has_started:
        is_running = is_locked(directory)
    else:
        is_running = server is not None and now - server.write_time < _EXIT_DETECTION_SECONDS
    live = server if server and is_running and not server.has_exited else None
    # A resume writes config.yaml only once its sites have connected.
    rounds = server.rounds if server and (live or not has_started) else _read_round_limit(directory)
    rows = read_recent_rows(metrics)
    round = rows[-1]["round"] if rows else 0
    round_time = rows[-1].get("timestamp", metrics.stat().st_mtime) if rows else None
    scores = next(filter(None, map(select_scores, reversed(rows))), {})
    state: State
    if _is_finished(directory, round, rounds):
        state, reason = "finished", None
        scores = select_scores(_read_json(directory / "summary.json")) or scores
    elif live or (is_running and has_started):
        # Each start or resume rewrites config.yaml.
        start_time = (directory / "config.yaml").stat().st_mtime if has_started else 0
        progress_time = max(round_time or 0, start_time, live.start_time if live else 0)
        state, reason = _classify_progress(now - progress_time, rows, live, stall_seconds)
    else:
        state, reason = "stopped", _explain_stop(directory, round)
    deliveries = _read_json(directory / DELIVERY_FILE)
    sites = _summarize_sites(rows, is_deployed=(directory / "deployment.json").exists())
    for name, activity in server.sites.items() if server else ():
        site = sites[name]
        site.last_contact = activity.last_contact or site.last_contact
        site.has_model = deliveries.get(name, {}).get("last_round") == round
        if live:
            site.activity, site.busy_since = activity.activity, activity.busy_since
    return Status(
        directory=str(directory),
        state=state,
        reason=reason,
        round=round,
        rounds=rounds,
        last_round_time=round_time,
        seconds_per_round=statistics.median(row["seconds"] for row in rows) if rows else None,
        scores=scores,
        epsilon=rows[-1].get("epsilon") if rows else None,
        sites=dict(sites),
    )


def _explain_stop(directory: Path, round: int) -> str:
    if not (directory / "config.yaml").exists():
        return "the server exited before round 1"
    command, marker = f"fedcams resume {shlex.quote(str(directory))}", directory / "diverged"
    if marker.exists() and marker.read_text() == str(round + 1):
        return f"training diverged. Continue with a lower rate: {command} local.lr=..."
    return f"no process is running it. Continue with: {command}"


def _classify_progress(
    idle_seconds: float, rows: list[Record], server: ServerStatus | None, limit: float | None
) -> tuple[State, str | None]:
    now = time.time()
    if server and now - server.write_time > MIN_STALL_SECONDS:
        return (
            "stalled",
            f"the server has been silent for {format_duration(now - server.write_time)}",
        )
    if server and server.waiting_since:
        is_stalled = now - server.waiting_since > (limit or MIN_STALL_SECONDS)
        return "stalled" if is_stalled else "waiting", server.waiting_for
    if limit is None and rows:
        limit = max(MIN_STALL_SECONDS, _STALL_FACTOR * max(row["seconds"] for row in rows))
    if limit is not None and idle_seconds > limit:
        return "stalled", f"no round has finished for {format_duration(idle_seconds)}"
    return "running", None


def _summarize_sites(rows: list[Record], *, is_deployed: bool) -> dict[str, SiteStatus]:
    """Seconds and bytes are medians over `rows`. The loss and the scores are the newest."""
    sites: dict[str, SiteStatus] = defaultdict(lambda: SiteStatus(missed_rounds=0))
    costs: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in rows:
        for name, scores in row.get("sites", {}).items():
            sites[name].scores = select_scores(scores)
        for name, entry in row.get("site_statistics", {}).items():
            for key in entry.keys() & {"seconds", "bytes_up", "bytes_down"}:
                costs[name, key] += [entry[key]] if entry[key] else []
            sites[name].train_loss = entry.get("train_loss", sites[name].train_loss)
        if is_deployed:
            for name in row["answered"]:
                sites[name].last_contact = row.get("timestamp")
            for name in find_absent_sites(row):
                sites[name].missed_rounds = (sites[name].missed_rounds or 0) + 1
    for (name, key), values in costs.items():
        setattr(sites[name], key, statistics.median(values) if values else None)
    return sites
