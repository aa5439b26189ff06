"""model=hf loads what the checkpoint holds, and exports what it trained."""

import json
import os
import stat

import pytest
import safetensors.torch
import torch
from PIL import Image

import fedcams
from tests.workloads.hf_libraries import block_network, transformers  # noqa: F401
from workloads.data.text import Tokenizer
from workloads.hub import import_transformers
from workloads.models.hf import hf

huggingface_hub, peft = map(pytest.importorskip, ("huggingface_hub", "peft"))

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "so"]
BERT_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT_SIZES |= {"vocab_size": 8, "intermediate_size": 16, "initializer_range": 0.2}
TEXT_MODELS = {
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            **{"vocab_size": 8, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1},
            **{"num_heads": 2, "eos_token_id": 3, "decoder_start_token_id": 0},
        )
    ),
    "bert_without_pooler": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**BERT_SIZES)
    ),
    "deberta": lambda: transformers.DebertaV2Model(
        transformers.DebertaV2Config(pooler_hidden_size=16, **BERT_SIZES)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2)
    ),
}
SEQUENCE_CLASSIFIER = transformers.AutoModelForSequenceClassification
IMAGE_CLASSIFIER = transformers.AutoModelForImageClassification
COMMON = ("model=hf", "partition=iid", "strategy=fedavg", "clients.total=3", "rounds=2")


def save_tokenizer(directory, words=WORDS):
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(
        vocab=vocabulary, model_input_names=["input_ids", "attention_mask"]
    ).save_pretrained(directory)
    return directory


def save_bert(directory, **settings):
    config = transformers.BertConfig(**BERT_SIZES, **settings)
    (model := transformers.BertForSequenceClassification(config)).save_pretrained(directory)
    save_tokenizer(directory)
    return model


def build(pretrained, classes=("no", "yes")):
    description = fedcams.Description(
        input_shape=(8,),
        outputs=len(classes),
        classes=classes,
        preprocessing={"kind": "text", "max_length": 8},
    )
    return hf(description, str(pretrained))


@pytest.fixture
def train_on_texts(simulate, tmp_path):
    (path := tmp_path / "reviews.csv").write_text("text,label\n" + "so good,yes\nbad,no\n" * 8)

    def run(pretrained, *overrides, **options):
        arguments = ("data=hf", f"data.path={path}", f"model.pretrained={pretrained}")
        return simulate(*arguments, *COMMON, *overrides, **options)

    return run


@pytest.fixture
def train_on_images(simulate, tmp_path):
    for number in range(16):
        (directory := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (200 * (number % 2), 9 * number, 0)).save(
            directory / f"{number}.png"
        )
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    config.layer_type = "basic"
    transformers.ResNetModel(config).save_pretrained(tmp_path / "resnet")

    def run(*overrides):
        arguments = ("data=folder", f"data.path={tmp_path / 'images'}", "data.size=16")
        return simulate(*arguments, f"model.pretrained={tmp_path / 'resnet'}", *COMMON, *overrides)

    return run


def assert_adapter_matches_model(auto_class, pretrained, run_directory, inputs):
    merged = auto_class.from_pretrained(run_directory / "huggingface")
    base = auto_class.from_pretrained(pretrained, config=merged.config)
    adapted = peft.PeftModel.from_pretrained(base, run_directory / "adapter")
    torch.testing.assert_close(adapted.eval()(**inputs).logits, merged.eval()(**inputs).logits)


@pytest.mark.parametrize("name", ["t5", "bert_without_pooler", "gpt2"])
def test_a_directory_without_tokenizer_files_is_refused(tmp_path, name):
    TEXT_MODELS[name]().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"has no tokenizer files \(.*tokenizer\.json"):
        build(tmp_path)


def test_data_tokenizer_is_the_one_that_is_exported(train_on_texts, tmp_path):
    TEXT_MODELS["bert_without_pooler"]().save_pretrained(tmp_path / "model")
    tokenizer = save_tokenizer(tmp_path / "tokenizer", [*WORDS[:5], "so", "bad", "good"])
    run = train_on_texts(tmp_path / "model", f"data.tokenizer={tokenizer}")
    exported = transformers.AutoTokenizer.from_pretrained(run.directory / "huggingface")
    assert exported("so good")["input_ids"] == [2, 5, 7, 3]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda state: {f"module.{key}": value for key, value in state.items()},
        lambda state: {key: value for key, value in state.items() if "query" not in key},
        lambda state: state | {"bert.embeddings.word_embeddings.weight": torch.zeros(9, 16)},
    ],
    ids=["prefix", "missing layer", "other shape"],
)
def test_a_checkpoint_that_lacks_weights_of_the_body_is_refused(tmp_path, corrupt):
    state = corrupt(save_bert(tmp_path).state_dict())
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"lacks \d+ weight\(s\) of BertForSeq.* such as 'bert\."):
        build(tmp_path)


def test_the_output_layer_is_kept_only_for_the_same_class_names(tmp_path):
    stored = save_bert(tmp_path, id2label={0: "POSITIVE", 1: "NEGATIVE"})
    weight = stored.classifier.weight
    assert build(tmp_path, ("positive", "negative")).classifier.weight.equal(weight)
    assert build(tmp_path, ("negative", "positive")).classifier.weight.equal(weight.flip(0))
    for classes in (("ham", "spam"), ("positive", "unsure")):
        model = build(tmp_path, classes)
        assert not torch.isin(model.classifier.weight, weight).any()
        assert model.bert.pooler.dense.weight.equal(stored.bert.pooler.dense.weight)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_lora_trains_and_saves_every_new_layer(train_on_texts, tmp_path, name):
    TEXT_MODELS[name]().save_pretrained(pretrained := save_tokenizer(tmp_path / name))
    run = train_on_texts(pretrained, "model.lora_rank=2")
    _, report = SEQUENCE_CLASSIFIER.from_pretrained(pretrained, output_loading_info=True)
    initial = safetensors.torch.load_file(run.directory / "checkpoints/origin.safetensors")
    trained_keys = {
        key.removeprefix("base_model.model.").replace("modules_to_save.default.", "")
        for key, value in run.model.items()
        if key in initial and not value.equal(initial[key])
    }
    assert set() < set(report["missing_keys"]) <= trained_keys
    inputs = {"input_ids": torch.tensor([[2, 7, 5, 3]])}
    assert_adapter_matches_model(SEQUENCE_CLASSIFIER, pretrained, run.directory, inputs)


def test_the_adapter_holds_batch_norm_statistics_and_replaced_weights(train_on_images, tmp_path):
    lora = ("model.lora_rank=2", "model.lora_targets=[convolution]")
    first = train_on_images(*lora)
    scaled = {key: 2 * value for key, value in first.model.items()}
    safetensors.torch.save_file(scaled, weights := tmp_path / "scaled.safetensors")
    for run in (first, train_on_images(*lora, f"model.weights={weights}")):
        inputs = {"pixel_values": torch.randn(3, 3, 16, 16)}
        assert_adapter_matches_model(IMAGE_CLASSIFIER, tmp_path / "resnet", run.directory, inputs)
    adapter = safetensors.torch.load_file(first.directory / "adapter/adapter_model.safetensors")
    assert not any("base_layer" in key for key in adapter)


def test_lora_freezes_a_body_that_is_not_named_as_the_base_model(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["intermediate_size"] = 16
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 8},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
    )
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    description = fedcams.Description(
        input_shape=(3, 8, 8), outputs=2, classes=("a", "b"), preprocessing={"kind": "image"}
    )
    model = hf(description, str(tmp_path), lora_rank=2)
    trainable_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert trainable_count == 6 * 2 * (16 + 16) + 17 * 2  # Six square layers, and the head.


def test_images_are_standardised_as_the_pretrained_model_expects(train_on_images, tmp_path):
    processor = {"image_mean": [0.5, 0.5, 0.5], "image_std": 0.25}
    (tmp_path / "resnet/preprocessor_config.json").write_text(json.dumps(processor))
    default, explicit = (
        fedcams.load_model(train_on_images(*overrides).directory).description.preprocessing
        for overrides in ((), ("data.mean=[0.1]",))
    )
    assert (default["mean"], default["std"]) == ([0.5] * 3, [0.25])
    assert explicit["mean"] == [0.1]


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_exported_files_obey_the_umask(train_on_texts, tmp_path, umask):
    save_bert(tmp_path / "bert")
    previous_umask = os.umask(umask)
    try:
        run = train_on_texts(tmp_path / "bert", "model.lora_rank=2")
    finally:
        os.umask(previous_umask)
    paths = [*(run.directory / "huggingface").iterdir(), *(run.directory / "adapter").iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o666 & ~umask}


def test_a_resume_loads_the_commit_that_the_run_began_with(train_on_texts, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--owner--bert"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    first_commit, second_commit = "a" * 40, "b" * 40
    save_bert(repository / "snapshots" / first_commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first_commit)
    expected = train_on_texts("owner/bert", "rounds=3", name="whole")
    train_on_texts("owner/bert", name="resumed")

    save_bert(snapshot := repository / "snapshots" / second_commit, hidden_act="relu")
    save_tokenizer(snapshot, [*WORDS[:5], "so", "bad", "good"])
    (repository / "refs/main").write_text(second_commit)
    resumed = train_on_texts("owner/bert", "rounds=3", name="resumed", resume=True)
    assert resumed.has_same_model(expected)
    assert first_commit in (resumed.directory / "description.json").read_text()
    assert not train_on_texts("owner/bert", "rounds=3").has_same_model(expected)
    pinned = train_on_texts("owner/bert", "rounds=3", f"model.revision={first_commit}")
    assert pinned.has_same_model(expected)


def test_a_model_without_safetensors_is_not_sent_for_conversion(monkeypatch):
    """transformers asks the service when the Hub has a repository but not its weights."""
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION")
    monkeypatch.setattr("transformers.modeling_utils.is_offline_mode", lambda: False)
    monkeypatch.setattr("transformers.modeling_utils.cached_file", lambda *_, **__: None)
    monkeypatch.setattr(
        "transformers.modeling_utils.auto_conversion", lambda *_, **__: pytest.fail("converted")
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    config = transformers.BertConfig(**BERT_SIZES)
    with pytest.raises(OSError, match="safetensors"):
        import_transformers().BertModel.from_pretrained(
            "owner/bert", config=config, use_safetensors=True
        )


@pytest.mark.parametrize("preprocessing, eos_count", [({"reader_version": 2}, 1), ({}, 2)])
def test_special_tokens_in_a_text_are_split_except_in_version_1(tmp_path, preprocessing, eos_count):
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", "a", "<", "/", "s", ">"]
    vocabulary = [(piece, -float(index > 2)) for index, piece in enumerate(pieces)]
    transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(tmp_path)
    description = fedcams.Description(
        input_shape=(16,), outputs=2, classes=None, preprocessing={"max_length": 16} | preprocessing
    )
    token_ids = Tokenizer(str(tmp_path), description)(["a </s> a"])["input_ids"]
    assert (token_ids == pieces.index("</s>")).sum() == eos_count
