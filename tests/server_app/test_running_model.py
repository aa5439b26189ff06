"""A run that has not ended: its model, and a change of its learning rate."""

import shutil

import pytest
import yaml

import fedcams
from conf.compose import compose
from conf.schema import SettingsError
from fedcams.cli import main
from server_app import run_directory
from server_app.run import Run
from tests import zoo


@pytest.mark.parametrize(
    "overrides", [(), ("validation.fraction=0.3", "strategy=fedavg", "local.lr_changes=[[3,3]]")]
)
def test_a_killed_run_predicts_with_the_model_that_it_would_have_saved(
    simulate, monkeypatch, overrides
):
    overrides = (*zoo.model("Normed"), *overrides)
    expected = simulate(*overrides).model
    simulate(*overrides, "rounds=1", name="run")
    monkeypatch.setattr(Run, "save_model", lambda *_: None)
    run = simulate(*overrides, name="run", resume=True)
    if overrides[2:]:
        assert min(run.metrics, key=lambda row: row["validation_loss"])["round"] < 3
    for _ in ("with round 1's file", "without a file"):
        actual = fedcams.load_model(run.directory).module.state_dict()
        assert all(actual[name].equal(tensor) for name, tensor in expected.items())
        (run.directory / "model.safetensors").unlink(missing_ok=True)


def test_a_checkpoint_that_is_replaced_while_it_is_opened_is_skipped(simulate, monkeypatch):
    directory, read_tensors = simulate().directory, run_directory.read_tensors

    def replace_and_read(path):
        if path.name == "round-0000000003.safetensors":
            shutil.move(path, path.with_name("round-0000000004.safetensors"))
        return read_tensors(path)

    monkeypatch.setattr(run_directory, "read_tensors", replace_and_read)
    assert run_directory.RunDirectory(directory).checkpoints.load_newest().snapshot.round == 3


def test_a_changed_rate_replaces_the_base_of_the_schedule():
    overrides = ["local.lr=8", "local.lr_decay=0.5", "local.lr_changes=[[4,32],[3,4]]"]
    assert list(map(compose(overrides).local.get_lr, range(1, 6))) == [8, 4, 1, 4, 2]


@pytest.mark.parametrize("changes", ["[[3]]", "[[0,1]]", "[[2.5,1]]", "[[3,0]]", "[3,1]"])
def test_a_malformed_change_is_refused(changes):
    with pytest.raises(SettingsError, match=r"local\.lr_changes"):
        compose([f"local.lr_changes={changes}"])


def test_resume_records_a_new_rate_and_the_first_command_keeps_it(simulate, capsys):
    run = simulate("strategy=fedcm", name="run")
    for rounds in ("rounds=4", "rounds=5"):
        assert main(["resume", str(run.directory), "local.lr=0.01", rounds]) == 0
    simulate("strategy=fedcm", "rounds=6", name="run", resume=True)
    local = yaml.safe_load((run.directory / "config.yaml").read_text())["local"]
    assert (local["lr"], local["lr_changes"]) == (0.1, [[4, 0.01]])
    assert run.has_same_model(simulate("strategy=fedcm", "rounds=6", "local.lr_changes=[[4,0.01]]"))
    assert not run.has_same_model(simulate("strategy=fedcm", "rounds=6"))
    assert main(["resume", str(run.directory), "local.lr_changes=[[6,0.2]]"]) == 1
    assert "the run has 6 rounds already" in capsys.readouterr().err
