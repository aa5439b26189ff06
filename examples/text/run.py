"""Classify sayings by topic with DistilBERT and LoRA. Only the adapter and the head are sent.

    apt install fortunes
    python examples/text/run.py [KEY=VALUE ...]

Needs the `hf` extra. The sayings are the fortune files of BSD and fortune-mod, which Ken Arnold
began and Amy Lewis sorted by topic. Set FORTUNES if they are in another directory.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import pipeline

FORTUNES = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
TOPICS = ("computers", "food", "law", "sports")

Path("runs").mkdir(exist_ok=True)
run_directory = Path(tempfile.mkdtemp(prefix="text-", dir="runs"))
with (run_directory / "sayings.jsonl").open("w") as file:
    for topic in TOPICS:
        for saying in (FORTUNES / topic).read_text(encoding="utf-8").split("\n%\n")[:140]:
            print(json.dumps({"text": saying, "label": topic}), file=file)

overrides = [
    *("data=hf", f"data.path={run_directory / 'sayings.jsonl'}", "data.max_length=32"),
    *("model=hf", "model.pretrained=distilbert/distilbert-base-uncased", "model.lora_rank=8"),
    *("partition=iid", "clients.total=3"),
    *("local.epochs=1", "local.batch_size=8", "local.lr=0.4", "local.clip_norm=1"),
    *("strategy=fedavg", "rounds=3", f"output={run_directory}"),
]
if status := subprocess.call([sys.executable, "-m", "fedcams", "run", *overrides, *sys.argv[1:]]):
    sys.exit(status)

classify = pipeline("text-classification", model=str(run_directory / "huggingface"))
print(
    "Soup with bread and cheese:", classify("For dinner: soup with bread and cheese.")[0]["label"]
)
