"""model=hf with data=text, against plain transformers and peft."""

import csv
import io
import json
import math

import pytest
import safetensors.torch
import torch
from torch.nn.utils.rnn import pad_sequence

import fedcams
from fedcams.cli import main
from tests.workloads.hf_libraries import block_network, transformers  # noqa: F401
from tests.workloads.language_models import (
    CHAT_TEMPLATE,
    END_ID,
    VOCABULARY,
    save_checkpoint,
    write_rows,
)
from workloads.models.hf import hf

peft = pytest.importorskip("peft")

AUTO_CLASSES = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "token_classification": transformers.AutoModelForTokenClassification,
}
WORDS = ["a", "bad", "cabbage", "do", "eel", "fabric", "go", "hedge", "i", "jab"]
PAIRS = [{"prompt": f"{word}:", "completion": word[::-1]} for word in WORDS]
SENTENCES = [
    {"tokens": words, "tags": ["long" if len(word) > 2 else "short" for word in words]}
    for words in (WORDS[index : index + 2 + index % 3] for index in range(9))
]
ONE_SITE = ("clients.total=1", "rounds=1", "local.batch_size=16", "local.lr=0.01")


def get_rows(head):
    return SENTENCES if head == "token_classification" else PAIRS


def encode(text):
    return [VOCABULARY.index(character) for character in text]


def create_plain_batch(head):
    """Return all rows as transformers takes them, encoded without the project's code."""
    inputs, labels = [], []
    for row in get_rows(head):
        if head == "token_classification":
            inputs.append([*encode("".join(row["tokens"])), END_ID])
            tags = zip(row["tokens"], map(["long", "short"].index, row["tags"]), strict=True)
            labels.append([i for w, tag in tags for i in [tag] + [-100] * (len(w) - 1)] + [-100])
            continue
        prompt, answer = encode(row["prompt"]), [*encode(row["completion"]), END_ID]
        inputs.append(prompt + (answer if head == "causal_lm" else [END_ID]))
        labels.append([-100] * len(prompt) * (head == "causal_lm") + answer)
    input_ids = pad_sequence(list(map(torch.tensor, inputs)), batch_first=True)
    labels = pad_sequence(list(map(torch.tensor, labels)), batch_first=True, padding_value=-100)
    return {"input_ids": input_ids, "attention_mask": (input_ids > 0).long(), "labels": labels}


@pytest.fixture
def train(simulate, tmp_path):
    """The test rows are the training rows."""

    def run(pretrained, rows, *overrides, **options):
        for name in ("train", "test"):
            write_rows(tmp_path / f"data/{name}.jsonl", rows)
        data = ("data=text", f"data.path={tmp_path / 'data'}", "clients.per_round=null")
        model = ("model=hf", f"model.pretrained={pretrained}") if pretrained else ()
        return simulate(*data, *model, *ONE_SITE, *overrides, **options)

    return run


@pytest.mark.parametrize("head", AUTO_CLASSES)
def test_one_round_at_one_site_equals_a_plain_adamw_loop(train, tmp_path, head):
    pretrained = save_checkpoint(tmp_path / "model", head)
    # With the default eps, Adam turns the rounding error of a zero gradient into a full step.
    adamw = ("local.epochs=4", "local.weight_decay=0.1", "+local.optimizer_arguments.eps=1e-4")
    run = train(pretrained, get_rows(head), *adamw)

    model, batch = AUTO_CLASSES[head].from_pretrained(pretrained), create_plain_batch(head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, eps=1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    exported = AUTO_CLASSES[head].from_pretrained(run.directory / "huggingface")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=2e-5, rtol=0)
    expected_loss = model(**batch).loss.item()
    assert run.metrics[0]["test_loss"] == pytest.approx(expected_loss, rel=1e-4)
    if head != "token_classification":
        assert run.metrics[0]["test_perplexity"] == pytest.approx(math.exp(expected_loss), rel=1e-3)


@pytest.mark.parametrize("head", AUTO_CLASSES)
def test_peft_loads_the_adapter_and_no_file_has_the_base(train, tmp_path, head):
    pretrained = save_checkpoint(tmp_path / "model", head, torch.bfloat16)
    run = train(
        pretrained,
        get_rows(head),
        "model.lora_rank=2",
        "local.epochs=3",
        "local.gradient_checkpointing=true",
    )
    base = AUTO_CLASSES[head].from_pretrained(pretrained, dtype=torch.float32)
    batch = create_plain_batch(head)
    initial_loss = base(**batch).loss.item()
    adapted_loss = peft.PeftModel.from_pretrained(base, run.directory / "adapter")(**batch).loss
    assert run.metrics[0]["test_loss"] == pytest.approx(adapted_loss.item(), rel=2e-3)
    assert adapted_loss < 0.99 * initial_loss
    assert transformers.AutoTokenizer.from_pretrained(run.directory / "adapter").eos_token == "</s>"
    for path in run.directory.rglob("*.safetensors"):
        assert not any("base_layer" in key for key in safetensors.torch.load_file(path))
    loaded = fedcams.load_model(run.directory, device="cpu").module
    assert loaded.get_input_embeddings().weight.dtype == torch.bfloat16
    assert loaded(**batch).loss.item() == pytest.approx(run.metrics[0]["test_loss"], rel=1e-5)


@pytest.mark.parametrize(("name", "dtype"), [("causal_lm", torch.bfloat16), ("gpt2", torch.half)])
def test_a_16_bit_base_gives_the_gradients_of_float32(tmp_path, name, dtype):
    pretrained = str(save_checkpoint(tmp_path, name, dtype))
    description = fedcams.Description(
        input_shape=(8,), outputs=1, classes=None, preprocessing={"kind": "tokens"}
    )
    actual = hf(description, pretrained, lora_rank=2).eval()
    base = AUTO_CLASSES["causal_lm"].from_pretrained(pretrained, dtype=torch.float32)
    expected = peft.get_peft_model(base, actual.peft_config["default"]).eval()
    expected.load_state_dict(actual.state_dict())
    assert {p.dtype for p in actual.parameters() if p.dim() > 1 and not p.requires_grad} == {dtype}
    input_ids = torch.randint(len(VOCABULARY), (40, 100))  # Large enough for oneDNN's product.
    for model in (actual, expected):
        model(input_ids, labels=input_ids).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (actual, expected)))


def test_sites_scores_are_weighted_by_tokens(train, tmp_path):
    pretrained = save_checkpoint(tmp_path / "model", "causal_lm")
    at_server, at_sites = (
        train(pretrained, PAIRS, "clients.total=3", f"eval.where={where}").metrics[0]
        for where in ("server", "sites")
    )
    assert at_sites["test_perplexity"] == pytest.approx(at_server["test_perplexity"], rel=1e-5)


def test_a_lora_run_resumes_to_the_same_model_but_not_on_another_base(train, tmp_path):
    pretrained = save_checkpoint(tmp_path / "model", "gpt2", torch.bfloat16)
    settings = ("model.lora_rank=2", "clients.total=2", "local.batch_size=2", "local.steps=2")
    expected = train(pretrained, PAIRS, *settings, "rounds=2")
    train(pretrained, PAIRS, *settings, name="resumed")
    resumed = train(pretrained, PAIRS, *settings, "rounds=2", name="resumed", resume=True)
    assert resumed.has_same_model(expected)
    save_checkpoint(pretrained, "gpt2", torch.half)
    with pytest.raises(RuntimeError, match="frozen weights are not those"):
        train(pretrained, PAIRS, *settings, "rounds=3", name="resumed", resume=True)


def test_a_run_that_stored_its_frozen_base_resumes_and_warm_starts(train, tmp_path, monkeypatch):
    pretrained, lora = save_checkpoint(tmp_path / "model", "causal_lm"), "model.lora_rank=2"
    expected = train(pretrained, PAIRS, lora, "rounds=2")
    with monkeypatch.context() as patch:  # As release 0.1.0 did.
        patch.setattr("workloads.module.get_frozen_base", lambda module: {})
        train(pretrained, PAIRS, lora, name="resumed")
    resumed = train(pretrained, PAIRS, lora, "rounds=2", name="resumed", resume=True)
    assert resumed.metrics[-1]["test_loss"] == expected.metrics[-1]["test_loss"]
    assert len(resumed.model) > len(expected.model)
    for earlier in (expected, resumed):
        run = train(pretrained, PAIRS, lora, f"model.weights={earlier.directory}")
        initial_loss = json.loads((run.directory / "summary.json").read_text())["initial_test_loss"]
        assert initial_loss == pytest.approx(expected.metrics[-1]["test_loss"])
        assert run.model.keys() == expected.model.keys()


def build_peft_model(pretrained):
    base = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    base.model.norm.requires_grad_()
    return model


def test_a_custom_peft_model_gets_an_adapter_with_all_that_trained(train, tmp_path):
    pretrained = save_checkpoint(tmp_path / "model", "causal_lm")
    custom = ("model=custom", f"model._target_={__name__}.build_peft_model")
    run = train(None, PAIRS, *custom, f"+model.pretrained={pretrained}", "local.epochs=3")
    base = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    adapted = peft.PeftModel.from_pretrained(base, run.directory / "adapter")
    loss = adapted(**create_plain_batch("causal_lm")).loss.item()
    assert run.metrics[0]["test_loss"] == pytest.approx(loss, rel=1e-5)
    origin = safetensors.torch.load_file(run.directory / "checkpoints/origin.safetensors")
    assert not any("embed_tokens" in key for key in (*origin, *run.model))


@pytest.mark.parametrize("head", AUTO_CLASSES)
def test_predict_repeats_the_answers_that_were_memorised(train, tmp_path, capsys, head):
    pretrained = save_checkpoint(tmp_path / "model", head, chat_template=CHAT_TEMPLATE)
    rows = SENTENCES[:2] * 3 if head == "token_classification" else PAIRS[1:4:2]
    run = train(pretrained, rows, "local.epochs=50", "local.lr=0.02", "data.min_count=1")
    capsys.readouterr()
    assert main(["predict", str(run.directory), str(tmp_path / "data/test.jsonl")]) == 0
    predictions = [r["prediction"] for r in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert predictions == [row.get("completion") or " ".join(row["tags"]) for row in rows]
    model = fedcams.load_model(run.directory, device="cpu")
    model.max_new_tokens = 2
    if head == "token_classification":  # More tokens than the model has positions.
        assert len(model.predict_texts(["cabbage " * 100]).labels[0]) == 100
    else:
        assert model.predict_texts(["bad:"]).labels == ["da"]


@pytest.mark.parametrize(
    ("name", "rows", "override", "message"),
    [
        ("token_classification", PAIRS, "seed=0", "bert model, which can't generate text"),
        ("causal_lm", PAIRS, "model.head=seq2seq", "model.head=seq2seq .* need causal_lm"),
        ("causal_lm", SENTENCES, "model.head=causal_lm", "need token_classification"),
        ("seq2seq", [{"text": "abc"}], "seed=0", "needs prompts with answers"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(train, tmp_path, name, rows, override, message):
    with pytest.raises(ValueError, match=message):
        train(save_checkpoint(tmp_path / "model", name), rows, override)


def test_completions_are_not_taken_for_classes_unless_the_head_says_so(simulate, tmp_path):
    pretrained = save_checkpoint(tmp_path / "model", "causal_lm")
    path = write_rows(tmp_path / "rows.jsonl", PAIRS[:2] * 10)
    arguments = ("model=hf", f"model.pretrained={pretrained}", "data=hf", f"data.path={path}")
    arguments += ("data.input=prompt", "data.label=completion", "partition=iid", "rounds=1")
    with pytest.raises(ValueError, match=r"model\.head=auto is ambiguous.* data=text"):
        simulate(*arguments)
    run = simulate(*arguments, "model.head=classification")
    assert json.loads((run.directory / "description.json").read_text())["classes"] == ["a", "dab"]
