"""Detection of models that are a chain of common layers, which a CPU runs with less overhead."""

import torch
from torch import nn

from workloads.task import Task


def get_layer_chain(module: nn.Module, task: Task) -> list[nn.Module] | None:
    """Return the layers if `module` only calls them in sequence, and otherwise None."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return None
    if type(module) is not nn.Sequential or type(task).forward is not Task.forward:
        return None
    layers = list(module)
    parameters = [p for layer in layers for p in layer.parameters()]
    is_chain = (
        all(_is_supported_layer(layer) for layer in layers)
        and not any(_has_hooks(submodule) for submodule in module.modules())
        and len(parameters) == len(list(module.parameters()))
        and all(p.requires_grad and p.is_cpu and p.dtype == torch.float32 for p in parameters)
    )
    return layers if is_chain else None


def _is_supported_layer(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        has_zero_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return has_zero_padding and layer.bias is not None
    if type(layer) is nn.Linear:
        return layer.bias is not None
    if type(layer) is nn.MaxPool2d:
        return layer.dilation == 1 and not layer.ceil_mode and not layer.return_indices
    return type(layer) in (nn.ReLU, nn.Flatten)


def _has_hooks(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks)
    backward_hooks = (module._backward_hooks, module._backward_pre_hooks)
    gradient_hooks = (p._backward_hooks for p in module.parameters(recurse=False))
    return any((*hooks, *backward_hooks, *gradient_hooks)) or "forward" in vars(module)
