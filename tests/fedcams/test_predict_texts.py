"""Training and prediction read the same texts from a file."""

import json

import numpy as np
import pytest
import torch

import fedcams
from tests.workloads.hf_libraries import block_network, datasets, transformers  # noqa: F401
from workloads.data.hf import HubData
from workloads.source import DataError

TEXTS = ["good", '"so bad', "so good", 'bad"']
LABELS = ["good", "bad"] * 2
TSV = "text\tlabel\n" + "".join(map("{}\t{}\n".format, TEXTS, LABELS)) * 10


def test_each_format_gives_the_predictions_of_its_texts(simulate, tmp_path, caplog):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "so", '"']
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    transformers.BertModel(config).save_pretrained(checkpoint := tmp_path / "bert")
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(checkpoint)
    (directory := tmp_path / "set").mkdir()
    (directory / "train.tsv").write_text(TSV, encoding="utf-16")
    run = simulate(
        *("data=hf", f"data.path={directory}", "data.quoting=false", "data.encoding=utf-16"),
        *("model=hf", f"model.pretrained={checkpoint}", "partition=iid", "rounds=1"),
    )
    model = fedcams.load_model(run.directory)
    expected = model.predict_texts(TEXTS * 10).values
    assert np.ptp(expected[:, 0]) > 1e-3
    records = [{"label": y, "text": x} for x, y in zip(TEXTS, LABELS, strict=True)] * 10
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    for path in (directory / "train.tsv", tmp_path / "a.jsonl", tmp_path / "a.json"):
        np.testing.assert_allclose(model.predict(path).values, expected, atol=1e-6)
    (path := tmp_path / "b.jsonl").write_text('{"text": "good"}\n{"text": null}\n')
    assert model.predict(path).rows == [1, 2]
    assert "1 row(s) have an empty text: 2" in caplog.text


def test_a_directory_of_tables_is_read_like_one_table(tmp_path, monkeypatch):
    monkeypatch.setattr(HubData, "_load_tokenizer", lambda *_: object())
    (directory := tmp_path / "set").mkdir()
    for name in ("train-0", "train-1", "test"):
        (directory / f"{name}.tsv").write_text(TSV)
    with pytest.raises(DataError, match=r"train-0\.tsv, row 3 .*data\.quoting=false"):
        HubData(path=str(directory)).survey()
    source = HubData(path=str(directory), quoting=False)
    data = source.load(source.describe({"a": source.survey()}), torch.device("cpu"))
    assert (len(data.train), len(data.test)) == (80, 40)
