"""Hydra's sweep grammar to a list of runs, each with a directory that its settings decide."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from conf.compose import TEXT_KEYS, compose, compose_with_preset, create_syntax_error, quote_text
from conf.data_defaults import DATA_CHOICES
from conf.groups import list_groups
from conf.presets import get_ablation_grids
from conf.schema import Settings, SettingsError
from conf.stored import get_identity_values, log_general_defaults

MAX_RUNS = 10_000
_MAX_NAME_LENGTH = 120

Axes = dict[str, list[str]]
"""For each key, the overrides that it takes in turn."""


@dataclass(frozen=True)
class Member:
    name: str
    """The overrides that set this run apart from the sweep's others."""
    settings: Settings
    directory: Path


@dataclass(frozen=True)
class Sweep:
    directory: Path
    members: list[Member]


def plan_sweep(
    overrides: Sequence[str], config_dir: Path | None = None, ablation: str | None = None
) -> Sweep:
    """Compose every run. A directory's name ends in a digest of its run's settings.

    So a wider sweep finds the runs of a narrower one, and never reuses other settings' runs.
    """
    runs = _expand_runs(overrides, config_dir, ablation)
    sweep = _compose_sweep(runs, config_dir, data_defaults=True)
    if not any(member.settings.data["name"] in DATA_CHOICES for member in sweep.members):
        return sweep
    # A sweep that release 0.1.0 started keeps its defaults in all runs, so they stay comparable.
    general = _compose_sweep(runs, config_dir, data_defaults=False)
    if _list_started_runs(general) > _list_started_runs(sweep):
        log_general_defaults(general.directory)
        return general
    return sweep


def _list_started_runs(sweep: Sweep) -> set[str]:
    """Return the digests that end the names of the members' existing directories."""
    paths = (member.directory for member in sweep.members)
    return {path.name.rpartition("_")[2] for path in paths if path.exists()}


def _compose_sweep(
    runs: Sequence[dict[str, str]], config_dir: Path | None, *, data_defaults: bool
) -> Sweep:
    varied = {key for run in runs for key in run if run[key] != runs[0].get(key)}
    varied |= {key for key in runs[0] if any(key not in run for run in runs)}
    distinct: dict[str, tuple[list[str], Settings]] = {}
    for run in runs:
        varied_overrides = [override for key, override in run.items() if key in varied]
        try:
            settings = compose(list(run.values()), config_dir, data_defaults=data_defaults)
        except SettingsError as error:
            error.add_note(format_not_started(" ".join(varied_overrides)))
            raise
        # A resume may change `rounds` or `engine`, so those distinguish runs only where swept.
        values = get_identity_values(settings, list(run.values()), (*varied, "data.path"))
        distinct.setdefault(_compute_digest(values), (varied_overrides, settings))

    directory = Path(
        settings.output or Path.cwd() / "runs" / f"sweep_{_compute_digest(sorted(distinct))}"
    )
    if (directory / "config.yaml").exists():
        raise SettingsError(
            f"output={directory} holds a single run: give the sweep another directory"
        )
    existing_directories = {
        path.name.rpartition("_")[2]: path for path in sorted(directory.glob("*_*"))
    }
    members = []
    for identity, (varied_overrides, settings) in distinct.items():
        label = re.sub(r"[^\w.,=+-]", "-", ",".join(varied_overrides), flags=re.ASCII).lstrip("+-.")
        path = existing_directories.get(
            identity, directory / f"{label[:_MAX_NAME_LENGTH] or 'run'}_{identity}"
        )
        settings = dataclasses.replace(settings, output=str(path))
        members.append(Member(" ".join(varied_overrides), settings, path))
    return Sweep(directory, members)


def format_not_started(name: str) -> str:
    return f"No run has started{f', because of {name}' if name else ''}."


def _expand_runs(
    overrides: Sequence[str], config_dir: Path | None, ablation: str | None
) -> list[dict[str, str]]:
    choices = list_groups(config_dir)
    user_axes = _parse_axes(overrides, choices)
    grids = [user_axes]
    if ablation is not None:
        if len(user_axes.get("experiment", ())) > 1:
            raise SettingsError("--ablation takes one experiment at a time")
        preset = compose_with_preset(user_axes.get("experiment", []), config_dir)
        lines = get_ablation_grids(preset.get("ablations", {}), ablation)
        grids = [_parse_axes(line, choices) | user_axes for line in lines]
    if sum(math.prod(map(len, grid.values())) for grid in grids) > MAX_RUNS:
        raise SettingsError(f"this sweep has more than {MAX_RUNS:,} runs: split it")
    return [dict(zip(grid, run, strict=True)) for grid in grids for run in product(*grid.values())]


def _parse_axes(overrides: Iterable[str], choices: dict[str, list[str]]) -> Axes:
    return {
        override.partition("=")[0].lstrip("+"): _list_alternatives(override, choices)
        for override in overrides
    }


def _list_alternatives(override: str, choices: dict[str, list[str]]) -> list[str]:
    key, _, text = override.partition("=")
    if not text or key == "output" or (key in TEXT_KEYS and "," not in text):
        return [override]
    try:
        parsed = OverridesParser.create().parse_override(
            override if key in TEXT_KEYS else quote_text(override)
        )
    except HydraException as error:
        raise create_syntax_error(override) from error
    if not parsed.is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise SettingsError(f"{override} has no end: list values, or use range(START,STOP,STEP)")
    if isinstance(pattern := parsed.value(), Glob):
        values = pattern.filter(choices.get(key, []))
    else:
        values = list(islice(parsed.sweep_string_iterator(), MAX_RUNS + 1))
    if not values:
        raise SettingsError(f"{override} gives no values")
    return [f"{key}={value}" for value in values]


def _compute_digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=5).hexdigest()
