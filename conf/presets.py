"""What a preset holds besides settings: `when` and `ablations`.

Hydra would merge a preset's `partition.alpha` into whichever partition the user chooses. Under
`when`, a setting applies only with the choices that it belongs to.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from conf.schema import SettingsError
from conf.typed import convert, suggest_choice


def get_conditional_overrides(when: object, settings: Mapping[str, Any]) -> list[str]:
    """Return the overrides of each entry whose conditions the dotted `settings` all meet."""

    def is_met(condition: str) -> bool:
        key, _, allowed = condition.partition("=")
        if not allowed:
            raise SettingsError(f"when: {condition} is not a condition: write KEY=VALUE")
        for name in (f"{key}.name", key):
            if name in settings:
                return settings[name] in OmegaConf.create(f"[{allowed}]")
        if key.partition(".")[0] + ".name" in settings:  # A key of another choice of its group.
            return False
        raise SettingsError(f"when: {key} is not a setting. {suggest_choice(key, settings)}")

    return [
        override
        for conditions, overrides in convert("when", when, dict[str, str]).items()
        if all(map(is_met, shlex.split(conditions)))
        for override in shlex.split(overrides)
    ]


def get_ablation_grids(ablations: object, name: str) -> list[list[str]]:
    """Return the sweeps whose runs together make the ablation."""
    known = convert("ablations", ablations, dict[str, list[str]])
    if not known:
        raise SettingsError(f"--ablation {name} needs a preset that has some: add experiment=...")
    if name not in known:
        raise SettingsError(
            f"--ablation {name} is not in this preset. {suggest_choice(name, known)}"
        )
    return [shlex.split(line) for line in known[name]]
