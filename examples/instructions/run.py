"""Three deployed sites tune distilgpt2 with LoRA, each on its own JSON Lines.

    python examples/instructions/run.py [KEY=VALUE ...]

Needs the `hf` extra. The script writes the sites' files from Python's standard library, and then
only runs `fedcams` commands. Half of a site's rows are on one of three topics.
"""

import errno
import itertools
import json
import math
import operator
import os
import random
import socket
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

MODEL = "model.pretrained=distilbert/distilgpt2"
SETTINGS = (
    *("data=text", "model=hf", MODEL, "model.lora_rank=8"),
    *("rounds=10", "local.steps=3", "local.batch_size=4", "local.lr=0.003", "eval.every=10"),
)
SITES = ("a", "b", "c")
ROW_COUNT, TEST_ROW_COUNT = 100, 20


def list_questions():
    """Return each topic's (question, answer) pairs."""
    functions = {
        name: function.__doc__.strip().splitlines()[0]
        for module in (math, operator)
        for name, function in vars(module).items()
        if callable(function) and name[0] != "_"
    }
    return (
        [(f"What does {name}() do?", text) for name, text in functions.items()],
        [(f"Explain {name}.", os.strerror(code)) for code, name in errno.errorcode.items()],
        [(f"Name {chr(code)}.", unicodedata.name(chr(code)).lower()) for code in range(192, 384)],
    )


def write_sites(directory):
    """Write SITE/train.jsonl and SITE/test.jsonl for each of `SITES`."""
    rows = {site: [] for site in SITES}
    generator = random.Random(0)
    for topic_index, pairs in enumerate(list_questions()):
        sample = generator.sample(sorted(pairs), ROW_COUNT)
        for (question, answer), offset in zip(sample, itertools.cycle((0, 0, 1, 2))):
            row = {"prompt": f"{question}\n", "completion": answer}
            rows[SITES[(topic_index + offset) % len(SITES)]].append(json.dumps(row) + "\n")
    for site, lines in rows.items():
        generator.shuffle(lines)
        (directory / site).mkdir(parents=True)
        for name, part in (("test", lines[:TEST_ROW_COUNT]), ("train", lines[TEST_ROW_COUNT:])):
            (directory / site / f"{name}.jsonl").write_text("".join(part))


def create_command(*arguments):
    return [sys.executable, "-m", "fedcams", *map(str, arguments)]


def main():
    Path("runs").mkdir(exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="instructions-", dir="runs"))
    data, kits, run = root / "data", root / "kits", root / "run"
    write_sites(data)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    subprocess.check_call(
        create_command("init", kits, "--server", address, "--sites", ",".join(SITES))
    )
    threads = f"threads={max(1, os.cpu_count() // len(SITES))}"
    nodes = [
        subprocess.Popen(
            create_command("node", kits / site, f"data.path={data / site}", MODEL, threads)
        )
        for site in SITES
    ]
    try:
        subprocess.check_call(
            create_command("server", kits / "server", *SETTINGS, f"output={run}", *sys.argv[1:])
        )
        for node in nodes:
            node.wait()
    finally:
        for node in nodes:
            node.terminate()

    summary = json.loads((run / "summary.json").read_text())
    before, after = summary["initial_test_perplexity"], summary["test_perplexity"]
    print(f"Held-out perplexity fell from {before:.2f} to {after:.2f}", flush=True)
    held_out = [(data / site / "test.jsonl").read_text().splitlines()[0] for site in SITES]
    (root / "questions.jsonl").write_text("\n".join(held_out))
    subprocess.check_call(create_command("predict", run, root / "questions.jsonl"))


if __name__ == "__main__":
    main()
