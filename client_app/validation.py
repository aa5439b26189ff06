"""Validation of the server's settings at a site.

A string can name code, a file or a download, so it is accepted only if this machine has it: in a
YAML file, on the node's command line, or among the choices that the target's signature lists.
"""

import inspect
import pkgutil
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from conf.schema import Component, SettingsError
from conf.session import WITHHELD, is_path_key

# Strings that built-in code only compares with names that it has, such as a table's header.
COLUMN_KEYS = (
    *("data.label", "data.features", "data.categorical", "data.classes", "data.owner"),
    *("data.input", "data.ignore", "data.group_column", "partition.by"),
)
_INERT_STRING_KEYS = (*COLUMN_KEYS, "data.partition", "model.lora_targets")
# The server may ask for more privacy than the site's YAML gives, but not for less.
_FLOOR_KEYS = ("data.min_count",)
_UNSAFE_NAME = re.compile(r"^_|(^|_)(trust|remote|code|download|pretrained|pickle|(un)?safe)(_|$)")


class ConfigRejectedError(SettingsError):
    """The site rejects the settings. The message quotes no data, and is sent to the server."""


class BudgetRejectedError(ConfigRejectedError):
    """The run needs more epsilon than the site has left."""


def validate_config(
    group: str, requested: Component, template: Component, overrides: Mapping[str, Any]
) -> Component:
    """Merge `requested` over `template`, skipping the keys in the site's `overrides`."""

    def merge_values(prefix: str, values: Component, defaults: Component) -> Component:
        result = dict(defaults)
        # The target comes first, so that no other key can make this site import a rejected one.
        for name in sorted(values, key=lambda name: name != "_target_"):
            key, value, default = f"{prefix}.{name}", values[name], defaults.get(name)
            if key in overrides:
                continue
            if isinstance(value, dict):
                result[name] = merge_values(
                    key, value, default if isinstance(default, dict) else {}
                )
            elif value == WITHHELD or (value is None and is_path_key(name)):
                if value == WITHHELD and default in (None, WITHHELD):
                    raise ConfigRejectedError(
                        f"{key} is a path: give this site's own, as {key}=..."
                    )
                result[name] = None if default == WITHHELD else default
            elif (
                key in _FLOOR_KEYS and isinstance(default, int) and not _is_at_least(value, default)
            ):
                raise ConfigRejectedError(
                    f"the server asks for {key} below {default}: set {key} at this site"
                )
            elif value == default or _is_safe(key, value, get_target(prefix, result)):
                result[name] = value
            else:
                raise ConfigRejectedError(
                    f"the server asks for {key}={value!s:.200}, which may name code, a file or a "
                    f"download. If that is right, add {key}=... to this site's command"
                )
        return result

    def get_target(prefix: str, component: Component) -> Any:
        return overrides.get(f"{prefix}._target_", component.get("_target_"))

    component = merge_values(group, requested, template)
    if get_target(group, component) in (None, WITHHELD):
        raise ConfigRejectedError(f"the run's {group} has no _target_ that this site knows")
    return component


def validate_optimizer(requested: str, permitted: str | None) -> None:
    """Accept PyTorch's own optimisers, and the one that the site's command names."""
    if requested != permitted and not re.fullmatch(r"sgd|adamw|torch\.optim\.[A-Z]\w*", requested):
        raise ConfigRejectedError(
            f"the server asks for local.optimizer={requested:.200}, which names code. If that is "
            "right, add local.optimizer=... to this site's command"
        )


def _is_safe(key: str, value: Any, target: Any) -> bool:
    name = key.rpartition(".")[2]
    if is_path_key(name) or _UNSAFE_NAME.search(name):
        return False
    leaves = list(_iterate_leaves(value))
    if any(isinstance(leaf, dict) for leaf in leaves):
        return False
    strings = [leaf for leaf in leaves if isinstance(leaf, str)]
    is_inert = (
        isinstance(target, str) and target.startswith("workloads.") and key in _INERT_STRING_KEYS
    )
    is_label = key.count(".") == 1 and name == "name"
    return not strings or is_inert or is_label or set(strings) <= _get_literal_choices(target, name)


def _is_at_least(value: Any, floor: int) -> bool:
    return isinstance(value, int) and value >= floor


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _get_literal_choices(target: Any, name: str) -> set[Any]:
    """Return the `Literal` values of the parameter `name` of `target`, which is trusted."""

    def collect_literals(annotation: Any) -> set[Any]:
        if typing.get_origin(annotation) is typing.Literal:
            return set(typing.get_args(annotation))
        return set().union(*map(collect_literals, typing.get_args(annotation)))

    try:
        return collect_literals(
            inspect.signature(pkgutil.resolve_name(target)).parameters[name].annotation
        )
    except (ImportError, AttributeError, KeyError, TypeError, ValueError):
        return set()
