"""The FedCAMS paper's round on one GPU, beside its baselines: the GPU tables of docs/speed.md.

    python -m benchmarks.gpu [--only SECTION ...] [OVERRIDE ...]

Overrides, such as data.path=DIRECTORY, follow `experiment=fedcams` in every run. The peers need
pfl 0.6.0 in this environment. It reports only what it measures, and exits with 1 if a run fails or
two runs that must be identical differ.
"""

import argparse
import gc
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import cache
from itertools import count
from pathlib import Path

import torch

from benchmarks.gpu.baselines import time_bare_parts, time_eager_loop
from fedcams.cli import main as run_command
from workloads.device import choose_device, get_device_name

MODELS = {
    "resnet18": (),
    "convmixer": ("model=convmixer",),
    "cnn": ("model=cnn",),
    "transformer": ("model=custom", "model._target_=benchmarks.gpu.models.VisionTransformer"),
}
STRATEGIES = {
    "fedams": ("strategy=fedams",),
    "fedcams": ("strategy=fedcams",),
    "fedcm": ("strategy=fedcm",),
}
PEER_ROUND_COUNT = 3


def read_metrics(directory: Path) -> list[dict]:
    return list(map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()))


def compute_round_seconds(directory: Path) -> float:
    """Return the mean over the last two thirds of the rounds."""
    rows = read_metrics(directory)
    return statistics.mean(row["seconds"] for row in rows[max(1, len(rows) // 3) :])


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, directory: Path) -> None:
        self._arguments, self._directory = arguments, directory
        self._run_ids = count()
        self.time_eager = cache(
            lambda *extra: time_eager_loop(self.build_overrides(*extra), directory)
        )
        self.time_fedcams = cache(lambda *extra: compute_round_seconds(self.run_fedcams(*extra)))

    def build_overrides(self, *extra: str) -> list[str]:
        rounds = f"rounds={self._arguments.rounds}"
        return ["experiment=fedcams", rounds, *self._arguments.overrides, *extra]

    def create_output_path(self) -> Path:
        return self._directory / f"run-{next(self._run_ids)}"

    def run_fedcams(self, *extra: str) -> Path:
        """`fedcams run`, in this process. Only the metrics and the model are kept."""
        output = self.create_output_path()
        gc.collect()
        with redirect_stdout(sys.stderr):
            if run_command(["run", *self.build_overrides(*extra), f"output={output}"]):
                raise RuntimeError(f"fedcams run {' '.join(extra)} failed")
        for path in output.glob("*/**/*.safetensors"):
            path.unlink()
        return output

    def measure_models(self) -> None:
        for name, extra in MODELS.items():
            if name in self._arguments.models:
                seconds, eager = self.time_fedcams(*extra), self.time_eager(*extra)["round"]
                print(
                    f"{name}: {seconds:.3f} s a round, eager {eager:.3f} s, {eager / seconds:.2f}x"
                )

    def measure_overhead(self) -> None:
        parts, eager = time_bare_parts(self.build_overrides()), self.time_eager()
        print(
            f"one client, as on a node: {parts['client']:.3f} s, eager {eager['client']:.3f} s, "
            f"{eager['client'] / parts['client']:.2f}x"
        )
        print(f"bare training {parts['cohort']:.3f} s, evaluation {parts['evaluation']:.3f} s")
        for codec in ("none", "sign", "topk", "twoway"):
            seconds = self.time_fedcams(*[f"compression={codec}"] * (codec != "none"))
            outside = 1 - (parts["cohort"] + parts["evaluation"]) / seconds
            print(f"compression={codec}: {seconds:.3f} s a round, {outside:.0%} outside those two")

    def measure_peers(self) -> None:
        for peer, process_counts in (
            ("pfl", self._arguments.pfl),
            ("flower", self._arguments.flower),
        ):
            for process_count in process_counts:
                (output := self.create_output_path()).mkdir()
                command = [
                    sys.executable,
                    "-m",
                    f"benchmarks.gpu.run_{peer}",
                    process_count,
                    output,
                ]
                overrides = self.build_overrides(f"rounds={PEER_ROUND_COUNT}")
                subprocess.run([*command, *overrides], stdout=sys.stderr, check=True)
                seconds = min(row["seconds"] for row in read_metrics(output)[1:])
                ratio = seconds / self.time_fedcams()
                print(f"{peer}, {process_count} processes: {seconds:.3f} s a round, {ratio:.2f}x")

    def measure_flwr_run(self) -> None:
        output = self.create_output_path()
        overrides = shlex.join(self.build_overrides(f"output={output}"))
        command = [
            "flwr",
            "run",
            ".",
            "--stream",
            "--run-config",
            f"overrides={json.dumps(overrides)}",
        ]
        subprocess.run(command, stdout=sys.stderr, check=True)
        seconds = compute_round_seconds(output)
        print(
            f"flwr run: {seconds:.3f} s a round, {seconds / self.time_fedcams():.2f}x fedcams run"
        )

    def measure_accuracy(self) -> None:
        def score(*extra: str) -> str:
            rounds = f"rounds={self._arguments.accuracy_rounds}"
            rows = read_metrics(self.run_fedcams(*extra, rounds, "eval.every=1000"))
            return f"{rows[-1]['test_accuracy']:.2%}"

        for name, extra in STRATEGIES.items():
            tuned = ", ".join(score(*extra, f"seed={seed}") for seed in range(3))
            plain = score(*extra, "local.cuda_graphs=false")
            print(f"{name}: tuned, seeds 0 to 2: {tuned}; plain, seed 0: {plain}")

    def measure_repeatability(self) -> None:
        for extra in (("strategy=fedcams",), ("strategy=fedcm", "compression=twoway")):
            first, second = (self.run_fedcams(*extra, "rounds=6") for _ in range(2))
            resumed = self._kill_and_resume(self.build_overrides(*extra, "rounds=6"))
            models = {(run / "model.safetensors").read_bytes() for run in (first, second, resumed)}
            if len(models) > 1:
                raise RuntimeError(f"{' '.join(extra)}: three runs gave {len(models)} models")
            print(f"{' '.join(extra)}: two runs and a killed, resumed one give identical models")

    def _kill_and_resume(self, overrides: list[str]) -> Path:
        output = self.create_output_path()
        command = [sys.executable, "-m", "fedcams", "run", *overrides, f"output={output}"]
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            while process.poll() is None and not any(output.glob("checkpoints/*03.safetensors")):
                time.sleep(0.01)
            process.kill()
        with redirect_stdout(sys.stderr):
            if (output / "model.safetensors").exists() or run_command(["resume", str(output)]):
                raise RuntimeError("the run was not killed before its end, or did not resume")
        return output


SECTIONS = {
    name.removeprefix("measure_"): method
    for name, method in vars(Benchmark).items()
    if name.startswith("measure_")
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--accuracy-rounds", type=int, default=30)
    parser.add_argument("--pfl", nargs="*", default=["1", "2", "5"], help="process counts")
    parser.add_argument("--flower", nargs="*", default=["2", "5", "10"], help="actor counts")
    arguments = parser.parse_args()
    print(
        f"{get_device_name(choose_device('auto'))}, torch {torch.__version__}, "
        f"{os.cpu_count()} cores"
    )
    status = 0
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(arguments, Path(directory))
        for name in arguments.only:
            try:
                SECTIONS[name](benchmark)
            except (RuntimeError, OSError, subprocess.SubprocessError) as error:
                print(f"{name} FAILED: {error}")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
