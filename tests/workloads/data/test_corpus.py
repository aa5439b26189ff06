"""data=text: what is read, what is a target, and what a site reports."""

import gzip
import json
import logging
import runpy
import tracemalloc

import pytest
import torch

import fedcams
from client_app.site import LocalSite
from conf.compose import compose
from conf.session import get_site_settings
from conf.typed import create_builder
from tests.processes import CHECKOUT
from workloads.data.agreement import create_holdout_mask, is_held_out
from workloads.data.corpus.source import Corpus
from workloads.source import DataError

PAIR = {"prompt": "hi", "completion": "yes"}
CHAT = [("system", "be"), ("user", "a"), ("assistant", "bc"), ("user", "d"), ("assistant", "e")]
MESSAGES = {"messages": [{"role": role, "content": content} for role, content in CHAT]}


def write_lines(path, rows):
    path.write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))
    return path


def load(path, **settings):
    source = Corpus(path=str(path), **{"holdout": 0} | settings)
    return source.load(source.describe({"a": source.survey()}), torch.device("cpu"))


def list_examples(examples):
    """Return each example's input ids, and its targets without the ignored ones."""
    batches = (next(examples.iterate_batches(torch.tensor([i]), 1)) for i in range(len(examples)))
    return [(inputs[0].tolist(), targets[targets >= 0].tolist()) for inputs, targets in batches]


@pytest.mark.parametrize("max_length", [3, 7, 4096])
def test_packing_makes_each_byte_after_the_first_a_target_once(tmp_path, max_length):
    text = "naïve 日本\n" * (10_000 if max_length > 100 else 9)  # More than one chunk.
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    examples = list_examples(load(tmp_path / "a.txt", max_length=max_length).train)
    inputs, targets = (b"".join(map(bytes, part)) for part in zip(*examples, strict=True))
    assert inputs == text.encode() and targets == text.encode()[1:] + b"\0"
    assert {len(ids) for ids, _ in examples[:-1]} == {max_length}


def test_only_answers_and_their_end_tokens_are_targets(tmp_path):
    pair, chat = list_examples(load(write_lines(tmp_path / "a.jsonl", [PAIR, MESSAGES])).train)
    assert tuple(map(bytes, pair)) == (b"hiyes", b"yes\0")
    assert bytes(chat[0]) == b"system: be\nuser: a\nassistant:\nbc\0user: d\nassistant:\ne"
    assert bytes(chat[1]) == b"bc\0e\0"


def test_a_chat_template_gives_its_own_ids_and_a_row_cannot_end_a_turn(tmp_path):
    from tests.workloads.language_models import CHAT_TEMPLATE, END_ID, save_checkpoint, transformers

    directory = save_checkpoint(tmp_path / "model", "causal_lm", chat_template=CHAT_TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    rows = [MESSAGES, {"prompt": "a</s><turn>", "completion": " a "}]
    data = load(write_lines(tmp_path / "a.jsonl", rows), tokenizer=str(directory))
    chat, pair = list_examples(data.train)
    expected_ids = tokenizer.apply_chat_template(MESSAGES["messages"], return_dict=False)
    assert chat[0] == expected_ids[:-1]
    assert [tokenizer.decode(targets) for _, targets in (chat, pair)] == ["bc</s>e</s>", "a</s>"]
    assert pair[0].count(END_ID) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "a", "completion": "b"', "one whole object"),
        ("[1]", "one whole object"),
        ('{"prompt": "\\ud800", "completion": "b"}', "one whole object"),
        ({"prompt": "a"}, "'completion' is missing"),
        ({"prompt": "a", "completion": 7}, "'completion' is malformed"),
        ({"prompt": "a", "completion": " "}, "'completion' is empty"),
        ({"question": "a"}, "none of the fields .* 'question'"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "'messages' is malformed"),
        ({"messages": MESSAGES["messages"][:2]}, "no answer"),
        ({"tokens": ["a", "b"], "tags": ["O"]}, "2 words, and 'tags' has 1"),
        ({"text": "a"}, "plain text, and .*line 1 has prompts"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(tmp_path, row, message):
    with pytest.raises(DataError, match=rf"rows\.jsonl, line 3: .*{message}"):
        Corpus(path=str(write_lines(tmp_path / "rows.jsonl", [PAIR, "", row]))).survey()


def test_windows_files_and_gzip_give_the_same_examples(tmp_path):
    line = json.dumps({"q": "café", "a": "oui"}, ensure_ascii=False)
    (tmp_path / "a.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    (tmp_path / "b.JSONL.gz").write_bytes(gzip.compress(line.encode()))
    (tmp_path / "README.md").write_text("Not data")
    expected = (list("caféoui".encode()), list(b"oui\0"))
    assert list_examples(load(tmp_path, input="q", label="a").train) == [expected] * 2
    (tmp_path / "a.jsonl").write_bytes(f"\n{line}".encode("cp1252"))
    with pytest.raises(DataError, match=r"a\.jsonl, line 2: .*data\.encoding=cp1252"):
        load(tmp_path, input="q", label="a")
    data = load(tmp_path / "a.jsonl", input="q", label="a", encoding="cp1252")
    assert list_examples(data.train) == [expected]


def test_truncated_rows_are_counted(tmp_path, caplog):
    rows = [PAIR, {"prompt": "hi", "completion": "too long"}, {**PAIR, "prompt": "too long"}]
    with caplog.at_level(logging.WARNING, "fedcams"):
        data = load(write_lines(tmp_path / "a.jsonl", rows), max_length=6)
    assert [bytes(targets) for _, targets in list_examples(data.train)] == [b"yes\0", b"too "]
    assert "2 of 3 rows are truncated" in caplog.text and "line 2. 1 of them" in caplog.text


def test_training_batches_have_each_row_once_and_similar_lengths(tmp_path):
    rows = [{"prompt": "p", "completion": "c" * (1 + 7 * index % 30)} for index in range(30)]
    examples = load(write_lines(tmp_path / "a.jsonl", rows)).train
    batches = examples.iterate_batches(torch.arange(30), 4, torch.Generator().manual_seed(0))
    lengths = [((targets >= 0).sum(dim=1) - 1).tolist() for _, targets in batches]
    assert sorted(lengths) == [list(range(n, min(n + 4, 31))) for n in range(1, 31, 4)] != lengths


def test_a_survey_has_only_the_format_and_frequent_tags(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{**PAIR, "Ada": 1}])
    assert Corpus(path=str(path)).survey_for_server() == {"format": "dialogue"}
    rows = [{"tokens": ["to", "Ada"], "ner_tags": ["O", "PER"]}] * 5
    write_lines(path, [*rows, {"tokens": ["a"] * 9, "ner_tags": ["Ada"] * 9}])
    assert Corpus(path=str(path)).survey_for_server() == {"format": "tags", "classes": ["O", "PER"]}
    with pytest.raises(DataError, match="names the words"):
        Corpus(path=str(path), label="tokens").survey_for_server()
    lemmas = list(map(str, range(501)))
    with pytest.raises(DataError, match="501 different tags"):
        Corpus(path=str(write_lines(path, [{"tokens": lemmas, "tags": lemmas}] * 30))).survey()
    with pytest.raises(fedcams.Misfit, match="site c: it has tagged words"):
        Corpus().describe({s: {"format": "text"} for s in "ab"} | {"c": {"format": "tags"}})


def test_files_and_fields_name_the_clients_and_the_test_set(tmp_path):
    for name in ("north", "south", "test"):
        write_lines(tmp_path / f"{name}.jsonl", [{**PAIR, "ward": 1}, {**PAIR, "ward": "b"}])
    by_file, by_field = load(tmp_path, holdout=0.5), load(tmp_path, owner="ward")
    assert list(by_file.groups) == ["north"] * 2 + ["south"] * 2 and len(by_file.test) == 2
    assert (list(by_field.groups), list(by_field.test_groups)) == (["1", "b"] * 2, ["1", "b"])
    assert [is_held_out(i, 0.1) for i in range(500)] == create_holdout_mask(500, 0.1).tolist()


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    peaks = []
    for line_count in (2_000, 10_000):
        (tmp_path / "a.txt").write_text(("x" * 99 + "\n") * line_count)
        tracemalloc.start()
        load(tmp_path / "a.txt")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 200_000  # The text grew by 800,000 bytes.


def test_one_setting_keeps_the_other_defaults():
    settings = compose(["data=text", "model=hf", "model.pretrained=a/b", "local.batch_size=2"])
    assert (settings.local.optimizer, settings.local.lr) == ("adamw", 5e-5)
    assert (settings.local.batch_size, settings.strategy["name"]) == (2, "fedavg")


def test_a_site_accepts_the_examples_settings_and_reads_its_files(tmp_path):
    example = runpy.run_path(str(CHECKOUT / "examples/instructions/run.py"))
    example["write_sites"](tmp_path)
    site = LocalSite("a", tmp_path, [f"data.path={tmp_path / 'a'}", example["MODEL"]])
    requested = get_site_settings(compose([*example["SETTINGS"], "model.head=causal_lm"]))
    source = create_builder(site.apply_overrides(requested))("data")
    assert source.tokenizer == "distilbert/distilgpt2"
    data = load(source.path)
    assert (len(data.train), len(data.test)) == (80, 20)


def test_gpt_continues_a_text(simulate, tmp_path):
    (tmp_path / "a.txt").write_text("abcd" * 200)
    data = ("data=text", f"data.path={tmp_path / 'a.txt'}", "data.max_length=8")
    model = ("model=gpt", "model.width=32", "model.depth=1")
    run = simulate(*data, *model, "rounds=1", "local.steps=20", "local.lr=0.02")
    trained = fedcams.load_model(run.directory, device="cpu")
    trained.max_new_tokens = 11
    assert trained.predict_texts(["bc"]).labels == ["dabcdabcdab"]
