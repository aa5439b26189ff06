"""Chooses a GPU's memory format and stream count, by comparing a few steps with the plain path.

The two formats round differently, so that choice depends only on the model and the probe, which
are the same after a resume. Graphs and the number of streams never change a result.
"""

import dataclasses
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from client_app.training.capture_check import find_capture_obstacle
from client_app.training.cuda_streams import StreamConfig, StreamError, StreamPool
from client_app.training.local_model import LocalModel, TrainingJob, TrainingResult
from conf.schema import Local
from workloads.module import FlatModel
from workloads.task import Task

if TYPE_CHECKING:
    from client_app.training.trainer import EagerTrainer

log = logging.getLogger("fedcams")

PROBE_STEP_COUNT = 4
MAX_STREAM_COUNT = 16
# Rounding flips a few ReLUs, which changes a deep model's gradient far more than rounding itself.
_RELATIVE_TOLERANCE = 0.02
_NO_GRAPHS_MESSAGE = "Clients train one at a time, without CUDA graphs: %s"


class _CheckFailedError(RuntimeError):
    pass


def summarize_error(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200]


def tune_for_cuda(
    model: FlatModel, task: Task, local: Local, eager: "EagerTrainer", probe: TrainingJob
) -> StreamPool | None:
    """Set `eager.fast_model`, and return a pool if the model trains correctly in CUDA graphs."""
    if local.optimizer != "sgd" or local.accumulation_steps > 1:
        # An optimiser counts steps on the CPU, and its state would move from job to job.
        key = "optimizer" if local.optimizer != "sgd" else "accumulation_steps"
        log.info(_NO_GRAPHS_MESSAGE, f"local.{key}={getattr(local, key)}")
        return None
    gc.collect()  # An earlier run's graphs hold memory and streams.
    one_step = dataclasses.replace(probe, indices=probe.indices[: probe.batch_size])
    channels_last = _prefers_channels_last(model.module, local)
    if channels_last:
        try:
            _check_channels_last(model, task, local, eager, one_step)
        except RuntimeError as error:
            channels_last = False
            log.info(
                "The model trains in PyTorch's default memory format: %s", summarize_error(error)
            )
    create_model = partial(LocalModel, model, task, local, channels_last=channels_last)
    eager.fast_model = create_model() if channels_last else None
    eager_model = eager.fast_model or eager.plain_model
    config = StreamConfig(
        device=model.device,
        create_model=create_model,
        use_deterministic_kernels=eager.use_deterministic_kernels,
    )
    pool = StreamPool(config, 0)
    try:
        baseline_bytes = torch.cuda.memory_allocated(model.device)
        torch.cuda.reset_peak_memory_stats(model.device)
        expected = eager.run_deterministically(eager_model, probe)
        step_bytes = torch.cuda.max_memory_allocated(model.device) - baseline_bytes
        _check_capturable(model, eager_model, probe)
        pool.max_stream_count = _count_streams(model.device, step_bytes, probe.model.nbytes)
        for actual in pool.train_clients(iter([probe, probe])):
            _require_close(actual, expected, "a replayed step")
    except RuntimeError as error:
        pool.release_streams()
        cause = error.__cause__ if isinstance(error, StreamError) else error
        log.info(_NO_GRAPHS_MESSAGE, summarize_error(cause or error))
        return None
    log.info(
        "Up to %d clients train at once, in CUDA graphs%s",
        pool.max_stream_count,
        "" if pool.max_stream_count == MAX_STREAM_COUNT else "; the GPU's memory allows no more",
    )
    return pool


def _prefers_channels_last(module: nn.Module, local: Local) -> bool:
    convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    is_depthwise = any(layer.groups == layer.in_channels > 1 for layer in convolutions)
    return bool(convolutions) and not (is_depthwise and local.precision == "float32")


def _check_channels_last(
    model: FlatModel, task: Task, local: Local, eager: "EagerTrainer", job: TrainingJob
) -> None:
    """Compares in full float32, because TF32 or bfloat16 noise would hide a real difference."""
    local = dataclasses.replace(local, precision="float32")
    with _disable_tf32():
        expected, actual = (
            eager.run_deterministically(LocalModel(model, task, local, channels_last=last), job)
            for last in (False, True)
        )
    _require_close(actual, expected, "a channels-last step")


@contextmanager
def _disable_tf32() -> Iterator[None]:
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = previous


def _check_capturable(model: FlatModel, local_model: LocalModel, job: TrainingJob) -> None:
    batch = next(job.iterate_batches())
    local_model.load_job(job)
    with local_model.bind_module(), torch.autograd.set_multithreading_enabled(False):
        run_step = partial(local_model.run_step, batch)
        tensors = local_model.get_module_tensors()
        obstacle = find_capture_obstacle(run_step, model.module, tensors, model.device)
    if obstacle is not None:
        raise _CheckFailedError(obstacle)


def _count_streams(device: torch.device, step_bytes: int, model_bytes: int) -> int:
    """A stream holds a step's memory twice, eager and captured. Half of the GPU stays free."""
    torch.cuda.empty_cache()
    stream_bytes, free_bytes = 2 * step_bytes + 4 * model_bytes, torch.cuda.mem_get_info(device)[0]
    if stream_bytes > free_bytes:
        raise _CheckFailedError(
            f"a graph needs about {stream_bytes >> 20:,} MiB, and {free_bytes >> 20:,} are free"
        )
    return min(MAX_STREAM_COUNT, max(1, free_bytes // (2 * stream_bytes)))


def _require_close(actual: TrainingResult, expected: TrainingResult, name: str) -> None:
    for part, actual_tensors, expected_tensors in (
        ("update", [actual.delta], [expected.delta]),
        ("loss", [actual.loss], [expected.loss]),
        ("buffers", actual.buffers, expected.buffers),
    ):
        if not actual_tensors:
            continue
        # Masks hold infinities, and a rate that diverges gives NaN on both paths.
        new, old = (
            torch.cat([t.reshape(-1).real.float().nan_to_num(0, 0, 0) for t in tensors])
            for tensors in (actual_tensors, expected_tensors)
        )
        difference, norm = float((new - old).norm()), float(old.norm())
        if difference > _RELATIVE_TOLERANCE * norm:
            raise _CheckFailedError(
                f"the {part} of {name} differs from the plain path's by {difference:.2g}, "
                f"at a norm of {norm:.2g}"
            )
