"""Which rows of a table are for testing, who scores them, and what a warm start keeps."""

import json

import numpy as np
import polars as pl
import pytest
import torch

from workloads.data.table.source import Tables
from workloads.source import DataError, Misfit


def write_rows(path, row_count=50, labels=("no", "yes"), **columns):
    x = np.random.default_rng(row_count).normal(size=row_count).round(2)
    pl.DataFrame({"x": x, "label": np.array(labels)[(x > 0) * 1], **columns}).write_csv(path)


def load_directory(directory, **settings):
    source = Tables(path=str(directory), **settings)
    return source.load(source.describe({"a": source.survey()}), torch.device("cpu"))


@pytest.mark.parametrize(
    ("training_names", "test_names"),
    [
        (["blood_test_site_a", "site_b", "site_c"], []),
        (["a test b", "contest"], []),
        (["blood_test_train", "b"], []),
        (["a", "b"], ["test"]),
        (["a", "b"], ["Test set 2"]),
        (["a", "b"], ["a_test", "b-test"]),
        (["adult.train", "more_training"], ["final_test"]),
        (["blood_test_train"], ["blood_test_test"]),
    ],
)
def test_a_name_marks_a_test_file_only_if_unambiguous(tmp_path, caplog, training_names, test_names):
    for name in (*training_names, *test_names):
        write_rows(tmp_path / f"{name}.csv")
    with caplog.at_level("INFO", "fedcams"):
        data = load_directory(tmp_path)
    assert set(data.groups) == set(training_names)
    assert len(data.test) == (50 * len(test_names) or 10 * len(training_names))
    assert (f"from '{test_names[0]}.csv'" if test_names else "from data.holdout") in caplog.text


def test_an_ambiguous_file_name_requires_a_setting(tmp_path, caplog):
    for name in ("blood_test", "urine"):
        write_rows(tmp_path / f"{name}.csv")
    assert "blood" not in json.dumps(Tables(path=str(tmp_path)).survey())
    with pytest.raises(Misfit, match=r"data\.test_files"):
        load_directory(tmp_path)
    assert "data.test_files=[blood_test.csv] or data.test_files=[]" in caplog.text
    assert set(load_directory(tmp_path, test_files=()).groups) == {"blood_test", "urine"}
    assert set(load_directory(tmp_path, test_files=("urine.csv",)).groups) == {"blood_test"}
    with pytest.raises(DataError, match=r"data\.test_files names 'x\.csv'"):
        load_directory(tmp_path, test_files=("x.csv",))


def test_classes_that_only_test_rows_have_are_named(tmp_path, caplog):
    write_rows(tmp_path / "train.csv")
    write_rows(tmp_path / "test.csv", labels=("no.", "yes."))
    with pytest.raises(DataError, match=r"no training example .* \('no\.', 'yes\.'\)"):
        load_directory(tmp_path)
    write_rows(tmp_path / "test.csv", labels=("no", "oui"))
    load_directory(tmp_path)
    assert "Only test examples have these classes here: 'oui'" in caplog.text


@pytest.mark.parametrize("layout", ["column", "files", "test files"])
def test_each_simulated_site_scores_its_own_rows(tmp_path, simulate, layout):
    """Site c's labels are inverted, so a model that fits a and b fails there."""
    (directory := tmp_path / "tables").mkdir()
    for site, row_count in (("a", 400), ("b", 200), ("c", 50)):
        labels = ("yes", "no") if site == "c" else ("no", "yes")
        write_rows(directory / f"{site}.csv", row_count, labels, site=site)
        if layout == "test files":
            write_rows(directory / f"{site}_test.csv", row_count // 5, labels, site=site)
    by = "partition.by=site" if layout == "column" else "data.ignore=[site]"
    run = simulate(
        *("data=csv", f"data.path={directory}", "partition=natural", by, "eval.where=sites"),
        *("strategy=fedavg", "local.epochs=5"),
    )
    scores = run.metrics[-1]["sites"]
    counts = {site: score["examples"] for site, score in scores.items()}
    assert counts == pytest.approx({"a": 80, "b": 40, "c": 10}, abs=1)
    assert scores["c"]["test_accuracy"] < 0.3 < 0.8 < scores["a"]["test_accuracy"]


def write_wards(path, wards, *, offset=0, labels=("no", "yes")):
    """The label is whether the ward is `icu` or `x` is above 2."""
    rng = np.random.default_rng(0)
    ward, x = rng.choice(wards, 300), (rng.choice([0, 1, 4], 300) * (offset == 0) + offset)
    label = np.array(labels)[((ward == "icu") | (x > 2)) * 1]
    pl.DataFrame({"ward": ward, "x": x, "label": label}).write_csv(path)
    return "data=csv", f"data.path={path}", "partition=iid", "strategy=fedavg"


@pytest.fixture
def earlier_run(tmp_path, simulate):
    table = write_wards(tmp_path / "old.csv", ["cardio", "icu", "onco"])
    return simulate(*table, "rounds=10", "local.epochs=20", "local.lr=0.3").directory


@pytest.mark.parametrize(
    ("wards", "offset"),
    [(["icu", "onco", "renal"], 0), (["cardio", "icu", "onco"], 4), (["icu", "onco"], 1)],
)
def test_a_warm_start_keeps_the_earlier_description(tmp_path, simulate, earlier_run, wards, offset):
    table = write_wards(tmp_path / "new.csv", wards, offset=offset)
    run = simulate(*table, "rounds=1", "local.lr=1e-9", f"model.weights={earlier_run}")
    actual, expected = (path / "description.json" for path in (run.directory, earlier_run))
    assert json.loads(actual.read_text()) == json.loads(expected.read_text())
    assert run.metrics[0]["test_accuracy"] == 1


def test_a_warm_start_with_another_meaning_is_refused(tmp_path, simulate, earlier_run):
    weights = f"model.weights={earlier_run}"
    table = write_wards(tmp_path / "new.csv", ["a", "icu", "z"], labels=("nein", "ja"))
    with pytest.raises(DataError, match="classes that the run lacks: 'ja', 'nein'"):
        simulate(*table, weights)
    with pytest.raises(ValueError, match=r"has data\.label=label, and this one ward"):
        simulate(*table, weights, "data.label=ward")
    assert len(simulate(*table, f"{weights}/model.safetensors").metrics) == 3
