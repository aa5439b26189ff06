"""Command-line overrides to checked settings, through Hydra."""

import copy
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from conf.data_defaults import DATA_CHOICES, get_data_overrides, get_explicit_sections
from conf.groups import CONFIG_DIRECTORY, list_groups
from conf.optimizer_defaults import get_diloco_overrides, get_optimizer_overrides
from conf.presets import get_conditional_overrides
from conf.privacy_defaults import get_privacy_overrides
from conf.schema import Settings, SettingsError
from conf.text_defaults import get_text_overrides
from conf.typed import convert, suggest_choice

PATH_KEYS = ("output", "data.path", "model.weights")
# Hydra's grammar would refuse `output=Läufe (2)` and read `data.label=1` as a number.
TEXT_KEYS = (
    *PATH_KEYS,
    "data.label",
    "data.input",
    "data.group_column",
    "data.sheet_name",
    "partition.by",
)
# Likewise for each item of `data.ignore=[Code (ICD),2019]`.
_TEXT_LIST_KEYS = ("data.ignore", "data.features", "data.categorical", "data.test_files")
# Only `hydra.main` reads these, and loading them is 40% of a composition's time.
_UNUSED_HYDRA_GROUPS = (
    "env",
    "help",
    "hydra_help",
    "hydra_logging",
    "job_logging",
    "launcher",
    "output",
    "sweeper",
)
_UNQUOTED_LIST = re.compile(r"""\[((?:(?!\$\{)[^][\\'"])+)\]""")


def compose(
    overrides: Sequence[str],
    config_dir: Path | None = None,
    base: Path | None = None,
    *,
    data_defaults: bool = True,
) -> Settings:
    """Relative paths are taken from `base`, or else from the current directory.

    `data_defaults=False` omits `conf.data_defaults`, as release 0.1.0 did.
    """
    return to_settings(compose_values(overrides, config_dir, data_defaults=data_defaults), base)


def to_settings(values: dict[str, Any], base: Path | None = None) -> Settings:
    for key in PATH_KEYS:
        *group, name = key.split(".")
        parent_dict = values[group[0]] if group else values
        if isinstance(parent_dict.get(name), str):
            parent_dict[name] = str((base or Path.cwd()) / Path(parent_dict[name]).expanduser())
    settings: Settings = convert("", values, Settings)
    return settings


def compose_values(
    overrides: Sequence[str], config_dir: Path | None = None, *, data_defaults: bool = True
) -> dict[str, Any]:
    values = compose_with_preset(overrides, config_dir)
    implied_overrides = get_conditional_overrides(values.get("when", {}), flatten(values))
    # No run of release 0.1.0 has validation, and one of its keys may rely on the other's default.
    data_defaults = data_defaults or any(values["validation"].values())
    keys = [*implied_overrides, *overrides, *_list_custom_keys(overrides, config_dir)]
    if data_defaults and values["data"].get("name") in DATA_CHOICES:
        implied_overrides += get_data_overrides(values, get_explicit_sections(keys))
    implied_overrides += get_optimizer_overrides(values, keys)
    if values["data"].get("name") == "text":
        implied_overrides += get_text_overrides(values, keys)
    implied_overrides += get_diloco_overrides(values, keys)
    implied_overrides = get_privacy_overrides(values, implied_overrides, keys)
    if implied_overrides:
        # Of two overrides of a key Hydra keeps the later, so the user's win.
        values = compose_with_preset([*implied_overrides, *overrides], config_dir)
    return {key: value for key, value in values.items() if key not in ("when", "ablations")}


def _list_custom_keys(overrides: Sequence[str], config_dir: Path | None) -> list[str]:
    """Return the keys and groups that the chosen files in `config_dir` set."""
    if config_dir is None:
        return []
    group_overrides, _ = _split_overrides(overrides, list_groups(config_dir))
    with _initialize_hydra():
        loader = GlobalHydra.instance().config_loader()
        arguments = [*group_overrides, _format_search_path(config_dir)]
        entries = loader.compute_defaults_list("config", arguments, RunMode.RUN).defaults
    keys: list[str] = []
    for entry in entries:
        path = config_dir / f"{str(entry.config_path).removesuffix('.yaml')}.yaml"
        if path.is_file():
            content: Any = OmegaConf.to_container(OmegaConf.load(path))
            keys += [entry.package] if entry.package else content
            keys += flatten({entry.package: content} if entry.package else content)
            for item in content.get("defaults", ()):
                keys += [item] if isinstance(item, str) else item
    return keys


def _format_search_path(config_dir: Path) -> str:
    return f"hydra.searchpath=[{_quote_value(f'file://{config_dir}')}]"


def _split_overrides(
    overrides: Sequence[str], choices: Mapping[str, list[str]]
) -> tuple[list[str], list[str]]:
    """Return the overrides that choose files, and those that set values."""
    group_overrides: list[str] = []
    value_overrides: list[str] = []
    for override in overrides:
        name, parsed_value = parse_override(override)
        key, _, value = override.partition("=")
        if key in choices and value not in choices[key]:
            raise SettingsError(
                f"{override} is not a choice. {suggest_choice(value, choices[key])}"
            )
        is_choice = name in choices and not isinstance(parsed_value, dict)
        is_group = is_choice or re.match(r"[+~]*hydra\.|.*[/@]", key)
        if is_group:
            group_overrides.append(quote_text(override))
        else:
            value_overrides.append(override)
    return group_overrides, value_overrides


def compose_with_preset(overrides: Sequence[str], config_dir: Path | None) -> dict[str, Any]:
    """Return Hydra's result, with a preset's `when` and `ablations` still in it."""
    choices = list_groups(config_dir)
    group_overrides, value_overrides = _split_overrides(overrides, choices)
    try:
        if config_dir is None:
            defaults = _compose_built_in_groups(*group_overrides)
        else:  # Not cached: the user may edit these files between two calls.
            defaults = _compose_groups(*group_overrides, _format_search_path(config_dir))
        config = copy.deepcopy(defaults)
        try:
            parsed = list(map(_parse_quoted, value_overrides))
            ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
        except HydraException:
            plain = OmegaConf.to_container(defaults)
            assert isinstance(plain, dict)
            _reject_unknown_key(overrides, [*flatten(plain)], choices)
            raise
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise SettingsError(f"{error.full_key} must be set: add {error.full_key}=...") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise SettingsError(str(error)) from error
    result: dict[str, Any] = values
    return result


@contextmanager
def _initialize_hydra() -> Iterator[None]:
    instance = GlobalHydra.instance()
    caller_hydra, instance.hydra = instance.hydra, None  # The caller may be a Hydra app.
    try:
        with initialize_config_dir(config_dir=str(CONFIG_DIRECTORY), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = caller_hydra


def _compose_groups(*overrides: str) -> DictConfig:
    with _initialize_hydra():
        unused = (f"~hydra/{group}" for group in _UNUSED_HYDRA_GROUPS)
        return hydra_compose("config", [*unused, *overrides])


# Hydra takes 0.1 s to compose, and a sweep's runs differ mostly in values, which it applies last.
_compose_built_in_groups = functools.cache(_compose_groups)


@functools.lru_cache(maxsize=1024)
def _parse_quoted(override: str) -> Override:
    key, _, value = override.partition("=")
    match = _UNQUOTED_LIST.fullmatch(value) if key.lstrip("+") in _TEXT_LIST_KEYS else None
    if not match or not all(items := [item.strip() for item in match[1].split(",")]):
        return OverridesParser.create().parse_override(quote_text(override))
    # Hydra's parser takes seconds for a list of 4,000 columns.
    return replace(OverridesParser.create().parse_override(f"{key}=[]"), _value=items)


def parse_override(override: str) -> tuple[str, Any]:
    if "=" not in override:
        raise SettingsError(f"{override} is not a setting: write KEY=VALUE, as in rounds=20")
    try:
        parsed = _parse_quoted(override)
    except HydraException as error:
        raise create_syntax_error(override) from error
    if parsed.is_sweep_override():
        raise SettingsError(f"{override} lists several values: a sweep needs `fedcams run -m`")
    return parsed.key_or_group, parsed.value()


def create_syntax_error(override: str) -> SettingsError:
    return SettingsError(
        f"{override} can't be read: put a value with special characters in quotes, "
        "as in 'key=\"a (b)\"'"
    )


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values by their dotted keys."""

    def iterate_leaves() -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            if isinstance(value, Mapping) and value:
                yield from flatten(value, f"{prefix}{name}.").items()
            else:
                yield f"{prefix}{name}", value

    return dict(iterate_leaves())


def _reject_unknown_key(
    overrides: Sequence[str], keys: Sequence[str], choices: Mapping[str, Any]
) -> None:
    for override in overrides:
        key = override.partition("=")[0]
        if key[:1] not in "+~" and key not in keys and key not in choices:
            group = key.partition(".")[0]
            candidates = [known for known in keys if known.startswith(f"{group}.")] or [
                *keys,
                *choices,
            ]
            visible_keys = [
                known for known in candidates if not known.endswith((".name", "._target_"))
            ]
            custom_hint = (
                f" To pass it to your own class, write +{override}" if group in choices else ""
            )
            hint = (
                suggest_choice(key, visible_keys)
                if visible_keys
                else f"This choice of {group} has none."
            )
            raise SettingsError(f"{key} is not a setting. {hint}{custom_hint}")


def quote_text(override: str) -> str:
    """Return `override` with quotes around the paths and column names in its value."""
    key, _, value = override.partition("=")
    name = key.lstrip("+")
    if name in (*_TEXT_LIST_KEYS, "data.classes") and (match := _UNQUOTED_LIST.fullmatch(value)):
        # Classes may be numbers, and stored runs hold them as such.
        plain_item = r"[\w.+-]*" if name == "data.classes" else ""
        items = [item.strip() for item in match[1].split(",")]
        items = [i if re.fullmatch(plain_item, i, re.ASCII) else _quote_value(i) for i in items]
        return f"{key}=[{','.join(items)}]"
    is_boolean = name == "data.group_column" and value.lower() in ("true", "false")
    if name not in TEXT_KEYS or value == "null" or is_boolean or value[:1] in ("'", '"'):
        return override
    return f"{key}={_quote_value(value)}"


def _quote_value(text: str) -> str:
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return f"'{escaped}'"
