"""A run's provenance.jsonl: the command, the versions and the code of each start or resume."""

import ast
import dataclasses
import hashlib
import inspect
import json
import logging
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import CodeType
from typing import Any

from storage.tensor_file import replace_atomically

log = logging.getLogger("fedcams")

_PACKAGES = ("torch", "flwr", "numpy")
_LIBRARY_PACKAGES = {*_PACKAGES, "torchvision", "transformers", "peft", *sys.stdlib_module_names}


def record_provenance(
    directory: Path, round: int, components: Mapping[str, Any], *, will_train: bool
) -> None:
    """Log which `components` have other code than the stored rounds, and add a line if needed."""
    path = directory / "provenance.jsonl"
    text = path.read_text() if path.exists() else ""
    sources = {name: _hash_code(component) for name, component in components.items()}
    previous = json.loads(text.splitlines()[-1])["sources"] if text and round else {}
    if changed := [
        name for name, digest in sources.items() if previous.get(name, digest) != digest
    ]:
        log.warning(
            "The code of %s has changed since the first %d rounds in %s ran. "
            "For results of the new code alone, give the run another `output`",
            *(" and ".join(changed), round, directory),
        )
    if will_train:
        line = {
            "round": round,
            "version": _get_version("fedcams"),
            "command": shlex.join(sys.argv),
            "sources": sources,
            "packages": {name: _get_version(name) for name in _PACKAGES},
        } | ({"code_changed": True} if changed else {})
        text = (text if round else "") + json.dumps(line) + "\n"
        replace_atomically(path, lambda temporary: temporary.write_text(text))


@cache
def _get_version(package: str) -> str | None:
    with suppress(ImportError):  # Flower runs an app from a bundle, without installing it.
        return version(package)
    return None


def _hash_code(component: Any) -> str:
    """Hash the classes of `component` and of its parts. Comments and layout don't count."""
    parts = [component]
    if hasattr(component, "modules"):
        parts = list(component.modules())
    elif dataclasses.is_dataclass(component):
        parts += [getattr(component, field.name) for field in dataclasses.fields(component)]
    definitions = {d for p in parts for d in ([p] if inspect.isfunction(p) else type(p).__mro__)}
    texts = set()
    for definition in definitions:
        package = definition.__module__.partition(".")[0]
        file = getattr(sys.modules.get(definition.__module__), "__file__", None)
        if package != "__main__" and package not in _LIBRARY_PACKAGES and str(file).endswith(".py"):
            texts.add(_normalize_source(inspect.getsource(sys.modules[definition.__module__])))
        elif package not in _LIBRARY_PACKAGES:  # A script's other lines are not the algorithm's.
            texts.add(repr(list(_iterate_instructions(definition))))
    return hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()


@cache
def _normalize_source(source: str) -> str:
    return ast.unparse(ast.parse(source))


def _iterate_instructions(value: Any, seen: set[int] | None = None) -> Iterator[object]:
    """Yield what defines a class or function, and the functions of its script that it calls."""
    seen = set() if seen is None else seen
    if isinstance(value, bool | int | float | str | bytes):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        children: list[Any] = []
        if isinstance(value, type):
            children = [
                item
                for name, item in vars(value).items()
                if not name.startswith("__") or name in ("__init__", "__call__")
            ]
        elif isinstance(value, CodeType):
            children = [value.co_code, *value.co_names, *value.co_consts]
        elif isinstance(value, tuple):
            children = list(value)
        elif inspect.isfunction(value := getattr(value, "__func__", getattr(value, "fget", value))):
            used = map(value.__globals__.get, value.__code__.co_names)
            children = [
                value.__code__,
                *(
                    item
                    for item in used
                    if not callable(item) or getattr(item, "__module__", None) == "__main__"
                ),
            ]
        for child in children:
            yield from _iterate_instructions(child, seen)
