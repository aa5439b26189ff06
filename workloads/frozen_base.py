"""The frozen base of a PEFT model. Each machine builds it, so a digest replaces it in a state."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

BASE_DIGEST_KEY = "frozen_base_digest"


def find_peft_model(module: nn.Module) -> Any:
    """Return `module` or its first submodule that has an adapter, or None."""
    # The wrapper of `torch.compile` has the attributes of the module in it.
    children = (child for child in module.modules() if "_orig_mod" not in child._modules)
    return next((child for child in children if hasattr(child, "peft_config")), None)


def get_frozen_base(module: nn.Module) -> dict[str, Tensor]:
    """Return the frozen parameters of a module that has an adapter, and {} for any other.

    The original of a new head is left out: it is random, and may differ between machines.
    """
    if find_peft_model(module) is None:
        return {}
    return {
        key: tensor
        for key, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, nn.Parameter)
        and not tensor.requires_grad
        and ".original_module." not in key
    }


def compute_digest(tensors: Iterable[Tensor]) -> bytes:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def restore_frozen_base(module: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with the frozen base of `module` in place of its digest, if it has one.

    Raises:
        RuntimeError: The digest is of another base.
    """
    restored = dict(state)
    if (expected := restored.pop(BASE_DIGEST_KEY, None)) is None:
        return restored
    base = get_frozen_base(module)
    if expected.tolist() != list(compute_digest(base.values())):
        raise RuntimeError(
            "Its frozen weights are not those that the adapter is trained on, and they are neither "
            "sent nor stored: load the same pretrained model, in the same dtype"
        )
    return base | restored
