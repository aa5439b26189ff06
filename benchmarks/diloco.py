"""A byte-level GPT under DiLoCo: test loss against bytes, for the table in docs/algorithms.md.

    python benchmarks/diloco.py [--only REGEX] [--seed N] [--results PATH] [SETTING ...]

It appends the runs that the results file lacks, and prints the table of the seed's runs. The text
is Debian's `fortunes`. Settings are added to every run, as in `model.width=256 device=cuda`.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compression_bytes import read_rows
from sparseloco import SparseLoCoCodec

import fedcams

FORTUNES = Path("/usr/share/games/fortunes")
CLIENT_COUNT = 8
COMMON = f"""
    data=text data.max_length=64 data.holdout=0.02 model=gpt model.width=64 model.depth=2
    clients.total={CLIENT_COUNT} rounds=40 local.cosine_rounds=40 eval.every=1000
    local.optimizer=adamw +local.optimizer_arguments.fused=true local.steps=10 local.batch_size=4
    local.lr=0.001 local.warmup_steps=20 local.weight_decay=0.1 local.clip_norm=1
    engine=inprocess threads=1 device=cpu
"""
METHODS = {
    "float32": "strategy=diloco compression=none",
    **{
        f"twoway, coarseness {c}": f"strategy=diloco compression=twoway compression.coarseness={c}"
        for c in (0.5, 1, 2)
    },
    "SparseLoCo": "strategy=fedavg strategy.server_lr=4",
}


def measure_run(method: str, seed: int, extra_overrides: Sequence[str]) -> dict[str, Any]:
    objects: dict[str, Any] = {}
    if method == "SparseLoCo":  # This density gives about the 146x of its paper's upload.
        codec = SparseLoCoCodec(96 / 4096, decay=0.95, seed=seed, client_count=CLIENT_COUNT)
        objects["compression"] = fedcams.Scheme(upload=codec)
    if not (paths := sorted(FORTUNES.glob("*.u8"))):
        raise SystemExit(f"{FORTUNES} has no text: apt install fortunes")
    start = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        (text_path := Path(directory, "fortunes.txt")).write_bytes(
            b"".join(map(Path.read_bytes, paths))
        )
        rows = fedcams.run_simulation(
            *f"{COMMON} {METHODS[method]} seed={seed}".split(),
            *(f"data.path={text_path}", f"output={directory}/run", *extra_overrides),
            **objects,
        ).metrics
    return {
        "method": method,
        "seed": seed,
        "overrides": list(extra_overrides),
        "loss": round(rows[-1]["test_loss"], 5),
        **{side: sum(row[f"bytes_{side}"] for row in rows) for side in ("up", "down")},
        "cpu_seconds": round(time.process_time() - start),
    }


def format_table(results: dict[str, dict[str, Any]]) -> str:
    baseline = results["float32"]
    lines = [
        "| Method | Test loss | Change | Fewer bytes up | Down | Both |",
        "|---" + "|--:" * 5 + "|",
    ]
    for method in filter(results.__contains__, METHODS):
        result = results[method]
        cells = [method, f"{result['loss']:.3f}", f"{result['loss'] / baseline['loss'] - 1:+.1%}"]
        for sides in (["up"], ["down"], ["up", "down"]):
            ratio = sum(map(baseline.__getitem__, sides)) / sum(map(result.__getitem__, sides))
            cells.append(f"{ratio:.3g}x")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", default="")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    options = parser.parse_intermixed_args()
    results = {
        row["method"]: row
        for row in read_rows(options.results)
        if (row["seed"], row["overrides"]) == (options.seed, options.overrides)
    }
    for method in METHODS:
        if method not in results and re.search(options.only, method):
            results[method] = measure_run(method, options.seed, options.overrides)
            with options.results.open("a") as file:
                print(json.dumps(results[method]), file=file)
    print(format_table(results) if "float32" in results else results)


if __name__ == "__main__":
    main()
