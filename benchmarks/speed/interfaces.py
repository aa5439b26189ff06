"""A round through each interface, over the time of its bare training.

    python -m benchmarks.speed.interfaces [small] [large]

Two clients train on a core each, on models and batch sizes that no path was tuned on.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

import fedcams
from benchmarks.deployment.local import read_metrics
from benchmarks.speed.bare import measure_bare_seconds
from benchmarks.speed.methods import run_deployed, run_with_engine, run_with_flwr

SIZES = {"small": "model.hidden=[200]", "large": "model.hidden=[1024,1024]"}
DATA = ["data=fashion_mnist", "clients.total=2", "partition=iid"]
COMMON = ["model=mlp", "local.steps=100", "local.batch_size=32", "local.lr=0.02", "rounds=10"]
COMMON += ["eval.every=100", "threads=1", "device=cpu"]
METHODS = ["strategy=fedams", "strategy=fedcams", "strategy=fedcm", "compression=twoway"]


def run_with_python_api(runs, directory):
    clients = [
        TensorDataset(torch.randn(30_000, 784), torch.randint(10, (30_000,))) for _ in range(2)
    ]
    for overrides in runs:
        fedcams.run_simulation(*(o for o in overrides if o not in DATA), clients=clients)


INTERFACES = {
    "fedcams run": partial(run_with_engine, "engine=flower"),
    "run_simulation": run_with_python_api,
    "flwr run": run_with_flwr,
    "deployed": run_deployed,
}


def main():
    print("| | bare, ms |", " | ".join(METHODS), "|\n" + "|---" * (2 + len(METHODS)) + "|")
    for size in sys.argv[1:] or SIZES:
        overrides = [*DATA, *COMMON, SIZES[size]]
        for interface, run_all in INTERFACES.items():
            bare_seconds = measure_bare_seconds(overrides)
            with tempfile.TemporaryDirectory() as name:
                paths = {method: Path(name, str(index)) for index, method in enumerate(METHODS)}
                run_all([[*overrides, m, f"output={p}"] for m, p in paths.items()], Path(name))
                medians = [
                    statistics.median(row["seconds"] for row in read_metrics(path)[1:])
                    for path in paths.values()
                ]
            ratios = " | ".join(f"{seconds / bare_seconds:.2f}" for seconds in medians)
            print(f"| {size}: {interface} | {1000 * bare_seconds:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
