"""Validation, the best model, pooled scores, local baselines and personalisation."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

import fedcams
from conf.compose import compose
from server_app.deployment import deploy
from server_app.progress import Summary
from tests.server_app.test_sites import Network
from workloads.class_statistics import ClassStatistics
from workloads.partitions import create_validation_mask

COMMON = ("strategy=fedavg", "local.epochs=2", "local.batch_size=20", "local.lr=0.3", "threads=1")
COMMON += ("device=cpu", "engine=inprocess")
OVERFITTING = (*COMMON, "validation.fraction=0.3", "rounds=14")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_sites(seed, size=60, shift=0.0, noise=1.0, width=12):
    """Three sites whose class mixes differ, and whose features are shifted by `shift`."""
    generator = torch.Generator().manual_seed(seed)
    inputs, groups = torch.randn(3 * size, width, generator=generator), np.arange(3 * size) % 3
    offsets = torch.tensor(groups - 1.0).float()
    errors = noise * torch.randn(3 * size, generator=generator)
    labels = (inputs[:, :2].sum(1) + 0.5 * noise * offsets + errors > 0).long()
    dataset = TensorDataset(inputs + shift * offsets[:, None], labels)
    dataset.groups = groups
    return dataset


def run(*overrides, size=60, model=None, **data_options):
    train, test = (create_sites(seed, size, **data_options) for seed in (0, 1))
    result = fedcams.run_simulation(
        "partition=natural", *overrides, clients=train, test=test, model=model
    )
    result_summary = json.loads((result.output_directory / "summary.json").read_text())
    return result, result_summary, test


def read_weights(result):
    return (result.output_directory / "model.safetensors").read_bytes()


@pytest.mark.parametrize("where", ["server", "sites"])
def test_the_model_of_the_lowest_validation_loss_is_kept_and_scored(where):
    result, summary, test = run(*OVERFITTING, f"eval.where={where}")
    best = min(result.metrics, key=lambda row: row["validation_loss"])
    assert summary["round"] == best["round"] < 10 and summary["last_round"] == 14
    shorter = run(*OVERFITTING, f"eval.where={where}", f"rounds={best['round']}")[0]
    assert read_weights(result) == read_weights(shorter)
    inputs, labels = test.tensors
    probabilities = result.model.predict(inputs).values[:, 1]
    predicted = probabilities > 0.5
    assert summary["test_loss"] == pytest.approx(metrics.log_loss(labels, probabilities), rel=1e-4)
    expected_auroc = metrics.roc_auc_score(labels, probabilities)
    assert summary["test_auroc"] == best["test_auroc"] == pytest.approx(expected_auroc, abs=0.002)
    assert summary["confusion"] == metrics.confusion_matrix(labels, predicted).tolist()
    expected_balanced = metrics.balanced_accuracy_score(labels, predicted)
    assert summary["test_balanced_accuracy"] == pytest.approx(expected_balanced)
    for name, scores in summary["sites"].items():
        is_own = test.groups == int(name)
        expected = metrics.accuracy_score(labels[is_own], predicted[is_own])
        assert scores["test_accuracy"] == pytest.approx(expected)
    assert len(summary["sites"]) == 3


@pytest.mark.parametrize(
    "overrides",
    [(), ("eval.local_baselines=true", "local.personalized_parameters=[5]", "compression=sign")],
)
def test_early_stopping_and_the_best_model_survive_a_resume_at_any_round(overrides, tmp_path):
    overrides = (*OVERFITTING, *overrides, "validation.early_stopping_rounds=3", "rounds=50")
    expected, expected_summary, test = run(*overrides)
    assert expected_summary["stopped_early"]
    assert len(expected.metrics) == expected_summary["round"] + 4
    options = {"clients": create_sites(0), "test": test, "callback": lambda row: True}
    for _ in range(len(expected.metrics) + 1):
        arguments = ("partition=natural", *overrides, "output=resumed")
        actual = fedcams.run_simulation(*arguments, resume=True, **options)
    assert len(actual.metrics) == len(expected.metrics)
    assert json.loads((tmp_path / "resumed/summary.json").read_text()) == expected_summary
    for pattern in ("model.safetensors", "sites/*/model.safetensors"):
        actual_files, expected_files = (
            [path.read_bytes() for path in sorted(result.output_directory.glob(pattern))]
            for result in (actual, expected)
        )
        assert actual_files == expected_files


def test_a_round_without_its_hardest_site_does_not_pass_for_the_best():
    summary, cost = Summary(compose([]), None), {"bytes_up": 0, "bytes_down": 0, "seconds": 0}
    for round, losses in enumerate([{"a": 1, "b": 9}, {"a": 2}, {"a": 0.5, "b": 9.6}], 1):
        by_site = {site: [loss, 10] for site, loss in losses.items()}
        mean = np.mean([*losses.values()])
        summary.add_row(
            cost | {"round": round, "validation_loss": mean, "validation_by_site": by_site}
        )
    assert summary.best_row["round"] == 1


def test_a_validation_split_keeps_people_whole():
    people = np.random.default_rng(0).integers(40, size=400)
    mask = create_validation_mask(fedcams.Data(train=people, test=None, person_ids=people), 0.25)
    assert len(set(people[mask])) == 10 and set(people[mask]).isdisjoint(people[~mask])


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(("scale", "offset"), [(0.05, 2), (1, 0), (6, -3)])
def test_sites_statistics_add_up_to_scikit_learn_s_auroc(class_count, scale, offset):
    generator = torch.Generator().manual_seed(class_count)
    targets = torch.randint(class_count, (3000,), generator=generator).sort().values
    signal = nn.functional.one_hot(targets) + torch.randn(3000, class_count, generator=generator)
    logits = scale * signal + offset * (torch.arange(class_count) == 1)
    first, second, third = (
        ClassStatistics.deserialize(ClassStatistics.from_logits(*part).serialize(), class_count)
        for part in zip(logits.chunk(3), targets.chunk(3), strict=True)
    )
    details, probabilities = (first + second + third).compute_details(), logits.double().softmax(1)
    scores = probabilities[:, 1] if class_count == 2 else probabilities
    expected = metrics.roc_auc_score(targets, scores, multi_class="ovr")
    assert details["test_auroc"] == pytest.approx(expected, abs=0.002)
    confidence = scores if class_count == 2 else scores.amax(1)
    total = sum(b["count"] * (b["predicted"] or 0) for b in details["calibration"])
    assert total == pytest.approx(float(confidence.sum()), rel=1e-5)


@pytest.mark.parametrize(
    "data", [b"", b"garbage", ClassStatistics(*[np.full(4, -1)] * 3).serialize()]
)
def test_malformed_statistics_are_rejected(data):
    with pytest.raises(ValueError, match="class statistics"):
        ClassStatistics.deserialize(data, 2)


def test_a_local_baseline_is_the_run_of_that_site_alone():
    overrides = (*COMMON, "strategy=fedams", "rounds=3", "local.batch_size=100")
    result, summary, test = run(*overrides, "eval.local_baselines=true")
    assert read_weights(result) == read_weights(run(*overrides)[0])
    train, test = (TensorDataset(*data[1::3]) for data in (create_sites(0), test))
    alone = fedcams.run_simulation(*overrides, clients=[train], test=test).metrics[-1]
    for name in ("loss", "accuracy", "auroc"):
        assert summary["sites"]["1"][f"local_{name}"] == pytest.approx(
            alone[f"test_{name}"], rel=1e-3
        )


def create_normed_model():
    return nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 2))


def test_with_shifted_features_personalized_norms_beat_federating_and_training_alone():
    overrides = (*COMMON, "rounds=15", "eval.local_baselines=true", "eval.every=15")
    options = {"model": create_normed_model, "shift": 3.0, "noise": 0.1, "width": 30}
    federated_run, federated, _ = run(*overrides, **options)
    result, personalized, test = run(*overrides, "local.personalized_parameters=[norms]", **options)
    local_accuracy = np.mean([site["local_accuracy"] for site in personalized["sites"].values()])
    assert personalized["test_accuracy"] > max(federated["test_accuracy"], local_accuracy) + 0.03
    saved_bytes = federated_run.metrics[1]["bytes_up"] - result.metrics[1]["bytes_up"]
    assert saved_bytes >= 3 * 4 * 4 * 30
    assert load_file(result.output_directory / "model.safetensors")["0.running_mean"].eq(0).all()
    with pytest.raises(ValueError, match="each site has a model"):
        fedcams.load_model(result.output_directory)
    for name, scores in personalized["sites"].items():
        inputs, labels = test[int(name) :: 3]
        predicted = fedcams.load_model(result.output_directory / "sites" / name).predict(inputs)
        accuracy = metrics.accuracy_score(labels, list(map(int, predicted.labels)))
        assert accuracy == pytest.approx(scores["test_accuracy"])


@pytest.mark.parametrize("strategy", ["fedprox", "fedcm", "scaffold"])
def test_a_corrected_strategy_trains_with_a_personal_head(strategy):
    overrides = (f"strategy={strategy}", "rounds=8", "local.personalized_parameters=[5.*]")
    summary = run(*COMMON, *overrides, "compression=twoway", noise=0.1)[1]
    assert summary["test_accuracy"] > 0.75


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["local.personalized_parameters=[haed]"], "'haed', which matches no tensor"),
        (["local.personalized_parameters=[*]"], "no parameter to federate"),
        (["eval.local_baselines=true", "eval.where=server"], "stay at the sites"),
        (
            ["validation.early_stopping_rounds=3", "validation.fraction=0"],
            "needs validation.fraction",
        ),
    ],
)
def test_impossible_settings_are_refused_before_anything_is_written(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(*COMMON, *overrides)
    assert not list(tmp_path.iterdir())


def test_deployed_sites_validate_and_keep_the_best_round_s_personalized_model(tmp_path):
    def write_table(site):
        inputs, labels = create_sites(0, 100, width=6)["abc".index(site) :: 3]
        rows = np.column_stack([inputs, labels])
        path = tmp_path / f"{site}.csv"
        np.savetxt(path, rows, ["%.3f"] * 6 + ["%d"], ",", header="a,b,c,d,e,f,label", comments="")
        return [f"data.path={path}"]

    network = Network(tmp_path, lambda *_: 0, lambda *_: True, write_table)
    overrides = [*OVERFITTING, "engine=flower", "data=csv", "clients.total=3", "output=run"]
    overrides += ["rounds=99", "validation.early_stopping_rounds=4", "eval.local_baselines=true"]
    settings = compose([*overrides, "local.personalized_parameters=[5]"])
    deploy(settings, lambda: network)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["stopped_early"] and summary["round"] == summary["last_round"] - 5
    row = json.loads(
        (tmp_path / "run/metrics.jsonl").read_text().splitlines()[summary["round"] - 1]
    )
    assert summary["test_loss"] == row["test_loss"] and "local_loss" in summary["sites"]["b"]
    (directory,) = (path.parent for path in tmp_path.glob("b/*/model.safetensors"))
    assert len(fedcams.load_model(directory).predict(tmp_path / "b.csv").labels) == 100
    network.list_nodes = list  # A run that stopped early waits for no site.
    deploy(
        compose([*overrides, "local.personalized_parameters=[5]", "faults.grace=0"]),
        lambda: network,
        resume=True,
    )
