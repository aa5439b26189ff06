import pytest

from conf.compose import compose
from conf.schema import SettingsError


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("strategy=diloco", ("adamw", 500, 0.0004, 1000, 0.1)),
        ("strategy=diloco data=csv data.label=y", ("adamw", 500, 0.0004, 1000, 0.1)),
        ("strategy=diloco local.lr=0.01 local.epochs=1", ("adamw", None, 0.01, 1000, 0.1)),
        ("strategy=diloco local.optimizer=sgd", ("sgd", 500, 0.1, 0, 0)),
        (
            "strategy=diloco local.optimizer=torch.optim.NAdam",
            ("torch.optim.NAdam", 500, 1e-3, 0, 0),
        ),
        ("local.optimizer=adamw", ("adamw", None, 0.001, 0, 0)),
        ("local.optimizer=adamw local.lr=0.05", ("adamw", None, 0.05, 0, 0)),
        ("strategy=diloco data=text model=gpt", ("adamw", 500, 0.0004, 1000, 0.1)),
        (
            "data=text model=hf model.pretrained=a local.optimizer=adamw",
            ("adamw", None, 5e-5, 0, 0),
        ),
        ("local.steps=7", ("sgd", 7, 0.1, 0, 0)),
    ],
)
def test_implied_defaults_yield_to_explicit_keys(overrides, expected):
    local = compose(overrides.split()).local
    actual = local.optimizer, local.steps, local.lr, local.warmup_steps, local.weight_decay
    assert actual == expected


def test_a_key_in_a_custom_preset_is_explicit(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "custom.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /strategy: diloco\nlocal:\n  lr: 0.02\n"
    )
    local = compose(["experiment=custom"], tmp_path).local
    assert (local.optimizer, local.lr) == ("adamw", 0.02)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("local.steps=0", "local.steps=0 must be at least 1"),
        ("local.warmup_steps=-1", "local.warmup_steps=-1 must be at least 0"),
        ("local.accumulation_steps=0", "local.accumulation_steps=0 must be at least 1"),
        ("+local.optimizer_arguments.nesterov=true", "sgd takes no local.optimizer_arguments"),
        ("strategy=diloco +local.optimizer_arguments.lr=1", "set local.lr, not"),
        ("strategy=diloco +local.optimizer_arguments.path=a/b", "has the wrong type"),
    ],
)
def test_a_bad_value_is_named(overrides, message):
    with pytest.raises(SettingsError, match=message):
        compose(overrides.split())
