"""What secure aggregation costs, in CPU seconds of the server and all nodes together.

python -m benchmarks.deployment.masking simulated    # the reference workloads
python -m benchmarks.deployment.masking deployed     # ten sites of those
python -m benchmarks.deployment.masking flower       # ResNet-18, beside Flower's SecAgg+
python -m benchmarks.deployment.masking memory       # peak memory at three model sizes
"""

import argparse
import shutil
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import psutil

import fedcams
from benchmarks.deployment import noise
from benchmarks.deployment.local import LocalDeployment
from benchmarks.reference import REFERENCE
from tests.processes import Process

SITES = "abcdefghij"


def measure_round(
    deployment: LocalDeployment,
    nodes: Sequence[Process],
    overrides: Sequence[str],
    round_count: int,
    *,
    is_masked: bool,
) -> float:
    """Return the mean of `round_count` rounds, after those that start and calibrate the run."""
    name, samples = uuid.uuid4().hex, []
    arguments = (*overrides, f"privacy.secure_aggregation={is_masked}", "rounds=1000000")
    with deployment.start_server(name, *arguments, "faults.quorum=1") as server:
        for round in (2, 2 + round_count):
            deployment.wait_for_round(name, round)
            times = [psutil.Process(process.pid).cpu_times() for process in (server, *nodes)]
            seconds = sum(entry.user + entry.system for entry in times)
            samples.append((len(deployment.read_metrics(name)), seconds))
    shutil.rmtree(deployment.directory / name)
    (first_round, start), (last_round, end) = samples
    return (end - start) / (last_round - first_round)


def measure_simulated_round(
    overrides: Sequence[str], round_count: int, *, is_masked: bool
) -> float:
    times: list[float] = []
    with tempfile.TemporaryDirectory() as directory:
        fedcams.run_simulation(
            *overrides,
            *("engine=inprocess", "threads=1", "device=cpu", f"output={directory}"),
            f"rounds={3 + round_count}",
            f"privacy.secure_aggregation={is_masked}",
            callback=lambda _: times.append(time.process_time()),
        )
    return (times[-2] - times[1]) / round_count  # The last round scores in more detail.


def compare_deployed(deployment: LocalDeployment, repeat_count: int) -> None:
    nodes = [deployment.start_node(site, "--stay") for site in deployment.sites]
    compare_reference(partial(measure_round, deployment, nodes), repeat_count)


def compare_simulated(_: LocalDeployment, repeat_count: int) -> None:
    compare_reference(measure_simulated_round, repeat_count)


def compare_reference(measure: Callable[..., float], repeat_count: int) -> None:
    for model, round_count in (("cnn", 8), ("mlp", 20)):
        for codec in ("none", "twoway"):
            overrides = [*REFERENCE, f"model={model}", f"compression={codec}"]
            pairs = [
                [
                    measure(overrides, round_count, is_masked=is_masked)
                    for is_masked in (False, True)
                ]
                for _ in range(repeat_count)
            ]
            ratio = statistics.median(masked / plain for plain, masked in pairs)
            plain = statistics.median(plain for plain, _ in pairs)
            print(f"{model} {codec}: {plain:.3f} s plain, {ratio - 1:+.0%} masked", flush=True)


def compare_with_flower(_: LocalDeployment, repeat_count: int) -> None:
    """Each runs in this process, because a transport's time varies by more than the masks take."""
    from benchmarks.deployment import flower_secagg
    from workloads.models.resnet import resnet18
    from workloads.source import Description

    model = resnet18(Description(input_shape=noise.SHAPES["resnet18"], outputs=10, classes=None))
    shapes = [tuple(tensor.shape) for tensor in model.state_dict().values() if tensor.dim()]
    overrides = ["model=resnet18", "strategy=fedavg", "clients.total=10", "eval.every=1000"]
    overrides += ["local.steps=1", "local.batch_size=2", "local.lr=0.001"]
    for _ in range(repeat_count):
        plain, masked = (
            measure_simulated_round(overrides, 3, is_masked=is_masked)
            for is_masked in (False, True)
        )
        print(f"fedcams: {plain:.2f} s plain, {masked - plain:.2f} s more masked", flush=True)
        baseline = flower_secagg.measure_round(shapes, len(SITES), None)
        for share_count in (len(SITES), 3):
            overhead = flower_secagg.measure_round(shapes, len(SITES), share_count) - baseline
            print(
                f"SecAgg+, {share_count} shares: {overhead:.1f} s more, "
                f"{overhead / (masked - plain):.1f}x",
                flush=True,
            )


def measure_memory(deployment: LocalDeployment, repeat_count: int) -> None:
    for width in (2000, 4000, 8000):
        nodes = [deployment.start_node(s, noise.SITE_OVERRIDE) for s in deployment.sites]
        overrides = (*noise.build_overrides("mlp"), f"model.hidden=[{width},4000]")
        server = deployment.start_server(str(width), *overrides, "strategy=fedavg", "rounds=1000")
        deployment.wait_for_round(str(width), 3)
        peaks = [_read_peak_bytes(process) / 1e6 for process in (server, nodes[0])]
        size = deployment.read_metrics(str(width))[1]["bytes_up"] / len(nodes) / 1e6
        print(f"model {size:.0f} MB: server {peaks[0]:.0f} MB, node {peaks[1]:.0f} MB", flush=True)
        for process in (server, *nodes):
            process.kill()


def _read_peak_bytes(process: Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main() -> None:
    scenarios = {
        "simulated": (compare_simulated, SITES),
        "deployed": (compare_deployed, SITES),
        "flower": (compare_with_flower, SITES),
        "memory": (measure_memory, SITES[:3]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    run_scenario, sites = scenarios[args.scenario]
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalDeployment(Path(directory), sites) as deployment,
    ):
        run_scenario(deployment, args.repeats)


if __name__ == "__main__":
    main()
