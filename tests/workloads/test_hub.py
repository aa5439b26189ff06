"""model=hf and data=hf, on tiny models that the tests make."""

import io
import json

import pytest
import torch
from PIL import Image

import fedcams
from tests.workloads.hf_libraries import block_network, datasets, transformers  # noqa: F401
from workloads.data.hf import HubData, read_texts
from workloads.data.table.options import ReadOptions
from workloads.source import DataError

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = ["good", "bad bad", "so good , so good", "so bad"]


@pytest.fixture
def bert(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "so"]
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=8, intermediate_size=16, initializer_range=0.2, **SIZES
    )
    transformers.BertModel(config).save_pretrained(directory := tmp_path / "bert")
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(directory)
    return directory


def test_lora_sends_only_the_adapter_and_every_way_to_load_the_result_agrees(
    simulate, bert, tmp_path
):
    import peft

    rows = "".join(f"{text};{'yes' if 'good' in text else 'no'}\n" for text in TEXTS * 20)
    (file := tmp_path / "reviews.csv").write_text("Reviews\nText;Label\n" + rows)
    run = simulate(
        *("data=hf", f"data.path={file}", "model=hf", f"model.pretrained={bert}"),
        *(
            "model.lora_rank=2",
            "partition=iid",
            "strategy=fedavg",
            "local.batch_size=2",
            "rounds=6",
        ),
    )
    assert run.metrics[-1]["test_accuracy"] == 1
    trainable = 7 * 2 * (16 + 16) + 17 * 2  # Seven square layers' adapters, and the head.
    assert 0 < run.metrics[-1]["bytes_up"] / 3 - 4 * trainable < 100

    auto = transformers.AutoModelForSequenceClassification
    tokens = transformers.AutoTokenizer.from_pretrained(run.directory / "huggingface")(
        TEXTS, padding=True, return_tensors="pt"
    )
    merged = auto.from_pretrained(run.directory / "huggingface")
    adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(bert), run.directory / "adapter")
    assert merged.config.id2label == {0: "no", 1: "yes"}
    bert.rename(tmp_path / "gone")
    model = fedcams.load_model(run.directory)
    actual = model.predict_texts(TEXTS)
    assert actual.labels == ["yes", "no", "yes", "no"]
    for expected in (merged, adapted):
        torch.testing.assert_close(
            expected(**tokens).logits.softmax(1), torch.tensor(actual.values)
        )
    (lines := tmp_path / "new.txt").write_text("bad bad\n\ngood\n")
    from_files = model.predict([lines, file])
    assert (from_files.labels[:3], from_files.rows[:3]) == (["no", "yes", "yes"], [1, 3, 3])


def test_images_in_parquet_train_a_vit_by_owner(simulate, tmp_path):
    def encode_png(pixel_value):
        Image.new("L", (9, 5), pixel_value).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["light", "dark"])}
    columns = {"img": [encode_png(255), encode_png(0)] * 20, "writer": ["ann"] * 30 + ["bo"] * 10}
    features = datasets.Features(features | {"writer": datasets.Value("string")})
    (directory := tmp_path / "set").mkdir()
    for name, labels in (("train", [0, 1]), ("test", [-1, -1]), ("validation", [0, 1])):
        split = datasets.Dataset.from_dict(columns | {"label": labels * 20}, features)
        split.to_parquet(directory / f"{name}.parquet")
    config = transformers.ViTConfig(image_size=8, patch_size=4, intermediate_size=16, **SIZES)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    overrides = (
        "data=hf",
        f"data.path={directory}",
        "model=hf",
        f"model.pretrained={tmp_path / 'vit'}",
    )
    overrides += ("partition=natural", "partition.by=writer", "clients.per_round=2")
    with pytest.raises(ValueError, match=r"needs data\.size=8"):
        simulate(*overrides)
    run = simulate(*overrides, "data.size=8", "model.lora_rank=2", "local.batch_size=4")
    assert run.metrics[-1]["test_accuracy"] == 1
    clients = json.loads((run.directory / "clients.json").read_text())["clients"]
    assert [(client["name"], client["examples"]) for client in clients] == [("ann", 30), ("bo", 10)]
    Image.new("RGB", (20, 20)).save(tmp_path / "new.jpg")
    assert fedcams.load_model(run.directory).predict(tmp_path / "new.jpg").labels == ["dark"]


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"review": "good", "label": 1}\n', r"data\.input=.*'review', 'label'"),
        ('{"text": 5, "label": 1}\n', "neither texts nor images"),
        ('{"text": "good", "label": 1}\n{"text": "ba', r"rows\.jsonl, line 2 is no JSON"),
        ("", r"rows\.jsonl is empty"),
    ],
)
def test_files_that_dont_fit_are_explained(tmp_path, content, message):
    (file := tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(DataError, match=message):
        HubData(path=str(file)).survey()


@pytest.mark.parametrize(
    "name, content, expected_rows",
    [
        ("a.jsonl", '{"label": 1, "Text": "so good"}\n{"label": 0, "Text": "bad"}\n', [1, 2]),
        ("a.json", '[\n{"text": "so good"},\n{"text": "bad"}]', [1, 2]),
        ("a.txt", '{"text": "so good"}\n{"text": "bad"}\n', [1, 2]),
        ("a.csv", "id;Text\n7;so good\n8;bad\n", [2, 3]),
        ("a.txt", "so good\n\nbad\n", [1, 3]),
    ],
)
def test_read_texts_returns_the_text_column_of_each_format(tmp_path, name, content, expected_rows):
    (path := tmp_path / name).write_text(content)
    description = fedcams.Description(
        input_shape=(8,), outputs=2, classes=("0", "1"), preprocessing={"column": None}
    )
    texts, row_numbers = read_texts(path, description, ReadOptions())
    assert ([text.strip() for text in texts], row_numbers) == (["so good", "bad"], expected_rows)


def test_predict_reads_each_format_as_training_does(simulate, bert, tmp_path):
    records = [{"label": "yes" if "good" in text else "no", "text": text} for text in TEXTS]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    (path := tmp_path / "train.jsonl").write_text(lines * 20)
    overrides = ("data=hf", f"data.path={path}", "model=hf", f"model.pretrained={bert}")
    model = fedcams.load_model(simulate(*overrides, "partition=iid", "rounds=1").directory)
    expected = model.predict_texts(TEXTS).values
    for name, content in {"a.jsonl": lines, "b.json": json.dumps(records), "c.txt": lines}.items():
        (tmp_path / name).write_text(content)
        assert model.predict(tmp_path / name).values == pytest.approx(expected)


def test_a_text_that_starts_with_a_quote_absorbs_no_row(tmp_path):
    (path := tmp_path / "t.tsv").write_text('text\tlabel\n"so\ta\n' + 'good\tb\nbad"\ta\n' * 5)
    with pytest.raises(DataError, match=r"row 2 .*data\.quoting=false"):
        HubData(path=str(path)).survey()
    assert HubData(path=str(path), quoting=False).survey()["classes"] == ["a", "b"]
