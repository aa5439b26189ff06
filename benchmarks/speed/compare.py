"""The same FedAvg work on fedcams and its peers, in alternation. docs/speed.md has the set-up.

    python -m benchmarks.speed.compare --peers DIRECTORY cnn --against pfl+channels_last eager

DIRECTORY/pfl and DIRECTORY/blazefl are those peers' environments. The other peers are flower and
eager, and the options are channels_last, compiled and, for flower, quickstart.
"""

import argparse
import dataclasses
import gzip
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import timeit
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.reference import REFERENCE
from benchmarks.speed.timing import format_range, time_run
from conf.compose import compose
from conf.typed import create_builder
from workloads.workload import Workload

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SCRIPTS = Path(__file__).with_name("peers")
TRANSFORMER = ("model=custom", "model._target_=benchmarks.speed.peers.transformer.RowTransformer")


@dataclass(frozen=True)
class Case:
    model: str
    rounds: int = 150
    clients: int = 100
    per_round: int = 10
    examples: int = 60_000
    test_examples: int = 10_000
    seed: int = 0

    def build_overrides(self, data):
        model = TRANSFORMER if self.model == "transformer" else [f"model={self.model}"]
        return [
            *REFERENCE,
            *(f"data.path={data}", *model, "strategy=fedavg", "device=cpu"),
            *(f"clients.total={self.clients}", f"clients.per_round={self.per_round}"),
            *(f"rounds={self.rounds}", f"seed={self.seed}"),
        ]


CASES = {
    "mlp": Case("mlp"),
    "cnn": Case("cnn"),
    "resnet18": Case("resnet18", rounds=3, per_round=4, examples=20_000, test_examples=200),
    "transformer": Case("transformer", rounds=10),
    "crowd": Case("mlp", rounds=30, clients=10_000, per_round=100),
}
FEDCAMS_VARIANTS = {"fedcams": [], "fedcams-inprocess": ["engine=inprocess"]}
PEERS = {  # The environment and the script.
    "blazefl": ("blazefl", "run_blazefl.py"),
    "pfl": ("pfl", "run_pfl.py"),
    "flower": (None, "run_flower.py"),
    "eager": (None, "run_eager.py"),
}
PEER_OPTIONS = ("channels_last", "compiled", "quickstart")


def prepare_data(case, scratch):
    """Return the directory of Fashion-MNIST, or of its first examples."""
    if (case.examples, case.test_examples) == (60_000, 10_000):
        return FASHION_MNIST
    directory = scratch / f"fashion-{case.examples}-{case.test_examples}"
    directory.mkdir(exist_ok=True)
    for file in FASHION_MNIST.glob("*.gz"):
        if not (directory / file.name).exists():
            count = case.examples if "train" in file.name else case.test_examples
            end = 16 + 784 * count if "images" in file.name else 8 + count
            content = gzip.decompress(file.read_bytes())
            prefix = content[:4] + struct.pack(">I", count) + content[8:end]
            (directory / file.name).write_bytes(gzip.compress(prefix, 1))
    return directory


def save_partitions(case, data, path):
    """Save fedcams's partitions for the peers."""
    build = create_builder(compose(case.build_overrides(data)))
    description = build("data").describe({"server": {}})
    workload = Workload(build, description, case.seed, torch.device("cpu"))
    np.save(path, np.stack(list(workload.create_partitions(case.clients).values())))


def time_case(name, case, data, args):
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "run")
        if name in FEDCAMS_VARIANTS:
            command = ["-m", "fedcams", "run", *case.build_overrides(data), f"output={output}"]
            command += FEDCAMS_VARIANTS[name]
            command += ["-m", f"seed=range({args.sweep})"] if args.sweep else []
            return time_run([sys.executable, *command], output)
        output.mkdir()
        peer, *options = name.split("+")
        environment, script = PEERS[peer]
        peer_case = dataclasses.asdict(case) | {key: key in options for key in PEER_OPTIONS}
        local = compose(case.build_overrides(data)).local
        peer_case |= {"batch_size": local.batch_size, "lr": local.lr}
        peer_case |= {"data": data, "partitions": args.scratch / "partitions.npy", "output": output}
        env = os.environ | {"CASE": json.dumps(peer_case, default=str), "HF_HUB_OFFLINE": "1"}
        env.pop("PYTHONPATH", None)  # The checkout would hide Python 3.14's own `compression`.
        if peer_case["quickstart"]:
            subprocess.run([sys.executable, SCRIPTS / "quickstart_data.py"], env=env, check=True)
        python = args.peers / environment / "bin/python" if environment else sys.executable
        command = [SCRIPTS / script]
        if args.sweep:
            command = [SCRIPTS / "run_sweep.py", *command, str(args.sweep)]
        return time_run([python, *command], output, env)


def time_with_retries(name, *arguments):
    """pfl's processes sometimes abort as they exit."""
    for _ in range(0 if name in FEDCAMS_VARIANTS else 3):
        try:
            return time_case(name, *arguments)
        except subprocess.SubprocessError as error:
            print(f"{name} failed, and is retried. {str(error)[-500:]}", file=sys.stderr)
    return time_case(name, *arguments)


def compare_peers(case_name, args):
    case = dataclasses.replace(CASES[case_name], rounds=args.rounds or CASES[case_name].rounds)
    data = prepare_data(case, args.scratch)
    timings = {name: [] for name in ["fedcams", *args.against]}
    for seed in range(args.repeats):
        seeded_case = dataclasses.replace(case, seed=seed)
        save_partitions(seeded_case, data, args.scratch / "partitions.npy")
        for name, runs in timings.items():
            runs.append(time_with_retries(name, seeded_case, data, args))

    print(f"\n{case_name}{f', a sweep of {args.sweep}' * bool(args.sweep)}: {case}\n")
    print("| | round 1, s | a round, s | whole, s | over fedcams | MB | accuracy |")
    print("|---" * 7 + "|")
    for name, runs in timings.items():
        pairs = zip(runs, timings["fedcams"], strict=True)
        cells = (
            name,
            format_range([t.first_round_seconds for t in runs], 1),
            format_range([t.round_seconds for t in runs], 3),
            format_range([t.total_seconds for t in runs], 1),
            format_range([a.total_seconds / b.total_seconds for a, b in pairs]),
            f"{max(t.megabytes for t in runs):.0f}",
            f"{statistics.mean(t.get_accuracy() for t in runs):.1%}",
        )
        print("|", " | ".join(cells), "|", flush=True)


def measure_gflops():
    """Return GFLOP/s in float32 on all cores, by the faster of PyTorch's two libraries."""
    a = torch.randn(1024, 1024)
    products = (lambda: a @ a, lambda: torch.ops.aten.mkldnn_linear(a.to_mkldnn(), a))
    return 2 * 1024**3 / min(min(timeit.repeat(f, number=1, repeat=10)) for f in products) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--against", nargs="*", default=list(PEERS), metavar="PEER[+OPTION...]")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--sweep", type=int, metavar="RUN_COUNT")
    args = parser.parse_args()
    args.scratch = args.peers / "data"
    args.scratch.mkdir(parents=True, exist_ok=True)
    print(f"{os.cpu_count()} cores, torch {torch.__version__}, {measure_gflops():.0f} GFLOP/s")
    for case_name in args.cases:
        compare_peers(case_name, args)


if __name__ == "__main__":
    main()
