"""The defaults for a user's data, as implied overrides. `config.yaml` has the general defaults.

They are constants, because a deployment's server has no data. Early stopping adapts the length of
a run to the data's size, and `benchmarks/tables.py` measures the result.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

DATA_CHOICES = ("csv", "folder", "custom")

_DEFAULTS: dict[str, dict[str, object]] = {
    "partition": {"partition": "iid"},
    "clients": {"clients.total": 3},
    # The rate is sqrt(strategy.eps), so no step exceeds the momentum of the mean update. Each
    # client trains to near its optimum, which the general rate and momentum would overshoot.
    "strategy": {"strategy.server_lr": 0.0316, "strategy.beta1": 0.5},
    "validation": {"validation.fraction": 0.15},
}
# Only for the built-in MLP on a table: this rate and decay could damage a pretrained model.
_TABLE_DEFAULTS: dict[str, dict[str, object]] = _DEFAULTS | {
    "local": {
        "local.epochs": 1,
        "local.batch_size": 32,
        "local.lr": 0.1,
        "local.weight_decay": 0.005,
        "local.clip_norm": 1.0,
    },
}
_STOPPING_DEFAULTS = {"validation.early_stopping_rounds": 10}
_TABLE_STOPPING_DEFAULTS = {"validation.early_stopping_rounds": 30, "rounds": 200}


def get_explicit_sections(keys: Iterable[str]) -> set[str]:
    """Return the top-level names in keys or overrides: `local` for `++local.lr=0.1`."""
    names = (key.removeprefix("override ").lstrip("+~/") for key in keys)
    # Personalisation says nothing about the rate or the batch size.
    return {re.split(r"[.=@/]", n)[0] for n in names if not n.startswith("local.personalized_")}


def get_data_overrides(values: Mapping[str, Any], explicit_sections: Collection[str]) -> list[str]:
    """Return the defaults for the composed `values`, except those of `explicit_sections`."""
    data_name = values["data"].get("name")
    if data_name not in DATA_CHOICES or "experiment" in explicit_sections:
        return []
    is_table = data_name == "csv" and values["model"].get("name") == "mlp"
    defaults = _TABLE_DEFAULTS if is_table else _DEFAULTS
    skipped_sections = set(explicit_sections)
    if data_name == "custom" and "local" in explicit_sections:
        # An experiment with explicit training uses all its data, and the strategy's own defaults.
        skipped_sections |= {"strategy", "validation"}
    if any(values["validation"].values()):  # One of its keys alone keeps the other's default.
        skipped_sections.discard("validation")
    sections = {name: keys for name, keys in defaults.items() if name not in skipped_sections}
    if "validation" in sections and "rounds" not in explicit_sections:
        sections["rounds"] = {**(_TABLE_STOPPING_DEFAULTS if is_table else _STOPPING_DEFAULTS)}
    return [f"{key}={value}" for keys in sections.values() for key, value in keys.items()]
