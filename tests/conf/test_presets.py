import math
from collections import Counter

import pytest

from conf.compose import compose, compose_with_preset
from conf.groups import list_groups
from conf.schema import SettingsError
from conf.sweep import plan_sweep
from conf.typed import create_builder
from fedcams.cli import main
from tests.published_files import write_cifar

PRESETS = list_groups()["experiment"]
ABLATION_SIZES = {
    "fedcams": {"strategies": 20, "compression": 10, "cohort": 6, "epochs": 4},
    "fedcm": {"strategies": 40, "alpha": 6},
    "fedcams_small": {"strategies": 5, "compression": 5, "cohort": 3, "epochs": 5},
    "fedcm_small": {"strategies": 20, "alpha": 6},
    "private_fashion_mnist": {"sites": 3},
}


def test_fedcams_has_the_settings_of_its_authors_command():
    settings = compose(["experiment=fedcams"])
    assert (settings.data["name"], settings.model["name"]) == ("cifar10", "resnet18")
    assert (settings.rounds, settings.clients.total, settings.clients.per_round) == (500, 100, 10)
    assert (settings.local.epochs, settings.local.batch_size, settings.local.lr) == (3, 20, 0.01)
    assert (settings.strategy["server_lr"], settings.strategy["eps"]) == (1, 1e-3)
    assert (settings.partition["name"], settings.weighting) == ("iid", "uniform")


@pytest.mark.parametrize(("data", "epochs"), [("cifar10", 5), ("cifar100", 2)])
def test_fedcm_has_the_papers_settings(data, epochs):
    settings = compose(["experiment=fedcm", f"data={data}"])
    assert (settings.model["name"], settings.model["groups"]) == ("resnet18_gn", 2)
    assert (settings.local.epochs, settings.local.batch_size) == (epochs, 50)
    assert (settings.partition["alpha"], settings.strategy["alpha"]) == (0.6, 0.1)
    assert (settings.rounds, settings.weighting) == (4000, "uniform")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_ablation_composes_into_distinct_valid_runs(preset):
    sizes = Counter()
    for name in compose_with_preset([f"experiment={preset}"], None)["ablations"]:
        for member in plan_sweep([f"experiment={preset}"], ablation=name).members:
            for group in ("strategy", "compression", "partition"):
                create_builder(member.settings)(group)
            sizes[name] += 1
    assert sizes == ABLATION_SIZES[preset]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("strategy", ["fedcams", "fedprox", "fedadagrad"])
def test_a_presets_settings_for_one_choice_stay_out_of_another(preset, strategy):
    settings = compose([f"experiment={preset}", f"strategy={strategy}", "partition=shards"])
    plain = compose([f"strategy={strategy}", "partition=shards"])
    assert settings.strategy.keys() == plain.strategy.keys()
    assert (settings.partition, settings.compression) == (plain.partition, plain.compression)


def test_settings_follow_the_strategy():
    def rate(strategy):
        chosen = compose(["experiment=fedcams", f"strategy={strategy}"]).strategy
        return chosen["server_lr"], chosen.get("eps")

    assert rate("fedcams") == (1, 1e-3)
    assert rate("fedyogi") == (1, 0.0316)
    assert rate("fedadagrad") == (0.05, 1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_the_command_line_wins_over_a_preset_in_either_order(order):
    custom = ["data=cifar100", "local.epochs=7", "partition.alpha=9", "model=cnn", "rounds=3"]
    settings = compose(["experiment=fedcm", *custom][::order])
    assert (settings.local.epochs, settings.partition["alpha"], settings.rounds) == (7, 9, 3)
    assert (settings.model["name"], settings.local.batch_size) == ("cnn", 50)


def test_the_command_line_narrows_and_widens_an_ablation():
    sweep = plan_sweep(["experiment=fedcams", "model=convmixer", "seed=0,1"], ablation="cohort")
    assert [member.name for member in sweep.members] == [
        f"clients.per_round={cohort} seed={seed}" for cohort in (5, 10, 20) for seed in (0, 1)
    ]
    assert {member.settings.model["name"] for member in sweep.members} == {"convmixer"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "add experiment="),
        (["experiment=fedcm"], "Did you mean alpha"),
        (["experiment=fedcm,fedcams"], "one experiment at a time"),
    ],
)
def test_an_ablation_that_cannot_be_found_says_why(overrides, message):
    with pytest.raises(SettingsError, match=message):
        plan_sweep(overrides, ablation="alpah")


def own_preset(directory, text):
    (directory / "experiment").mkdir()
    (directory / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return lambda *overrides: compose(["experiment=mine", *overrides], directory)


def test_an_own_presets_conditions_must_all_hold_and_the_later_entry_wins(tmp_path):
    settings = own_preset(
        tmp_path,
        """when:
          strategy=fedavg,fedcm: rounds=7
          strategy=fedcm clients.total=20: rounds=8
          strategy.alpha=5e-1: seed=4""",
    )
    assert settings("clients.total=20").rounds == compose([]).rounds
    assert settings("strategy=fedcm").rounds == 7
    assert settings("strategy=fedcm", "clients.total=20").rounds == 8
    assert settings("strategy=fedcm", "strategy.alpha=0.5").seed == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("when: {stratgy=fedcm: rounds=7}", "stratgy is not a setting"),
        ("when: {strategy: rounds=7}", "write KEY=VALUE"),
        ("when: [rounds=7]", "wrong type"),
    ],
)
def test_a_mistake_in_a_condition_is_named(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        own_preset(tmp_path, text)()


@pytest.mark.parametrize(
    ("preset", "classes", "choices"),
    [
        ("fedcams", 10, ""),
        ("fedcams", 100, "strategy=fedcams"),
        ("fedcams", 10, "model=convmixer strategy=fedyogi compression=topk"),
        ("fedcams", 100, "model=convmixer strategy=fedamsgrad"),
        ("fedcm", 10, ""),
        ("fedcm", 100, "partition=iid strategy=scaffold"),
    ],
)
def test_a_full_size_preset_trains_on_files_in_cifars_format(
    tmp_path, read_run, preset, classes, choices
):
    write_cifar(tmp_path / "data", classes, per_file=4 if classes == 10 else 20)
    short = "rounds=1 clients.total=10 clients.per_round=2 engine=inprocess threads=1 device=cpu"
    files = [f"data=cifar{classes}", f"data.path={tmp_path / 'data'}", f"output={tmp_path / 'run'}"]
    assert main(["run", f"experiment={preset}", *f"{choices} {short}".split(), *files]) == 0
    run = read_run(tmp_path / "run")
    (line,) = run.metrics
    assert line["clients"] == 2 and math.isfinite(line["test_loss"])
    assert any(tensor.shape == (classes,) for tensor in run.model.values())
