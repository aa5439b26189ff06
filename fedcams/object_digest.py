"""A digest of a Python object that is the same in any process, and differs for other settings."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from storage.tensor_file import compute_checksum

_MAX_DEPTH = 40


def compute_digest(value: Any, *, is_sweep: bool) -> str:
    """A sweep skips runs by digest, so there it covers modules' weights and functions' code too.

    A resume must accept a module with other random weights, and a function that was edited.
    """
    digests: dict[int, tuple[Any, str]] = {}  # Holding each item keeps its id unique.

    def digest_item(item: Any, depth: int, has_values: bool) -> str:
        if isinstance(item, bytes):
            return hashlib.sha256(item).hexdigest()
        if isinstance(item, int | float | str | None):
            return repr(item)
        if id(item) not in digests and depth < _MAX_DEPTH:
            digests[id(item)] = item, "cycle"
            has_values = is_sweep or (has_values and not isinstance(item, nn.Module))
            parts = _list_parts(item, has_values=has_values, has_code=is_sweep)
            texts = [digest_item(part, depth + 1, has_values) for part in parts]
            text = repr(sorted(texts) if isinstance(item, set | frozenset) else texts)
            digests[id(item)] = item, hashlib.sha256(text.encode()).hexdigest()
        return digests.get(id(item), (item, "deep"))[1]

    return digest_item([value], 0, True)[:8]


def _list_parts(value: Any, *, has_values: bool, has_code: bool) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, torch.Tensor):
        if nn.parameter.is_lazy(value):
            return []
        checksum = compute_checksum({"": value.detach().to_dense()}) if has_values else None
        return [value.shape, value.dtype, value.requires_grad, checksum]
    if isinstance(value, nn.Module):  # Hooks are keyed by a counter of the process.
        attributes = {k: v for k, v in vars(value).items() if k != "training" and "hook" not in k}
        return [type(value), attributes]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, type | FunctionType | ModuleType):
        name = getattr(value, "__qualname__", value.__name__)
        is_script_function = inspect.isfunction(value) and value.__module__ == "__main__"
        is_ambiguous = "<" in name or is_script_function  # As in <lambda> and <locals>.
        return [name, *(_iterate_definition(value) if has_code and is_ambiguous else ())]
    with suppress(Exception):  # What can't be pickled, such as a lock, counts by its name.
        reduced = value.__reduce_ex__(2)
        parts = [reduced] if isinstance(reduced, str) else reduced
        return [list(part) if isinstance(part, Iterator) else part for part in parts]
    return [type(value), getattr(value, "__name__", None)]


def _iterate_definition(definition: Any) -> Iterator[Any]:
    """Yield a class's members, or a function's code and the variables that it reads."""
    if isinstance(definition, type):
        yield definition.__bases__
        for name, member in vars(definition).items():
            if name == "__init__" or not name.startswith("__"):
                yield member
        return
    yield from (definition.__code__, definition.__defaults__, definition.__kwdefaults__)
    codes = [definition.__code__]
    for code in codes:  # The list grows: a comprehension has code of its own.
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from map(definition.__globals__.get, code.co_names)
    for cell in definition.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            yield cell.cell_contents
