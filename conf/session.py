"""What a node must know about a run. It travels once, as JSON, and is never interpolated."""

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from conf.schema import (
    ADDED_LOCAL_DEFAULTS,
    COMPONENTS,
    PRIVACY_DEFAULTS,
    ClientSettings,
    Settings,
)

SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
WITHHELD = "???"
"""Stands for a path of the server's, where a site needs one of its own."""


@dataclass(frozen=True)
class Masking:
    """The server's rules that each site applies itself, because the server can't see its update."""

    weighting: Literal["examples", "uniform"]
    max_examples: int


@dataclass(frozen=True, kw_only=True)
class Session:
    run: str
    """Random, and the same after a resume. Sites keep their state under it."""
    settings: ClientSettings
    description: dict[str, Any]
    origin: str
    """The checksum of the initial weights."""
    simulation_store: str | None = None
    """In a simulation, the directory for clients' state. A site never takes one."""
    label_flip_fraction: float = 0.0
    """In a simulation, the fraction of clients that train on false labels. A site ignores it."""
    evaluation_batch_size: int | None = None
    local_baselines: bool = False
    masking: Masking | None = None
    """Set under secure aggregation."""
    max_client_rounds: int | None = None
    """Under `privacy.epsilon`, the rounds of training that a client's noise is calibrated to."""

    def serialize(self) -> bytes:
        """Features that the run doesn't use cost no bytes."""
        values = msgspec.to_builtins(self)
        settings = values["settings"]
        if not self.settings.validation.fraction:
            del settings["validation"]
        for key in (
            "label_flip_fraction",
            "evaluation_batch_size",
            "local_baselines",
            "masking",
            "max_client_rounds",
        ):
            if not values[key]:
                del values[key]
        for section, defaults in (("local", ADDED_LOCAL_DEFAULTS), ("privacy", PRIVACY_DEFAULTS)):
            for key, default in defaults.items():
                if settings[section][key] == default:
                    del settings[section][key]
        if not settings["privacy"]:
            del settings["privacy"]
        return msgspec.json.encode(values, order="sorted")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-f]{32}", self.run):
            raise ValueError(
                "a run's id must be 32 hexadecimal digits, because it names a directory"
            )


def get_worker_settings(settings: Settings) -> ClientSettings:
    names = (field.name for field in dataclasses.fields(ClientSettings))
    return ClientSettings(**{name: getattr(settings, name) for name in names})


def is_path_key(key: str) -> bool:
    return bool(re.search(r"(^|_)(path|dir|directory|file|folder|root|url)s?$|^weights$", key))


def get_site_settings(settings: Settings) -> ClientSettings:
    """Leave out the server's paths and hardware, which are each site's own choice."""
    components = {group: _remove_paths("", getattr(settings, group)) for group in COMPONENTS}
    return dataclasses.replace(
        get_worker_settings(settings), device="auto", threads=None, **components
    )


def _remove_paths(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _remove_paths(str(name), item) for name, item in value.items()}
    if is_path_key(key):
        return None
    if isinstance(value, list):
        items = [_remove_paths("", item) for item in value]
        return WITHHELD if WITHHELD in items else items
    if isinstance(value, str) and "/" in value:
        return WITHHELD if value[0] in "/~." or os.path.exists(value) else value
    return value
