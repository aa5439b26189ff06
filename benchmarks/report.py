"""Time `fedcams report` on synthetic sweeps, beside merely parsing their metrics.

python benchmarks/report.py [--rounds 4000] [--clients 100] [--keep DIRECTORY]
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

STRATEGIES = [
    *("fedams", "fedavg", "fedcm", "fedadam", "fedyogi"),
    *("scaffold", "feddyn", "fedprox", "fedavgm", "fedadagrad"),
]
RATES = [0.01, 0.03, 0.1, 0.02, 0.05, 0.07, 0.2, 0.3, 0.5, 1.0]
# Strategies, learning rates and seeds: each sweep has 100 runs.
SWEEPS = {"20 settings, 5 seeds": (5, 4, 5), "100 settings, 1 seed": (10, 10, 1)}


def write_sweep(directory: Path, shape: Sequence[int], rounds: int, clients: int) -> None:
    grid = itertools.product(STRATEGIES[: shape[0]], RATES[: shape[1]], range(shape[2]))
    for index, (strategy, rate, seed) in enumerate(grid):
        config = {
            "rounds": rounds,
            "seed": seed,
            "strategy": {"name": strategy},
            "compression": {"name": "none"},
            "local": {"lr": rate},
        }
        run = directory / str(index)
        run.mkdir(parents=True, exist_ok=True)
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        rng = np.random.default_rng(index)
        rows = _generate_rows(rng, 0.88 - 0.02 * STRATEGIES.index(strategy), rate, rounds, clients)
        (run / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        labels = (600 * np.random.default_rng(seed).dirichlet([0.3] * 10, clients)).astype(int)
        listing = [
            {"name": str(name), "examples": sum(counts), "labels": counts}
            for name, counts in enumerate(labels.tolist())
        ]
        by_class = rng.uniform(0.6, 1, 10).tolist()
        document = {"classes": None, "class_accuracy": by_class, "clients": listing}
        (run / "clients.json").write_text(json.dumps(document))


def _generate_rows(
    rng: np.random.Generator, ceiling: float, rate: float, rounds: int, clients: int
) -> list[dict[str, Any]]:
    progress = 1 - 1 / (1 + 200 * rate**0.5 * np.arange(1, rounds + 1) / rounds)
    accuracy = 0.1 + (ceiling - 0.1) * progress + rng.normal(0, 0.008, rounds)
    cohorts = (rng.integers(clients, size=(rounds, 1)) + np.arange(10)) % clients
    return [
        {
            "round": number,
            "clients": 10,
            "drawn": cohort,
            "answered": cohort,
            "train_loss": 2.4 * (1 - score),
            "bytes_up": 8_615_000,
            "bytes_down": 8_615_000,
            "seconds": 0.3 + score / 10,
            "test_loss": 2.6 * (1 - score),
            "test_accuracy": score,
        }
        for number, score, cohort in zip(
            itertools.count(1), accuracy.tolist(), cohorts.astype(str).tolist(), strict=False
        )
    ]


def time_report(directory: Path) -> str:
    start = time.perf_counter()
    for path in directory.glob("*/metrics.jsonl"):
        for line in path.read_text().splitlines():
            json.loads(line)
    parsing = time.perf_counter() - start
    start = time.perf_counter()
    command = [sys.executable, "-m", "fedcams", "report", str(directory)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    megabytes = (directory / "report.html").stat().st_size / 1e6
    return f"{seconds:.1f} s ({seconds / parsing:.1f}x parsing alone), {megabytes:.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4000)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--keep", type=Path, help="keep the sweeps here, and reuse them")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, shape in SWEEPS.items():
            sizes = "-".join(map(str, (*shape, args.rounds, args.clients)))
            directory = (args.keep or Path(temporary_directory)) / sizes
            if not directory.exists():
                write_sweep(directory, shape, args.rounds, args.clients)
            print(f"{name}, {args.rounds} rounds, {args.clients} clients: {time_report(directory)}")


if __name__ == "__main__":
    main()
