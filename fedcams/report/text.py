"""Formatting of settings, quantities and metrics."""

import json
import math
import re
from typing import Any


def escape_controls(text: str) -> str:
    """Escape control characters, which a terminal would interpret and an SVG can't contain."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_setting(value: Any) -> str:
    """Return a setting's value as it is typed on the command line."""
    if isinstance(value, str):
        return escape_controls(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list):
        return f"[{','.join(map(format_setting, value))}]"
    return json.dumps(value, default=str)


def get_natural_key(text: str) -> list[str | float]:
    """Return a sort key that puts 5 before 10, and 1e-05 before 0.1."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def format_metric_name(metric: str) -> str:
    known = {"train_loss": "Training loss", "test_mae": "Test MAE", "test_auroc": "Test AUROC"}
    name = escape_controls(metric.replace("_", " "))
    return known.get(metric, name[:1].upper() + name[1:])


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_bytes(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} PB"


def choose_time_unit(seconds: float) -> tuple[str, int]:
    """Return the unit that suits a duration, and its length in seconds."""
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return unit, length
    return "s", 1


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    if seconds < 3599.5:
        return "{} min {:02} s".format(*divmod(round(seconds), 60))
    return "{:,} h {:02} min".format(*divmod(round(seconds / 60), 60))


def format_score(metric: str, mean: float, deviation: float | None = None) -> str:
    if math.isnan(mean):
        return "not finite"
    if metric in ("test_accuracy", "test_balanced_accuracy"):
        return f"{mean:.2%}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")
    form = ".4f" if 0.01 <= abs(mean) < 100 else ".4g"
    return f"{mean:{form}}" + ("" if deviation is None else f" ± {deviation:{form}}")
