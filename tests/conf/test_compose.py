import hydra
import pytest
import torch
from omegaconf import OmegaConf

from conf.compose import compose, compose_with_preset
from conf.groups import CONFIG_DIRECTORY
from conf.schema import SettingsError


def test_two_keys_of_one_group_both_apply():
    settings = compose(["local.lr=0.5", "local.epochs=7", "strategy.beta1=0.1", "strategy.eps=1"])
    assert (settings.local.lr, settings.local.epochs) == (0.5, 7)
    assert (settings.strategy["beta1"], settings.strategy["eps"]) == (0.1, 1)


@pytest.mark.parametrize(
    "overrides",
    [
        "rounds=7 strategy=fedcams rounds=8 +model.extra=[1,2] ~faults.grace=60",
        "strategy.eps=0.5 +strategy={eps:0.25} ++local.lr=0.3 ~tracking=none",
        "experiment=fedcm seed=${rounds} +model@extra=cnn hydra/job_logging=none",
    ],
)
def test_cached_groups_give_hydras_own_result(overrides):
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        expected = OmegaConf.to_container(hydra.compose("config", overrides.split()), resolve=True)
    for _ in range(2):
        assert compose_with_preset(overrides.split(), None) == expected


def test_fedcams_is_fedams_with_sign_unless_another_codec_is_named():
    settings = compose(["strategy=fedcams"])
    assert settings.strategy == {**compose([]).strategy, "name": "fedcams"}
    assert settings.compression["name"] == "sign" and settings.compression["error_feedback"]
    assert compose(["compression=topk", "strategy=fedcams"]).compression["name"] == "topk"


@pytest.mark.parametrize("name", ["Läufe (2)/a b", "2024", "it's", "a=b", "x\\"])
def test_a_path_needs_no_hydra_quoting(name, tmp_path):
    assert compose([f"output={name}"], base=tmp_path).output == str(tmp_path / name)


def test_a_users_own_yaml_is_a_choice(tmp_path):
    (tmp_path / "strategy").mkdir()
    (tmp_path / "strategy/mine.yaml").write_text("defaults: [fedavg]\nname: mine\nserver_lr: 3")
    assert compose(["strategy=mine"], tmp_path).strategy["server_lr"] == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("strategy=fedasm", "Did you mean fedams"),
        ("stratgy=fedams", "Did you mean strategy"),
        ("local.epoch=3", "Did you mean local.epochs"),
        ("+local.epoch=3", "Did you mean local.epochs"),
        ("strategy.serverlr=3", "Did you mean strategy.server_lr"),
        ("+strategy.serverlr=3", "Did you mean strategy.server_lr"),
        ("weighting=unifrom", "Did you mean uniform"),
        ("clients.per_round=7", "clients.per_round=7 is more than clients.total=6"),
        ("local.lr=-1", "local.lr=-1.0 must be above 0"),
        ("local.lr=nan", "local.lr=nan must be above 0"),
        ("strategy.server_lr=-1", "strategy.server_lr=-1.0 must be above 0"),
        ("strategy.beta1=1", "strategy.beta1=1.0 must be at least 0 and below 1"),
        ("partition.alpha=0", "partition.alpha=0.0 must be above 0"),
        ("rounds=many", "rounds=many has the wrong type"),
        ("rounds=2.5", "rounds=2.5 has the wrong type"),
        ("rounds", "write KEY=VALUE"),
        ("seed=0,1", "-m"),
        ("device=gpu", "auto, cpu, cuda"),
        ("model=custom", "model._target_ must be set"),
        ("clients.total=2000000", "at most 1,000,000"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_starts(simulate, tmp_path, override, message):
    with pytest.raises(SettingsError, match=message):
        simulate(override)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_without_a_gpu_is_refused(simulate, tmp_path):
    with pytest.raises(ValueError, match="finds no CUDA GPU"):
        simulate("device=cuda")
    assert not list(tmp_path.iterdir())
