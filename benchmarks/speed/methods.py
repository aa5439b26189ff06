"""Milliseconds a round for every strategy and codec, by each entry point, on two sizes of model.

    python -m benchmarks.speed.methods [small] [large]

Two clients take one step each, so the time is the method's own arithmetic and its messages.
`engine=inprocess` has no messages. Each entry point starts once, for all the runs.
"""

import json
import os
import statistics
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from flwr.serverapp import ServerApp

from benchmarks.deployment.local import LocalDeployment, read_metrics
from conf.compose import compose
from conf.groups import list_groups
from tests.processes import start_program

SIZES = {"small": [], "large": ["model.hidden=[4096,2560]"]}
COMMON = ["data=digits", "model=mlp", "clients.total=2", "local.epochs=1", "local.batch_size=16"]
COMMON += ["data.validation=0.98", "local.lr=0.001", "eval.every=100", "threads=1", "device=cpu"]
COMMON += ["rounds=8"]
METHODS = [f"strategy={name}" for name in list_groups()["strategy"]]
METHODS += [f"compression={name}" for name in list_groups()["compression"] if name != "none"]
PROJECT = """
[project]
name = "methods"
version = "0.0.0"
[tool.flwr.app]
publisher = "fedcams"
[tool.flwr.app.components]
serverapp = "benchmarks.speed.methods:app"
clientapp = "client_app.app:app"
"""

app = ServerApp()


@app.main()
def run_all_overrides(grid, context):
    from server_app.app import _run_app

    for overrides in json.loads(os.environ["RUNS"]):
        _run_app(grid, overrides)


def run_with_flwr(runs, directory):
    (app := directory / "app").mkdir()
    (app / "pyproject.toml").write_text(PROJECT)
    nodes = "num-supernodes=2 client-resources-num-cpus=1"
    arguments = ["flwr", "run", app, "--stream", "--federation-config", nodes]
    with start_program(arguments, directory, RUNS=json.dumps(runs)) as process:
        process.assert_exit_success(3600)
        print(process.output, file=sys.stderr)


def run_with_engine(choice, runs, directory):
    from fedcams.engine import Engine
    from server_app.simulation import simulate

    all_settings = [compose([*overrides, choice]) for overrides in runs]
    with closing(Engine(all_settings)) as engine:
        for settings in all_settings:
            simulate(settings, engine.connect)


def run_deployed(runs, directory):
    with LocalDeployment(directory, "ab") as deployment:
        for site in deployment.sites:
            deployment.start_node(site, "--stay")
        for overrides in runs:
            deployment.start_command(
                "server", deployment.kits / "server", *overrides, "faults.quorum=1"
            ).assert_exit_success()


ENTRY_POINTS = {
    "inprocess": partial(run_with_engine, "engine=inprocess"),
    "fedcams run": partial(run_with_engine, "workers=2"),
    "flwr run": run_with_flwr,
    "deployed": run_deployed,
}


def main():
    cells = [(size, method) for size in sys.argv[1:] or SIZES for method in METHODS]
    seconds = {}
    for entry_point, run_all in ENTRY_POINTS.items():
        with tempfile.TemporaryDirectory() as name:
            outputs = {cell: Path(name, str(index)) for index, cell in enumerate(cells)}
            run_all(
                [[*COMMON, *SIZES[s], m, f"output={path}"] for (s, m), path in outputs.items()],
                Path(name),
            )
            for (size, method), path in outputs.items():
                rows = read_metrics(path)[1:]
                median = statistics.median(row["seconds"] for row in rows)
                seconds.setdefault(f"{size}: {entry_point}", {})[method] = median
    columns = sorted(seconds, key=lambda column: column.startswith("large"))
    print("| |", " | ".join(columns), "|\n" + "|---" * (1 + len(columns)) + "|")
    for method in METHODS:
        print(f"| {method} |", " | ".join(f"{1000 * seconds[c][method]:.0f}" for c in columns), "|")


if __name__ == "__main__":
    main()
