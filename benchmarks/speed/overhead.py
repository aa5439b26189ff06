"""The fraction of a round of `fedcams run` that is neither training nor evaluation.

    python -m benchmarks.speed.overhead [cnn] [resnet18]

It is the cores' time less the CPU time of local training and of evaluation's forward passes, all
from one run: messages, sums, checkpoints, and cores that wait. Each run is a forked process.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.speed.compare import Case, prepare_data
from benchmarks.speed.timing import format_range
from client_app.training import trainer
from conf.compose import compose
from fedcams.api import simulate_settings
from server_app.recorder import Recorder
from workloads.cores import get_core_count
from workloads.task import Task

REPEAT_COUNT, WARMUP_ROUND_COUNT = 5, 2
CASES = (
    Case("cnn", rounds=20),
    Case("resnet18", rounds=5, per_round=4, examples=20_000, test_examples=200),
)


def measure_outside_percent(case):
    total, samples = multiprocessing.Value("d"), []  # Forked workers share `total`.

    def count_cpu_time(function):
        def call(*arguments):
            start_time = time.thread_time()
            result = function(*arguments)
            with total.get_lock():
                total.value += time.thread_time() - start_time
            return result

        return call

    def submit_round(*arguments, submit=Recorder.submit_round, **options):
        submit(*arguments, **options)
        samples.append((time.perf_counter(), total.value))

    trainer.run_job, Task._predict = map(count_cpu_time, (trainer.run_job, Task._predict))
    Recorder.submit_round = submit_round
    with tempfile.TemporaryDirectory() as directory:
        overrides = case.build_overrides(prepare_data(case, Path(directory)))
        simulate_settings(compose([*overrides, "threads=1", f"output={directory}/run"]))
    (start_time, start_total), (end_time, end_total) = samples[WARMUP_ROUND_COUNT - 1], samples[-1]
    return 100 * (1 - (end_total - start_total) / (get_core_count() * (end_time - start_time)))


def main():
    for case in CASES:
        if case.model in (sys.argv[1:] or [case.model]):
            percents = []
            for _ in range(REPEAT_COUNT):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    percents.append(pool.submit(measure_outside_percent, case).result())
            print(f"{case.model}: {format_range(percents, 1)}% outside")


if __name__ == "__main__":
    main()
