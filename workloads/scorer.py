"""Evaluation of each round's model on the server's test set."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from workloads.chain import get_layer_chain
from workloads.module import InferenceChain, get_generator_states, use_seeded_generators
from workloads.module_state import is_module_unchanged_by
from workloads.source import Batch, Examples
from workloads.task import MapBatches, Score
from workloads.tensors import TensorExamples, list_tensors
from workloads.workload import Workload

_MAX_CACHED_BYTES = 256 << 20
_MAX_PENDING_BYTES = 32 << 20
_LARGE_FILTER_WEIGHT_COUNT = 1 << 19


class Scorer:
    """Runs in a background thread, possibly while this process trains a client."""

    def __init__(
        self, workload: Workload, thread_count: int = 1, batch_size: int | None = None
    ) -> None:
        """On the CPU, `thread_count` threads evaluate batches. The score doesn't depend on it."""
        assert workload.data.test is not None
        self._workload, self._batch_size = workload, batch_size
        self._map_batches: MapBatches = map
        self._pool: ThreadPoolExecutor | None = None
        torch.backends.cudnn.deterministic = True
        module = workload.model.module
        layers = get_layer_chain(module, workload.task)
        self._fast_module: nn.Module | None = module if layers is None else InferenceChain(layers)
        if layers is None:
            self._set_memory_format(torch.channels_last)
        # Without convolutions, activations are small, and the cost is in the number of calls.
        is_dense = layers is not None and not any(isinstance(part, nn.Conv2d) for part in layers)
        # In a large convolutional model they are hundreds of MB, in each thread.
        filter_weight_count = sum(p.numel() for p in module.parameters() if p.dim() == 4)
        is_large = (
            workload.device.type == "cpu" and filter_weight_count > _LARGE_FILTER_WEIGHT_COUNT
        )
        scale = 1 if batch_size else 10 if is_dense else 0.2 if is_large else 1
        self._test = _CachedExamples(workload.data.test, scale, copy_inputs=layers is None)
        self._probe_model(thread_count if workload.device.type == "cpu" else 1)

    def __call__(
        self, vector: Tensor, buffers: Sequence[Tensor], *, detailed: bool = False
    ) -> Score:
        test, device = self._test, self._workload.device
        self._workload.model.set_weights(vector, buffers)
        shares_generators = self._uses_generators or not test.is_in_memory
        with use_seeded_generators(device) if shares_generators else nullcontext():
            return self._evaluate(test, torch.arange(len(test)), detailed)

    def score_subset(
        self, examples: Examples, indices: np.ndarray, *, detailed: bool = False
    ) -> Score:
        """Evaluate the model of the last call on other examples."""
        is_pure = isinstance(examples, TensorExamples) and not self._uses_generators
        with nullcontext() if is_pure else use_seeded_generators(self._workload.device):
            return self._evaluate(examples, torch.from_numpy(indices), detailed)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()

    def _probe_model(self, thread_count: int) -> None:
        """Threads can share a model that neither draws random numbers nor modifies itself."""
        test, device = self._test.source, self._workload.device

        def evaluate_sample() -> None:
            try:
                self._evaluate(test, torch.arange(min(2, len(test))))
            except Exception:  # A metric may need every class. Any other error occurs again.
                self._evaluate(test, torch.arange(len(test)))

        with use_seeded_generators(device):
            before = get_generator_states(device)
            is_stateless = is_module_unchanged_by(
                evaluate_sample, self._workload.model.module.eval()
            )
            self._uses_generators = get_generator_states(device) != before
        if is_stateless and not self._uses_generators and thread_count > 1:
            # `get_num_threads` initializes a new thread with the process's intra-op thread count.
            pool = self._pool = ThreadPoolExecutor(thread_count, "scorer", torch.get_num_threads)
            self._map_batches = partial(_map_in_parallel, pool)

    def _evaluate(self, examples: Examples, indices: Tensor, detailed: bool = False) -> Score:
        workload = self._workload
        arguments = examples, indices, workload.device, self._map_batches
        evaluate = partial(
            workload.task.evaluate_model, batch_size=self._batch_size, detailed=detailed
        )
        if self._fast_module is not None:
            with suppress(RuntimeError):  # `.view` refuses channels-last images.
                return evaluate(self._fast_module, *arguments)
            self._fast_module = None
            self._set_memory_format(torch.contiguous_format)
        return evaluate(workload.model.module, *arguments)

    def _set_memory_format(self, memory_format: torch.memory_format) -> None:
        for parameter in self._workload.model.module.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.clone(memory_format=memory_format)


def _map_in_parallel(
    pool: ThreadPoolExecutor, predict: Callable[[Batch], Batch], batches: Iterator[Batch]
) -> Iterator[Batch]:
    """`map`, with a limit on the inputs in progress, because activations grow with them."""
    pending: deque[Future[Batch]] = deque()
    try:
        for batch in batches:
            size = sum(tensor.numel() * tensor.itemsize for tensor in list_tensors(batch[0]))
            while pending and (len(pending) + 1) * size > _MAX_PENDING_BYTES:
                yield pending.popleft().result()
            pending.append(pool.submit(predict, batch))
        while pending:
            yield pending.popleft().result()
    finally:
        wait(pending)  # After a failure, the model's memory format may change.


class _CachedExamples:
    """Examples that are always requested in the same batches, which are cached if small."""

    def __init__(self, examples: Examples, scale: float, *, copy_inputs: bool) -> None:
        """`scale` multiplies the batch size. `copy_inputs` is for models that modify inputs."""
        self.source, self._scale, self._copy_inputs = examples, scale, copy_inputs
        self._cached_batches: list[Batch] | None = None
        self._batch_size = 0

    def __len__(self) -> int:
        return len(self.source)

    @property
    def is_in_memory(self) -> bool:
        """If not, a user's code may run for each example."""
        return self._cached_batches is not None or isinstance(self.source, TensorExamples)

    @property
    def labels(self) -> np.ndarray | None:
        return self.source.labels

    def iterate_batches(
        self, indices: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        batch_size = max(1, round(batch_size * self._scale))
        if batch_size != self._batch_size:
            self._cached_batches = self._collect_batches(
                self.source.iterate_batches(indices, batch_size)
            )
            self._batch_size = batch_size
        if self._cached_batches is None:
            return self.source.iterate_batches(indices, batch_size)
        return (
            (x.clone() if self._copy_inputs else x, targets) for x, targets in self._cached_batches
        )

    @staticmethod
    def _collect_batches(batches: Iterator[Batch]) -> list[Batch] | None:
        cached, size = [], 0
        for inputs, targets in batches:
            if not isinstance(inputs, Tensor) or (size := size + inputs.nbytes) > _MAX_CACHED_BYTES:
                return None
            cached.append((inputs, targets))
        return cached


def synchronize_stream(device: torch.device) -> None:
    """Call before another thread reads tensors that this thread's stream has computed."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
