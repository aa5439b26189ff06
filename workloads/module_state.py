"""Detects whether running a module modifies its Python attributes."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_VALUE_TYPES = (int, float, str, type(None), torch.dtype, torch.device)


class AttributeSnapshot:
    """All attributes of a module and its submodules, as the leaves of a tree."""

    def __init__(self, module: nn.Module) -> None:
        self.leaves = tree_leaves([vars(child) for child in module.modules()])

    def equals(self, other: "AttributeSnapshot") -> bool:
        return len(self.leaves) == len(other.leaves) and all(
            actual is expected
            or (type(actual) is type(expected) and _is_value(actual) and actual == expected)
            for actual, expected in zip(self.leaves, other.leaves, strict=True)
        )


def _is_value(leaf: object) -> bool:
    return isinstance(leaf, _VALUE_TYPES)


def is_module_unchanged_by(action: Callable[[], object], module: nn.Module) -> bool:
    """Call `action`, and return whether `module` is provably unmodified."""
    before = AttributeSnapshot(module)
    tensors = [t for t in before.leaves if isinstance(t, Tensor) and not t.is_inference()]
    versions = [tensor._version for tensor in tensors]
    action()
    return (
        all(map(_has_no_hidden_state, before.leaves))
        and before.equals(AttributeSnapshot(module))
        and versions == [tensor._version for tensor in tensors]
    )


def _has_no_hidden_state(leaf: object) -> bool:
    """A hook or a custom object could keep state outside the attributes."""
    if isinstance(leaf, FunctionType):
        return leaf.__module__.startswith("torch.")
    if isinstance(leaf, set):
        return all(map(_is_value, leaf))
    return _is_value(leaf) or isinstance(leaf, Tensor | nn.Module | BuiltinFunctionType)
