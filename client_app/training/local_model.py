"""One client's local training: its inputs, its result, and the step on its model."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from client_app.training.torch_optimizer import TorchOptimizer
from compression.codec import derive_seed
from conf.schema import Local
from strategies.algorithm import Correction, State
from workloads.module import FlatModel, SingleExampleError
from workloads.source import Batch, Examples
from workloads.task import Task
from workloads.tensors import count_examples, map_tensors


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """Its tensors are on the device of the job's model, and may still be queued on a stream."""

    delta: Tensor
    buffers: list[Tensor]
    loss: Tensor
    """A float64 scalar: the mean over all examples of all epochs."""
    optimizer_state: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """Training doesn't modify its tensors."""

    model: Tensor
    buffers: Sequence[Tensor]
    correction: Correction
    examples: Examples
    indices: Tensor
    """On the CPU."""
    epochs: int
    batch_size: int
    lr: float
    seed: int
    steps: int | None = None
    """In place of `epochs`. They continue the epoch in which the previous round ended."""
    order_seed: int = 0
    """With `steps`, it orders the client's epochs, and is the same in every round."""
    accumulation_steps: int = 1
    round: int = 1
    optimizer_state: State = field(default_factory=dict)

    @property
    def _steps_per_epoch(self) -> int:
        return -(-len(self.indices) // (self.batch_size * self.accumulation_steps))

    @property
    def step_count(self) -> int:
        return self.steps or self.epochs * self._steps_per_epoch

    @property
    def first_step(self) -> int:
        """The index of this round's first step in the run."""
        return (self.round - 1) * self.step_count

    @property
    def example_count(self) -> int:
        """An example counts once for each step that it is in."""
        return sum(stop - start for _, start, stop in self._iterate_epoch_ranges())

    @property
    def reported_example_count(self) -> int:
        return len(self.indices)

    @property
    def dropout_seed(self) -> int:
        return self.seed + 1

    def iterate_batches(self) -> Iterator[Batch]:
        return (batch for batches in self.iterate_steps() for batch in batches)

    def iterate_steps(self) -> Iterator[list[Batch]]:
        """Yield each step's batches. The order and the augmentation depend on the seeds alone."""
        generator = order_generator = torch.Generator().manual_seed(self.seed)
        for epoch, start, stop in self._iterate_epoch_ranges():
            if self.steps is not None:
                seed = derive_seed(self.order_seed, "epoch", epoch)
                order_generator = torch.Generator().manual_seed(seed)
            order = torch.randperm(len(self.indices), generator=order_generator).numpy()
            indices = torch.from_numpy(self.indices.numpy()[order[start:stop]])
            batches = iter(self.examples.iterate_batches(indices, self.batch_size, generator))
            while step_batches := list(islice(batches, self.accumulation_steps)):
                yield step_batches

    def _iterate_epoch_ranges(self) -> Iterator[tuple[int, int, int]]:
        """Yield each epoch's index in the run, and the range of its order that this job has."""
        step_size, per_epoch = self.batch_size * self.accumulation_steps, self._steps_per_epoch
        first, end = self.first_step, self.first_step + self.step_count
        for epoch in range(first // per_epoch, -(-end // per_epoch)):
            start, stop = ((step - epoch * per_epoch) * step_size for step in (first, end))
            yield epoch, max(start, 0), min(stop, len(self.indices))

    def allocate_result(self) -> TrainingResult:
        return TrainingResult(
            delta=torch.empty_like(self.model),
            buffers=[torch.empty_like(buffer) for buffer in self.buffers],
            loss=self.model.new_empty((), dtype=torch.float64),
        )


_GRAPH_DEVICE_TYPES = ("cuda",)
_PLAIN_SGD: dict[str, Any] = {
    **dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0),
    **dict.fromkeys(("nesterov", "maximize", "is_first_step"), False),
}


class LocalModel:
    """It steps float32 weights, so 16-bit parameters lose no small update.

    Its tensors keep their addresses from job to job, as a CUDA graph needs. Many local models share
    one module, which uses a local model's tensors only inside `bind_module()`.
    """

    def __init__(self, model: FlatModel, task: Task, local: Local, *, channels_last: bool) -> None:
        self._model, self._task, self._local = model, task, local
        self._channels_last = channels_last
        self.weights = self._create_weights()
        self._parameters = [
            w.to(p.dtype) for w, p in zip(self.weights, model.parameters, strict=True)
        ]
        self._cast_indices = [i for i, p in enumerate(model.parameters) if p.dtype != torch.float32]
        self._buffers = [buffer.detach().clone() for buffer in model.get_live_buffers()]
        self._velocity = None
        if local.momentum and local.optimizer == "sgd":
            self._velocity = self._allocate_weights()
        self._optimizer: TorchOptimizer | None = None
        self._correction_storage: dict[str, list[Tensor]] = {}
        self._loss_sum = torch.zeros((), device=model.device)
        # A CUDA graph would freeze a Python number, and the rate changes from round to round.
        self._lr_tensor = torch.zeros((), device=model.device)
        self._batch_norms = [
            m for m in model.module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)
        ]
        self.unused_indices = set(range(len(self.weights)))
        """The parameters that have had no gradient in any step."""

    def _create_weights(self) -> list[Tensor]:
        return self._allocate_weights()

    def _load_weights(self, vector: Tensor) -> None:
        self._load_vector(self.weights, vector)

    def _write_delta(self, start: Tensor, delta: Tensor) -> None:
        torch._foreach_copy_(self._model.split_vector(delta), self.weights)
        delta.sub_(start)

    def _allocate_weights(self) -> list[Tensor]:
        def get_format(shape: tuple[int, ...]) -> torch.memory_format:
            is_last = self._channels_last and len(shape) == 4
            return torch.channels_last if is_last else torch.contiguous_format

        device = self._model.device
        return [
            torch.empty(shape, device=device, memory_format=get_format(shape))
            for shape in self._model.shapes
        ]

    def _load_vector(self, targets: list[Tensor], vector: Tensor) -> None:
        torch._foreach_copy_(targets, self._model.split_vector(vector.to(self._model.device)))

    def _load_correction(self, name: str, vector: Tensor | None) -> list[Tensor] | None:
        if vector is None:
            return None
        if name not in self._correction_storage:
            self._correction_storage[name] = self._allocate_weights()
        self._load_vector(self._correction_storage[name], vector)
        return self._correction_storage[name]

    def load_job(self, job: TrainingJob) -> None:
        correction = job.correction
        self._load_weights(job.model)
        self._cast_weights()
        for target, buffer in zip(self._buffers, job.buffers, strict=True):
            target.copy_(buffer)
        self._anchor = self._load_correction("anchor", correction.anchor)
        self._shift = self._load_correction("shift", correction.shift)
        if self._shift is not None:
            torch._foreach_mul_(self._shift, -job.lr)
        if self._velocity is not None:
            torch._foreach_zero_(self._velocity)
        if self._local.optimizer != "sgd":
            self._optimizer = TorchOptimizer(self._local, self.weights, job.optimizer_state)
        self._pull, self._lr = correction.pull, job.lr * correction.scale
        self._lr_tensor.fill_(self._lr)
        self._loss_sum.zero_()

    def apply_warmup(self, job: TrainingJob, step_index: int) -> None:
        """Set the rate of the job's step `step_index`. Call it outside a CUDA graph."""
        step_number, warmup_steps = job.first_step + step_index + 1, self._local.warmup_steps
        if step_number <= warmup_steps:
            self._lr = job.lr * job.correction.scale * (step_number / warmup_steps)
            self._lr_tensor.fill_(self._lr)

    @property
    def graph_key(self) -> Hashable:
        """The values of the loaded job that a CUDA graph of the step would freeze."""
        return self._pull, self._anchor is None, self._shift is None

    def get_module_tensors(self) -> list[Tensor]:
        """Return the module's tensors that `bind_module` redirects."""
        return [*self._model.parameters, *self._model.get_live_buffers()]

    @contextmanager
    def bind_module(self) -> Iterator[None]:
        tensors = self.get_module_tensors()
        originals = [tensor.data for tensor in tensors]
        for tensor, local in zip(tensors, self._parameters + self._buffers, strict=True):
            tensor.data = local
        self._model.module.train()
        try:
            yield
            self.copy_replaced_tensors()
        finally:
            for tensor, original in zip(self.get_module_tensors(), originals, strict=True):
                tensor.data = original

    def copy_replaced_tensors(self) -> None:
        """Take the values of tensors that the module replaced, as `self.n = self.n + 1` does."""
        pairs = zip(self.get_module_tensors(), self._parameters + self._buffers, strict=True)
        for tensor, local in pairs:
            if tensor.data_ptr() != local.data_ptr():
                tensor.data = local.copy_(tensor.detach())

    def run_step(self, *batches: Batch) -> None:
        """Call inside `bind_module()`."""
        is_single = len(batches) == 1
        gradients = self._run_batch(batches[0]) if is_single else self._average_gradients(batches)
        if not gradients:
            return
        if self.unused_indices:
            self.unused_indices = {i for i in self.unused_indices if gradients[i] is None}
        self._apply_gradients(gradients)

    def _run_batch(self, batch: Batch) -> Sequence[Tensor | None]:
        """Record the batch's loss and return its gradients."""
        try:
            loss, gradients = self._compute_gradients(batch)
        except SingleExampleError:
            if self._local.batch_size == 1:
                raise
            return ()  # An epoch's last batch is dropped, as with `drop_last=True`.
        self._loss_sum.add_(loss, alpha=count_examples(batch[1]))
        return gradients

    def _average_gradients(self, batches: Sequence[Batch]) -> Sequence[Tensor | None]:
        """Return the gradients of the joined batches: each counts by its labelled targets."""
        sums: dict[int, Tensor] = {}
        total = torch.zeros_like(self._loss_sum)
        for batch in batches:
            if gradients := self._run_batch(batch):
                count = torch.zeros_like(total).add_(self._task.compute_loss_weight(batch[1]))
                total += count
                for index, (gradient, weight) in enumerate(
                    zip(gradients, self.weights, strict=True)
                ):
                    if gradient is not None:
                        if index not in sums:
                            sums[index] = torch.zeros_like(weight)
                        sums[index].addcmul_(_to_dense_float(gradient, weight), count)
            del gradients  # Or they would stay in memory during the next batch.
        if not sums:
            return ()
        torch._foreach_div_(list(sums.values()), total.clamp(min=1))
        return [sums.get(index) for index in range(len(self.weights))]

    def _compute_gradients(self, batch: Batch) -> tuple[Tensor, Sequence[Tensor | None]]:
        inputs, targets = batch
        device_type, is_mixed = self._model.device.type, self._local.precision == "bfloat16"
        is_single = count_examples(targets) == 1
        norms = [norm for norm in self._batch_norms if is_single and norm.training]
        hooks = [norm.register_forward_pre_hook(_select_statistics) for norm in norms]
        try:
            with torch.autocast(device_type, torch.bfloat16, is_mixed, cache_enabled=False):
                outputs = self._task.forward(self._model.module, inputs)
            loss = self._task.loss(outputs, targets)
            loss.backward()  # `autograd.grad` would miss the layers in a reentrant checkpoint.
            return loss.detach(), [parameter.grad for parameter in self._model.parameters]
        finally:
            for norm, hook in zip(norms, hooks, strict=True):
                hook.remove()
                norm.train()
            for parameter in self._model.parameters:
                parameter.grad = None

    def _apply_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        """`Correction` has the rule. Gradients may share memory, so none is modified in place."""
        local = self._local
        # As in torch.optim.SGD, a parameter without a gradient has no decay and no momentum.
        # A proximal term is part of the objective, and gives every parameter a gradient.
        active = [i for i, g in enumerate(gradients) if g is not None or self._anchor is not None]
        y = [self.weights[i] for i in active]
        g: list[Tensor] | tuple[Tensor, ...] = [
            _to_dense_float(gradients[i], self.weights[i]) for i in active
        ]
        if local.clip_norm is not None:
            norm = torch.stack(torch._foreach_norm(g)).norm()
            g = torch._foreach_mul(g, (local.clip_norm / (norm + 1e-6)).clamp(max=1))
        if local.weight_decay and self._optimizer is None:
            decaying = [g[k] if gradients[i] is None else y[k] for k, i in enumerate(active)]
            g = torch._foreach_add(g, decaying, alpha=local.weight_decay)
        if self._anchor is not None:
            g = torch._foreach_add(g, torch._foreach_sub(y, self._anchor), alpha=self._pull)
        if self._velocity is not None:
            velocity = [self._velocity[i] for i in active]
            torch._foreach_mul_(velocity, local.momentum)
            torch._foreach_add_(velocity, g)
            g = velocity
        if self._optimizer is None:
            self._subtract_scaled(y, list(g))
        else:
            self._optimizer.apply_gradients(y, g, self._lr)
        self._apply_shift()
        self._cast_weights()

    def _apply_shift(self) -> None:
        if self._shift is not None:
            torch._foreach_add_(self.weights, self._shift)

    def _subtract_scaled(self, weights: list[Tensor], directions: list[Tensor]) -> None:
        """weights -= lr * directions"""
        if self._model.device.type not in _GRAPH_DEVICE_TYPES:
            torch._foreach_add_(weights, directions, alpha=-self._lr)
            return
        # The kernel behind SGD(fused=True) is the only one-pass update that takes a tensor `lr`.
        directions = [
            d if d.stride() == w.stride() else torch.empty_like(w).copy_(d)
            for w, d in zip(weights, directions, strict=True)
        ]
        torch._fused_sgd_(weights, directions, [], lr=self._lr_tensor, **_PLAIN_SGD)

    def _cast_weights(self) -> None:
        for index in self._cast_indices:
            self._parameters[index].copy_(self.weights[index])

    def write_result(self, job: TrainingJob, result: TrainingResult) -> None:
        self._write_delta(job.model, result.delta)
        for target, buffer in zip(result.buffers, self._buffers, strict=True):
            target.copy_(buffer)
        result.loss.copy_(self._loss_sum.to(result.loss.device)).div_(job.example_count)
        if self._optimizer is not None:
            result.optimizer_state.update(self._optimizer.get_state())
            self._optimizer = None


def clone_batch(batch: Batch) -> Batch:
    """CUDA's kernels depend on alignment, so each path gives a step newly allocated inputs."""
    return map_tensors(torch.clone, batch[0]), map_tensors(torch.clone, batch[1])


def _select_statistics(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Use the running statistics only for one value a channel, where PyTorch would raise.

    A step with running statistics in every layer can destroy a pretrained network.
    """
    norm.training = any(x.numel() > x.shape[1] for x in inputs[:1])


def _to_dense_float(gradient: Tensor | None, weight: Tensor) -> Tensor:
    if gradient is None:
        return torch.zeros_like(weight)
    is_plain = gradient.dtype is torch.float32 and not gradient.is_sparse
    return gradient if is_plain else gradient.to_dense().float()
