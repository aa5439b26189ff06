"""The default on a Linux CPU: forked workers for one run, and a forked process for each of many."""

import errno
import os
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
from torch import nn

import fedcams
from fedcams import engine
from fedcams.cli import main
from tests import zoo
from tests.conftest import SMALL
from tests.fedcams.test_api import QUICK, create_data, create_dataset
from tests.processes import start_program, wait_until
from transport.fork import CAN_FORK
from workloads.data.custom import DatasetSource

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="it needs Linux")
SETTINGS = [override for override in SMALL if not override.startswith("engine=")]
STATEFUL = [*SETTINGS, "strategy=scaffold", "compression=sign", *zoo.model("Throttled")]


@pytest.fixture(autouse=True)
def use_four_cores(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engine, "get_core_count", lambda: 4)
    monkeypatch.setattr(engine, "_BYTES_PER_WORKER", 1)
    children = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(children)


class Traced(nn.Linear):
    """It appends the id of each process that trains it to the file `pids`."""

    def __init__(self, kills_forks=False):
        super().__init__(4, 2)
        self.unused = nn.Parameter(torch.zeros(1))
        self.parent_pid, self.kills_forks = os.getpid(), kills_forks

    def forward(self, inputs):
        if self.training:
            with open("pids", "a") as file:
                print(os.getpid(), file=file)
            if self.kills_forks and os.getpid() != self.parent_pid:
                os.kill(os.getpid(), signal.SIGKILL)
            torch.ones(1 << 17).exp()  # Large enough for OpenMP's threads.
        return super().forward(inputs)


def read_training_pids():
    return set(map(int, Path("pids").read_text().split()))


def assert_equals_in_process_run(model, *overrides):
    """Return the processes that trained under the default engine."""
    actual = fedcams.run_simulation(*QUICK, *overrides, model=model, **create_data())
    pids, options = read_training_pids(), {"model": model, **create_data()}
    expected = fedcams.run_simulation(*QUICK, *overrides, "engine=inprocess", **options)
    assert actual.model.module.weight.equal(expected.model.module.weight)
    return pids


@pytest.mark.parametrize(
    "overrides", ["", "compression=twoway", "privacy.secure_aggregation=true compression=none"]
)
def test_forked_workers_give_the_inprocess_run(simulate, read_run, overrides):
    assert main(["run", *STATEFUL, *overrides.split(), "rounds=2", "output=run"]) == 0
    assert main(["resume", "run", "rounds=4"]) == 0
    actual, expected = read_run(Path("run")), simulate(*STATEFUL, *overrides.split(), "rounds=4")
    assert actual.has_same_model(expected)
    assert actual.untimed_metrics == expected.untimed_metrics


def test_workers_with_threads_train_after_the_caller_has_used_openmp(caplog):
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    assert os.getpid() not in assert_equals_in_process_run(Traced(), "threads=2")
    assert caplog.text.count("got no gradient") == 2  # Once for each of the two runs.


def test_the_run_continues_in_process_if_a_worker_dies(caplog):
    assert os.getpid() in assert_equals_in_process_run(Traced(kills_forks=True))
    assert "All clients train in this process, as a worker has died" in caplog.text


def test_the_run_continues_in_process_if_the_fork_fails(monkeypatch, caplog):
    monkeypatch.setattr(os, "fork", Mock(side_effect=OSError(errno.ENOMEM, "no memory")))
    assert assert_equals_in_process_run(Traced()) == {os.getpid()}
    assert "workers can't start: [Errno 12] no memory" in caplog.text


def test_the_run_continues_in_process_if_a_fork_has_no_autograd(monkeypatch, caplog):
    backward, pid = torch.Tensor.backward, os.getpid()
    fail = Mock(side_effect=RuntimeError("Unable to handle autograd's threading"))
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda self: (backward if os.getpid() == pid else fail)(self)
    )
    assert assert_equals_in_process_run(Traced()) == {pid}
    assert "A forked worker failed: Unable to handle autograd's threading" in caplog.text


def test_a_dataset_with_code_of_its_own_is_not_forked(monkeypatch):
    monkeypatch.setattr(os, "fork", fork := Mock(side_effect=OSError))
    options = {"model": Traced(), "clients": [list(create_dataset(20, seed)) for seed in (0, 1)]}
    options["clients"] = [torch.utils.data.ConcatDataset([items]) for items in options["clients"]]
    assert len(fedcams.run_sweep(*QUICK, "seed=range(4)", **options).runs) == 4
    assert not fork.called


def test_the_server_and_its_workers_load_a_dataset_once(monkeypatch):
    loads, load = [], DatasetSource.load
    monkeypatch.setattr(DatasetSource, "load", lambda *args: loads.append(args) or load(*args))
    fedcams.run_simulation(*QUICK, **create_data())
    assert len(loads) == 1


def test_a_sweep_s_runs_have_a_process_each_and_equal_the_runs_alone(read_run, monkeypatch):
    monkeypatch.setattr(engine, "ForkTransport", workers := Mock())
    options = {"model": Traced(), **create_data()}
    sweep = fedcams.run_sweep(*QUICK, "local.lr=0.1,0.2,0.3,0.4", **options)
    assert len(read_training_pids() - {os.getpid()}) == 4 and not workers.called
    assert list(sweep.runs) == [f"local.lr=0.{digit}" for digit in "1234"]
    expected = fedcams.run_simulation(*QUICK, "local.lr=0.3", "engine=inprocess", **options)
    actual, expected = read_run(sweep.runs["local.lr=0.3"]), read_run(expected.output_directory)
    assert actual.has_same_model(expected)
    assert actual.untimed_metrics == expected.untimed_metrics


def test_a_parallel_run_that_fails_is_reported_with_its_exception():
    sweep = fedcams.run_sweep(*SETTINGS, "local.lr=0.1,1e30,0.2,0.3,0.4")
    assert len(sweep.runs) == 4
    assert "diverged" in str(sweep.failures["local.lr=1e+30"])


@pytest.mark.parametrize(
    ("sweep", "stop"),
    [([], signal.SIGINT), ([], signal.SIGKILL), (["-m", "seed=0,1"], signal.SIGINT)],
    ids=str,
)
def test_a_stopped_command_leaves_no_fork_and_continues(simulate, read_run, tmp_path, sweep, stop):
    def count_rounds():
        return [path.read_text().count("\n") for path in tmp_path.glob("run/**/metrics.jsonl")]

    source = (
        "from fedcams import engine; engine.get_core_count = lambda: 2; import fedcams.__main__"
    )
    arguments = ["run", *STATEFUL, *sweep, "output=run"]
    command = [sys.executable, "-c", source, *arguments, "rounds=99999"]
    with start_program(command, tmp_path, STEP_DELAY_SECONDS=0.005) as run:
        run.wait_until(lambda: sum(count > 2 for count in count_rounds()) > bool(sweep))
        assert len(run.list_descendants()) == 3
        (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
        assert run.wait() == (128 + stop if stop == signal.SIGINT else -stop)
        wait_until(lambda: not run.list_descendants(), run.list_descendants)
    assert "Traceback" not in run.output and "worker" not in run.output
    rounds = f"rounds={max(count_rounds()) + 2}"
    assert main([*arguments, rounds] if sweep else ["resume", "run", rounds]) == 0
    (directory,) = tmp_path.glob("run/seed=0*" if sweep else "run")
    assert read_run(directory).has_same_model(simulate(*STATEFUL, rounds))
