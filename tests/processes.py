"""Real commands as child processes, for tests and benchmarks."""

import gc
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

CHECKOUT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 300
_UNSHARE = (
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
)
_PRELOADED_MODULES = [
    *("fedcams.cli", "fedcams.deploy.server", "fedcams.deploy.node", "fedcams.api"),
    *("transport.grpc.superlink", "transport.grpc.connection", "client_app.handler"),
    *("server_app.deployment", "server_app.simulation", __name__),
]
_port_locks = []


def copy_checkout(directory):
    """For `flwr run`, which otherwise takes ten seconds to filter the files of .venv."""
    ignore = shutil.ignore_patterns(".*", "__pycache__", "runs")
    return shutil.copytree(CHECKOUT, directory / "checkout", ignore=ignore)


def reserve_port():
    """Return a free TCP port that no concurrent test process gets, nor an outgoing connection."""
    for port in range(30_000, 32_768):  # Below the ephemeral range.
        lock = socket.socket(type=socket.SOCK_DGRAM)  # The same UDP port, held until exit.
        try:
            lock.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            lock.close()
        else:
            _port_locks.append(lock)
            return port
    raise OSError("no free port from 30000 to 32767")


def wait_until(condition, describe_failure, timeout=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(describe_failure())
        time.sleep(0.05)


@cache
def find_isolation_prefix():
    """Return the arguments that run a command with only loopback, or () if that is unsupported."""
    if shutil.which("unshare") is None:
        return ()
    return () if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode else _UNSHARE


def require_isolation():
    if not find_isolation_prefix():
        pytest.skip("it needs a network namespace: Linux, with unshare and ip")


class Process:
    """A started command and its log. On exit, the context manager kills all that it started."""

    def __init__(self, pid, poll, log_path):
        self.pid, self._poll, self._log_path = pid, poll, log_path

    @property
    def output(self):
        return self._log_path.read_text()

    @property
    def is_running(self):
        return self._poll() is None

    def wait_until(self, condition, timeout=TIMEOUT_SECONDS):
        wait_until(condition, lambda: self.output[-5000:], timeout)

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output or not self.is_running)
        assert text in self.output, f"it exited without printing {text!r}:\n{self.output}"

    def wait(self, timeout=TIMEOUT_SECONDS):
        """Return the exit status."""
        self.wait_until(lambda: not self.is_running, timeout)
        return self._poll()

    def assert_exit_success(self, timeout=TIMEOUT_SECONDS):
        assert (status := self.wait(timeout)) == 0, f"exit status {status}:\n{self.output}"

    def send_signal(self, number):
        if self.is_running:
            os.kill(self.pid, number)

    def list_descendants(self):
        """Return the live processes of `start_program`, detached ones too, by their environment."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_LOG_PATH") == str(self._log_path):
                    processes.append(process)
        return processes

    def kill(self):
        self.send_signal(signal.SIGKILL)
        for process in self.list_descendants():
            with suppress(psutil.Error):
                process.kill()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _create_log(directory, program):
    (path := directory / f"{Path(program).name}-{uuid.uuid4().hex[:8]}.log").touch()
    return path


def start_program(arguments, directory, *, isolated=True, **variables):
    """Start any program in `directory`. If `isolated`, it gets its own network where possible."""
    log_path = _create_log(directory, arguments[0])
    environment = os.environ | {
        "TEST_LOG_PATH": log_path,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")])),
        "RAY_ADDRESS": "local",  # Otherwise Ray may join a cluster that once ran on this machine.
        "FEDCAMS_HOME": directory,
        "FLWR_HOME": log_path.with_suffix(".flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": reserve_port(),
        "FLWR_TELEMETRY_ENABLED": 0,
        "FLWR_DISABLE_UPDATE_CHECK": 1,
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": 1,
        **variables,
    }
    with log_path.open("a") as log:
        process = subprocess.Popen(
            [*(find_isolation_prefix() if isolated else ()), *map(str, arguments)],
            cwd=directory,
            env={name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return Process(process.pid, process.poll, log_path)


def fork_command(arguments, directory, initialize=None, **variables):
    """Start `fedcams ARGUMENTS` as a fork of a process that has imported PyTorch and Flower."""
    context, log_path = (
        multiprocessing.get_context("forkserver"),
        _create_log(directory, arguments[0]),
    )
    context.set_forkserver_preload(_PRELOADED_MODULES)
    process = context.Process(
        target=_run_command, args=([*map(str, arguments)], log_path, initialize, variables)
    )
    process.start()
    return Process(process.pid, lambda: process.exitcode, log_path)


def _run_command(arguments, log_path, initialize, variables):
    from fedcams.cli import main

    gc.freeze()
    os.chdir(log_path.parent)
    os.environ |= variables
    with log_path.open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    if initialize:
        initialize()
    sys.exit(main(arguments))
