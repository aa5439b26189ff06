"""What a checkpoint costs, as a share of the round that it saves.

    python benchmarks/checkpoints.py DIRECTORY

It counts the whole time of each save, waits for the disk included, although a run saves beside
the next round. DIRECTORY should be on the disk that runs will use.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from reference import REFERENCE

from conf.compose import compose
from fedcams.engine import Engine
from server_app.run_directory import Checkpoint, Checkpoints
from server_app.simulation import simulate

CASES = {
    "reference": ("rounds=20",),
    "reference, twoway": ("rounds=20", "compression=twoway"),
    # A tenth of the reference's examples, so the share in a whole round is ten times smaller.
    "ResNet-18, 60 examples a client": (
        *("model=resnet18", "rounds=1", "clients.total=990", "data.validation=0.01"),
    ),
}


def measure(overrides: tuple[str, ...]) -> tuple[float, float]:
    saves, real = [], Checkpoints.stage_checkpoint

    @contextmanager
    def timed(self: Checkpoints, checkpoint: Checkpoint) -> Iterator[None]:
        start = time.perf_counter()
        with real(self, checkpoint):
            block_start = time.perf_counter()
            yield
            block_seconds = time.perf_counter() - block_start
        saves.append(time.perf_counter() - start - block_seconds)

    with (
        tempfile.TemporaryDirectory(dir=sys.argv[1]) as directory,
        patch.object(Checkpoints, "stage_checkpoint", timed),
    ):
        settings = compose([*REFERENCE, *overrides, "engine=inprocess", f"output={directory}"])
        summary = simulate(settings, Engine([]).connect)
    return statistics.fmean(saves[1:]), summary.seconds / summary.round


if __name__ == "__main__":
    for name, overrides in CASES.items():
        save, round = measure(overrides)
        print(f"{name}: {1000 * save:.1f} ms of a round of {round:.3f} s, {save / round:.1%}")
