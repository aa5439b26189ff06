"""run.log: a copy of the log in the run directory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler, WatchedFileHandler
from pathlib import Path

LOG_FORMATTER = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")


class _LogFileHandler(WatchedFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk loses the line. The next checkpoint reports it."""


@contextmanager
def copy_log_to_file() -> Iterator[Callable[[Path], None]]:
    """Yield a function that sets the directory. Until it is called, lines wait in memory.

    Only a log that is shown is copied, because any handler disables Python's default for warnings.
    """
    log, buffer = logging.getLogger("fedcams"), MemoryHandler(capacity=1)

    def set_directory(directory: Path) -> None:
        if buffer in log.handlers:
            buffer.target = _LogFileHandler(
                directory / "run.log", encoding="utf-8", errors="replace"
            )
            buffer.target.setFormatter(LOG_FORMATTER)

    if log.hasHandlers():
        log.addHandler(buffer)
    try:
        yield set_directory
    except BaseException as error:
        is_signal = isinstance(error, KeyboardInterrupt)
        cause = f"Stopped by {str(error) or 'SIGINT'}." if is_signal else f"error: {error}"
        text = "\n".join([cause, *getattr(error, "__notes__", ())])
        buffer.handle(logging.makeLogRecord({"msg": text, "levelno": logging.ERROR}))
        raise
    finally:
        log.removeHandler(buffer)
        with suppress(OSError):
            for handler in filter(None, (buffer, buffer.target)):
                handler.close()
