"""Milliseconds a round against another checkout, through the commands, in alternation.

    python -m benchmarks.speed.release CHECKOUT [TURNS]

Two clients take one step each, so a round is nearly all overhead. The reference cnn also trains.
CHECKOUT's dependencies must be installed too.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.deployment.local import read_metrics
from benchmarks.reference import REFERENCE
from benchmarks.speed.methods import COMMON, SIZES
from tests.processes import CHECKOUT, reserve_port

METHODS = {
    "FedAMS": ("strategy=fedams", "compression=none"),
    "FedCAMS": ("strategy=fedams", "compression=sign"),
    "twoway": ("strategy=fedams", "compression=twoway"),
}
ROUND_COUNTS = {"small": 60, "large": 6}


def iterate_timings(checkout, directory):
    """Yield each case and its median seconds a round."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}

    def start_command(*arguments):
        command = [sys.executable, "-m", "fedcams", *map(str, arguments)]
        return subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)

    def run_command(*arguments):
        if start_command(*arguments).wait():
            raise RuntimeError((directory / "log").read_text()[-3000:])

    def read_seconds(path, skipped_count=2):
        return statistics.median(row["seconds"] for row in read_metrics(path)[skipped_count:])

    with ExitStack() as exits:
        log = exits.enter_context((directory / "log").open("w"))
        run_command("run", *REFERENCE, "model=cnn", "rounds=50", "output=cnn")
        yield ("reference cnn", "FedAMS", "fedcams run"), read_seconds(directory / "cnn", 30)
        for size, round_count in ROUND_COUNTS.items():
            common = [*COMMON, *SIZES[size], f"rounds={round_count}"]
            for engine in ("engine=inprocess", "workers=2"):
                output = directory / f"{size}-{engine[:7]}"
                codecs = "compression=none,sign,twoway"
                run_command("run", "-m", *common, engine, codecs, f"output={output}")
                for name, (_, codec) in METHODS.items():
                    (path,) = output.glob(f"{codec}_*")
                    yield (size, name, engine), read_seconds(path)
        run_command("init", "kits", "--server", f"127.0.0.1:{reserve_port()}", "--sites", "a,b")
        for site in "ab":
            node = exits.enter_context(start_command("node", f"kits/{site}", "--stay", "threads=1"))
            exits.callback(node.kill)
        for size, round_count in ROUND_COUNTS.items():
            for name, method in METHODS.items():
                overrides = [*COMMON, *SIZES[size], *method, f"rounds={round_count}"]
                run_command("server", "kits/server", *overrides, f"output={size}-{name}")
                yield (size, name, "deployed"), read_seconds(directory / f"{size}-{name}")


def main():
    checkouts = [CHECKOUT, Path(sys.argv[1]).resolve()]
    seconds = defaultdict(lambda: ([], []))
    for _ in range(int(sys.argv[2]) if sys.argv[2:] else 3):
        for index, checkout in enumerate(checkouts):
            with tempfile.TemporaryDirectory() as directory:
                for case, value in iterate_timings(checkout, Path(directory)):
                    seconds[case][index].append(value)
        for case, sides in seconds.items():
            current, other = (1000 * statistics.median(side) for side in sides)
            label = ", ".join(case)
            print(f"{label:40} {current:7.1f} against {other:7.1f} ms: {current / other:.2f}")
        print(flush=True)


if __name__ == "__main__":
    main()
