"""The defaults that `privacy.epsilon` implies, as overrides. They follow all other defaults."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_COMMON_DEFAULTS: dict[str, object] = {
    "validation.fraction": 0.0,
    "validation.early_stopping_rounds": "null",
}
# Each client adds its own noise, so few large clients and large batches train best.
_EXAMPLE_DEFAULTS: dict[str, object] = {
    "partition": "iid",
    "clients.total": 3,
    "strategy": "fedavg",
    "rounds": 30,
    "local.epochs": 1,
    "local.batch_size": 256,
    "local.lr": 0.5,
    "local.weight_decay": 0.0,
    "local.clip_norm": "null",
}
_ADAPTIVE_DEFAULTS: dict[str, object] = {"local.lr": 0.003}
# The batch is split so that its logits fit in memory.
_TEXT_DEFAULTS: dict[str, object] = {
    "rounds": 10,
    "local.batch_size": 8,
    "local.accumulation_steps": 16,
}


def get_privacy_overrides(
    values: Mapping[str, Any], implied_overrides: list[str], explicit_keys: Iterable[str]
) -> list[str]:
    """Return `implied_overrides` as the composed `values` need them under `privacy.epsilon`."""
    if values["privacy"]["epsilon"] is None:
        return implied_overrides
    keys = {re.split("[=@]", k.removeprefix("override ").lstrip("+~/"))[0] for k in explicit_keys}
    defaults = dict(_COMMON_DEFAULTS)
    if values["privacy"]["unit"] == "example" and "experiment" not in keys:
        is_text, optimizer = values["data"].get("name") == "text", values["local"]["optimizer"]
        defaults |= _EXAMPLE_DEFAULTS | (_TEXT_DEFAULTS if is_text else {})
        if "local.optimizer" not in keys and "local.optimizer=adamw" in implied_overrides:
            optimizer = "adamw"
        if optimizer not in ("sgd", "torch.optim.SGD"):
            defaults |= _ADAPTIVE_DEFAULTS
        for group in ("partition", "strategy"):
            if any(key.startswith(f"{group}.") for key in keys):
                del defaults[group]
        if "strategy" in defaults and "strategy" not in keys:
            implied_overrides = [o for o in implied_overrides if not o.startswith("strategy.")]
        if "clients.per_round" in keys:
            del defaults["clients.total"]
        if "local.batch_size" in keys:
            defaults.pop("local.accumulation_steps", None)
    return implied_overrides + [f"{k}={value}" for k, value in defaults.items() if k not in keys]
