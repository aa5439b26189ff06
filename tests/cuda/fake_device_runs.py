"""Runs simulations on the fake device: python -m tests.cuda.fake_device_runs < RUNS.json

RUNS maps each output directory to its overrides. A directory that holds a run is resumed.
"""

import json
import sys
from pathlib import Path

import torch

import workloads.device
import workloads.task
from tests.cuda.fake_device import DEVICE, HOST_READS

workloads.device.choose_device = lambda setting: DEVICE
# The CPU's batches, so that scores round alike.
workloads.task._EVALUATION_BATCH_SIZES[DEVICE.type] = workloads.task._EVALUATION_BATCH_SIZES["cpu"]


def main():
    from conf.compose import compose
    from fedcams.engine import Engine
    from server_app.simulation import simulate
    from strategies.flower.strategy import RoundStrategy

    def record_reads(self):
        snapshot, cost = close_round(self)
        assert snapshot.model.device == DEVICE
        reads_by_round.append(HOST_READS.byte_counts.pop("MainThread"))
        return snapshot, cost

    close_round, RoundStrategy.close_round = RoundStrategy.close_round, record_reads
    torch.set_num_threads(1)
    for output, overrides in json.load(sys.stdin).items():
        reads_by_round = []
        simulate(compose([*overrides, f"output={output}"]), Engine([]).connect, resume=True)
        Path(output, "host_reads.json").write_text(json.dumps(reads_by_round))


if __name__ == "__main__":
    main()
