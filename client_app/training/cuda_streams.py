"""Local SGD on CUDA: several clients at once, each on its own stream, each step one graph launch.

A graph launches the same kernels as the eager step. So a result is the same, bit for bit, on any
stream, beside any other clients, and whichever of its steps were captured.
"""

import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from client_app.training.local_model import LocalModel, TrainingJob, TrainingResult, clone_batch
from workloads.source import Batch
from workloads.tensors import get_structure, list_tensors

_STEPS_PER_TURN = 8
_MAX_GRAPHS_PER_STREAM = 16
_TORCH_STREAM_COUNT = 32
_STREAM_OWNERS: WeakKeyDictionary[object, torch.cuda.Stream] = WeakKeyDictionary()


class StreamError(RuntimeError):
    """A step failed on a stream; `__cause__` is its exception."""


@dataclass(frozen=True, kw_only=True)
class StreamConfig:
    device: torch.device
    create_model: Callable[[], LocalModel]
    use_deterministic_kernels: Callable[[], AbstractContextManager[None]]


class StreamPool:
    def __init__(self, config: StreamConfig, max_stream_count: int) -> None:
        self._config = config
        self.max_stream_count = max_stream_count
        self.streams: list[_ClientStream] = []

    def train_clients(self, jobs: Iterator[TrainingJob]) -> Iterator[TrainingResult]:
        """Yield results in order. The caller's stream waits for each, and the host doesn't.

        After a `StreamError`, call `release_streams`.
        """
        idle, running = deque(self.streams), deque[_ClientStream]()
        while True:
            job = next(jobs, None) if len(running) < self.max_stream_count else None
            try:
                if job is not None:
                    if not idle:
                        self.streams.append(_ClientStream(self._config))
                    running.append(idle.popleft() if idle else self.streams[-1])
                    running[-1].start_job(job)
                for stream in running:
                    stream.launch_steps()
            except RuntimeError as error:
                raise StreamError from error
            if not running:
                return
            # The caller may block on a result, so the other streams get their work first.
            all_launched = job is None and all(stream.is_launched for stream in running)
            if all_launched or running[0].is_finished():
                idle.append(running.popleft())
                yield idle[-1].take_result()

    def release_streams(self) -> None:
        for stream in self.streams:
            stream.close()
        self.streams.clear()


def _list_batch_tensors(batch: Batch) -> list[Tensor]:
    return [*list_tensors(batch[0]), *list_tensors(batch[1])]


def _find_unused_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same few streams in rotation.

    Graphs of one stream share a cuBLAS workspace, which is freed with the first of them. So a
    stream must not be reused while an earlier run's graphs on it are alive.
    """
    used_streams = list(_STREAM_OWNERS.values())
    for _ in range(_TORCH_STREAM_COUNT):
        if (stream := torch.cuda.Stream(device)) not in used_streams:
            return stream
    raise RuntimeError(f"all {_TORCH_STREAM_COUNT} CUDA streams are in use")


class _ClientStream:
    def __init__(self, config: StreamConfig) -> None:
        self._config = config
        self._stream = _STREAM_OWNERS[self] = _find_unused_stream(config.device)
        self._generator = torch.Generator(config.device)
        self._memory_pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._stream):
            self._model = config.create_model()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._warm_keys: set[Hashable] = set()
        self._active: tuple[TrainingJob, TrainingResult] | None = None
        self._steps: Iterator[None] = iter(())
        self.is_launched = True

    def start_job(self, job: TrainingJob) -> None:
        # The job's tensors and the result belong to the caller's stream. Both stay referenced
        # until that stream has waited for this one, so the allocator can't reuse them too early.
        self._active = job, job.allocate_result()
        self._stream.wait_stream(torch.cuda.current_stream(self._config.device))
        self._steps, self.is_launched = self._iterate_steps(*self._active), False

    def launch_steps(self) -> None:
        if not self.is_launched:
            with torch.cuda.stream(self._stream):
                deque(islice(self._steps, _STEPS_PER_TURN), maxlen=0)

    def is_finished(self) -> bool:
        return self.is_launched and self._stream.query()

    def take_result(self) -> TrainingResult:
        assert self._active is not None
        torch.cuda.current_stream(self._config.device).wait_stream(self._stream)
        (_, result), self._active = self._active, None
        return result

    def close(self) -> None:
        self._stream.synchronize()
        self._steps, self._active = iter(()), None
        self._graphs.clear()

    def _iterate_steps(self, job: TrainingJob, result: TrainingResult) -> Iterator[None]:
        self._generator.manual_seed(job.dropout_seed)
        self._model.load_job(job)
        for step_index, (batch,) in enumerate(job.iterate_steps()):
            self._model.apply_warmup(job, step_index)
            self._run_step(batch)
            yield
        self._model.write_result(job, result)
        self.is_launched = True

    def _run_step(self, batch: Batch) -> None:
        """A batch of a new shape runs eagerly, which also loads its kernels for the capture."""
        tensors = _list_batch_tensors(batch)
        layouts = ((t.shape, t.stride(), t.dtype) for t in tensors)
        key = (self._model.graph_key, get_structure(batch), *layouts)
        if key not in self._graphs and len(self._graphs) < _MAX_GRAPHS_PER_STREAM:
            if key in self._warm_keys:
                static_batch = clone_batch(batch)
                self._graphs[key] = (
                    self._capture_step(static_batch),
                    _list_batch_tensors(static_batch),
                )
            self._warm_keys.add(key)
        if key in self._graphs:
            graph, inputs = self._graphs[key]
            for static_input, tensor in zip(inputs, tensors, strict=True):
                static_input.copy_(tensor)
            graph.replay()
        else:
            with self._bind_state():
                self._model.run_step(clone_batch(batch))

    @contextmanager
    def _bind_state(self) -> Iterator[None]:
        """Concurrent graphs can't share one generator state, so each stream binds its own."""
        default_generator = torch.cuda.default_generators[self._stream.device.index]
        default_state = default_generator.graphsafe_get_state()
        default_generator.graphsafe_set_state(self._generator)
        try:
            with (
                self._model.bind_module(),
                self._config.use_deterministic_kernels(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield
        finally:
            default_generator.graphsafe_set_state(default_state)

    def _capture_step(self, batch: Batch) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # Freeing an earlier run's graph would invalidate the capture.
        try:
            with self._bind_state():
                # The server may be evaluating on this GPU, from another thread.
                graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
                try:
                    self._model.run_step(batch)
                    self._model.copy_replaced_tensors()
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            # After a failed capture, PyTorch still directs allocations to the graph's pool.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._memory_pool)
            # If the step failed, `capture_end` fails too, and hides the cause.
            raise (
                error.__context__ if isinstance(error.__context__, RuntimeError) else error
            ) from None
        finally:
            if was_collecting:
                gc.enable()
        return graph
