"""Float32 arithmetic on a model whose frozen matrices stay in the checkpoint's 16 bits.

Most CPUs multiply 16-bit matrices many times slower, and float16 activations overflow. Each matrix
is therefore converted as it is used, and that copy is not kept for the backward pass.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workloads.hub import import_transformers
from workloads.module import apply_linear

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def compute_in_float32(model: nn.Module) -> None:
    """Convert all of `model` to float32, except its frozen linear and embedding weights."""
    transposed_linear = import_transformers().pytorch_utils.Conv1D
    retained_ids = set()
    for layer in model.modules():
        weight: Any = layer._parameters.get("weight")
        if weight is None or weight.requires_grad or weight.dtype not in _HALF_DTYPES:
            continue
        if type(layer) in (nn.Linear, transposed_linear):
            layer.forward = partial(_apply_frozen_layer, layer)
        elif isinstance(layer, nn.Embedding):
            layer.register_forward_hook(_convert_output)
        else:
            continue
        retained_ids.add(id(weight))
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in _HALF_DTYPES and id(tensor) not in retained_ids:
            tensor.data = tensor.data.float()


def _convert_output(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.float()


def _apply_frozen_layer(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
    if torch.is_autocast_enabled(x.device.type):
        return nn.functional.linear(x, weight, layer.bias)
    product: Tensor = _FrozenProduct.apply(x.float(), weight)
    return product if layer.bias is None else product + layer.bias


def _multiply_in_float32(x: Tensor, weight: Tensor) -> Tensor:
    return (apply_linear if x.is_cpu else nn.functional.linear)(x, weight.float())


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return _multiply_in_float32(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _multiply_in_float32(gradient, ctx.saved_tensors[0].t()), None
