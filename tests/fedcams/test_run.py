"""`fedcams run` and `flwr run`, as real processes on Flower's engine."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests import zoo
from tests.conftest import SMALL
from tests.processes import CHECKOUT, copy_checkout, require_isolation, start_program, wait_until

SETTINGS = [argument for argument in SMALL if not argument.startswith("engine=")]
STATEFUL = [*SETTINGS, "strategy=scaffold", "compression=twoway", *zoo.model("Throttled")]


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_help_lists_the_groups_and_imports_no_torch():
    output = run_python(
        "import sys, client_app, client_app.app, fedcams.cli\n"
        "try: fedcams.cli.main(['run', '--help'])\n"
        "finally: assert 'torch' not in sys.modules"
    ).stdout
    for argument in (*zoo.STRATEGIES, *zoo.CODECS, "fashion_mnist", "convmixer", "dirichlet"):
        assert argument in output


def test_the_maths_the_codecs_and_the_trainer_need_neither_flower_nor_hydra():
    loaded = run_python(
        "import sys, client_app.training.trainer, compression.scheme\n"
        "import strategies.fedams, strategies.fedcm\n"
        "print(*sys.modules)"
    ).stdout.split()
    assert not {"flwr", "hydra", "omegaconf", "msgspec"} & set(loaded)


def prefix_strace(arguments, directory):
    if not shutil.which("strace"):
        pytest.skip("it needs strace")
    require_isolation()
    calls = "trace=connect,bind,listen,sendto"
    return [
        "strace",
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-e",
        calls,
        "-s0",
        "-o",
        directory / "trace",
        *arguments,
    ]


def assert_only_loopback(directory):
    """Every address that was dialled, or bound and then listened on."""
    bound, used = {}, []
    for line in (directory / "trace").read_text().splitlines():
        if call := re.match(r"(\d+) +(\w+)\((\d+)", line):
            thread, name, socket = call.groups()
            address = re.search(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)
            if name == "bind":
                bound[thread, socket] = address and address[1]
            elif name == "listen":
                used.append(bound.get((thread, socket)))
            elif address:
                used.append(address[1])
    addresses = {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in used if text}
    assert addresses and all(address.is_loopback for address in addresses), addresses


def test_two_workers_give_the_inprocess_run_privately_and_leave_nothing(
    simulate, read_run, tmp_path
):
    with start_program(
        prefix_strace(["fedcams", "run", *STATEFUL, "workers=2"], tmp_path), tmp_path
    ) as run:
        assert run.wait() == 0, run.output
        assert not run.list_descendants()
    assert_only_loopback(tmp_path)
    (directory,) = (tmp_path / "runs").iterdir()
    assert f"Run directory: {directory}" in run.output
    expected = simulate(*STATEFUL)
    assert read_run(directory).has_same_model(expected)
    assert read_run(directory).untimed_metrics == expected.untimed_metrics


def count_rows(directory):
    metrics = directory / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def list_workers(run):
    """The server's descendants that have loaded PyTorch."""
    matches = []
    for process in psutil.Process(run.pid).children(recursive=True):
        with suppress(psutil.Error):
            if any("libtorch" in mapped.path for mapped in process.memory_maps()):
                matches.append(process)
    return matches


def assert_stopped_cleanly(run, stop):
    assert run.wait() == 128 + stop
    assert not run.list_descendants()
    assert f"Stopped by {stop.name}" in run.output and "fedcams resume" in run.output
    assert "Traceback" not in run.output


def assert_resumes_exactly(simulate, directory):
    rounds = f"rounds={count_rows(directory) + 2}"
    resumed = simulate(*STATEFUL, rounds, name=directory.name, resume=True)
    assert resumed.has_same_model(simulate(*STATEFUL, rounds))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=str)
def test_a_stopped_run_leaves_no_process_and_resumes_exactly(simulate, tmp_path, stop):
    arguments = ["fedcams", "run", *STATEFUL, "workers=2", "rounds=3000", "output=run"]
    with start_program(arguments, tmp_path, STEP_DELAY_SECONDS=0.005) as run:
        run.wait_until(lambda: count_rows(tmp_path / "run") >= 3)
        assert len(list_workers(run)) == 2
        if stop == signal.SIGINT:
            os.killpg(run.pid, stop)  # As a terminal sends Ctrl-C.
            assert_stopped_cleanly(run, stop)
        else:
            run.send_signal(stop)
            wait_until(lambda: not run.list_descendants(), run.list_descendants)
    assert_resumes_exactly(simulate, tmp_path / "run")


def test_a_dead_worker_is_replaced_and_sigterm_stops_the_run(simulate, tmp_path):
    directory = tmp_path / "run"
    arguments = ["fedcams", "run", *STATEFUL, "workers=1", "rounds=3000", "output=run"]
    with start_program(arguments, tmp_path, STEP_DELAY_SECONDS=0.005) as run:
        run.wait_until(lambda: count_rows(directory) >= 3)
        (worker,) = list_workers(run)
        worker.kill()
        run.wait_for_output("its process died")
        target_count = count_rows(directory) + 5
        run.wait_until(lambda: count_rows(directory) > target_count)
        run.send_signal(signal.SIGTERM)
        assert_stopped_cleanly(run, signal.SIGTERM)
    assert_resumes_exactly(simulate, directory)


def test_a_failure_gives_a_message_and_a_non_zero_exit(tmp_path):
    with start_program(["fedcams", "run", "strategy=fedcn"], tmp_path) as run:
        assert run.wait() == 1
    assert run.output == "error: strategy=fedcn is not a choice. Did you mean fedcm?\n"


def test_flwr_run_gives_the_same_model_privately_and_shows_a_failure(simulate, read_run, tmp_path):
    settings = [*SETTINGS, "strategy=fedcm", "compression=twoway"]
    script = (
        'for o; do flwr run "$0" --stream --run-config "overrides=\'$o\'"; done; echo Both ended'
    )
    arguments = [
        "sh",
        "-c",
        script,
        copy_checkout(tmp_path),
        " ".join([*settings, "output=here"]),
        "local.lr=-1",
    ]
    with start_program(prefix_strace(arguments, tmp_path), tmp_path) as run:
        run.wait_for_output("Both ended")
    assert_only_loopback(tmp_path)
    assert f"Run directory: {tmp_path / 'here'}" in run.output
    assert "The run FAILED: local.lr=-1.0 must be above 0" in run.output
    assert read_run(tmp_path / "here").has_same_model(simulate(*settings))


def test_the_flower_app_example_trains(tmp_path):
    require_isolation()  # The app starts Ray with Flower's defaults.
    app = CHECKOUT / "examples/flower_app/after"
    arguments = ["flwr", "run", app, "--stream", "--run-config", "rounds=6"]
    with start_program(arguments, tmp_path) as run:
        run.wait(600)
    assert float(re.findall(r"Final accuracy: ([\d.]+)", run.output)[0]) > 0.8, run.output
