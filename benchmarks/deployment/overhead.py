"""Seconds per round through a real deployment, with two nodes, TLS and authentication.

python -m benchmarks.deployment.overhead      # fedcams and stock Flower's FedAvg
"""

import argparse
import json
import shutil
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path

from benchmarks.deployment import noise
from benchmarks.deployment.local import LocalDeployment

_STOCK_PROJECT = """
[project]
name = "stock"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedcams"
[tool.flwr.app.components]
serverapp = "stock_app:server"
clientapp = "stock_app:client"
[tool.flwr.app.config]
directory = "{directory}"
rounds = {rounds}
"""


def measure_round_seconds(deployment: LocalDeployment, model: str, rounds: int) -> float:
    """Return the median round, after the first. It includes a local step and the checkpoint."""
    shutil.rmtree(deployment.directory / "run", ignore_errors=True)
    overrides = (*noise.build_overrides(model), "faults.quorum=1", "strategy=fedavg")
    deployment.start_server("run", *overrides, f"rounds={rounds + 1}").assert_exit_success(1800)
    for site in deployment.sites:
        for state in (deployment.kits / site / "state").glob("*/"):
            shutil.rmtree(state)
    return statistics.median(row["seconds"] for row in deployment.read_metrics("run")[1:])


def start_resident_nodes(directory: Path) -> LocalDeployment:
    deployment = LocalDeployment(directory, "ab")
    for site in deployment.sites:
        deployment.start_node(site, "--stay", noise.SITE_OVERRIDE)
    return deployment


def compare_with_stock(directory: Path, models: list[str], rounds: int) -> None:
    seconds = {}
    with start_resident_nodes(directory / "fedcams") as deployment:
        for model in models:
            seconds[model] = measure_round_seconds(deployment, model, 3 * rounds)
            shutil.copy(
                deployment.directory / "run" / "model.safetensors",
                directory / f"{model}.safetensors",
            )
    (app := directory / "app").mkdir()
    shutil.copy(Path(__file__).with_name("stock_app.py"), app)
    pyproject = _STOCK_PROJECT.format(directory=directory, rounds=rounds + 1)
    (app / "pyproject.toml").write_text(pyproject)
    with LocalDeployment(directory / "stock", "ab") as deployment:
        deployment.start_stock_superlink()
        for site in deployment.sites:
            deployment.start_stock_node(site)
        deployment.run_flwr("run", app, "stock", "--stream", timeout=3600)
        logs = deployment.read_logs()
        if not (directory / "ends.json").exists() or "failures" in logs.replace("0 failures", ""):
            raise RuntimeError(logs)
    for model, ends in json.loads((directory / "ends.json").read_text()).items():
        stock = statistics.median(end - start for start, end in pairwise(ends[1:]))
        ratio = stock / seconds[model]
        print(f"{model:10} stock {stock:7.3f} s   fedcams {seconds[model]:7.4f} s   {ratio:6.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(noise.SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        compare_with_stock(Path(directory), args.models, args.rounds)


if __name__ == "__main__":
    main()
