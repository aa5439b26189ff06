"""One writer for each directory. The system releases the lock when its process ends."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_LOCK_FILE = ".lock"
# `is_locked` holds the lock for a moment, which must not make a starting process fail.
_RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.2)


def _try_lock(file: IO[str], operation: int) -> bool:
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def lock_directory(directory: Path, conflict_message: str) -> Iterator[None]:
    """Raise `OSError(conflict_message)` if another process has the lock."""
    with (directory / _LOCK_FILE).open("a") as file:
        delays = list(_RETRY_DELAYS_SECONDS)
        while not _try_lock(file, fcntl.LOCK_EX):
            if not delays:
                raise OSError(conflict_message)
            time.sleep(delays.pop(0))
        yield


def is_locked(directory: Path) -> bool:
    if not (path := directory / _LOCK_FILE).exists():
        return False
    with path.open() as file:
        return not _try_lock(file, fcntl.LOCK_SH)
