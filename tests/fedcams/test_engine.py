"""The placement on Ray. By default the server's process trains while Flower's workers start."""

import signal
import sys
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch

from conf.compose import compose
from fedcams import engine
from fedcams.cli import main
from scripts import federation_config
from tests import zoo
from tests.conftest import SMALL
from tests.processes import start_program
from transport import ray_pool
from transport.base import InProcessTransport
from workloads.cores import get_core_count

SETTINGS = [override for override in SMALL if not override.startswith("engine=")]
SETTINGS += ["strategy=scaffold", "compression=sign", *zoo.model("Throttled")]
# As on macOS, or with a Dataset that a fork can't share.
COMMAND_WITHOUT_FORK = (
    *(sys.executable, "-c"),
    "import transport.fork; transport.fork.CAN_FORK = False; import fedcams.__main__",
)


@pytest.fixture(autouse=True)
def disable_fork(monkeypatch):
    monkeypatch.setattr(engine, "CAN_FORK", False)


def mock_gpus(monkeypatch, gpu_count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr("workloads.device._has_kernels", lambda device: True)
    monkeypatch.setattr(federation_config, "has_nvidia_driver", lambda: True)


def test_a_short_run_starts_no_ray(simulate, read_run, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_pool, "keep_ray_local", start_ray := Mock())
    monkeypatch.setattr(engine, "_MIN_REMAINING_SECONDS", 100)  # Short, even on a busy machine.
    assert main(["run", *SETTINGS, f"output={tmp_path / 'run'}"]) == 0
    assert not start_ray.called
    assert read_run(tmp_path / "run").has_same_model(simulate(*SETTINGS))


@pytest.mark.skipif(get_core_count() < 2, reason="it needs two cores")
def test_workers_that_join_in_the_middle_change_nothing(simulate, read_run, tmp_path):
    metrics = tmp_path / "run/metrics.jsonl"
    arguments = [*COMMAND_WITHOUT_FORK, "run", *SETTINGS, "rounds=500000", "output=run"]
    with start_program(arguments, tmp_path, STEP_DELAY_SECONDS=0.03) as run:
        run.wait_for_output("have joined")
        round_count = metrics.read_text().count("\n")
        run.wait_until(lambda: metrics.read_text().count("\n") > round_count + 10)
        run.send_signal(signal.SIGTERM)
        run.wait()
        assert not run.list_descendants()
    assert round_count > 0
    finished = read_run(tmp_path / "run")
    assert finished.has_same_model(simulate(*SETTINGS, f"rounds={len(finished.metrics)}"))


@pytest.mark.skipif(get_core_count() < 2, reason="it needs two cores")
def test_a_run_that_is_stopped_while_ray_starts_leaves_no_process(tmp_path):
    arguments = [*COMMAND_WITHOUT_FORK, "run", *SETTINGS, "rounds=500000"]
    with start_program(arguments, tmp_path, STEP_DELAY_SECONDS=0.03) as run:
        # Before it logs, a second process may be the `ip` that sets up its network namespace.
        run.wait_for_output("Writing to")
        run.wait_until(lambda: len(run.list_descendants()) > 1)
        run.send_signal(signal.SIGTERM)
        assert run.wait() == 128 + signal.SIGTERM
        assert not run.list_descendants()
    assert "Traceback" not in run.output


@pytest.mark.parametrize(
    ("gpu_count", "overrides", "expected"),
    [
        (1, "", True),
        (2, "device=cuda:1", True),
        (2, "engine=inprocess", True),
        (2, "", False),
        (1, "workers=2", False),
        (1, "device=cpu", False),
    ],
)
def test_one_gpu_needs_no_ray(monkeypatch, gpu_count, overrides, expected):
    mock_gpus(monkeypatch, gpu_count)
    monkeypatch.setattr(engine, "RayTransport", Mock())
    settings = compose(overrides.split())
    transport = engine.Engine([settings]).connect(settings, None)
    assert isinstance(transport, InProcessTransport) == expected


def test_a_sweep_s_workers_follow_each_cohort(monkeypatch):
    monkeypatch.setattr(engine, "get_core_count", lambda: 8)
    monkeypatch.setattr(engine, "_BYTES_PER_WORKER", 1)
    monkeypatch.setattr(engine, "RayTransport", transport := Mock())
    transport.return_value.has_start_failed = False
    sweep = [compose(["device=cpu", f"clients.per_round={size}"]) for size in (1, 6, 6)]
    sweep_engine = engine.Engine(sweep)
    for settings in sweep:
        sweep_engine.connect(settings, None)
    assert [call.args[0].worker_count for call in transport.call_args_list] == [0, 6]


@pytest.mark.parametrize(
    ("overrides", "worker_count", "gpu_fraction"),
    [("", 4, 1.0), ("clients.per_round=2", 2, 1.0), ("workers=9", 9, 0.3333)],
)
def test_make_run_and_fedcams_run_give_ray_the_same_gpus(
    monkeypatch, overrides, worker_count, gpu_fraction
):
    mock_gpus(monkeypatch, 4)
    monkeypatch.setattr(ray_pool, "keep_ray_local", Mock())
    monkeypatch.setattr(ray_pool, "_stop_ray", Mock())
    monkeypatch.setattr(ray_pool.RayTransport, "_start_workers", Mock())
    monkeypatch.setattr("ray.init", init_ray := Mock())
    monkeypatch.setattr("os.environ", {})  # Flower's backend changes PYTHONPATH.
    settings = compose(overrides.split())
    with closing(engine.Engine([settings])) as gpu_engine:
        gpu_engine.connect(settings, None).list_nodes()
    assert init_ray.call_args.kwargs["num_gpus"] == 4
    assert init_ray.call_args.kwargs["num_cpus"] == worker_count
    assert set(federation_config.format_federation_config(overrides).split()) == {
        *(f"num-supernodes={worker_count}", f"init-args-num-cpus={worker_count}"),
        *("init-args-num-gpus=4", f"client-resources-num-gpus={gpu_fraction}"),
        "client-resources-num-cpus=1",
    }


@pytest.mark.parametrize("overrides", ["device=cpu", "device=cuda:1", "device=cuda:1 workers=2"])
def test_make_run_reserves_no_gpu_for_a_fixed_device(monkeypatch, overrides):
    mock_gpus(monkeypatch, 4)
    assert "gpus" not in federation_config.format_federation_config(overrides)


def test_ray_starts_again_for_the_run_after_a_failed_start(monkeypatch):
    start_ray = Mock(side_effect=[Exception("the node timed out"), None])
    monkeypatch.setattr(ray_pool.RayTransport, "_start_ray", start_ray)
    monkeypatch.setattr(ray_pool.RayTransport, "_start_workers", Mock())
    settings = compose(["device=cpu", "workers=1"])
    with closing(engine.Engine([settings] * 3)) as sweep_engine:
        with pytest.raises(RuntimeError, match="the workers can't start: the node timed out"):
            sweep_engine.connect(settings, None).list_nodes()
        for _ in range(2):
            sweep_engine.connect(settings, None).list_nodes()
    assert start_ray.call_count == 2
