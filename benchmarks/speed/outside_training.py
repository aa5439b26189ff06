"""Seconds that a ResNet-18 round with 10 clients spends outside local training, on the CPU.

    python -m benchmarks.speed.outside_training [CHECKOUT ...] [--codecs NAME ...]

Each checkout runs `fedcams run engine=inprocess` in turn, so releases can be compared. Clients
have one batch, and the model's forward and backward passes are timed and subtracted. So nothing
hides behind training: the figure includes clients' state and the checkpoint, but no evaluation.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.timing import format_range

CHECKOUT = Path(__file__).parents[2]
REPEAT_COUNT, ROUND_COUNT = 3, 6
OVERRIDES = (
    *("engine=inprocess", "device=cpu", "threads=2", "strategy=fedams", "partition=iid"),
    *("model=resnet18", "clients.total=10", "local.epochs=1", f"rounds={ROUND_COUNT}"),
    *("local.batch_size=200", "data.validation=0.95", "eval.every=100"),
)
# A step's passes start in the first convolution's forward hook, and end in its gradient hook.
PROGRAM = """
import json, sys, time
from fedcams.cli import main
from workloads.models import resnet

def build_timed_model(description):
    model = build_model(description)
    model[0].register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    model[0].weight.register_hook(lambda _: steps.append(time.perf_counter() - starts[-1]))
    return model

starts, steps, build_model, resnet.resnet18 = [], [], resnet.resnet18, build_timed_model
assert main(sys.argv[1:]) == 0
print(json.dumps(steps))
"""


def measure_run(checkout: Path, codec: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        overrides = [*OVERRIDES, f"compression={codec}", f"output={directory}"]
        output = subprocess.check_output(
            [sys.executable, "-c", PROGRAM, "run", *overrides],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stderr=subprocess.DEVNULL,
        )
        rows = Path(directory, "metrics.jsonl").read_text().splitlines()
    steps = json.loads(output.splitlines()[-1])
    return statistics.median(
        json.loads(rows[index])["seconds"] - sum(steps[10 * index : 10 * index + 10])
        for index in range(2, ROUND_COUNT)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path)
    parser.add_argument("--codecs", nargs="+", default=["none", "sign", "topk", "twoway"])
    arguments = parser.parse_args()
    checkouts = [CHECKOUT, *arguments.checkouts]
    for codec in arguments.codecs:
        turns = [
            [measure_run(checkout, codec) for checkout in checkouts] for _ in range(REPEAT_COUNT)
        ]
        for checkout, seconds in zip(checkouts, zip(*turns, strict=True), strict=True):
            ratios = [value / turn[0] for value, turn in zip(seconds, turns, strict=True)]
            figures = f"{format_range(seconds)} s, {format_range(ratios)}x this checkout"
            print(f"{codec}, {checkout}: {figures}")
