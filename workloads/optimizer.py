"""What `local.optimizer` and `local.gradient_checkpointing` name in PyTorch and in a model."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workloads.module import unwrap_module


def create_optimizer(
    name: str, weights: Sequence[Tensor], arguments: Mapping[str, Any]
) -> torch.optim.Optimizer:
    """`name` is `adamw` or an import name. An argument that the class lacks must be 0."""
    try:
        target = torch.optim.AdamW if name == "adamw" else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"it is neither sgd, adamw nor an import name such as torch.optim.RMSprop: {error}"
        ) from error
    if not (isinstance(target, type) and issubclass(target, torch.optim.Optimizer)):
        raise ValueError("it is not a subclass of torch.optim.Optimizer")
    names = inspect.signature(target).parameters
    keywords: Any = {key: value for key, value in arguments.items() if key in names or value != 0}
    return target(weights, **keywords)


def enable_gradient_checkpointing(module: nn.Module) -> None:
    """Only the model knows which of its blocks can run twice without a side effect."""
    module = unwrap_module(module)
    if (enable := getattr(module, "gradient_checkpointing_enable", None)) is None:
        raise ValueError(
            f"{type(module).__name__} has no method gradient_checkpointing_enable, as model=gpt "
            "and the models of transformers have. Call torch.utils.checkpoint in its forward"
        )
    enable(gradient_checkpointing_kwargs={"use_reentrant": False})
