"""The entries of `Description.preprocessing` that keep a stored run's behaviour fixed.

`reader_version` selects the rules for reading users' data: the pixel scale, the test split
and the class names. Version 1 wrote no such key. `model` holds what was resolved about the model
when the run began.
"""

from dataclasses import replace
from typing import Any

from workloads.source import Description

VERSION_ENTRY = {"reader_version": 2}
"""Part of each new description's `preprocessing`."""


def is_version_1(description: Description, kind: str | None = None) -> bool:
    """With `kind`, only a description of that kind counts."""
    preprocessing = description.preprocessing
    return "reader_version" not in preprocessing and kind in (None, preprocessing.get("kind"))


def get_model_pins(description: Description) -> dict[str, Any]:
    pins: dict[str, Any] = description.preprocessing.get("model", {})
    return pins


def add_preprocessing(description: Description, **entries: Any) -> Description:
    return replace(description, preprocessing=description.preprocessing | entries)
