"""The figures of docs/robust-aggregation.md.

    python -m benchmarks.robust_aggregation accuracy DIRECTORY [--seeds 0 1 2]
    python -m benchmarks.robust_aggregation combinations DIRECTORY
    python -m benchmarks.robust_aggregation memory DIRECTORY
    python -m benchmarks.robust_aggregation oracle      # after `pip install byzfl`

Runs that DIRECTORY already has are not repeated.
"""

import argparse
import json
import statistics
import time
from itertools import product
from pathlib import Path
from unittest import mock

import torch

import fedcams
from benchmarks.reference import LARGE, REFERENCE, measure_run
from strategies.robust_rules import RULES

ROBUST = "aggregation=nnm_trimmed_mean"
COMBINATIONS = (
    *("compression=twoway", "compression=sign", "compression=topk"),
    *("strategy=fedcm", "strategy=scaffold", "strategy=feddyn"),
)


def print_accuracy(directory: Path, *overrides: str) -> None:
    """Print the mean accuracy over the last 20 rounds, and the sites that the run names."""
    output = directory / "_".join(overrides).replace("=", "-")
    common = (*REFERENCE, "model=mlp", "engine=inprocess", "threads=1", "eval.every=4")
    try:
        rows = fedcams.run_simulation(*common, *overrides, f"output={output}", resume=True).metrics
    except RuntimeError as error:
        print(*overrides, error, flush=True)
        return
    accuracy = statistics.mean(row["test_accuracy"] for row in rows[-20:] if "test_loss" in row)
    named = json.loads((output / "summary.json").read_text()).get("discounted_sites", {}).keys()
    attackers = {name for row in rows for name in row.get("attackers", ())}
    counts = f"names {len(named & attackers)} bad and {len(named - attackers)} honest"
    print(*overrides, f"{accuracy:.2%}", counts, flush=True)


def compare_attacks(directory: Path, seeds: list[int]) -> None:
    attacks = ("none", "sign_flip", "label_flip", "alie")
    for seed, rule, attack in product(seeds, ("mean", *RULES), attacks):
        print_accuracy(directory, f"aggregation={rule}", f"attack={attack}", f"seed={seed}")


def compare_combinations(directory: Path) -> None:
    """Refused combinations run too."""
    with mock.patch("strategies.robust_rules._BlockRule.check_combination"):
        for choice in COMBINATIONS:
            print_accuracy(directory, choice, ROBUST, "attack=alie")
        print_accuracy(directory, "strategy=fedcm")
        for rule in ("mean", *RULES):
            print_accuracy(directory, "rounds=50", "compression=topk", f"aggregation={rule}")


def measure_memory(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    rows, peak_bytes = measure_run(directory / "resnet18", [], *LARGE, ROBUST)
    print(f"ResNet-18, {rows[-1]['clients']} clients: {peak_bytes / 1e9:.2f} GB")


def compare_with_byzfl() -> None:
    import byzfl

    oracles = {
        "median": lambda rows, f: byzfl.Median()(rows),
        "trimmed_mean": lambda rows, f: byzfl.TrMean(f)(rows),
        "nnm_trimmed_mean": lambda rows, f: byzfl.TrMean(f)(byzfl.NNM(f)(byzfl.ARC(f)(rows))),
    }
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for (count, bad_count), (name, rule) in product([(3, 1), (10, 4), (50, 10)], RULES.items()):
        rows = torch.randn(count, 200_000) * torch.rand(count, 1).add(0.5)
        rows[:bad_count] *= -5
        results, seconds = [], []
        for aggregate in (rule().aggregate, oracles[name]):
            start = time.process_time()
            results.append(aggregate(rows.clone(), bad_count))
            seconds.append(time.process_time() - start)
        print(
            f"{name}, n={count}, f={bad_count}: max error {torch.dist(*results, torch.inf):.1e}, "
            f"{seconds[0]:.3f} s against byzfl's {seconds[1]:.3f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=["accuracy", "combinations", "memory", "oracle"])
    parser.add_argument("directory", type=Path, nargs="?", default=Path("runs/robust"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    {
        "accuracy": lambda: compare_attacks(arguments.directory, arguments.seeds),
        "combinations": lambda: compare_combinations(arguments.directory),
        "memory": lambda: measure_memory(arguments.directory),
        "oracle": compare_with_byzfl,
    }[arguments.table]()


if __name__ == "__main__":
    main()
