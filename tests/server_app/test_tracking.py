import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

import pytest

from conf.compose import compose
from fedcams.cli import main
from server_app.recorder import Recorder
from server_app.tracking import follower
from server_app.tracking.tracker import Point
from tests.conftest import SMALL


def require_package(name):
    return pytest.mark.skipif(not find_spec(name), reason=f"the {name} extra isn't installed")


for_each_tracker = pytest.mark.parametrize(
    "tracker",
    [pytest.param(name, marks=require_package(name)) for name in ("tensorboard", "mlflow")],
)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """One current directory for all, as MLflow takes seconds to make its database there."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def change_directory(working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def start_run(directory, *overrides):
    return main(["run", *SMALL, f"output={directory}", *overrides])


def resume_run(directory, *overrides):
    return main(["resume", str(directory), *overrides])


def find_mlflow_run(directory):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    experiment = client.get_experiment_by_name("fedcams").experiment_id
    (matches,) = client.search_runs([experiment], f"tags.output = '{directory}'")
    return client, matches


def read_series(tracker, directory, name):
    if tracker == "mlflow":
        client, matches = find_mlflow_run(directory)
        return sorted(
            (m.step, m.value) for m in client.get_metric_history(matches.info.run_id, name)
        )
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


def assert_has_every_round_once(tracker, run, rounds):
    lines = run.metrics
    assert len(lines) == rounds
    totals = accumulate(m["bytes_up"] + m["bytes_down"] + m.get("bytes_setup", 0) for m in lines)
    expected = {"bytes_total": list(enumerate(totals, 1))}
    for name in ("train_loss", "test_accuracy", "floor_share"):
        expected[name] = [(line["round"], line[name]) for line in lines if name in line]
    for name, points in expected.items():
        assert read_series(tracker, run.directory, name) == [
            (n, pytest.approx(v)) for n, v in points
        ]


@for_each_tracker
def test_resumes_leave_no_gap_and_no_repeat(tracker, tmp_path, read_run):
    assert start_run(tmp_path, f"tracking={tracker}", "eval.every=2") == 0
    assert_has_every_round_once(tracker, read_run(tmp_path), 3)
    assert resume_run(tmp_path, "rounds=5", "tracking=none") == 0
    assert resume_run(tmp_path, "rounds=6", f"tracking={tracker}") == 0
    assert_has_every_round_once(tracker, read_run(tmp_path), 6)
    max(tmp_path.glob("checkpoints/round-*")).write_bytes(b"truncated, so round 6 is repeated")
    assert resume_run(tmp_path, "rounds=7") == 0
    assert_has_every_round_once(tracker, read_run(tmp_path), 7)


@for_each_tracker
def test_a_finished_run_can_be_sent_afterwards(tracker, tmp_path, read_run):
    assert start_run(tmp_path) == 0
    for _ in range(2):
        assert resume_run(tmp_path, f"tracking={tracker}") == 0
        assert_has_every_round_once(tracker, read_run(tmp_path), 3)


@require_package("tensorboard")
def test_a_tracker_that_failed_catches_up_during_the_run(tmp_path, monkeypatch, capsys, read_run):
    from server_app.tracking.to_tensorboard import TensorBoard

    write, submit, failures, written = (
        TensorBoard.write,
        Recorder.submit_round,
        [],
        threading.Event(),
    )

    def fail_twice(tracker, points):
        write(tracker, points)
        if len(failures) < 2:
            failures.append(points)
            raise OSError("the disk is full")
        written.set()

    def block_last_round(recorder, checkpoint, *rest, **keys):
        assert checkpoint.snapshot.round < 3 or written.wait(60)
        submit(recorder, checkpoint, *rest, **keys)

    monkeypatch.setattr(TensorBoard, "write", fail_twice)
    monkeypatch.setattr(Recorder, "submit_round", block_last_round)
    monkeypatch.setattr(follower, "_RETRY_INTERVAL_SECONDS", 0.01)
    assert start_run(tmp_path, "tracking=tensorboard") == 0
    assert capsys.readouterr().err.count("the disk is full") == 1
    assert_has_every_round_once("tensorboard", read_run(tmp_path), 3)


@require_package("mlflow")
def test_a_server_that_refuses_does_not_fail_the_run(tmp_path, capsys, read_run):
    class RejectingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), RejectingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        status = start_run(tmp_path, "tracking=mlflow", f"tracking.uri={address}")
        server.shutdown()
    assert status == 0
    assert f"`fedcams resume {tmp_path}` will send them" in capsys.readouterr().err
    assert resume_run(tmp_path, "tracking.uri=null") == 0
    assert_has_every_round_once("mlflow", read_run(tmp_path), 3)


@require_package("mlflow")
def test_mlflow_gets_the_settings_and_the_outcome_and_a_copy_gets_its_own_run(tmp_path):
    assert start_run(tmp_path / "a", "tracking=mlflow", "strategy=fedcm") == 0
    assert start_run(tmp_path / "diverges", "tracking=mlflow", "local.lr=1e30") == 1
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    assert resume_run(tmp_path / "copy", "rounds=4") == 0
    first, copy, diverged = (
        find_mlflow_run(tmp_path / name)[1] for name in ("a", "copy", "diverges")
    )
    assert (first.data.params["strategy.name"], first.data.tags["rounds"]) == ("fedcm", "3")
    assert "tracking.uri" not in first.data.tags | first.data.params
    assert (first.data.metrics["round"], copy.data.metrics["round"]) == (3, 4)
    assert (first.info.status, diverged.info.status) == ("FINISHED", "KILLED")


@require_package("mlflow")
def test_mlflow_takes_a_long_backlog_and_any_metric_name(tmp_path):
    settings = compose(["tracking=mlflow"])
    tracker = follower.build_tracker(settings)
    assert tracker.open(tmp_path, settings) == 0
    tracker.write([Point(n, 1e9, {"test_recall@5": n / 2}) for n in range(1, 602)])
    assert tracker.open(tmp_path, settings) == 601
    assert read_series("mlflow", tmp_path, "test_recall_5") == [(n, n / 2) for n in range(1, 602)]


@require_package("mlflow")
def test_mlflow_opens_no_connection_by_default(tmp_path):
    """In a process of its own, as MLflow silences its telemetry under pytest and in CI."""
    script = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("attempted", event, arguments, flush=True)
        raise OSError("no network")
sys.addaudithook(refuse)
from fedcams.cli import main
status = main(sys.argv[1:])
from mlflow.telemetry import get_telemetry_client
print("telemetry:", get_telemetry_client(), "status:", status)
"""
    arguments = ["run", *SMALL, "tracking=mlflow", f"output={tmp_path}"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd())}
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True
    )
    assert "telemetry: None status: 0" in process.stdout, process.stderr
    assert "attempted" not in process.stdout
    assert (tmp_path / "mlflow-run-id").exists()


@pytest.mark.parametrize(
    ("tracker", "module"),
    [("tensorboard", "torch.utils.tensorboard"), ("mlflow", "mlflow.utils.file_utils")],
)
def test_a_missing_extra_says_what_to_install_before_the_run_starts(
    tracker, module, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, module, None)
    assert start_run(tmp_path / "run", f"tracking={tracker}") == 1
    command = capsys.readouterr().err.partition("-m pip install ")[2].strip()
    requirement = command.removeprefix("-e ").strip("'")
    assert (Path(requirement.removesuffix(f"[{tracker}]")) / "pyproject.toml").is_file()
    assert not (tmp_path / "run").exists()


@for_each_tracker
def test_each_site_s_scores_are_a_series(tracker, tmp_path, read_run):
    assert start_run(tmp_path, f"tracking={tracker}", "eval.where=sites") == 0
    rows = read_run(tmp_path).metrics
    expected = [(row["round"], pytest.approx(row["sites"]["2"]["test_loss"])) for row in rows]
    assert read_series(tracker, tmp_path, "sites/2/test_loss") == expected


@require_package("mlflow")
def test_mlflow_keeps_similar_names_apart_and_names_a_deleted_experiment(tmp_path):
    settings = compose(["tracking=mlflow", "tracking.experiment=names"])
    tracker = follower.build_tracker(settings)
    tracker.open(tmp_path, settings)
    names = ["r@5", "r#5", "r_5", "r/5", "sites/../r", "sites//r", "/r", "r/"]
    tracker.write([Point(1, 1e9, {name: 10 + index for index, name in enumerate(names)})])
    run = tracker._client.get_run((tmp_path / "mlflow-run-id").read_text())
    assert sorted(run.data.metrics.values()) == [1, *range(10, 18)]
    tracker._client.delete_experiment(run.info.experiment_id)
    with pytest.raises(ValueError, match=r"experiment=names .* mlflow experiments restore"):
        tracker.open(tmp_path, settings)


@require_package("mlflow")
def test_mlflow_refuses_a_read_only_directory_before_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != Path.cwd())  # Also as root.
    assert start_run(tmp_path / "run", "tracking=mlflow") == 1
    assert "mlflow.db: set tracking.uri" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@require_package("tensorboard")
def test_a_running_tensorboard_follows_a_resume(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    assert start_run(tmp_path, "tracking=tensorboard") == 0
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for rounds in (4, 5):
        assert resume_run(tmp_path, f"rounds={rounds}") == 0
        assert [e.step for e in events.Reload().Tensors("train_loss")] == [*range(1, rounds + 1)]
