"""Times `fedcams status` on 100,000 rounds of 50 sites: python -m benchmarks.deployment.status"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from storage.directory_lock import lock_directory

ROUND_COUNT, SITE_COUNT = 100_000, 50


def write_run(directory: Path) -> None:
    names = [f"hospital-{index}" for index in range(SITE_COUNT)]
    scores = {"examples": 200, "test_loss": 1 / 3, "test_accuracy": 6 / 7, "test_auroc": 8 / 9}
    costs = {"bytes_up": 2210, "bytes_down": 68_990, "seconds": 4.321, "train_loss": 2 / 7}
    row = {"seconds": 6.0, "timestamp": time.time(), "drawn": names, "answered": names}
    row |= {"test_accuracy": 6 / 7, "sites": dict.fromkeys(names, scores)}
    text = json.dumps(row | {"site_statistics": dict.fromkeys(names, costs)})[1:]
    with (directory / "metrics.jsonl").open("w") as file:
        file.writelines(f'{{"round": {round}, {text}\n' for round in range(1, ROUND_COUNT + 1))
    (directory / "config.yaml").write_text(f"rounds: {2 * ROUND_COUNT}")
    (directory / "deployment.json").write_text("{}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, lock_directory(Path(name), ""):
        write_run(Path(name))
        print(f"metrics.jsonl has {Path(name, 'metrics.jsonl').stat().st_size / 1e6:,.0f} MB")
        for _ in range(5):
            start, cpu_start = (
                time.perf_counter(),
                sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]),
            )
            output = subprocess.check_output(
                [sys.executable, "-m", "fedcams", "status", name, "--json"]
            )
            cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_start
            print(f"{time.perf_counter() - start:.2f} s, {cpu_seconds:.2f} s of CPU time")
            status = json.loads(output)
            assert (status["round"], len(status["sites"])) == (ROUND_COUNT, SITE_COUNT)


if __name__ == "__main__":
    main()
