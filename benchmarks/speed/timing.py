"""Times a command that appends a line to OUTPUT/metrics.jsonl after each round."""

import json
import math
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Timing:
    first_round_seconds: float
    """From the command to the end of round 1, with its evaluation."""
    round_seconds: float
    """A round, over the last two thirds of the run."""
    total_seconds: float
    megabytes: float
    """The peak over all its processes, with shared pages counted once."""
    records: list[dict]

    def get_accuracy(self):
        last = self.records[-min(20, max(1, len(self.records) // 5)) :]
        return statistics.mean([r["test_accuracy"] for r in last] or [math.nan])


def _measure_megabytes(process):
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total / 1e6


def time_run(command, output, env=None):
    """A sweep's `output` may have no metrics, and then only the total is timed."""
    metrics, end_times, peak, size, sample_time = output / "metrics.jsonl", [], 0.0, 0, 0.0
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = psutil.Popen(command, env=env, stdout=log, stderr=log)
        running = True
        while running:
            time.sleep(0.01)
            running, now = process.poll() is None, time.perf_counter() - start_time
            if metrics.exists() and size != (size := metrics.stat().st_size):
                end_times += [now] * (metrics.read_bytes().count(b"\n") - len(end_times))
            if now - sample_time > 2:  # Reading memory maps takes time from the run.
                peak, sample_time = max(peak, _measure_megabytes(process)), now
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} failed:\n{log.read()[-8000:]}")
    if not end_times:
        return Timing(math.nan, math.nan, now, peak, [])
    warmup_count = (len(end_times) - 1) // 3
    round_seconds = (end_times[-1] - end_times[warmup_count]) / max(
        1, len(end_times) - 1 - warmup_count
    )
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    return Timing(end_times[0], round_seconds, now, peak, records)


def format_range(values, digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f}" + (f" ({low:.{digits}f}-{high:.{digits}f})" * (len(values) > 1))
