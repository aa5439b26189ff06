"""Converts plain values to typed objects. Errors name keys as on the command line."""

import dataclasses
import difflib
import functools
import inspect
import pkgutil
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal
from weakref import WeakValueDictionary

import msgspec

from conf.schema import ClientSettings, Component, SettingsError

_NOT_ARGUMENTS = ("name", "_target_")
OBJECT_PREFIX = "object:"
OBJECT_TARGETS: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()
"""The `_target_`s that stand for objects passed to the Python API, and so can't be imported."""


def suggest_choice(unknown_name: str, choices: Iterable[str]) -> str:
    """Return a hint with the closest choice or, if none is close, all of them."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(unknown_name.lower(), names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}"


def convert(key: str, value: Any, kind: Any) -> Any:
    """Return `value` as a `kind`. `key` is its dotted name, or empty at the top level."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return kind(**_convert_arguments(key, value, kind))
    if typing.get_origin(kind) is Literal and value not in (choices := typing.get_args(kind)):
        raise SettingsError(f"{key}={value} is not a choice. {suggest_choice(str(value), choices)}")
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`", "").replace("Expected", "expected")
        raise SettingsError(f"{key}={value} has the wrong type: {reason}") from error
    except TypeError:  # An annotation on a user's class that isn't for plain values.
        return value


def _convert_arguments(
    key: str, values: Mapping[str, Any], target: Callable[..., Any]
) -> dict[str, Any]:
    prefix = f"{key}." if key else ""
    parameters = inspect.signature(target).parameters
    has_var_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    arguments = {}
    for name, value in values.items():
        if name not in parameters and not has_var_keyword:
            known = [prefix + known for known in parameters]
            raise SettingsError(
                f"{prefix}{name} is not a setting. {suggest_choice(prefix + name, known)}"
            )
        kind = parameters[name].annotation if name in parameters else inspect.Parameter.empty
        is_checkable = kind is not inspect.Parameter.empty and not isinstance(kind, str)
        is_nested = isinstance(value, Mapping) and "_target_" in value and bool(key)
        if is_nested:
            arguments[name] = build(prefix + name, dict(value))
        else:
            arguments[name] = convert(prefix + name, value, kind) if is_checkable else value
    return arguments


def resolve(key: str, name: str) -> Any:
    if str(name).startswith(OBJECT_PREFIX):
        if (target := OBJECT_TARGETS.get(name)) is None:
            raise SettingsError(
                f"this run's {key} was a Python object, which a run directory doesn't store: pass "
                "it again, to fedcams.load_model or to fedcams.run_simulation with resume=True"
            )
        return target
    try:
        target = pkgutil.resolve_name(name)
        # `torchvision.models.alexnet` is both a submodule and a function of its package.
        is_module = inspect.ismodule(target)
        return pkgutil.resolve_name(":".join(name.rsplit(".", 1))) if is_module else target
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise SettingsError(f"{key}._target_={name} can't be imported: {error}") from error


def build(key: str, component: Component, variadic_keys: Iterable[str] = (), **context: Any) -> Any:
    """Call a component's `_target_` with its settings, and with what else it names of `context`.

    The `variadic_keys` of `context` are passed in any case, for the target's **kwargs.
    """
    name = component["_target_"]
    target = resolve(key, name)
    values = {k: value for k, value in component.items() if k not in _NOT_ARGUMENTS}
    signature = inspect.signature(target)
    if key == "task" and isinstance(target, type):  # task=custom adds keys that a Task lacks.
        values = {
            k: v for k, v in values.items() if (k, v) not in (("loss", None), ("metrics", []))
        }
    arguments = _convert_arguments(key, values, target)
    passed_keys = {*signature.parameters, *variadic_keys}
    arguments = {k: v for k, v in context.items() if k in passed_keys} | arguments
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SettingsError(f"{name} is {error}: add it as +{key}.NAME=VALUE") from error
    try:
        return target(**arguments)
    except ValueError as error:
        # A target says `alpha=2 must be ...`, and the user typed `strategy.alpha=2`.
        if (match := re.match(r"(\w+)=", str(error))) and match[1] in values:
            raise SettingsError(f"{key}.{error}") from error
        raise


def create_builder(settings: ClientSettings) -> Callable[..., Any]:
    """Return a function that builds a group's choice: `create_builder(settings)("model")`."""

    def build_group(group: str, **context: Any) -> Any:
        component = dict(getattr(settings, group))
        if group == "model":
            component.pop("weights", None)  # The server loads them, after the model is built.
        if group == "data":
            component.pop("is_private", None)  # Or a server could overrule `privacy.epsilon`.
            context["is_private"] = settings.privacy.epsilon is not None
        if group == "data" and (adapter := component.pop("_adapter_", None)):
            # A user's Dataset opens its files as it is made, so the adapter decides when to.
            target = resolve(group, component["_target_"])
            build_data = functools.partial(build, group, **context)
            return resolve(group, adapter)(target, component, build_data)
        return build(group, component, **context)

    return build_group
