"""Long, wide and large runs.

python -m benchmarks.deployment.scale long    # memory and disk over 5,000 rounds
python -m benchmarks.deployment.scale wide    # 50 nodes
python -m benchmarks.deployment.scale large   # 150 million parameters, uncompressed
"""

import argparse
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.deployment import noise
from benchmarks.deployment.local import LocalDeployment, has_same_model, read_metrics
from tests.processes import wait_until

SHORT_TRAINING = (
    "local.epochs=1",
    "local.batch_size=1000",
    "faults.quorum=1",
    "strategy.server_lr=0.01",
)


def measure_disk_bytes(directory: Path) -> int:
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size * (path.name != "metrics.jsonl")
    return total


def run_long(directory: Path, settings: list[str]) -> None:
    rounds = 5000
    with LocalDeployment(directory, "ab") as deployment:
        node, _ = (deployment.start_node(site, "--stay") for site in deployment.sites)
        server = deployment.start_server(
            "run", "--stay", *SHORT_TRAINING, *settings, f"rounds={rounds + 100}"
        )
        print("round  server MB  node MB  run directory kB  node's directory kB")
        for round in (100, *range(1000, rounds + 1, 1000)):
            while f"Round {round}:" not in node.output:
                if not server.is_running:
                    raise RuntimeError(deployment.read_logs())
                time.sleep(0.5)
            memory = [psutil.Process(p.pid).memory_info().rss / 1e6 for p in (server, node)]
            sizes = [
                measure_disk_bytes(path) / 1e3
                for path in (directory / "run", deployment.kits / "a" / "state")
            ]
            print(
                "{:5} {:10.1f} {:8.1f} {:14.0f} {:17.0f}".format(round, *memory, *sizes), flush=True
            )
        server.wait_for_output("Finished")


def run_wide(directory: Path, settings: list[str]) -> None:
    arguments = (*SHORT_TRAINING, *settings, "rounds=10")
    with LocalDeployment(directory, [f"site{number}" for number in range(50)]) as deployment:
        for process in [
            deployment.start_server("run", *arguments),
            *map(deployment.start_node, deployment.sites),
        ]:
            process.assert_exit_success(600)
        rows = read_metrics(directory / "run")
        expected = deployment.simulate_run("run", *arguments)
        print(
            f"{len(rows)} rounds of {min(row['clients'] for row in rows)} sites, "
            f"{statistics.median(row['seconds'] for row in rows):.2f} s each; the simulation's "
            f"model: {has_same_model(directory / 'run', expected)}"
        )


def run_large(directory: Path, settings: list[str]) -> None:
    arguments = (
        *noise.build_overrides("mlp"),
        "model.hidden=[12000,11750]",
        "rounds=2",
        "faults.quorum=1",
    )
    with LocalDeployment(directory, "ab") as deployment:
        nodes = [deployment.start_node(site, noise.SITE_OVERRIDE) for site in deployment.sites]
        server, peaks = (
            deployment.start_server("run", *arguments, "strategy=fedavg", *settings),
            [0, 0],
        )

        def sample_memory_until_exit() -> bool:
            for index, process in enumerate((server, nodes[0])):
                with suppress(psutil.NoSuchProcess):
                    peaks[index] = max(peaks[index], psutil.Process(process.pid).memory_info().rss)
            return not server.is_running

        wait_until(sample_memory_until_exit, deployment.read_logs, 1800)
        server.assert_exit_success()
        last = read_metrics(directory / "run")[-1]
        print(
            f"{last['bytes_up'] // 8:,} parameters, {last['seconds']:.1f} s for the second round; "
            f"peak memory {peaks[0] / 1e9:.1f} GB at the server, {peaks[1] / 1e9:.1f} GB at a node"
        )


def main() -> None:
    runs = {"long": run_long, "wide": run_wide, "large": run_large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=runs)
    parser.add_argument("settings", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        runs[args.scenario](Path(directory), args.settings)


if __name__ == "__main__":
    main()
