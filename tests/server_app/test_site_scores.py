"""Scores that come from sites: what they cover, how they combine, and that their data is fixed."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import fedcams
from conf.compose import compose
from fedcams.cli import main
from server_app.clients import site_registry, sites
from server_app.deployment import deploy
from server_app.progress import format_result
from storage.data_checksum import ChangedDataError
from tests.server_app.test_sites import Network
from workloads.workload import _loaded

MODULE = "tests.server_app.test_site_scores"
COMMON = ("clients.total=3", "threads=1", "device=cpu", "local.epochs=1", "strategy=fedavg")
TABLE = ("data=csv", "data.label=label")


def write_table(path, seed=0, *, is_random=False, scale=1, positive_label="yes"):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=200)
    is_positive = rng.random(200) < 0.5 if is_random else x > 0
    labels = np.where(is_positive, positive_label, "no")
    rows = (f"{scale * value:.3f},{label}" for value, label in zip(x, labels, strict=True))
    path.write_text("\n".join(["x,label", *rows]))


def recall(outputs, targets):
    return (outputs.argmax(1)[targets == 1] == 1).float().mean()


def auc(outputs, targets):
    return roc_auc_score(targets, outputs[:, 1] - outputs[:, 0])


class Tokens(torch.utils.data.TensorDataset):
    """Of each sequence's 8 tokens, the first `int(path.read_text())` have a label."""

    classes = ("even", "odd")

    def __init__(self, path, train):
        with open(path) as file:
            labelled_count = int(file.read())
        tokens = torch.randint(9, (40, 8), generator=torch.Generator().manual_seed(labelled_count))
        labels = (tokens + (labelled_count > 4)) % 2
        super().__init__(tokens, labels.masked_fill(torch.arange(8) >= labelled_count, -100))


def create_tagger(out_features):
    return nn.Embedding(9, out_features)


@pytest.fixture
def run_deployment(tmp_path, monkeypatch, read_run):
    for seed, site in enumerate("abc"):
        write_table(tmp_path / f"{site}.csv", seed, is_random=site == "c")

    def run(*overrides, online=lambda site, now: True, site_overrides=()):
        def get_overrides(site):
            return [f"data.path={tmp_path}/{site}.csv", *site_overrides]

        _loaded.clear()  # As in new processes.
        network = Network(tmp_path, lambda site, round: 1, online, get_overrides)
        for module in (sites, site_registry):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: network.now))
        settings = compose([*COMMON, *overrides, f"output={tmp_path}/run"])
        last_line = format_result(deploy(settings, lambda: network, resume=True))
        finished = read_run(tmp_path / "run")
        finished.last_line = last_line
        finished.summary = json.loads((finished.directory / "summary.json").read_text())
        return finished

    return run


def print_report(run, capsys):
    capsys.readouterr()
    assert main(["report", str(run.directory)]) == 0
    return capsys.readouterr().out, (run.directory / "report.html").read_text()


def test_a_complete_score_has_no_mark(run_deployment, capsys):
    run = run_deployment(*TABLE, "rounds=2")
    assert "sites" not in run.last_line.partition("\n")[0] and "missed" not in run.last_line
    assert run.summary["missing_sites"] == [] and run.summary["round"] == 2
    assert run.summary["test_accuracy"] == run.metrics[-1]["test_accuracy"]
    assert "Missing sites" not in print_report(run, capsys)[0]


def test_a_score_without_a_dead_site_says_so_everywhere(run_deployment, capsys):
    run = run_deployment(*TABLE, "rounds=8", online=lambda site, now: site != "c" or now < 5)
    missed_count = sum("c" not in row["answered"] for row in run.metrics)
    assert 3 < missed_count < 8
    missed = f"c missed {missed_count} of 8 rounds"
    assert "on 2 of 3 sites (missing: c)" in run.last_line and missed in run.last_line
    assert run.summary["missing_sites"] == ["c"]
    assert run.summary["missed_rounds"] == {"c": missed_count}
    for text in print_report(run, capsys):
        assert f"{run.summary['test_accuracy']:.2%} (2 of 3 sites)" in text and missed in text
    assert run_deployment(*TABLE, "rounds=8").last_line == run.last_line


def test_a_site_that_was_not_drawn_has_missed_nothing(run_deployment):
    assert run_deployment(*TABLE, "rounds=4", "clients.per_round=1").summary["missed_rounds"] == {}


def test_an_undefined_metric_leaves_out_only_that_metric_of_that_site(run_deployment, tmp_path):
    write_table(tmp_path / "b.csv", 1, positive_label="no")
    metric = f"task.metrics=[{MODULE}.recall]"
    run = run_deployment(*TABLE, "rounds=2", "task=custom", metric, site_overrides=[metric])
    row = run.metrics[-1]
    assert "test_recall" not in row and "test_recall" not in row["sites"]["b"]
    expected = np.mean([row["sites"][site]["test_recall"] for site in "ac"])
    assert row["test_recall_site_mean"] == pytest.approx(expected)
    assert row["test_accuracy"] == pytest.approx(
        np.mean([scores["test_accuracy"] for scores in row["sites"].values()])
    )
    assert run.summary["missing_sites"] == []
    assert run.summary["missing_sites_by_metric"] == {"test_recall_site_mean": ["b"]}
    assert "NaN" not in (run.directory / "metrics.jsonl").read_text()


def test_auroc_is_pooled_over_sites_and_a_custom_auroc_is_named_as_their_mean(
    run_deployment, tmp_path
):
    """`x` separates the sites, whose class mixes differ, and predicts nothing within a site."""
    rng, test_rows = np.random.default_rng(0), []
    for site, mean, positive_fraction in zip("abc", (-2, 0, 2), (0.1, 0.5, 0.9), strict=True):
        (directory := tmp_path / f"{site}.csv").unlink()
        directory.mkdir()
        for name in ("train.csv", "test.csv"):
            rows = np.c_[rng.normal(mean, 0.5, 200), rng.random(200) < positive_fraction]
            np.savetxt(directory / name, rows, ["%.4f", "%d"], ",", header="x,label", comments="")
        test_rows.append(rows)
    metric = f"task.metrics=[{MODULE}.auc]"
    run = run_deployment(*TABLE, "rounds=3", "task=custom", metric, site_overrides=[metric])
    model = fedcams.load_model(run.directory)
    scores = [model.predict(tmp_path / f"{site}.csv/test.csv").values[:, 1] for site in "abc"]
    labels = [rows[:, 1] for rows in test_rows]
    pooled = roc_auc_score(np.concatenate(labels), np.concatenate(scores))
    site_mean = np.mean(list(map(roc_auc_score, labels, scores)))
    assert pooled > site_mean + 0.2 and "test_auc" not in run.summary
    assert run.summary["test_auroc"] == pytest.approx(pooled, abs=0.002)
    assert run.summary["test_auc_site_mean"] == pytest.approx(site_mean, abs=0.002)


def test_sites_are_weighted_by_their_labelled_targets(run_deployment, tmp_path):
    for site, labelled_count in zip("abc", (1, 2, 8), strict=True):
        (tmp_path / f"{site}.csv").write_text(str(labelled_count))
    targets = (f"data._target_={MODULE}.Tokens", f"model._target_={MODULE}.create_tagger")
    run = run_deployment(
        "data=custom", "model=custom", *targets, "rounds=2", site_overrides=targets
    )
    model = create_tagger(2)
    model.load_state_dict(run.model)
    parts = [Tokens(tmp_path / f"{site}.csv", train=False).tensors for site in "abc"]
    tokens, labels = map(torch.cat, zip(*parts, strict=True))
    expected = nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
    assert math.isclose(run.summary["test_loss"], expected.item(), rel_tol=1e-5)


def test_a_site_whose_data_changed_is_named_until_it_accepts_that(run_deployment, tmp_path, caplog):
    run_deployment(*TABLE, "rounds=2")
    write_table(tmp_path / "a.csv", scale=-1)
    run = run_deployment(*TABLE, "rounds=3")
    assert "its data has changed since the run began" in run.metrics[-1]["dropped"]["a"]
    assert run.summary["missing_sites"] == ["a"]
    (checksum_path,) = tmp_path.glob("a/*/data.checksum")
    assert f"deleting {checksum_path}" in caplog.text
    checksum_path.unlink()
    assert run_deployment(*TABLE, "rounds=4").metrics[-1]["answered"] == ["a", "b", "c"]


def test_truncated_metrics_are_refused_before_the_server_waits(run_deployment):
    (run_deployment(*TABLE, "rounds=2").directory / "metrics.jsonl").write_text("")
    with pytest.raises(ValueError, match="lacks round 1"):
        run_deployment(*TABLE, "rounds=4", "faults.patience=5", online=lambda *_: False)


@pytest.mark.parametrize("round_count", [3, 5], ids=["finished", "extended"])
def test_a_simulation_refuses_changed_features_until_that_is_accepted(
    tmp_path, round_count, capsys
):
    def run_sweep(*overrides):
        table = (*TABLE, f"data.path={tmp_path}/table.csv", "partition=iid", "engine=inprocess")
        _loaded.clear()
        return main(["run", "-m", *COMMON, *table, *overrides, f"output={tmp_path}/sweep"])

    write_table(tmp_path / "table.csv")
    assert run_sweep("rounds=3") == 0
    write_table(tmp_path / "table.csv", scale=-1)
    assert run_sweep(f"rounds={round_count}") == 1
    assert "the data has changed since the run began" in capsys.readouterr().err
    next(tmp_path.glob("sweep/*/checkpoints/data.checksum")).unlink()
    assert run_sweep(f"rounds={round_count}") == 0


class Streamed(torch.utils.data.Dataset):
    targets = (0, 1) * 20

    def __init__(self, path, noise):
        self._path, self._noise = path, noise

    def __len__(self):
        return 40

    def __getitem__(self, index):
        with open(self._path) as file:
            value = float(file.read()) * index + self._noise * np.random.default_rng().random()
        return torch.full((3,), value) + torch.rand(3), index % 2


def test_a_dataset_that_reads_its_files_lazily_is_sampled(simulate, tmp_path):
    dataset = ("data=custom", f"data._target_={MODULE}.Streamed", f"data.path={tmp_path}/value")
    (tmp_path / "value").write_text("0.01")
    for noise in (0, 1):
        simulate(*dataset, f"+data.noise={noise}", name=str(noise))
        simulate(*dataset, f"+data.noise={noise}", "rounds=4", name=str(noise), resume=True)
    (tmp_path / "value").write_text("-0.01")
    with pytest.raises(ChangedDataError):
        simulate(*dataset, "+data.noise=0", "rounds=5", name="0", resume=True)
