"""Python objects as choices of a run's settings.

Each becomes a Hydra choice in a temporary directory, so overrides and sweeps treat it like any
other. Its `_target_` is a name in `conf.typed.OBJECT_TARGETS`. No object is written to a file.
"""

import copy
import dataclasses
import inspect
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, cast

import torch
import yaml
from torch import nn
from torch.utils.data import Dataset

from compression.codec import Codec
from compression.scheme import Scheme
from conf.groups import list_groups
from conf.schema import SettingsError
from conf.typed import OBJECT_PREFIX, OBJECT_TARGETS
from fedcams.datasets import join_clients, prepare_dataset, sample_items
from fedcams.object_digest import compute_digest
from strategies.aggregator import Aggregator
from strategies.algorithm import Algorithm
from workloads.source import Description
from workloads.task import Task

Model = nn.Module | Callable[..., nn.Module]
Clients = Sequence[Dataset[Any]] | Mapping[str, Dataset[Any]] | Dataset[Any]
Strategy = Algorithm | type[Algorithm]
Aggregation = Aggregator | type[Aggregator]
Compression = Scheme | Codec
TaskLike = Task | type[Task]


@dataclass(frozen=True)
class RegisteredObjects:
    overrides: list[str]
    config_directory: Path | None
    targets: dict[str, Callable[..., Any]]
    """Each stays registered for as long as something refers to it."""


@contextmanager
def register_objects(
    overrides: Sequence[str],
    choices: Mapping[str, Any],
    clients: Clients | None,
    test: Any,
    config_dir: str | os.PathLike[str] | None,
    *,
    is_sweep: bool = False,
) -> Iterator[RegisteredObjects]:
    """`choices` has each group's object, list of objects and names, or None."""
    if wrong := [override for override in overrides if not isinstance(override, str)]:
        raise TypeError(f"each override is a string such as 'rounds=20', not {wrong[0]!r:.80}")
    if test is not None and clients is None:
        raise SettingsError("test= needs clients=")
    user_directory = None if config_dir is None else Path(config_dir).absolute()
    used_names = {name.lower() for names in list_groups(user_directory).values() for name in names}
    choices = {g: value for g, value in {**choices, "data": clients}.items() if value is not None}
    if not choices:
        yield RegisteredObjects(list(overrides), user_directory, {})
        return
    with tempfile.TemporaryDirectory() as temporary:
        objects = RegisteredObjects([], Path(temporary), {})

        def add_choice(group: str, value: Any) -> str:
            name, target, fields = _convert_object(group, value, test)
            if group == "data":
                value = [sample_items(data, is_sweep) for data in target.args]
            key = f"{OBJECT_PREFIX}{name}-{compute_digest(value, is_sweep=is_sweep)}"
            while key in objects.targets:
                key += "+"
            OBJECT_TARGETS[key] = objects.targets[key] = target
            choice = name
            while choice.lower() in used_names:
                choice += "_"
            used_names.add(choice.lower())
            (path := Path(temporary, group, f"{choice}.yaml")).parent.mkdir(exist_ok=True)
            path.write_text(yaml.safe_dump({"name": name, "_target_": key} | fields))
            return choice

        if user_directory is not None:
            for path in [*user_directory.glob("*.yaml"), *user_directory.glob("*/*.yaml")]:
                destination = Path(temporary, path.relative_to(user_directory))
                destination.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, destination)
        for group, value in choices.items():
            is_swept = is_sweep and group != "data" and isinstance(value, list | tuple)
            values = value if is_swept else [value]
            names = [item if isinstance(item, str) else add_choice(group, item) for item in values]
            objects.overrides.append(f"{group}={','.join(names)}")
        if isinstance(clients, list | tuple | Mapping):
            objects.overrides.extend(["partition=natural", f"clients.total={len(clients)}"])
        fixed_keys = {override.partition("=")[0] for override in objects.overrides}
        for override in overrides:
            if override.partition("=")[0] in fixed_keys and override not in objects.overrides:
                raise SettingsError(f"{override} conflicts with an object that was passed")
        objects.overrides.extend(overrides)
        yield objects


def _convert_object(group: str, value: Any, test: Any) -> tuple[str, partial[Any], dict[str, Any]]:
    """Return the choice's name, the function that builds it, and its other keys."""
    if group == "data":
        target = partial(_get_value, join_clients(value))
        if test is not None:
            target = partial(_select_dataset, target(), prepare_dataset("test", test))
        return "Datasets", target, {"defaults": ["custom", "_self_"], "name": "custom"}
    if group == "compression" and hasattr(value, "encode") and not isinstance(value, type):
        value = Scheme(upload=value)
    elif isinstance(value, type) and issubclass(value, Algorithm | Aggregator):
        value = value()
    named = value.upload if isinstance(value, Scheme) else value
    name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__), flags=re.ASCII)
    fields: dict[str, Any] = {"weights": None} if group == "model" else {}
    if isinstance(value, Algorithm | Aggregator):
        for field in dataclasses.fields(value):
            default = getattr(type(value), field.name, None)
            if type(default) in (int, float) and default != field.default:
                raise TypeError(
                    f"{name}.{field.name}={default} has no effect: annotate it, and decorate the "
                    "class with @dataclass(frozen=True, kw_only=True)"
                )
            if field.init and type(item := getattr(value, field.name)) in (bool, int, float):
                fields[field.name] = item
    if isinstance(value, Aggregator):
        fields["bad_count"] = value.bad_count
    return name or "custom", create_target(group, value), fields


def create_target(group: str, value: Any) -> partial[Any]:
    """Return a function that builds `value` for a run, without sharing its mutable state."""
    base, expected, copy_value = {
        "model": (nn.Module, "an nn.Module", _copy_object),
        "task": (Task, "a subclass of fedcams.Task", _bind_task),
        "strategy": (Algorithm, "a fedcams.Algorithm", _replace_fields),
        "aggregation": (Aggregator, "a fedcams.Aggregator", _replace_fields),
        "compression": (Scheme, "a fedcams.Scheme", _copy_object),
    }[group]
    if isinstance(value, base):
        try:
            value = _copy_object(value)
        except Exception as error:
            advice = ". Pass a function that builds it" * (group == "model")
            raise TypeError(f"{group}= can't be deep-copied: {error}{advice}") from error
        return partial(cast(Any, copy_value), value.cpu() if group == "model" else value)
    if group == "model" and callable(value):
        target = partial(_call_factory, value)
        update_wrapper(target, value, assigned=(), updated=())  # For the signature of `value`.
        return target
    if group == "task" and callable(value) and "description" in inspect.signature(value).parameters:
        return partial(value)
    raise TypeError(
        f"{group}= takes {expected}, not {type(value).__name__}. "
        f"Name a built-in choice with '{group}=NAME'"
    )


def _get_value(value: Any, /) -> Any:
    return value


def _copy_object(value: Any, /) -> Any:
    """`deepcopy` alone fails on lazy buffers, and on the computed weights of `weight_norm`."""
    memo: dict[int, Any] = {}
    for module in value.modules() if isinstance(value, nn.Module) else ():
        for tensor in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(tensor, nn.UninitializedBuffer):
                memo[id(tensor)] = cast(Any, type(tensor))(dtype=tensor.dtype)
            elif isinstance(tensor, torch.Tensor) and not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone()
    result = copy.deepcopy(value, memo)
    for parameter in result.parameters() if isinstance(result, nn.Module) else ():
        if not parameter.is_leaf:  # TorchScript copies by a differentiable `clone`.
            parameter.detach_().requires_grad_()
    return result


def _call_factory(factory: Callable[..., Any], /, **arguments: Any) -> Any:
    """A factory may reuse a module, such as a backbone, which the run must not train or share."""
    module = factory(**arguments)
    with suppress(Exception):  # A factory is also the way to pass what can't be copied.
        return _copy_object(module)
    return module


def _bind_task(task: Task, /, description: Description) -> Any:
    return _replace_fields(task, description=description)


def _replace_fields(original: Any, /, **fields: Any) -> Any:
    """`dataclasses.replace` would reset what a subclass's own `__init__` has set."""
    result, is_changed = _copy_object(original), False
    for name, value in fields.items():
        if not hasattr(result, name):
            raise SettingsError(f"{type(result).__name__} has no field {name}")
        is_changed |= repr(value) != repr(getattr(result, name))
        object.__setattr__(result, name, value)
    if is_changed and hasattr(result, "__post_init__"):
        result.__post_init__()
    return result


def _select_dataset(train_dataset: Any, test_dataset: Any, /, train: bool) -> Any:
    return train_dataset if train else test_dataset
