"""Prints the `--federation-config` of `make run`. The argument is the run's overrides."""

import ctypes
import os
import shlex
import sys
from pathlib import Path

MAX_CPU_NODE_COUNT = 10


def has_nvidia_driver() -> bool:
    """Without one, `make run` saves the import of PyTorch here."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def get_gpu_options(overrides: list[str]) -> dict[str, float]:
    """Return the options that place workers as `fedcams run` does. Flower reserves no GPU."""
    from conf.compose import compose
    from fedcams.engine import choose_gpu_placement
    from server_app.simulation import trains_in_process
    from workloads.device import choose_device

    settings = compose(overrides, base=Path(os.environ.get("FEDCAMS_HOME") or Path.cwd()))
    device = choose_device(settings.device)
    if device.type != "cuda" or trains_in_process(settings):
        return {}
    if device.index is not None:  # A reservation would renumber the GPUs in each worker.
        return {"num-supernodes": settings.workers, "init-args-num-cpus": settings.workers}
    placement = choose_gpu_placement(settings)
    return {
        "num-supernodes": placement.worker_count,
        "init-args-num-cpus": placement.worker_count,
        "init-args-num-gpus": placement.gpu_count,
        "client-resources-num-gpus": placement.gpus,
    }


def format_federation_config(overrides: str) -> str:
    node_count = min(MAX_CPU_NODE_COUNT, os.cpu_count() or 1)
    options = {"num-supernodes": node_count, "client-resources-num-cpus": 1}
    if has_nvidia_driver():
        options |= get_gpu_options(shlex.split(overrides))
    return " ".join(f"{name}={value}" for name, value in options.items())


if __name__ == "__main__":
    try:
        print(format_federation_config(sys.argv[1]))
    except ValueError as error:
        sys.exit(f"error: {error}")
