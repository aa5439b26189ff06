"""Local training by the fastest path that a model and a device allow. It needs only PyTorch."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property

import torch

from client_app.training.chain_model import ChainModel
from client_app.training.cuda_streams import StreamError, StreamPool
from client_app.training.cuda_tuning import summarize_error, tune_for_cuda
from client_app.training.local_model import LocalModel, TrainingJob, TrainingResult, clone_batch
from client_app.training.winograd import WinogradModel, find_winograd_layers
from conf.schema import Local
from workloads.chain import get_layer_chain
from workloads.device import is_out_of_memory
from workloads.module import FlatModel, seed_generators
from workloads.optimizer import enable_gradient_checkpointing
from workloads.task import Task

log = logging.getLogger("fedcams")

_MAX_LOGGED_NAME_COUNT = 10


def run_job(local_model: LocalModel, job: TrainingJob, device: torch.device) -> TrainingResult:
    seed_generators(job.dropout_seed, device)
    local_model.load_job(job)
    with local_model.bind_module():
        for step_index, batches in enumerate(job.iterate_steps()):
            local_model.apply_warmup(job, step_index)
            local_model.run_step(*(map(clone_batch, batches) if device.type == "cuda" else batches))
    result = job.allocate_result()
    local_model.write_result(job, result)
    return result


class EagerTrainer:
    """With `fast_model=None` this is the plain path, which takes any model."""

    def __init__(self, model: FlatModel, task: Task, local: Local) -> None:
        self._model, self._task, self._local = model, task, local
        self.fast_model: LocalModel | None = None
        self.unused_indices: set[int] = set()
        """Of the local model that ran last."""
        self._determinism_mode = "error"
        self._log_once: Callable[..., None] = cache(log.info)

    @cached_property
    def plain_model(self) -> LocalModel:
        return LocalModel(self._model, self._task, self._local, channels_last=False)

    def train_client(self, job: TrainingJob) -> TrainingResult:
        # `.view` rejects channels-last images. Each job finds that out for itself, because the
        # paths round differently, and a result must not depend on its worker's earlier jobs.
        if self.fast_model is not None:
            try:
                return self.run_deterministically(self.fast_model, job)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                reason = summarize_error(error)
            result = self.run_deterministically(self.plain_model, job)
            self._log_once("A client trains in PyTorch's default memory format: %s", reason)
            return result
        return self.run_deterministically(self.plain_model, job)

    def run_deterministically(self, local_model: LocalModel, job: TrainingJob) -> TrainingResult:
        try:
            with self.use_deterministic_kernels():
                result = run_job(local_model, job, self._model.device)
        except RuntimeError as error:
            if self._determinism_mode == "warn" or "deterministic" not in str(error):
                raise
            log.warning(
                "On a GPU, this model's runs differ in rounding: %s", summarize_error(error)
            )
            self._determinism_mode = "warn"
            return self.run_deterministically(local_model, job)
        self.unused_indices = local_model.unused_indices
        return result

    @contextmanager
    def use_deterministic_kernels(self) -> Iterator[None]:
        """Attention's backward pass is deterministic only in the mode that raises errors."""
        if self._model.device.type != "cuda":
            yield
            return
        previous_mode = torch.get_deterministic_debug_mode()
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.set_deterministic_debug_mode(self._determinism_mode)
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(previous_mode)


class Trainer:
    def __init__(
        self, model: FlatModel, task: Task, local: Local, probe: TrainingJob | None = None
    ) -> None:
        """Without a `probe` it takes the plain path, which all others are checked against.

        On a GPU, the tuned path must first give the plain path's result on the `probe`.
        """
        self._model = model
        self._eager = EagerTrainer(model, task, local)
        self.stream_pool: StreamPool | None = None
        self._has_logged_unused = False
        if local.gradient_checkpointing:
            enable_gradient_checkpointing(model.module)
        if model.device.type == "cuda":
            # Benchmark mode would choose kernels, and so their rounding, by timing.
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
            if probe is not None and local.cuda_graphs:
                self.stream_pool = tune_for_cuda(model, task, local, self._eager, probe)
        elif model.device.type == "cpu" and probe is not None and local.optimizer == "sgd":
            if local.precision == "float32" and (layers := get_layer_chain(model.module, task)):
                self._eager.fast_model = ChainModel(model, task, local, layers)
            elif local.precision == "float32" and (filters := find_winograd_layers(model.module)):
                self._eager.fast_model = WinogradModel(model, task, local, filters)
            elif any(len(shape) == 4 for shape in model.shapes):
                self._eager.fast_model = LocalModel(model, task, local, channels_last=True)

    def train_clients(self, jobs: Iterable[TrainingJob]) -> Iterator[TrainingResult]:
        """Yield one result for each job, in order. None depends on the other jobs."""
        for result in self._iterate_results(iter(jobs)):
            if not self._has_logged_unused:
                self._log_unused_parameters()
            yield result

    def _iterate_results(self, jobs: Iterator[TrainingJob]) -> Iterator[TrainingResult]:
        unfinished: deque[TrainingJob] = deque()

        def track_job(job: TrainingJob) -> TrainingJob:
            unfinished.append(job)
            return job

        while (pool := self.stream_pool) is not None:
            try:
                for result in pool.train_clients(map(track_job, jobs)):
                    unfinished.popleft()
                    yield result
                return
            except StreamError as error:
                self._reduce_streams(pool, error.__cause__ or error)
            except BaseException:
                pool.release_streams()  # They may still be writing to results that nobody holds.
                raise
            torch.cuda.empty_cache()
            while unfinished:
                yield self._eager.train_client(unfinished.popleft())
        yield from map(self._eager.train_client, jobs)

    def _reduce_streams(self, pool: StreamPool, error: BaseException) -> None:
        """The eager trainer then repeats the unfinished jobs, and raises a model's own error."""
        stream_count = len(pool.streams)
        pool.release_streams()
        if is_out_of_memory(error) and stream_count > 1:
            pool.max_stream_count = stream_count // 2
            log.info("The GPU ran out of memory: %d clients now train at once", stream_count // 2)
        else:
            self.stream_pool = None
            log.info(
                "Clients now train one at a time, without CUDA graphs: %s", summarize_error(error)
            )

    def _log_unused_parameters(self) -> None:
        self._has_logged_unused = True
        names = [self._model.parameter_names[i] for i in sorted(self._eager.unused_indices)]
        if names:
            omitted_count = len(names) - _MAX_LOGGED_NAME_COUNT
            log.warning(
                "These trainable parameters got no gradient in the first client's training: %s%s",
                ", ".join(names[:_MAX_LOGGED_NAME_COUNT]),
                f", and {omitted_count} more" if omitted_count > 0 else "",
            )
