"""A run directory's `config.yaml`, and which of its settings may change when the run continues."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml

from conf.compose import compose_values, flatten, parse_override, to_settings
from conf.groups import CONFIG_DIRECTORY
from conf.schema import (
    ADDED_LOCAL_DEFAULTS,
    PRIVACY_DEFAULTS,
    ClientSettings,
    Settings,
    SettingsError,
)
from conf.typed import suggest_choice

CHANGEABLE = (
    *("rounds", "output", "engine", "workers", "device", "threads"),
    *("eval", "faults", "tracking", "data.path", "local.cuda_graphs"),
    *("validation.early_stopping_rounds", "local.lr_changes", "privacy.min_cohort_size"),
)
# For each choice, the keys that release 0.1.0 lacked. At these defaults they don't change what a
# run is, so the same command still finds and continues a run that was stored without them.
_ADDED_DEFAULTS: dict[tuple[str, str | None], dict[str, Any]] = {
    ("data", "csv"): {
        "test_files": None,
        "group_column": None,
        "quoting": None,
        "has_header": True,
        "label_range": None,
        "sheet_name": None,
    },
    ("data", "custom"): {"classes": None, "ignore_index": None, "min_count": 5},
    ("data", "folder"): {"pixel_range": None, "min_count": 5, "split_directories": None},
    ("data", "hf"): {
        "min_count": 5,
        "ignore": [],
        "group_column": None,
        "quoting": None,
        "encoding": "utf-8",
        "sheet_name": None,
        "pixel_range": None,
    },
    ("aggregation", None): {"name": "mean"},
    ("attack", None): {"name": "none"},
    ("eval", None): {"batch_size": None, "local_baselines": False},
    ("local", None): ADDED_LOCAL_DEFAULTS,
    ("privacy", None): PRIVACY_DEFAULTS,
    ("validation", None): {"fraction": 0.0, "early_stopping_rounds": None},
    ("model", "hf"): {"revision": None, "head": "auto"},
    ("strategy", "fedadam"): {"eps_after_correction": False},
    ("strategy", "fedamsgrad"): {"eps_after_correction": False},
}
_EPS_KEY = "strategy.eps_after_correction"


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(dataclasses.asdict(settings), sort_keys=False, allow_unicode=True)


def to_site_yaml(settings: ClientSettings) -> str:
    """Return a config.yaml for a site's complete model. The server's keys have their defaults."""
    defaults = yaml.safe_load((CONFIG_DIRECTORY / "config.yaml").read_bytes())
    del defaults["defaults"]
    values = defaults | dataclasses.asdict(settings) | {"tracking": {"name": "none"}}
    values["local"]["personalized_parameters"] = []
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def load_stored_settings(directory: Path, overrides: Sequence[str] = ()) -> Settings:
    """The file is plain YAML: nothing in it is interpolated."""
    path = directory / "config.yaml"
    if not path.is_file():
        raise SettingsError(f"{directory} is not a run directory: it has no config.yaml")
    try:
        values = yaml.safe_load(path.read_bytes())
        for (section, choice), defaults in _ADDED_DEFAULTS.items():
            if choice is None:
                values[section] = defaults | values.get(section, {})
        keys = flatten(values)
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        raise SettingsError(f"{path} does not hold settings: {error}") from error
    # A tracker is the one choice that may change, and it brings keys of its own.
    for override in overrides:
        key, value = parse_override(override)
        if key == "tracking" and value != values["tracking"]["name"]:
            values["tracking"] = compose_values([override])["tracking"]
            keys = flatten(values)
    for key, value in map(parse_override, overrides):
        if key not in keys and key not in values:
            raise SettingsError(f"{key} is not a setting. {suggest_choice(key, keys)}")
        if key == "output":
            raise SettingsError(
                "a run continues in its own directory: to move it, move the directory"
            )
        *groups, name = [key, "name"] if isinstance(values.get(key), dict) else key.split(".")
        parent_dict = values
        for group in groups:
            parent_dict = parent_dict[group]
        parent_dict[name] = value
    try:
        return to_settings(values | {"output": str(directory)})
    except TypeError as error:
        raise SettingsError(f"{path} lacks a setting: {error}") from error


def fill_added_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Return a run's flattened settings, with the keys that its release lacked."""
    return values | {
        f"{group}.{name}": values.get(f"{group}.{name}", default)
        for (group, choice), defaults in _ADDED_DEFAULTS.items()
        for name, default in defaults.items()
        if choice in (None, values.get(f"{group}.name"))
    }


def _flatten_settings(settings: Settings) -> dict[str, Any]:
    values = flatten(dataclasses.asdict(settings))
    for (group, choice), defaults in _ADDED_DEFAULTS.items():
        for name, default in defaults.items():
            key = f"{group}.{name}"
            is_chosen = choice in (None, values.get(f"{group}.name"))
            if is_chosen and values.get(key, default) == default:
                values.pop(key, None)
    return values


def get_identity_values(
    settings: Settings, overrides: Sequence[str], included_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the values whose digest names a run's directory. They are the same in each release.

    Changeable keys are left out, except `included_keys` and the groups among them.
    """
    values = {
        key: value
        for key, value in _flatten_settings(settings).items()
        if not is_changeable(key) or key in included_keys or key.partition(".")[0] in included_keys
    }
    # A preset now sets this key, and its command must still find the runs that lack it.
    values.pop(_EPS_KEY, None)
    if any(override.startswith(f"{_EPS_KEY}=") for override in overrides):
        values[_EPS_KEY] = settings.strategy["eps_after_correction"]
    # Stored digests hold this key, from when its default was false.
    is_explicit = any(override.startswith("local.cuda_graphs=") for override in overrides)
    return values | {"local.cuda_graphs": is_explicit and settings.local.cuda_graphs}


def keep_stored_rule(settings: Settings) -> Settings:
    """Return `settings` without `strategy.eps_after_correction`, if the stored run lacks it."""
    strategy = dict(settings.strategy)
    if not strategy.pop("eps_after_correction", False) or settings.output is None:
        return settings
    directory = Path(settings.output)
    if (
        not (directory / "config.yaml").exists()
        or load_stored_settings(directory).strategy != strategy
    ):
        return settings
    logging.getLogger("fedcams").warning(
        "%s started with %s=false, and continues with it", directory, _EPS_KEY
    )
    return dataclasses.replace(settings, strategy=strategy)


def keep_lr_changes(settings: Settings) -> Settings:
    """Add the stored run's `local.lr_changes`, so that its first command still continues it."""
    if settings.output is None or not Path(settings.output, "config.yaml").exists():
        return settings
    stored = load_stored_settings(Path(settings.output)).local.lr_changes
    changes = {round: lr for round, lr in (*stored, *settings.local.lr_changes)}
    for round, lr in sorted(changes.items()):
        logging.getLogger("fedcams").info("From round %d, local.lr=%g", round, lr)
    local = dataclasses.replace(settings.local, lr_changes=sorted(map(list, changes.items())))
    return dataclasses.replace(settings, local=local)


def has_general_defaults(general: Settings, current: Settings) -> bool:
    """Return whether `general.output` holds a run that started without `conf.data_defaults`.

    `general` and `current` are one command's settings without and with those defaults.
    """
    before, after = map(_flatten_settings, (general, current))
    keys = [k for k in before | after if before.get(k) != after.get(k) and not is_changeable(k)]
    directory = Path(str(general.output))
    if not keys or not (directory / "config.yaml").exists():
        return False
    stored = _flatten_settings(load_stored_settings(directory))
    return all(stored.get(key) == before.get(key) for key in keys)


def log_general_defaults(directory: Path | str | None) -> None:
    logging.getLogger("fedcams").warning(
        "%s started with the defaults of release 0.1.0, and continues with them. "
        "For the current defaults, set another `output`",
        directory,
    )


def list_differences(stored: Settings, new: Settings) -> list[str]:
    """Describe each difference in a setting that identifies a run."""
    before, after = (fill_added_defaults(_flatten_settings(side)) for side in (stored, new))
    return [
        f"{key} from {before.get(key)} to {after.get(key)}"
        for key in {**before, **after}
        if before.get(key) != after.get(key) and not is_changeable(key)
    ]


def require_same_meaning(stored: Settings, new: Settings, round: int) -> None:
    """`round` is the number of rounds that ran with the `stored` settings."""
    for change in new.local.lr_changes:
        if change[0] <= round and change not in stored.local.lr_changes:
            raise SettingsError(
                f"local.lr_changes has {change}, but the run has {round} rounds already"
            )
    if changes := list_differences(stored, new):
        raise SettingsError(
            f"this would change the run's meaning: {', '.join(changes[:4])}. "
            f"Only {', '.join(CHANGEABLE)} may "
            "change, and local.lr in `fedcams resume`. To start another run, give it another "
            "`output`"
        )


def is_changeable(key: str) -> bool:
    is_listed = key in CHANGEABLE or key.partition(".")[0] in CHANGEABLE
    return is_listed and key != "eval.local_baselines"  # Those train from round 1.
