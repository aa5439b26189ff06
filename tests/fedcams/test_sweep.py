import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conf.schema import SettingsError
from conf.sweep import plan_sweep
from fedcams.cli import main
from fedcams.report import read_runs
from server_app.recorder import Recorder
from tests.conftest import SMALL


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_sweep(*overrides):
    return main(["run", "-m", *SMALL, *overrides])


def list_directories(*overrides):
    return [member.directory for member in plan_sweep(overrides).members]


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("seed=2,0,1", ["2", "0", "1"]),
        ("seed=range(0,6,2)", ["0", "2", "4"]),
        ("seed=sort(choice(2,1))", ["1", "2"]),
        ("strategy=glob(fedam*)", ["fedams", "fedamsgrad"]),
        ("model.hidden=[8],[8,4]", ["[8]", "[8,4]"]),
        ("local.lr=0.1,0.10,1e-1,0.2", ["0.1", "0.2"]),
    ],
)
def test_hydras_grammar_gives_each_distinct_run_once(override, values):
    key = override.partition("=")[0]
    names = [member.name for member in plan_sweep([override]).members]
    assert names == [f"{key}={value}" for value in values]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["local.lr=interval(0,1)"], "has no end"),
        (["seed=range(0)"], "gives no values"),
        (["strategy=glob(x*)"], "gives no values"),
        (["seed=range(1000000000000)"], "more than 10,000 runs"),
        (["seed=range(200)", "rounds=range(1,200)"], "more than 10,000 runs"),
        (["seed=0,("], "can't be read"),
        (["fedams,fedcm"], "write KEY=VALUE"),
    ],
)
def test_a_sweep_that_cannot_be_listed_is_refused(overrides, message):
    with pytest.raises(SettingsError, match=message):
        plan_sweep(overrides)


def test_directory_names_are_safe_and_distinct_whatever_the_values(tmp_path):
    paths = ["../../up", "a/b", "a-b", "A-b", "Läufe $(x)", "x" * 300, "x" * 301]
    listed = ",".join(f"'{path}'" for path in paths)
    matches = list_directories("data=mnist", f"data.path={listed}", "output=Läufe (2), neu")
    assert {directory.parent for directory in matches} == {tmp_path / "Läufe (2), neu"}
    assert len({directory.name.lower() for directory in matches}) == len(paths)
    assert all(
        re.fullmatch(r"\w[\w.,=+-]{,140}", directory.name, re.ASCII) for directory in matches
    )


def test_a_sweeps_own_directory_depends_on_its_runs_alone():
    def directory(*overrides):
        return plan_sweep(overrides).directory

    first = directory("seed=0,1", "strategy=fedcm")
    assert directory("strategy=fedcm", "seed=1,0", "rounds=99", "engine=inprocess") == first
    assert directory("seed=0,1", "strategy=fedavg") != first


def test_settings_that_a_resume_may_change_separate_runs_where_they_are_swept():
    assert len(set(list_directories("rounds=2,3", "eval.every=1,2"))) == 4


def test_a_run_in_a_sweep_equals_the_same_run_alone(simulate, read_run):
    assert run_sweep("strategy=scaffold,fedcams", "seed=0,1", "output=sweep") == 0
    (last,) = Path("sweep").glob("strategy=fedcams,seed=1_*")
    assert read_run(last).has_same_model(simulate("strategy=fedcams", "seed=1"))


@pytest.mark.parametrize(
    ("overrides", "cause", "culprit"),
    [
        ("strategy=fedcm strategy.alpha=0.5,2", "strategy.alpha=2", "strategy.alpha=2"),
        ("strategy=fedcm,fedavg strategy.alpha=0.5", "is not a setting", "strategy=fedavg"),
        ("model.hidden=[4],[0]", "model.hidden", "model.hidden=[0]"),
        ("model.weights=null,missing.safetensors", "missing", "model.weights=missing.safetensors"),
    ],
)
def test_a_mistake_in_the_last_run_stops_the_first(tmp_path, capsys, overrides, cause, culprit):
    assert run_sweep(*overrides.split()) == 1
    error = capsys.readouterr().err
    assert cause in error and f"No run has started, because of {culprit}." in error
    assert not list(tmp_path.iterdir())


def test_a_failed_run_stops_no_other_but_fails_the_command(capsys):
    assert run_sweep("local.lr=1e30,0.1", "output=sweep") == 1
    output = capsys.readouterr()
    assert "diverged" in output.err
    assert "Finished 1 of 2 runs.\nFailed: local.lr=1e+30\n" in output.out
    states = {run.settings["local.lr"]: (run.finished, run.diverged) for run in read_runs([Path()])}
    assert states == {1e30: (False, True), 0.1: (True, False)}


def test_without_an_output_the_same_command_skips_resumes_and_starts(
    monkeypatch, capsys, simulate, read_run
):
    command, trained_rounds, submit = ("strategy=fedcams", "seed=0,1,2"), [], Recorder.submit_round

    def interrupted_once(recorder, checkpoint, *rest, **keys):
        trained_rounds.append((checkpoint.metadata.settings.seed, checkpoint.snapshot.round))
        if len(trained_rounds) == 6:
            raise KeyboardInterrupt
        submit(recorder, checkpoint, *rest, **keys)

    monkeypatch.setattr(Recorder, "submit_round", interrupted_once)
    assert run_sweep(*command) == 130
    assert "The same command continues the sweep" in capsys.readouterr().err
    assert run_sweep(*command) == 0
    assert trained_rounds[6:] == [(1, 3), (2, 1), (2, 2), (2, 3)]
    assert re.findall(r"seed=(\d).*finished earlier", capsys.readouterr().out) == ["0"]
    (resumed,) = Path("runs").glob("*/seed=1_*")
    assert read_run(resumed).has_same_model(simulate("strategy=fedcams", "seed=1"))


def test_a_wider_sweep_keeps_earlier_runs_and_other_settings_get_their_own(capsys):
    assert run_sweep("seed=0,1", "local.lr=0.05", "output=first") == 0
    shutil.move("first", "moved")
    assert run_sweep("seed=1", "local.lr=0.05,0.1", "output=moved") == 0
    assert re.findall(r"\] (.*): .*finished earlier", capsys.readouterr().out) == ["local.lr=0.05"]
    assert run_sweep("seed=1", "local.lr=0.05", "rounds=4", "output=moved") == 0
    runs = read_runs([Path("moved")])
    assert sorted((run.settings["seed"], run.settings["local.lr"], run.rounds) for run in runs) == [
        (0, 0.05, 3),
        (1, 0.05, 4),
        (1, 0.1, 3),
    ]


def test_a_single_runs_directory_is_rejected_for_a_sweep(simulate, capsys):
    assert run_sweep("seed=0,1", f"output={simulate().directory}") == 1
    assert "holds a single run" in capsys.readouterr().err


def test_show_lists_the_runs_and_writes_nothing(tmp_path, capsys):
    assert main(["run", "experiment=fedcams_small", "--ablation", "cohort", "--show"]) == 0
    names = [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()]
    assert names == [f"clients.per_round={cohort}" for cohort in (5, 10, 20)]
    assert not list(tmp_path.iterdir())


def test_flowers_engine_starts_once_and_outlives_a_failed_run(tmp_path):
    (tmp_path / "own.py").write_text(
        "import os, torch\n"
        "def net(width):\n"
        "    print(os.getpid(), file=open(__file__ + '.pids', 'a'), flush=True)\n"
        "    return torch.nn.Sequential(\n"
        "        torch.nn.Flatten(), torch.nn.Linear(64, width), torch.nn.Linear(width, 10)\n"
        "    )\n"
    )
    custom = ["model=custom", "model._target_=own.net", "+model.width=16"]
    swept = ["local.lr=0.1,1e30,0.2", "engine=flower", "workers=1", "output=sweep"]
    command = [sys.executable, "-m", "fedcams", "run", "-m", *SMALL, *custom, *swept]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "Finished 2 of 3 runs" in done.stdout, done.stderr
    server_and_one_worker = set((tmp_path / "own.py.pids").read_text().split())
    assert len(server_and_one_worker) == 2
