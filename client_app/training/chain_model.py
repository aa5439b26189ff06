"""Backpropagation written out for a plain chain of layers, without autograd's bookkeeping."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from client_app.training.local_model import LocalModel
from conf.schema import Local
from workloads.module import FlatModel, add_product, apply_linear
from workloads.source import Batch
from workloads.task import Task
from workloads.tensors import count_examples

log = logging.getLogger("fedcams")

aten = torch.ops.aten
_MEAN_NLL = (None, 1, -100)  # No class weights, the mean, and the target that is ignored.
_ONE = torch.ones(())
_MIN_SPARSE_PIXEL_COUNT = 20 * 20
_MAX_SPARSE_THREAD_COUNT = 2
_MAX_SPARSE_FILTER_SIZE = 1024  # The weights of one output channel, which the kernels unroll.

Gradient = Tensor | tuple[Tensor, Tensor]
"""A pair stands for its matrix product."""
Backward = Callable[[Tensor], Sequence[Any]]
"""From the gradient of a layer's output to those of its input, and of its weight and bias."""
Forward = Callable[[Tensor], tuple[Tensor, Backward]]


class ChainModel(LocalModel):
    def __init__(self, model: FlatModel, task: Task, local: Local, layers: list[nn.Module]) -> None:
        super().__init__(model, task, local, channels_last=True)
        weights = iter(self.weights)
        self._layers: list[Forward] = []
        self._first_trained_index = 0
        remaining, has_trained_layer = deque(layers), False
        allows_sparse = _repays_sparse_kernels(task)
        while remaining:
            layer = remaining.popleft()
            if isinstance(layer, nn.Linear | nn.Conv2d):
                rule: Callable[..., tuple[Tensor, Backward]] = _forward_linear
                if isinstance(layer, nn.Conv2d):
                    fused = _fuse_with_pool(layer, remaining) if allows_sparse else None
                    rule = fused or partial(_forward_convolution, layer)
                if not has_trained_layer:
                    self._first_trained_index = len(self._layers)
                self._layers.append(partial(rule, next(weights), next(weights), has_trained_layer))
                has_trained_layer = True
            elif isinstance(layer, nn.MaxPool2d):
                self._layers.append(partial(_forward_pool, layer))
            else:
                self._layers.append(
                    _forward_relu if type(layer) is nn.ReLU else partial(_forward_flatten, layer)
                )

    def _create_weights(self) -> list[Tensor]:
        """Without filters, which are channels-last, they are views of one vector."""
        self._vector: Tensor | None = None
        if any(len(shape) == 4 for shape in self._model.shapes):
            return super()._create_weights()
        self._vector = self._model.copy_weights()
        return self._model.split_vector(self._vector)

    def _load_weights(self, vector: Tensor) -> None:
        if self._vector is None:
            return super()._load_weights(vector)
        self._vector.copy_(vector)

    def _write_delta(self, start: Tensor, delta: Tensor) -> None:
        if self._vector is None:
            return super()._write_delta(start, delta)
        torch.sub(self._vector, start, out=delta)

    @contextmanager
    def bind_module(self) -> Iterator[None]:
        """The written-out steps don't use the module."""
        yield

    def run_step(self, *batches: Batch) -> None:
        """Plain SGD adds each linear layer's product to its weights, and stores no gradient."""
        (x, targets), *other_batches = batches
        if other_batches or not (self._is_plain_sgd and _is_float32(x)):
            return super().run_step(*batches)
        loss, gradients = self._backpropagate(x, targets)
        self._loss_sum.add_(loss, alpha=count_examples(targets))
        for weight, gradient in zip(self.weights, gradients, strict=True):
            if isinstance(gradient, Tensor):
                weight.add_(gradient, alpha=-self._lr)
            else:
                add_product(weight, *gradient, scale=-self._lr)
        self._apply_shift()

    @property
    def _is_plain_sgd(self) -> bool:
        local = self._local
        has_more_terms = local.momentum or local.weight_decay or self._anchor is not None
        return not has_more_terms and local.clip_norm is None

    def _compute_gradients(self, batch: Batch) -> tuple[Tensor, Sequence[Tensor | None]]:
        if not _is_float32(batch[0]):
            with super().bind_module():
                return super()._compute_gradients(batch)
        loss, gradients = self._backpropagate(*batch)
        return loss, [g if isinstance(g, Tensor) else apply_linear(g[0], g[1].T) for g in gradients]

    def _backpropagate(self, x: Tensor, targets: Tensor) -> tuple[Tensor, list[Gradient]]:
        tape = []
        for layer in self._layers:
            x, backward = layer(x)
            tape.append(backward)
        loss, g = self._compute_loss_gradient(x, targets)
        gradients: list[Gradient] = []
        for backward in reversed(tape[self._first_trained_index :]):
            g, *parameter_gradients = backward(g)
            gradients[:0] = parameter_gradients
        self.unused_indices = set()
        return loss, gradients

    def _compute_loss_gradient(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        task = self._task
        is_cross_entropy = type(task) is Task and task.description.classes is not None
        if is_cross_entropy and outputs.shape == (targets.numel(), task.description.outputs):
            log_p = outputs.log_softmax(1)
            loss, count = aten.nll_loss_forward.default(log_p, targets, *_MEAN_NLL)
            g = aten.nll_loss_backward.default(_ONE, log_p, targets, *_MEAN_NLL, count)
            return loss, torch._log_softmax_backward_data(g, log_p, 1, torch.float32)
        leaf = outputs.detach().requires_grad_()
        loss = task.loss(leaf, targets)
        return loss.detach(), torch.autograd.grad(loss, leaf)[0]


def _is_float32(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.float32


def _repays_sparse_kernels(task: Task) -> bool:
    """They load in a second and use one thread. They round differently, so `rounds` has no say."""
    is_large = math.prod(task.description.input_shape[-2:]) >= _MIN_SPARSE_PIXEL_COUNT
    return is_large and torch.get_num_threads() <= _MAX_SPARSE_THREAD_COUNT


def _fuse_with_pool(
    layer: nn.Conv2d, following: deque[nn.Module]
) -> Callable[..., tuple[Tensor, Backward]] | None:
    """Return one rule for `layer` and its max pooling, and remove that from `following`.

    A ReLU between them gives the same values and gradients after the pooling.
    """
    pool = next((other for other in following if type(other) is not nn.ReLU), None)
    if not isinstance(pool, nn.MaxPool2d):
        return None
    window, *other_sizes = np.append(pool.kernel_size, pool.stride).tolist()
    is_tiled = window > 1 and set(other_sizes) == {window} and not np.any(pool.padding)
    is_plain = {*layer.stride, *layer.dilation, layer.groups} == {1}
    if not (is_tiled and is_plain and layer.weight[0].numel() <= _MAX_SPARSE_FILTER_SIZE):
        return None
    try:
        from client_app.training.pooled_convolution import forward_pooled_convolution
    except ImportError as error:  # Numba refuses a NumPy that is newer than itself.
        log.info("Convolutions train with dense gradients: %s", error)
        return None
    following.remove(pool)
    return partial(forward_pooled_convolution, layer, window)


def _forward_linear(
    weight: Tensor, bias: Tensor, needs_input_gradient: bool, x: Tensor
) -> tuple[Tensor, Backward]:
    def backward(g: Tensor) -> Sequence[Gradient]:
        rows, inputs = (g, x) if g.dim() == 2 else (g.flatten(0, -2), x.flatten(0, -2))
        input_gradient = apply_linear(g, weight.T) if needs_input_gradient else g
        return input_gradient, (rows.T, inputs), rows.sum(0)

    return apply_linear(x, weight, bias), backward


def _forward_convolution(
    layer: nn.Conv2d, weight: Tensor, bias: Tensor, needs_input_gradient: bool, x: Tensor
) -> tuple[Tensor, Backward]:
    geometry = (layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups)

    def backward(g: Tensor) -> Sequence[Tensor]:
        gradients: Sequence[Tensor] = aten.convolution_backward.default(
            g, x, weight, bias.shape, *geometry, (needs_input_gradient, True, True)
        )
        return gradients

    return aten.convolution.default(x, weight, bias, *geometry), backward


def _forward_pool(layer: nn.MaxPool2d, x: Tensor) -> tuple[Tensor, Backward]:
    window = (layer.kernel_size, layer.stride, layer.padding, 1, False)
    y, indices = aten.max_pool2d_with_indices.default(x, *window)
    return y, lambda g: [aten.max_pool2d_with_indices_backward.default(g, x, *window, indices)]


def _forward_relu(x: Tensor) -> tuple[Tensor, Backward]:
    return x.relu(), lambda g: [aten.threshold_backward.default(g, x, 0)]


def _forward_flatten(layer: nn.Module, x: Tensor) -> tuple[Tensor, Backward]:
    # In the layout of `x`, because the layers before this one are slow on mixed layouts.
    return layer.forward(x), lambda g: [torch.empty_like(x).copy_(g.reshape(x.shape))]
