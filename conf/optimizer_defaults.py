"""The defaults that a local optimiser implies, as overrides. `config.yaml` has those of SGD.

`explicit_keys` are the dotted keys or overrides that the user has set. Those get no default.
"""

from collections.abc import Iterable, Mapping
from typing import Any

_ADAPTIVE_LR = 0.001  # That of torch.optim.AdamW. SGD's rates would diverge.
# From Douillard et al., arXiv 2311.08105.
_DILOCO_DEFAULTS = {"local.optimizer": "adamw", "local.steps": 500}
_DILOCO_ADAMW_DEFAULTS = {"local.lr": 0.0004, "local.warmup_steps": 1000, "local.weight_decay": 0.1}


def _parse_keys(explicit_keys: Iterable[str]) -> set[str]:
    return {key.lstrip("+~").partition("=")[0] for key in explicit_keys}


def get_optimizer_overrides(values: Mapping[str, Any], explicit_keys: Iterable[str]) -> list[str]:
    is_sgd = values["local"]["optimizer"] in ("sgd", "torch.optim.SGD")
    return (
        [] if is_sgd or "local.lr" in _parse_keys(explicit_keys) else [f"local.lr={_ADAPTIVE_LR}"]
    )


def get_diloco_overrides(values: Mapping[str, Any], explicit_keys: Iterable[str]) -> list[str]:
    if values["strategy"].get("name") != "diloco":
        return []
    keys = _parse_keys(explicit_keys)
    if "local.epochs" in keys:
        keys.add("local.steps")
    is_adamw = "local.optimizer" not in keys or values["local"]["optimizer"] == "adamw"
    defaults = {**_DILOCO_DEFAULTS, **(_DILOCO_ADAMW_DEFAULTS if is_adamw else {})}
    return [f"{key}={value}" for key, value in defaults.items() if key not in keys]
