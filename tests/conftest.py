import json
import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.startup import sitecustomize

# Set before PyTorch loads, and inherited: idle threads must not spin on another worker's core.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OMP_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each subprocess compiles the checkout again.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")])
)

with suppress(ImportError):  # The CUDA tests run with nothing but PyTorch and pytest.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

RELEASE_COMMIT = "7ecaa96"
# Slowest first, so that no worker starts a long file when the other has finished.
SLOWEST_FILES = (
    *("fedcams/test_run.py", "server_app/test_simulation.py", "server_app/test_resume.py"),
    *("fedcams/test_entry_points.py", "fedcams/test_api.py", "fedcams/test_engine.py"),
    *("deployment/test_same_model.py", "examples/test_own_data.py", "cuda/test_device_round.py"),
    *("deployment/test_faults.py", "server_app/test_release_results.py"),
)
SMALL = ("rounds=3", "clients.total=6", "clients.per_round=3", "local.epochs=1")
SMALL += ("local.batch_size=50", "threads=1", "device=cpu", "engine=inprocess")


class FinishedRun:
    def __init__(self, directory):
        self.directory = directory

    @property
    def model(self):
        from safetensors.torch import load_file

        return load_file(self.directory / "model.safetensors")

    @property
    def metrics(self):
        return list(map(json.loads, (self.directory / "metrics.jsonl").read_text().splitlines()))

    @property
    def untimed_metrics(self):
        timed_keys = ("seconds", "timestamp", "site_statistics")
        return [{k: v for k, v in line.items() if k not in timed_keys} for line in self.metrics]

    def has_same_model(self, other):
        actual, expected = self.model, other.model
        has_same_keys = actual.keys() == expected.keys()
        return has_same_keys and all(actual[name].equal(expected[name]) for name in actual)


def pytest_collection_modifyitems(items):
    ranks = {f"tests/{name}": rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.nodeid.partition("::")[0], len(ranks)))


@pytest.fixture(autouse=True)
def reset_process_state():
    """A run sets PyTorch's thread count, and a command replaces the handlers of `caplog`."""
    import torch

    yield
    torch.set_num_threads(1)
    log = logging.getLogger("fedcams")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="session")
def release_checkout(tmp_path_factory):
    """The source of release 0.1.0."""
    directory, arguments = tmp_path_factory.mktemp("release"), ["git", "archive", RELEASE_COMMIT]
    archive = subprocess.run(arguments, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks commit {RELEASE_COMMIT}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    return directory


@pytest.fixture(scope="session")
def run_in_release(release_checkout):
    """Run the Python `source` on release 0.1.0, with `arguments` as JSON on its stdin."""
    log_path = release_checkout / "output.log"
    with log_path.open("a") as log:
        server = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("release_server.py")],
            env=os.environ | {"PYTHONPATH": f"{release_checkout}:{os.environ['PYTHONPATH']}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )

    def run(source, arguments, directory):
        print(json.dumps([source, arguments, str(directory)]), file=server.stdin, flush=True)
        assert server.stdout.readline() == "0\n", log_path.read_text()[-5000:]

    with server:
        yield run
        os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def read_run():
    return FinishedRun


@pytest.fixture
def simulate(tmp_path):
    """A small run in this process. `wrap(handle)` may put a fault between server and clients."""
    from client_app.handler import RequestHandler
    from conf.compose import compose
    from server_app import simulation
    from transport.base import InProcessTransport

    def run(*overrides, name=None, resume=False, wrap=lambda handle: handle):
        def connect(settings, store):
            return InProcessTransport(wrap(RequestHandler(None, lambda _: store).handle_request))

        directory = tmp_path / (name or f"run{len(list(tmp_path.iterdir()))}")
        settings = compose([*SMALL, *overrides, f"output={directory}"])
        simulation.simulate(settings, connect, resume=resume)
        return FinishedRun(directory)

    return run
