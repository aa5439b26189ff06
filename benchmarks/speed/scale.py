"""1,000,000 clients against 1,000, at a cohort of 100 and 4 examples each.

python -m benchmarks.speed.scale [OVERRIDE ...]
"""

import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from benchmarks.speed.timing import format_range, time_run

REPEAT_COUNT, EXAMPLES_PER_CLIENT, FEATURE_COUNT = 5, 4, 16


def create_dataset(client_count, train):
    example_count = EXAMPLES_PER_CLIENT * client_count if train else 1000
    inputs = torch.randn(example_count, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :10].argmax(1))


def time_simulation(client_count):
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "run")
        overrides = ["data=custom", "data._target_=benchmarks.speed.scale.create_dataset"]
        overrides += [f"+data.client_count={client_count}", f"clients.total={client_count}"]
        overrides += ["model=mlp", "partition=dirichlet", "clients.per_round=100", "rounds=45"]
        overrides += ["local.epochs=1", "validation.fraction=0", "device=cpu", f"output={output}"]
        return time_run([sys.executable, "-m", "fedcams", "run", *overrides, *sys.argv[1:]], output)


MEASURES = {
    "round 1, s": lambda timing: timing.first_round_seconds,
    # A median, because each sample of a large process's memory delays a round.
    "a round, s": lambda timing: statistics.median(row["seconds"] for row in timing.records),
    "MB": lambda timing: timing.megabytes,
}

if __name__ == "__main__":
    pairs = [(time_simulation(1000), time_simulation(1_000_000)) for _ in range(REPEAT_COUNT)]
    for name, measure in MEASURES.items():
        few, many = (list(map(measure, side)) for side in zip(*pairs, strict=True))
        ratios = [b / a for a, b in zip(few, many, strict=True)]
        figures = f"{format_range(few, 3)} and {format_range(many, 3)}"
        print(f"{name}: {figures}, ratio {format_range(ratios)}")
