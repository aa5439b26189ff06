"""The defaults for `data=text`, as implied overrides. A key that is set keeps the others."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_DEFAULTS: dict[str, object] = {
    "partition": "iid",
    "clients.total": 3,
    "strategy": "fedavg",  # AdamW has already scaled each coordinate of an update.
    "local.optimizer": "adamw",
    "local.epochs": 1,
    "local.batch_size": 8,
}
_FROM_SCRATCH_DEFAULTS = {"local.lr": 2e-3, "rounds": 20}
_ADAPTER_DEFAULTS = {"local.lr": 5e-4, "rounds": 5}
_PRETRAINED_DEFAULTS = {"local.lr": 5e-5, "rounds": 5}


def get_text_overrides(values: Mapping[str, Any], explicit_keys: Iterable[str]) -> list[str]:
    """Return the defaults for the composed `values`. `explicit_keys` are keys or overrides."""
    keys = {re.split("[=@]", k.removeprefix("override ").lstrip("+~/"))[0] for k in explicit_keys}
    if "experiment" in keys:
        return []
    model = values["model"]
    if model.get("name") == "gpt":
        defaults = _DEFAULTS | _FROM_SCRATCH_DEFAULTS
    elif model.get("name") == "hf" and model.get("lora_rank") is None:
        defaults = _DEFAULTS | _PRETRAINED_DEFAULTS
    else:
        defaults = _DEFAULTS | _ADAPTER_DEFAULTS
    if "local.optimizer" in keys and values["local"]["optimizer"] == "sgd":
        del defaults["local.lr"]
    return [f"{key}={value}" for key, value in defaults.items() if key not in keys]
