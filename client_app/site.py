"""A site's local overrides, applied to the server's settings."""

import dataclasses
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from client_app.privacy_floors import SITE_EPSILON_KEYS, apply_epsilon_limits, apply_privacy_floors
from client_app.validation import ConfigRejectedError, validate_config, validate_optimizer
from conf.compose import flatten, parse_override
from conf.groups import CONFIG_DIRECTORY, list_groups
from conf.schema import (
    COMPONENTS,
    MASKING_KEY,
    MIN_COHORT_KEY,
    ClientSettings,
    Component,
    Privacy,
    SettingsError,
)
from conf.session import SITE_NAME, is_path_key
from conf.typed import convert, resolve, suggest_choice
from workloads.cores import get_threads_per_process

_MACHINE_KEYS = ("device", "threads", "local.batch_size")
_OPTIMIZER_KEY = "local.optimizer"  # It permits the server's choice, and doesn't replace it.
_INTERPOLATION = re.compile(r"\$\{(?:oc\.select:)?([\w.]+)(?:,null)?\}")


class LocalSite:
    def __init__(
        self,
        name: str,
        state_directory: Path,
        overrides: Sequence[str] = (),
        config_dir: Path | None = None,
        *,
        shares_machine: bool = False,
        kit_directory: Path | None = None,
        is_resident: bool = True,
    ) -> None:
        """Set `shares_machine` if the other sites run on this machine too."""
        if not SITE_NAME.fullmatch(name):
            raise SettingsError(f"site={name} must be up to 64 letters, digits, '.', '_' or '-'")
        self.name, self.state_directory = name, state_directory
        self.kit_directory, self.is_resident = kit_directory, is_resident
        self._shares_machine = shares_machine
        self._config_dir, self._choices = config_dir, list_groups(config_dir)
        self.overrides: dict[str, Any] = {}
        """This site's settings by their dotted keys. A group's key holds the name of a choice."""
        for key, value in map(parse_override, overrides):
            self.overrides[key] = self._validate_override(key, value)

    def _validate_override(self, key: str, value: Any) -> Any:
        if key in (MASKING_KEY, MIN_COHORT_KEY, *SITE_EPSILON_KEYS):
            convert("privacy", {key.removeprefix("privacy."): value}, Privacy)
            return value
        is_known = key in (*_MACHINE_KEYS, _OPTIMIZER_KEY) or key.partition(".")[0] in COMPONENTS
        if not is_known:
            raise SettingsError(
                f"{key} is not a site's setting. A site sets "
                f"{', '.join((*_MACHINE_KEYS, *SITE_EPSILON_KEYS))}, and "
                "keys such as data.path or model._target_; the server sets the rest"
            )
        if key in COMPONENTS and value not in (choices := self._choices[key]):
            raise SettingsError(
                f"{key}={value} is not a choice. {suggest_choice(str(value), choices)}"
            )
        if key == "device" and not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(value)):
            raise SettingsError(f"device={value} must be auto, cpu, cuda, cuda:N or mps")
        if key in ("threads", "local.batch_size") and not (type(value) is int and value > 0):
            raise SettingsError(f"{key}={value} must be an integer of at least 1")
        if key.endswith("._target_"):
            resolve(key.removesuffix("._target_"), value)
        if key.endswith("path") and isinstance(value, str):
            path = Path(value).expanduser().absolute()
            if not path.exists():
                raise SettingsError(f"{key}={value} does not exist")
            return str(path)
        return value

    def apply_overrides(self, settings: ClientSettings) -> ClientSettings:
        values: dict[str, Any] = dataclasses.asdict(settings) | {"device": "auto", "threads": None}
        if self._shares_machine:
            values["threads"] = get_threads_per_process(settings.clients.max_cohort_size)
        server_values, overrides = flatten(values), dict(self.overrides)
        validate_optimizer(settings.local.optimizer, overrides.pop(_OPTIMIZER_KEY, None))
        templates = {group: self._find_template(group, values[group]) for group in COMPONENTS}
        for group, template in templates.items():
            requested = values[group]
            self._require_paths_to_apply(group, template | requested)
            for name, default in template.items():
                # data.tokenizer interpolates model.pretrained, unless the server has set it.
                source_key = match[1] if (match := _INTERPOLATION.fullmatch(str(default))) else None
                if source_key in self.overrides and requested.get(name) == server_values.get(
                    source_key
                ):
                    overrides.setdefault(f"{group}.{name}", self.overrides[source_key])
            values[group] = validate_config(group, requested, template, overrides)
            for key in self._find_unused_keys(group, values[group]):
                del overrides[key]
        for key, value in overrides.items():
            if key not in COMPONENTS:
                *parents, last = key.split(".")
                parent_dict = values
                for parent in parents:
                    if not isinstance(parent_dict.get(parent), dict):
                        parent_dict[parent] = {}
                    parent_dict = parent_dict[parent]
                parent_dict[last] = value
        values["data"] = apply_privacy_floors(
            values["data"], settings.data, templates["data"], overrides
        )
        apply_epsilon_limits(values, settings.privacy, overrides, self.state_directory)
        local_settings: ClientSettings = convert("", values, ClientSettings)
        return local_settings

    def _find_template(self, group: str, requested: Component) -> Component:
        """Return the local YAML of the server's choice, or {} if there is none."""
        files = {choice: self._read_choice(group, choice) for choice in self._choices[group]}
        name, target = requested.get("name"), requested.get("_target_")
        if (local_choice := self.overrides.get(group)) is not None:
            if name not in (local_choice, files[local_choice].get("name")):
                raise ConfigRejectedError(
                    f"the run has {group}={name}, and this site {group}={local_choice}"
                )
            if "_target_" in files[local_choice]:
                return files[local_choice]
        complete = [file for file in files.values() if "_target_" in file]
        by_name = [file for file in complete if file.get("name") == name]
        by_target = [file for file in complete if file["_target_"] == target]
        return next(iter(by_name + by_target), {})

    def _read_choice(self, group: str, choice: str) -> Component:
        """Return the choice's YAML, merged over its `defaults` and not interpolated."""
        paths = [
            root / group / f"{choice}.yaml" for root in (CONFIG_DIRECTORY, self._config_dir) if root
        ]
        if (path := next(filter(Path.exists, paths), None)) is None:
            return {}
        try:
            values = dict(yaml.safe_load(path.read_bytes()) or {})
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise SettingsError(f"{path} does not hold settings: {error}") from error
        inherited: Component = {}
        for parent in values.pop("defaults", ()):
            if isinstance(parent, str) and parent != choice:
                inherited |= self._read_choice(group, parent)
        return inherited | values

    def _find_unused_keys(self, group: str, component: Component) -> list[str]:
        """Return this site's keys that only another choice of `group` has.

        A node that serves several runs names `task.metrics` for those that have `task=custom`.
        Keys of `data` always apply, so that no run bypasses `data.ignore`.
        """
        if group == "data" or f"{group}._target_" in self.overrides:
            return []
        names = {
            name for choice in self._choices[group] for name in self._read_choice(group, choice)
        }
        return [
            key for name in names - component.keys() if (key := f"{group}.{name}") in self.overrides
        ]

    def _require_paths_to_apply(self, group: str, component: Component) -> None:
        """A site that sets a path must not silently train on a built-in data set."""
        if f"{group}._target_" in self.overrides:
            return
        for key in self.overrides:
            key_group, _, name = key.partition(".")
            if key_group == group and is_path_key(name) and name not in component:
                raise ConfigRejectedError(
                    f"this site sets {key}, and the run's {group}={component.get('name')} has no "
                    "such setting"
                )


def create_site_from_node_config(config: Mapping[str, object]) -> LocalSite:
    """Read the keys `site` or `partition-id`, `overrides`, `state`, `config-dir`, `kit`."""
    name = config.get("site", config.get("partition-id"))
    if name is None:
        raise SettingsError("this SuperNode has no name: start it with --node-config 'site=\"a\"'")
    home = Path(os.environ.get("FLWR_HOME") or "~/.flwr")
    state = Path(str(config.get("state", home / "fedcams" / str(name)))).expanduser()
    config_dir = Path(str(config["config-dir"])) if "config-dir" in config else None
    kit = Path(str(config["kit"])).expanduser() if "kit" in config else None
    overrides = shlex.split(str(config.get("overrides", "")))
    return LocalSite(str(name), state, overrides, config_dir, kit_directory=kit, is_resident=False)
