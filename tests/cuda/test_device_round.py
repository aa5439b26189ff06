"""Whole rounds on a device that is not the CPU, but computes as the CPU does."""

import json
import subprocess
import sys

import pytest

from tests import zoo
from tests.conftest import SMALL
from tests.processes import CHECKOUT

COMMON = (*SMALL, "clients.total=3", "clients.per_round=2", "local.batch_size=250")
COMBINATIONS = {
    f"{strategy}-{codec}": (f"strategy={strategy}", f"compression={codec}", *zoo.model("Wide"))
    for strategy, codec in zoo.COMBINATIONS
}
VARIANTS = {
    "buffers": (*zoo.model("Normed"), "+model.dropout=0", "strategy=fedcams", "local.momentum=0.5"),
    "accumulation": (*zoo.model("Wide"), "local.steps=3", "local.accumulation_steps=2"),
    "scores at sites": ("compression=twoway", "eval.where=sites", *zoo.model("Wide")),
    "custom codec": (*zoo.model("Wide"), "compression._target_=tests.zoo.create_half_scheme"),
    "robust rule": (
        *(*zoo.model("Wide"), "clients.per_round=3", "strategy=fedcm"),
        *("aggregation=nnm_trimmed_mean", "attack=alie"),
    ),
    "masks": (
        *(*zoo.model("Wide"), "strategy=fedcm", "compression=twoway"),
        "privacy.secure_aggregation=true",
    ),
    "augmentation": (*zoo.model("Wide"), "+data.augment=true"),
}
EXTENDED = ("strategy=scaffold", "compression=twoway", *zoo.model("Wide"))
STEADY = {
    f"{codec}-{cohort_size}-{depth}": (
        *("strategy=fedcams", f"compression={codec}", *zoo.model("Wide"), f"+model.depth={depth}"),
        *(f"clients.total={cohort_size}", f"clients.per_round={cohort_size}"),
    )
    for codec in ("sign", "topk")
    for cohort_size, depth in [(2, 1), (9, 1), (2, 6)]
}


@pytest.fixture(scope="module")
def device_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("device")
    runs = {
        str(directory / name): (*COMMON, *overrides)
        for name, overrides in (COMBINATIONS | VARIANTS | STEADY).items()
    }
    runs[str(directory / "resumed")] = (*COMMON, *EXTENDED)
    runs[f"{directory}/resumed/"] = (*COMMON, *EXTENDED, "rounds=6")
    process = subprocess.run(
        [sys.executable, "-m", "tests.cuda.fake_device_runs"],
        input=json.dumps(runs),
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    assert "Client" not in process.stderr and "failed" not in process.stderr
    return directory


def assert_same_run(actual, expected):
    assert actual.has_same_model(expected)
    assert actual.untimed_metrics == expected.untimed_metrics


@pytest.mark.parametrize("name", COMBINATIONS | VARIANTS)
def test_a_device_gives_the_cpu_s_model_and_byte_counts(device_runs, simulate, read_run, name):
    expected = simulate(*COMMON, *(COMBINATIONS | VARIANTS)[name])
    assert_same_run(read_run(device_runs / name), expected)


def test_a_resumed_run_moves_its_state_back_to_the_device(device_runs, simulate, read_run):
    assert_same_run(read_run(device_runs / "resumed"), simulate(*COMMON, *EXTENDED, "rounds=6"))


@pytest.mark.parametrize("codec", ["sign", "topk"])
def test_a_steady_fedcams_round_reads_almost_nothing_from_the_device(device_runs, read_run, codec):
    read_counts = set()
    for name in (name for name in STEADY if name.startswith(codec)):
        run = read_run(device_runs / name)
        byte_counts = json.loads((run.directory / "host_reads.json").read_text())[-1]
        model_bytes = sum(tensor.nbytes for tensor in run.model.values())
        assert sum(byte_counts) < 0.01 * model_bytes * run.metrics[-1]["clients"]
        read_counts.add(len(byte_counts))
    assert len(read_counts) == 1 and read_counts.pop() <= 5
