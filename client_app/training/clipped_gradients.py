"""The sum of a batch's per-example gradients, each clipped, by three methods with one result."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from torch import Tensor, func, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from workloads.module import FlatModel
from workloads.source import Batch, Tree
from workloads.task import Task
from workloads.tensors import count_examples, map_tensors

Sums = dict[int, Tensor]
"""By the index of each parameter that has a gradient."""
Method = Callable[[Batch], Sums]

_OPACUS_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# The lower bound of each factor of an outer product's norm, whose square could underflow.
_MIN_FACTOR_NORM = 1e-15


class _TaskForward(nn.Module):
    """`torch.func.functional_call` needs a module."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, inputs: Tree) -> Tree:
        return self._task.forward(self.model, inputs)


class ClippedGradients:
    """An example whose gradient is not finite contributes zero."""

    def __init__(self, model: FlatModel, task: Task, clip_norm: float) -> None:
        self._model, self._task, self._clip_norm = model, task, clip_norm
        self._forward = _TaskForward(model.module, task)
        self._indices = {id(parameter): index for index, parameter in enumerate(model.parameters)}
        self._layers = [layer for layer in model.module.modules() if _get_trainable(layer)]
        self.is_mixed_precision = False

    def _autocast(self) -> torch.autocast:
        return torch.autocast(
            self._model.device.type, torch.bfloat16, self.is_mixed_precision, cache_enabled=False
        )

    def clip_single_example(self, batch: Batch) -> Sums:
        """Take a batch of one example. This works for any model and loss."""
        with self._autocast():
            outputs = self._forward(batch[0])
        loss = self._task.loss(outputs, batch[1])
        if not loss.requires_grad:
            return {}
        gradients = torch.autograd.grad(loss, self._model.parameters, allow_unused=True)
        return self._sum_clipped(
            {i: g.to_dense()[None].clone() for i, g in enumerate(gradients) if g is not None}, {}
        )

    def sum_with_vmap(self, batch: Batch) -> Sums:
        """The model sees batches of one example, so it can't mix examples."""

        def compute_loss(parameters: dict[str, Tensor], example: Batch) -> Tensor:
            inputs, targets = _add_batch_axis(example)
            with self._autocast():
                outputs = func.functional_call(self._forward, parameters, (inputs,))
            return self._task.loss(outputs, targets)

        pairs = zip(self._model.parameter_names, self._model.parameters, strict=True)
        parameters = {f"model.{name}": parameter.detach() for name, parameter in pairs}
        gradients = func.vmap(func.grad(compute_loss), (None, 0), randomness="different")(
            parameters, batch
        )
        return self._sum_clipped(dict(enumerate(gradients.values())), {})

    def sum_by_layer(self, batch: Batch) -> Sums:
        """Use one backward pass to the layers' outputs (Bu et al., arXiv 2210.00038).

        The model must keep its examples apart on axis 0. The per-example gradient of a linear
        layer on vectors is an outer product, which is never built.
        """
        calls: list[tuple[nn.Module, Tensor, GradientEdge]] = []

        def record_call(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            (activation,) = inputs
            if len(activation) != count_examples(batch[1]):
                raise ValueError(f"{type(layer).__name__} doesn't have the examples on axis 0")
            # An edge, because a later in-place operation may change `output`.
            calls.append((layer, activation.detach(), get_gradient_edge(output)))

        hooks = [layer.register_forward_hook(record_call) for layer in self._layers]
        try:
            with self._autocast():
                outputs = self._forward(batch[0])
        finally:
            for hook in hooks:
                hook.remove()
        loss = func.vmap(lambda pair: self._task.loss(*_add_batch_axis(pair)))((outputs, batch[1]))
        del outputs
        edges = [edge for *_, edge in calls]
        backprops = list(torch.autograd.grad(loss.sum(), edges, allow_unused=True))
        use_counts = Counter(id(p) for layer, *_ in calls for p in _get_trainable(layer).values())
        gradients: dict[int, Tensor] = {}
        outer_products: dict[int, tuple[Tensor, Tensor]] = {}
        while calls:
            (layer, activation, _), backprop = calls.pop(), backprops.pop()
            if backprop is None:
                continue
            is_vector_layer = type(layer) is nn.Linear and activation.dim() == 2
            if is_vector_layer and use_counts[id(layer.weight)] == 1:
                outer_products[self._indices[id(layer.weight)]] = backprop, activation
                by_parameter: Any = {layer.bias: backprop} if use_counts[id(layer.bias)] else {}
            else:
                by_parameter = _compute_layer_gradients(layer, activation, backprop)
            for parameter, gradient in by_parameter.items():
                index = self._indices[id(parameter)]
                gradients[index] = gradients[index] + gradient if index in gradients else gradient
        return self._sum_clipped(gradients, outer_products)

    def _sum_clipped(
        self, gradients: dict[int, Tensor], outer_products: dict[int, tuple[Tensor, Tensor]]
    ) -> Sums:
        """Each tensor has the examples on axis 0. `gradients` is overwritten."""
        rows = {i: g.reshape(len(g), -1).float().contiguous() for i, g in gradients.items()}
        factors = {i: (left.float(), right.float()) for i, (left, right) in outer_products.items()}
        norms = [torch.linalg.vector_norm(row, dim=1) for row in rows.values()]
        norms += [_bound_norms(left) * _bound_norms(right) for left, right in factors.values()]
        norm = torch.linalg.vector_norm(torch.stack(norms), dim=0)
        scales = (self._clip_norm / norm).clamp_(max=1).nan_to_num_(0)
        # A scale of zero doesn't remove NaN or infinity from a product.
        sums = {i: scales @ row.nan_to_num_(0, 0, 0) for i, row in rows.items()}
        for index, (left, right) in factors.items():
            sums[index] = (left.nan_to_num(0, 0, 0) * scales[:, None]).T @ right.nan_to_num(0, 0, 0)
        return {index: total.view(self._model.shapes[index]) for index, total in sums.items()}


def _bound_norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.clamp_(min=_MIN_FACTOR_NORM)


def _add_batch_axis(example: Sequence[Tree]) -> Batch:
    batch: Batch = map_tensors(lambda tensor: tensor[None], tuple(example))
    return batch


def _get_trainable(layer: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in layer.named_parameters(recurse=False) if p.requires_grad}


def _compute_layer_gradients(
    layer: nn.Module, activation: Tensor, backprop: Tensor
) -> dict[nn.Parameter, Tensor]:
    """Return the per-example gradients of the layer's own parameters."""
    if type(layer) in _OPACUS_LAYERS and getattr(layer, "padding_mode", "zeros") == "zeros":
        gradients: dict[nn.Parameter, Tensor] = GradSampleModule.GRAD_SAMPLERS[type(layer)](
            layer, [activation.contiguous()], backprop
        )
        return gradients
    trainable = _get_trainable(layer)

    def compute_product(parameters: dict[str, Tensor], x: Tensor, g: Tensor) -> Tensor:
        product: Tensor = (func.functional_call(layer, parameters, (x[None],)) * g).sum()
        return product

    by_name = func.vmap(func.grad(compute_product), (None, 0, 0))(
        {name: parameter.detach() for name, parameter in trainable.items()}, activation, backprop
    )
    return {parameter: by_name[name] for name, parameter in trainable.items()}
