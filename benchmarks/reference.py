"""Accuracy, bytes and the server's memory on the reference workload, through `fedcams run`.

    python benchmarks/reference.py DIRECTORY

Runs that DIRECTORY already has are not repeated.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

REFERENCE = (
    *("data=fashion_mnist", "model=cnn", "partition=dirichlet", "partition.alpha=0.3"),
    *("clients.total=100", "clients.per_round=10", "rounds=150"),
    *("local.epochs=1", "local.batch_size=50", "local.lr=0.05"),
)
# The server's memory depends on the model and the cohort, not on how long clients train.
LARGE = (
    *("model=resnet18", "clients.per_round=50", "clients.total=29700"),
    *("rounds=3", "data.validation=0.01"),
)


def read_peak_bytes(pid: int) -> int:
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("VmHWM"):
            return int(line.split()[1]) * 1024
    return 0


def measure_run(directory: Path, wrapper: list[str], *overrides: str) -> tuple[list[dict], int]:
    """Return a run's metrics, and the peak memory of its server process."""
    peak_file = directory / "peak-memory"
    if not peak_file.exists():
        shutil.rmtree(directory, ignore_errors=True)
        pid_file = directory.with_suffix(".pid")
        pid_file.unlink(missing_ok=True)
        run = [
            sys.executable,
            "-m",
            "fedcams",
            "run",
            *REFERENCE,
            *overrides,
            f"output={directory}",
        ]
        process = subprocess.Popen(
            [*wrapper, "sh", "-c", 'echo $$ >"$0"; exec "$@"', pid_file, *run]
        )
        peak = 0
        while process.poll() is None:
            with suppress(OSError, ValueError):  # It has not started yet, or has just ended.
                peak = max(peak, read_peak_bytes(int(pid_file.read_text())))
            time.sleep(0.1)
        if process.returncode:
            sys.exit(f"{directory.name} failed")
        peak_file.write_text(str(peak))
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], int(peak_file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--under", default="", type=shlex.split, help="a prefix for each run")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    strategies = ("fedams", "fedcams", "fedcm")
    runs = {
        (name, seed): measure_run(
            args.directory / f"{name}-{seed}", args.under, f"strategy={name}", f"seed={seed}"
        )
        for seed in range(3)
        for name in strategies
    }
    _, large_peak = measure_run(args.directory / "resnet18", args.under, *LARGE)
    print(f"{os.cpu_count()} cores\n| Strategy | Accuracy | Seeds | Up | Down | Server's memory |")
    for name in strategies:
        metrics, peaks = zip(*(runs[name, seed] for seed in range(3)), strict=True)
        scores = [statistics.fmean(line["test_accuracy"] for line in m[-20:]) for m in metrics]
        up, down = (
            statistics.fmean(sum(line[key] for line in m) for m in metrics) / 1e6
            for key in ("bytes_up", "bytes_down")
        )
        print(
            f"| {name} | {statistics.fmean(scores):.2%} | {', '.join(f'{s:.2%}' for s in scores)} "
            f"| {up:.2f} MB | {down:.2f} MB | {max(peaks) / 1e9:.2f} GB |"
        )
    print(f"ResNet-18 with a cohort of 50: the server's peak memory is {large_peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
