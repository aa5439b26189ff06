"""status.json: what a server or a node is doing now. Times are in Unix seconds."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

STATUS_FILE = "status.json"
_WRITE_INTERVAL_SECONDS = 1.0


class SiteActivity(Struct):
    activity: str
    busy_since: float | None = None
    last_contact: float | None = None


class _ProcessStatus(Struct, tag_field="role", kw_only=True):
    start_time: float
    write_time: float = 0.0
    has_exited: bool = False


class ServerStatus(_ProcessStatus, tag="server"):
    run_directory: str | None
    rounds: int
    sites: dict[str, SiteActivity]
    waiting_for: str | None
    """Set while too few sites are connected."""
    waiting_since: float | None


class NodeStatus(_ProcessStatus, tag="site"):
    site: str
    activity: str = "connecting"
    busy_since: float | None = None
    round: int = 0
    rounds: int | None = None
    round_end_time: float | None = None
    seconds_per_round: float | None = None
    statistics: dict[str, float] = {}
    """Those of `round`, with the keys of `site_statistics` in metrics.jsonl."""
    scores: dict[str, float] = {}
    epsilon: float | None = None
    model_directory: str | None = None
    is_finished: bool = False


def read_status(directory: Path) -> ServerStatus | NodeStatus | None:
    """Return None if the file is absent, or was truncated by a power cut."""
    try:
        status: ServerStatus | NodeStatus = msgspec.json.decode(
            (directory / STATUS_FILE).read_bytes(), type=ServerStatus | NodeStatus
        )
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return status


@contextmanager
def publish_status(
    get_status: Callable[[], ServerStatus | NodeStatus], directories: Sequence[Path]
) -> Iterator[None]:
    """Rewrite the file each second in `directories`, to which the caller may append."""
    stop_event = threading.Event()

    def write_status() -> None:
        status = msgspec.structs.replace(
            get_status(), write_time=time.time(), has_exited=stop_event.is_set()
        )
        for directory in list(directories):
            with suppress(
                OSError
            ):  # A kit may be read-only, and a full disk is reported elsewhere.
                temporary_path = directory / f"{STATUS_FILE}.partial"
                temporary_path.write_bytes(msgspec.json.encode(status))
                os.replace(temporary_path, directory / STATUS_FILE)

    def write_periodically() -> None:
        while not stop_event.wait(_WRITE_INTERVAL_SECONDS):
            write_status()

    write_status()
    thread = threading.Thread(target=write_periodically, name="status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        write_status()
