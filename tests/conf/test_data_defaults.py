import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.utils.data import TensorDataset

from conf.compose import compose
from conf.groups import list_groups
from conf.schema import Validation
from conf.stored import to_yaml
from conf.sweep import plan_sweep
from fedcams import run_simulation
from fedcams.cli import main
from fedcams.deploy.kits import Kit
from fedcams.deploy.server import compose_server_settings
from fedcams.objects import register_objects

CUSTOM_DATA = ("data=custom", "data._target_=a.B")
SECTIONS = {"partition", "clients", "local", "strategy", "validation", "rounds"}
IN_PROCESS = ("engine=inprocess", "threads=1", "device=cpu")


def list_changed_sections(*overrides, config_dir=None):
    current, general = (
        dataclasses.asdict(compose(overrides, config_dir, data_defaults=flag))
        for flag in (True, False)
    )
    return {section for section in SECTIONS if current[section] != general[section]}


def store_settings(settings):
    Path(settings.output).mkdir(parents=True)
    Path(settings.output, "config.yaml").write_text(to_yaml(settings))


@pytest.mark.parametrize(
    ("override", "unchanged_sections"),
    [
        ("seed=1", set()),
        ("local.personalized_parameters=[5]", set()),
        ("partition.alpha=0.1", {"partition"}),
        ("partition=dirichlet", {"partition"}),
        ("clients.per_round=5", {"clients"}),
        ("++local.momentum=0.5", {"local"}),
        ("strategy=fedams", {"strategy"}),
        ("strategy.eps=0.1", {"strategy"}),
        ("validation.fraction=0", {"validation", "rounds"}),
        ("model=cnn", {"local", "rounds"}),
        ("experiment=fedcm_small", SECTIONS),
    ],
)
def test_an_explicit_key_turns_off_its_sections_defaults(override, unchanged_sections):
    assert list_changed_sections("data=csv", override) == SECTIONS - unchanged_sections


@pytest.mark.parametrize("data", ["digits", "cifar10", "hf"])
def test_other_data_has_the_general_defaults(data):
    assert not list_changed_sections(f"data={data}")


def test_explicit_rounds_turn_off_early_stopping():
    assert compose(["data=csv"]).validation.early_stopping_rounds
    settings = compose(["data=csv", "rounds=7"])
    assert (settings.rounds, settings.validation) == (7, Validation(fraction=0.15))


def test_a_dataset_with_explicit_training_has_no_validation_split():
    assert compose(CUSTOM_DATA).validation.fraction
    assert compose([*CUSTOM_DATA, "local.lr=0.01"]).validation == Validation()
    clients = [TensorDataset(torch.zeros(4, 1), torch.zeros(4))]
    for overrides, expected in (([], 0.15), (["local.epochs=1"], 0)):
        with register_objects(overrides, {}, clients, None, None) as objects:
            settings = compose(objects.overrides, objects.config_directory)
        assert settings.validation.fraction == expected


@pytest.mark.parametrize(
    ("text", "section"),
    [
        ("local: {lr: 0.05}", "local"),
        ("defaults: [{override /partition: dirichlet}]", "partition"),
        ("defaults: [/shared]", "clients"),
        ("when: {data=csv: strategy.eps=0.001}", "strategy"),
    ],
)
def test_a_custom_choice_keeps_what_it_sets_even_at_the_general_value(tmp_path, text, section):
    (tmp_path / "task").mkdir()
    (tmp_path / "shared.yaml").write_text("# @package clients\ntotal: 100\n")
    task = "task: {name: mine, _target_: workloads.task.Task}"
    (tmp_path / "task/mine.yaml").write_text(f"# @package _global_\n{text}\n{task}\n")
    changed = list_changed_sections("data=csv", "task=mine", config_dir=tmp_path)
    assert changed == SECTIONS - {section}


def test_a_wider_sweep_keeps_the_defaults_that_it_started_with(tmp_path):
    for name, data_defaults in (("general", False), ("current", True)):
        overrides = ["data=csv", f"output={tmp_path / name}"]
        explicit = ["partition=dirichlet", "clients.total=100", "local.lr=0.05", "strategy=fedams"]
        explicit = [] if data_defaults else [*explicit, "validation.fraction=0"]
        (started,) = plan_sweep([*overrides, *explicit]).members
        store_settings(started.settings)
        members = plan_sweep([*overrides, "seed=0,1"]).members
        assert members[0].directory == started.directory
        assert [member.settings.local for member in members] == [started.settings.local] * 2


@pytest.mark.parametrize("data_defaults", [False, True])
def test_a_server_continues_its_output_with_the_stored_defaults(tmp_path, data_defaults):
    assert main(["init", str(tmp_path), "--server", "127.0.0.1", "--sites", "a,b"]) == 0
    overrides = ["data=csv", f"output={tmp_path / 'run'}"]
    expected = compose([*overrides, "clients.total=2"], data_defaults=data_defaults)
    store_settings(expected)
    kit = Kit(tmp_path / "server", "server")
    assert compose_server_settings(kit, overrides, tmp_path) == expected


@pytest.fixture
def noisy_table(tmp_path):
    """Return the overrides for a table with a logistic label, and logistic regression's loss."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 4))
    y = x @ [1, -1, 0.5, 0] + rng.logistic(size=len(x)) > 0
    (directory := tmp_path / "table").mkdir()
    for name, rows in (("train", slice(600)), ("test", slice(600, None))):
        table = np.c_[x[rows], y[rows]]
        formats = ["%.4f"] * 4 + ["%d"]
        np.savetxt(
            directory / f"{name}.csv", table, formats, ",", header="a,b,c,d,label", comments=""
        )
    probabilities = LogisticRegression().fit(x[:600], y[:600]).predict_proba(x[600:])
    overrides = (*IN_PROCESS, "data=csv", f"data.path={directory}", f"output={tmp_path / 'run'}")
    return overrides, log_loss(y[600:], probabilities)


def test_the_defaults_stop_early_near_logistic_regression(noisy_table):
    overrides, expected_loss = noisy_table
    directory = run_simulation(*overrides).output_directory
    summary = json.loads((directory / "summary.json").read_text())
    assert summary["stopped_early"] and summary["test_loss"] < 1.02 * expected_loss


@pytest.mark.parametrize("strategy", list_groups()["strategy"])
def test_every_strategy_trains_with_the_local_defaults(noisy_table, strategy):
    overrides, expected_loss = noisy_table

    def is_accurate(row):
        return row["test_loss"] < 1.1 * expected_loss < np.log(2)

    result = run_simulation(*overrides, f"strategy={strategy}", "rounds=20", callback=is_accurate)
    assert is_accurate(result.metrics[-1])


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("early_stopping_rounds=5", (0.15, 5)),
        ("fraction=0.3", (0.3, 30)),
        ("fraction=0", (0, None)),
    ],
)
def test_one_validation_key_keeps_the_other_s_default(override, expected):
    (member,) = plan_sweep(["data=csv", f"validation.{override}"]).members
    validation = member.settings.validation
    assert (validation.fraction, validation.early_stopping_rounds) == expected
