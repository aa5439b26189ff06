"""Against the code of release 0.1.0: the same results on the CPU, and the same directories."""

import io
import json
import sys

import pytest

from conf.schema import COMPONENTS
from fedcams.cli import main
from strategies.round.wire import Frame, Notice
from tests import zoo
from tests.conftest import SMALL

COMMON = (*SMALL, "rounds=5", "local.batch_size=100", "local.cuda_graphs=false")
MODELS = {
    "fedams": ("model=cnn", "local.weight_decay=0.01"),
    "fedcm": ("model=convmixer", "model.width=96", "model.depth=1", "local.momentum=0.5"),
    "fedprox": ("model=mlp", "local.clip_norm=1", "eval.where=sites"),
}
CASES = {
    f"{strategy}-{codec}": (f"strategy={strategy}", f"compression={codec}", *overrides)
    for strategy, overrides in MODELS.items()
    for codec in ("none", "sign", "topk")  # The method of `twoway` has changed since.
}
CASES["scaffold-none"] = ("strategy=scaffold", "compression=none", *zoo.model("Normed"))
CASES["scaffold-sign"] = ("strategy=scaffold", "compression=sign")
RUN_ALL = """
import json, sys
from fedcams.cli import main
sys.exit(max(main(["run", *overrides]) for overrides in json.load(sys.stdin)))
"""


LIST_DIRECTORIES = """
import dataclasses, json, sys, yaml
from pathlib import Path
from conf.sweep import plan_sweep
from fedcams.deploy import server
from fedcams.deploy.kits import Kit
server_settings = getattr(server, "compose_server_settings", None) or server.server_settings
kit, outputs = Kit(Path("kits/server"), "server"), []
for overrides in json.load(sys.stdin):
    member = plan_sweep([*overrides, "seed=0,1"]).members[0]
    for settings in (server_settings(kit, overrides, Path.cwd()), member.settings):
        Path(settings.output).mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(dataclasses.asdict(settings))
        Path(settings.output, "config.yaml").write_text(text)
        outputs.append(settings.output)
Path("outputs.json").write_text(json.dumps(outputs))
"""


@pytest.fixture(scope="module")
def release_runs(run_in_release, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    runs = [(*COMMON, *overrides, f"output={name}") for name, overrides in CASES.items()]
    run_in_release(RUN_ALL, runs, directory)
    return directory


@pytest.mark.parametrize("name", CASES)
def test_a_run_equals_the_release_s(release_runs, simulate, read_run, name):
    actual, expected = simulate(*COMMON, *CASES[name]), read_run(release_runs / name)
    assert actual.has_same_model(expected)
    for actual_row, expected_row in zip(actual.metrics, expected.untimed_metrics, strict=True):
        assert {key: actual_row[key] for key in expected_row} == expected_row


def test_each_command_finds_the_directory_that_the_release_gave_it(
    release_checkout, run_in_release, tmp_path, monkeypatch
):
    """It fails when a choice gains a key that `conf.stored._ADDED_DEFAULTS` lacks."""
    required = {
        "data=custom": ["data._target_=a.B"],
        "model=custom": ["model._target_=a.B"],
        "model=hf": ["model.pretrained=a/b"],
        "partition=natural": ["partition.by=site"],
    }
    commands = [["local.cuda_graphs=true"], ["local.cuda_graphs=false"]]
    commands += [["experiment=fedcams", "strategy=fedamsgrad", "clients.per_round=2"]]
    for group in COMPONENTS:
        choices = (f"{group}={path.stem}" for path in release_checkout.glob(f"conf/{group}/*.yaml"))
        commands += [[choice, *required.get(choice, ())] for choice in choices]
    assert main(["init", str(tmp_path / "kits"), "--server", "127.0.0.1", "--sites", "a,b"]) == 0
    run_in_release(LIST_DIRECTORIES, commands, tmp_path)
    expected = json.loads((tmp_path / "outputs.json").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO(json.dumps(commands)))
    exec(LIST_DIRECTORIES, variables := {})
    assert variables["outputs"] == expected and len(expected) == 2 * len(commands)


@pytest.mark.parametrize("output", [(), ("output=sweep",)])
def test_a_sweep_of_the_release_continues(run_in_release, tmp_path, monkeypatch, output):
    """A new run would be refused for the column x, which mixes two units."""
    rows = "".join(f"{'abc'[n % 3]},{n % 7}{'%' * (n % 5 > 2)},{n % 2}\n" for n in range(300))
    (tmp_path / "table.csv").write_text("site,x,label\n" + rows)
    overrides = [
        *("-m", "engine=inprocess", "threads=1", "data=csv", "data.path=table.csv", "seed=0,1"),
        *("partition=natural", "partition.by=site", *output),
    ]
    run_in_release(RUN_ALL, [[*overrides, "rounds=1"]], tmp_path)
    expected = sorted(tmp_path.rglob("metrics.jsonl"))
    monkeypatch.chdir(tmp_path)
    assert main(["run", *overrides, "rounds=2"]) == 0
    assert sorted(tmp_path.rglob("metrics.jsonl")) == expected
    assert [len(path.read_text().splitlines()) for path in expected] == [2, 2]
    assert main(["run", *overrides, "local.lr=0.2"]) == 1


def test_a_sweep_of_the_release_keeps_the_general_defaults(
    run_in_release, tmp_path, monkeypatch, read_run
):
    rows = "".join(f"{n * 37 % 101},{n % 2}\n" for n in range(300))
    (tmp_path / "table.csv").write_text("x,label\n" + rows)
    overrides = ["-m", "engine=inprocess", "threads=1", "data=csv", "data.path=table.csv"]
    runs = [[*overrides, "rounds=1", "output=actual"], [*overrides, "rounds=3", "output=expected"]]
    run_in_release(RUN_ALL, runs, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["run", *overrides, "rounds=3", "output=actual"]) == 0
    (actual,), (expected,) = ((tmp_path / name).iterdir() for name in ("actual", "expected"))
    assert read_run(actual).has_same_model(read_run(expected))


def test_a_preset_s_stored_run_keeps_its_eps_rule(
    run_in_release, tmp_path, monkeypatch, simulate, read_run
):
    overrides = (*SMALL, "experiment=fedcams", "strategy=fedadam", "data=digits", "model=mlp")
    run_in_release(RUN_ALL, [["-m", *overrides, "output=sweep"]], tmp_path)
    (directory,) = (tmp_path / "sweep").iterdir()
    monkeypatch.chdir(tmp_path)
    assert main(["run", "-m", *overrides, "rounds=5", "output=sweep"]) == 0
    expected = simulate(*overrides, "rounds=5", "strategy.eps_after_correction=false")
    assert read_run(directory).has_same_model(expected)
    assert not simulate(*overrides, "rounds=5").has_same_model(expected)


def test_a_stored_run_whose_combination_is_now_refused_continues(
    run_in_release, simulate, tmp_path
):
    overrides = (*SMALL, "strategy=feddyn", "compression=topk")
    run_in_release(RUN_ALL, [[*overrides, f"output={tmp_path}/run"]], tmp_path)
    resumed = simulate(*overrides, "rounds=5", name="run", resume=True)
    assert [row["clients"] for row in resumed.metrics] == [3] * 5


def test_a_node_of_the_release_names_both_wire_formats(run_in_release, tmp_path):
    program = """
import json, sys
from client_app.host import Host
try:
    Host(None).handle(bytes(json.load(sys.stdin)))
except ValueError as error:
    with open("error.txt", "w") as file:
        print(error, file=file)
"""
    run_in_release(program, list(bytes(Frame(Notice()))), tmp_path)
    output = (tmp_path / "error.txt").read_text()
    assert "wire format 2, and this release speaks 1: install the same fedcams" in output


def test_the_same_command_continues_a_run_of_the_release(run_in_release, simulate, tmp_path):
    overrides = (*SMALL, "strategy=fedcams")
    run_in_release(RUN_ALL, [[*overrides, f"output={tmp_path}/run"]], tmp_path)
    resumed = simulate(*overrides, "rounds=5", name="run", resume=True)
    assert resumed.has_same_model(simulate(*overrides, "rounds=5"))
