"""A copy of this process, which starts at once and shares its imports and its data."""

import ctypes
import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

import msgspec

log = logging.getLogger("fedcams")

CAN_FORK = sys.platform == "linux"
"""On macOS, system libraries crash in a forked process."""

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)


class _PipeHandler(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().encode(errors="replace").decode()
        self._pipe.send_bytes(msgspec.msgpack.encode((record.levelno, text)))


class ForkedProcess:
    """Calls `main` in a child that ignores Ctrl-C and dies with this process.

    The child has none of this process's other threads, so `main` must not need them or their locks.
    """

    def __init__(self, main: Callable[[], object]) -> None:
        self.pipe, child_pipe = Pipe(duplex=False)
        """Readable when `read_log_line` has a line, or the child has exited."""
        # A new thread has no OpenMP team, for which the child would wait for ever. The child dies
        # with the thread that forked it, so that thread lives until `close`.
        self._forker = ThreadPoolExecutor(1, "fork")
        with child_pipe, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            try:
                self._pid = self._forker.submit(_fork, main, child_pipe).result()
            except BaseException:
                self._forker.shutdown()
                raise

    def read_log_line(self) -> tuple[int, str] | None:
        """Wait for the child's next (level, text). Return None if it has exited."""
        try:
            return msgspec.msgpack.decode(self.pipe.recv_bytes(), type=tuple[int, str])
        except (EOFError, OSError):
            return None

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, number)

    def close(self) -> int:
        """Kill the child if it still runs. Return its exit status, or minus its signal."""
        self.send_signal(signal.SIGKILL)
        status = 1
        with suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self._forker.shutdown()
        self.pipe.close()
        return status


def _fork(main: Callable[[], object], pipe: Connection) -> int:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(OSError, ValueError):
            stream.flush()  # Or the child would write the buffered text again.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    parent_pid = os.getpid()
    return os.fork() or _run_child(main, pipe, parent_pid)


def _run_child(main: Callable[[], object], pipe: Connection, parent_pid: int) -> NoReturn:
    status = 1
    try:
        gc.freeze()  # A collection would copy each shared page, and finalize the parent's garbage.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        # The streams of a progress bar or a notebook need a thread of the parent.
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        log.handlers, log.propagate = [_PipeHandler(pipe)], False
        if os.getppid() == parent_pid:
            main()
            status = 0
    finally:
        with suppress(BaseException):
            print(end="", flush=True)
        os._exit(status)
