"""data=hf reads labels as their files mean them, and reports no name of a person."""

import io
import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image

from tests.workloads.hf_libraries import block_network, datasets  # noqa: F401
from workloads.data.hf import HubData
from workloads.source import DataError, Misfit


@pytest.fixture(autouse=True)
def stub_tokenizer(monkeypatch):
    monkeypatch.setattr(HubData, "_load_tokenizer", lambda *_: object())


def write_rows(path, labels, **columns):
    path.parent.mkdir(exist_ok=True)
    frame = pl.DataFrame({"text": [f"row {row}" for row in range(len(labels))], "label": labels})
    frame = frame.with_columns(**{name: pl.Series(values) for name, values in columns.items()})
    writers = {".csv": frame.write_csv, ".parquet": frame.write_parquet}
    writers.get(path.suffix, frame.write_ndjson)(path)
    return path


def load(path, **settings):
    source = HubData(path=str(path), size=4, **settings)
    description = source.describe({"a": source.survey()})
    return description, source.load(description, torch.device("cpu"))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("labels", [[0, 1], [-1, 1]])
def test_a_test_split_of_minus_ones_has_no_labels(tmp_path, suffix, labels):
    write_rows(tmp_path / f"set/train.{suffix}", labels * 10)
    write_rows(tmp_path / f"set/test.{suffix}", [-1] * 9)
    write_rows(tmp_path / f"set/validation.{suffix}", labels * 3)
    description, data = load(tmp_path / "set")
    assert sorted(description.classes) == sorted(map(str, labels))
    assert (len(data.train), len(data.test)) == (20, 6)


@pytest.mark.parametrize("line", ["# a comment", '{"text": "a", "label": 0,}'])
def test_an_invalid_json_line_is_named(tmp_path, line):
    path = write_rows(tmp_path / "rows.jsonl", [0, 1] * 5)
    path.write_text(f"{path.read_text()}\n{line}\n")
    with pytest.raises(DataError, match=r"rows\.jsonl, line 12 is no JSON object"):
        load(path)


def test_minus_one_is_unlabelled_in_a_test_split_if_no_training_row_has_it(tmp_path):
    write_rows(tmp_path / "set/train.jsonl", [0, 1] * 10)
    write_rows(tmp_path / "set/test.jsonl", [-1, 0, 1] * 5)
    description, data = load(tmp_path / "set")
    assert (description.classes, len(data.test)) == (("0", "1"), 10)
    with pytest.raises(DataError, match="has no row with a label"):
        load(tmp_path / write_rows(tmp_path / "hidden.jsonl", [-1] * 9))


@pytest.mark.parametrize("name", ["rows.parquet", "rows [1].pq"])
def test_a_parquet_file_keeps_its_class_names_and_images(tmp_path, name):
    def encode_png(value):
        Image.fromarray(np.arange(16, dtype=np.uint16).reshape(4, 4) * value).save(
            file := io.BytesIO(), "png"
        )
        return {"bytes": file.getvalue(), "path": None}

    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["neg", "pos"])}
    columns = {"image": [encode_png(1), encode_png(250), encode_png(9)] * 5}
    columns["label"] = [0, 1, -1] * 5
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.to_parquet(tmp_path / name)
    description, data = load(tmp_path / name, holdout=0)
    assert description.classes == ("neg", "pos")
    assert description.preprocessing["measured_ranges"] == {"integer": [0, 4095]}
    assert data.train.labels.tolist() == [0, 1] * 5


def test_a_run_of_version_1_keeps_its_numbers_for_a_parquet_files_classes(tmp_path):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["a", "b"])}
    columns = {"text": ["so"] * 15, "label": [0, 1, -1] * 5}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.to_parquet(path := tmp_path / "rows.parquet")
    stored = replace(
        load(path)[0], outputs=3, classes=("0", "1", "-1"), preprocessing={"kind": "text"}
    )
    data = HubData(path=str(path), holdout=0).load(stored, torch.device("cpu"))
    assert data.train.labels.tolist() == [0, 1, 2] * 5


def test_two_possible_input_columns_require_a_setting(tmp_path):
    path = write_rows(tmp_path / "rows.csv", ["no", "yes"] * 5, sentence=["so"] * 10)
    with pytest.raises(Misfit, match=r"'text', 'sentence': choose .* data\.input="):
        load(path)
    assert load(path, input="sentence")[1].train.read([0]) == ["so"]


def test_empty_texts_are_named_and_an_empty_column_is_refused(tmp_path, caplog):
    labels = ["no", "yes"] * 5
    load(write_rows(tmp_path / "some.jsonl", labels, text=["so", None, " ", *labels[3:]]))
    assert "2 row(s) have an empty text: 2, 3" in caplog.text
    with pytest.raises(DataError, match=r"the column 'text' of .* is empty"):
        load(write_rows(tmp_path / "all.csv", labels, text=[""] * 10))


def test_a_file_that_no_split_takes_is_named(tmp_path, caplog):
    for name in ("train_a", "site_b", "blood_test_c"):
        write_rows(tmp_path / f"set/{name}.csv", ["no", "yes"] * 5)
    with caplog.at_level("INFO", "fedcams"):
        load(tmp_path / "set")
    assert "The split test is 'blood_test_c.csv'" in caplog.text
    assert "in no split: 'site_b.csv'" in caplog.text


@pytest.fixture
def visits(tmp_path):
    """30 patients with 15 rows each. Only the last has the rare label."""
    patients = np.arange(450) // 15
    labels = ["Zed's case" if patient == 29 else ["no", "yes"][patient % 2] for patient in patients]
    return write_rows(tmp_path / "visits.csv", labels, nom=[f"Ann {p}" for p in patients])


@pytest.mark.parametrize("settings", [{}, {"group_column": "nom"}])
def test_people_count_once_and_stay_in_one_split(visits, settings):
    description, data = load(visits, **settings)
    train_patients, test_patients = (
        {int(text.split()[1]) // 15 for text in examples.read(list(range(len(examples))))}
        for examples in (data.train, data.test)
    )
    assert description.classes == ("no", "yes")
    assert test_patients and train_patients.isdisjoint(test_patients)
    assert data.test_person_count == len(test_patients)


@pytest.mark.parametrize("settings", [{}, {"group_column": "nom"}])
def test_a_column_of_names_as_the_label_reports_none(visits, settings):
    assert "Ann" not in json.dumps(HubData(path=str(visits), label="nom", **settings).survey())


def test_an_ignored_column_must_exist_and_has_no_role(visits):
    with pytest.raises(DataError, match=r"data\.label=Nom names a column that is in data\.ignore"):
        HubData(path=str(visits), label="Nom", ignore=("nom",)).survey()
    with pytest.raises(DataError, match="'name', which matches no column"):
        load(visits, ignore=("name",))


@pytest.mark.parametrize("has_splits", [True, False])
def test_a_directory_from_save_to_disk_loads(tmp_path, has_splits):
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"] * 10, "label": [0, 1] * 10})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    splits = datasets.DatasetDict(test=dataset.select(range(6)), train=dataset)
    (splits if has_splits else dataset).save_to_disk(tmp_path / "saved")
    description, data = load(tmp_path / "saved")
    assert description.classes == ("neg", "pos")
    assert (len(data.train), len(data.test)) == ((20, 6) if has_splits else (16, 4))
