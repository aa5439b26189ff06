"""Quality against total bytes in the real round loop: docs/compression.md's tables and plot.

    python benchmarks/compression_bytes.py run [--only REGEX] [--seeds 0,1] [--jobs N] [SETTING ...]
    python benchmarks/compression_bytes.py report

`run` appends the runs that the results file lacks, and prints their table. REGEX is matched against
"workload, scheme, seed"; the default is `none` and `twoway` on each workload that has a target.
`report` rewrites the docs. The rivals need `pip install nncodec srrcomp`, and LoRA the `hf` extra.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product, starmap
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import reference

RESULTS = Path(__file__).with_suffix(".jsonl")
COMMON = "engine=inprocess threads=1 device=cpu"
REFERENCE = " ".join([*reference.REFERENCE, COMMON])
FEDAMS = "strategy=fedams strategy.server_lr=0.1"


class Workload(NamedTuple):
    overrides: str
    min_ratio: int | None = None
    """The target for the reduction in bytes."""
    metric: str = "accuracy"
    """Its target is at most 0.5 point less accuracy, or 3% more loss."""
    scored_round_count: int = 20


def define_custom(data: str, model: str | None, overrides: str) -> Workload:
    overrides += f" data=custom data._target_=compression_workloads.{data}"
    if model:
        overrides += f" model=custom model._target_=compression_workloads.{model}"
    return Workload(f"{COMMON} local.epochs=1 {overrides}", 30, "loss")


WORKLOADS = {
    "cnn": Workload(f"{REFERENCE} {FEDAMS}", 150),
    "mlp": Workload(f"{REFERENCE} {FEDAMS} model=mlp", 150),
    "cnn 10 of 10": Workload(f"{REFERENCE} {FEDAMS} clients.total=10", 200),
    "mlp 10 of 10": Workload(f"{REFERENCE} {FEDAMS} model=mlp clients.total=10", 200),
    "cnn 10 of 500": Workload(f"{REFERENCE} {FEDAMS} clients.total=500", 100),
    "mlp 10 of 500": Workload(f"{REFERENCE} {FEDAMS} model=mlp clients.total=500", 100),
    "ResNet-18": Workload(f"{REFERENCE} {FEDAMS} model=resnet18 rounds=100 device=auto", 150),
    "Ratings": define_custom(
        "Ratings",
        "Factorization",
        "partition=natural clients.total=4 local.batch_size=200 local.lr=1 rounds=100",
    ),
    "Surface": define_custom(
        "Surface",
        None,
        "partition=iid clients.total=2 strategy=fedavg local.batch_size=100 local.lr=0.05 "
        "rounds=200",
    ),
    "Embeddings": define_custom(
        "Clicks",
        "TokenClassifier",
        "partition=natural clients.total=20 clients.per_round=5 strategy=fedavg "
        "local.batch_size=100 local.lr=0.3 rounds=100",
    ),
    "Forecaster": define_custom(
        "Series",
        "Forecaster",
        "partition=natural clients.total=6 strategy=fedavgm local.batch_size=128 local.lr=0.1 "
        "local.clip_norm=1 rounds=100",
    ),
    "Segmentation": define_custom(
        "Shapes",
        "UNet",
        "partition=iid clients.total=8 clients.per_round=4 strategy=fedadam local.batch_size=20 "
        "local.lr=0.05 rounds=80",
    ),
    "LoRA": Workload(
        f"{COMMON} data=hf data.path=DOCSTRINGS data.max_length=12 model=hf model.lora_rank=8 "
        "model.pretrained=sentence-transformers/all-MiniLM-L6-v2 partition=iid clients.total=8 "
        "clients.per_round=2 strategy=fedavg local.epochs=1 local.batch_size=16 local.lr=0.2 "
        "local.clip_norm=1 rounds=40",
        30,
        "loss",
        10,
    ),
    "mlp FedAvg": Workload(f"{REFERENCE} model=mlp strategy=fedavg"),
    "mlp FedCM": Workload(f"{REFERENCE} model=mlp strategy=fedcm strategy.alpha=0.1"),
    "mlp SCAFFOLD": Workload(f"{REFERENCE} model=mlp strategy=scaffold"),
    "mlp 500 rounds": Workload(f"{REFERENCE} {FEDAMS} model=mlp rounds=500"),
}
_TARGETS = "|".join(name for name, workload in WORKLOADS.items() if workload.min_ratio)


def define_rival(name: str, **settings: object) -> str:
    overrides = " ".join(f"+compression.{key}={value}" for key, value in settings.items())
    return f"compression._target_=compression_rivals.{name} {overrides}"


NNCODEC = [(-44, -32, "false"), (-40, -32, "true"), (-36, -28, "true"), (-32, -24, "true")]
SCHEMES = {
    **{name: f"compression={name}" for name in ("none", "twoway", "sign", "topk")},
    **{f"twoway {c}": f"compression=twoway compression.coarseness={c}" for c in (0.5, 0.7, 1.4, 2)},
    "masked twoway": "compression=twoway privacy.secure_aggregation=true",
    "EDEN": define_rival("eden", up=1, down=1),
    **{
        f"nncodec up={up} down={down} feedback={feedback}": define_rival(
            "nncodec", up=up, down=down, feedback=feedback
        )
        for up, down, feedback in NNCODEC
    },
}


class Run(NamedTuple):
    workload: str
    scheme: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.workload}, {self.scheme}, {self.seed}"


def measure_run(run: Run, extra_overrides: Sequence[str]) -> dict[str, Any]:
    from compression_workloads import write_docstrings

    from client_app.handler import RequestHandler
    from conf.compose import compose
    from server_app.simulation import simulate
    from transport.base import InProcessTransport

    workload = WORKLOADS[run.workload]
    overrides = f"{workload.overrides} {SCHEMES[run.scheme]} seed={run.seed}".split()
    values = dict(override.split("=", 1) for override in (*overrides, *extra_overrides))
    with tempfile.TemporaryDirectory() as directory:
        values["output"] = f"{directory}/run"
        if values.get("data.path") == "DOCSTRINGS":
            values["data.path"] = f"{directory}/docstrings.csv"
            write_docstrings(Path(values["data.path"]))

        def train_model(changes: dict[str, int], *, resume: bool) -> None:
            arguments = [f"{key}={value}" for key, value in {**values, **changes}.items()]
            simulate(
                compose(arguments, data_defaults=False),
                lambda *_: InProcessTransport(RequestHandler(None).handle_request),
                resume=resume,
            )

        # Scoring every round would double the time, and a resumed run is the same run.
        unscored_count = int(values["rounds"]) - workload.scored_round_count
        if is_split := unscored_count > 0 and "compression_rivals" not in SCHEMES[run.scheme]:
            train_model({"rounds": unscored_count, "eval.every": unscored_count}, resume=False)
        train_model({}, resume=is_split)
        rows = read_rows(Path(values["output"], "metrics.jsonl"))
    result = run._asdict() | {"rounds": len(rows)}
    scored_rows = rows[-workload.scored_round_count :]
    if "test_accuracy" in rows[-1]:
        result["accuracy"] = round(100 * mean(row["test_accuracy"] for row in scored_rows), 3)
    result["loss"] = round(mean(row["test_loss"] for row in scored_rows), 6)
    for direction in ("up", "down", "setup"):
        result[direction] = sum(row.get(f"bytes_{direction}", 0) for row in rows)
    return result


def read_rows(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def measure_runs(runs: Sequence[Run], overrides: Sequence[str], path: Path, job_count: int) -> int:
    """Append each result to `path` as it arrives. Return the number of runs that failed."""
    finished = {(row["workload"], row["scheme"], row["seed"]) for row in read_rows(path)}
    failure_count = 0
    with ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn")) as pool:
        futures = {
            pool.submit(measure_run, run, overrides): run for run in runs if run not in finished
        }
        for future in as_completed(futures):
            if error := future.exception():
                failure_count += 1
                print(f"{futures[future].name} failed: {error!r}", file=sys.stderr)
                continue
            with path.open("a") as file:
                print(json.dumps(future.result()), file=file)
            print(future.result(), flush=True)
    return failure_count


def main() -> int:
    from compression_report import format_table, summarize_results, write_report

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["run", "report"])
    parser.add_argument("overrides", nargs="*", help="added to every run, as in device=cuda")
    parser.add_argument("--only", default=f"^({_TARGETS}), (none|twoway),")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_intermixed_args()
    if options.action == "report":
        write_report(summarize_results(read_rows(options.results)))
        return 0
    candidates = product(WORKLOADS, SCHEMES, map(int, options.seeds.split(",")))
    runs = [run for run in starmap(Run, candidates) if re.search(options.only, run.name)]
    if not runs:
        parser.error(f"no run matches {options.only}")
    failure_count = measure_runs(runs, options.overrides, options.results, options.jobs)
    print(format_table(summarize_results(read_rows(options.results))))
    return min(1, failure_count)


if __name__ == "__main__":
    sys.exit(main())
