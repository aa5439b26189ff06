"""Warm starts from saved weights."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import yaml
from torch import Tensor, nn

from workloads.module import COMPILED_PREFIX, get_dense_state, load_dense_state
from workloads.source import Description, Source, Survey

log = logging.getLogger("fedcams")

# With another value of one of these keys of `data`, a run uses another data set.
_DATA_SET_KEYS = ("_target_", "dataset", "subset")
# The keys of `data` whose values a description records.
_DESCRIBED_KEYS = (
    *("label", "input", "regression", "classes", "ignore_index"),
    *("size", "channels", "mean", "std", "pixel_range", "max_length"),
)


def describe_new_run(
    source: Source, surveys: Mapping[str, Survey], data: Mapping[str, Any], weights: str | None
) -> Description:
    """Return the description of the run directory `weights`, or else that of `surveys`.

    Trained weights fit only the features, scales and class order that they were trained with.
    `data` holds the settings of that group, and `weights` is `model.weights`.
    """
    if weights is None or not (path := Path(weights, "description.json")).is_file():
        return source.describe(surveys)
    try:
        description = msgspec.json.decode(path.read_bytes(), type=Description)
        stored = dict(yaml.safe_load(path.with_name("config.yaml").read_bytes())["data"])
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        raise ValueError(f"model.weights: the run in {weights} can't be read: {error}") from error
    if any(data.get(key) != stored.get(key) for key in _DATA_SET_KEYS):
        log.info("The run in %s has another data set, so only its weights are used", weights)
        return source.describe(surveys)
    for key in _DESCRIBED_KEYS:
        if data.get(key) not in (None, stored.get(key)):
            raise ValueError(
                f"the run in model.weights has data.{key}={stored.get(key)}, and this one "
                f"{data[key]}. Use the same value, or take only the weights with "
                f"model.weights={path.with_name('model.safetensors')}"
            )
    log.info(
        "Features, scales and classes are those of the earlier run. For new ones, set "
        "model.weights=%s",
        path.with_name("model.safetensors"),
    )
    return source.adopt_description(description, surveys)


def load_weights(module: nn.Module, path: Path) -> None:
    """`path` is a safetensors file, or a run directory. A pickle could run code, and is refused."""
    file = path / "model.safetensors" if path.is_dir() else path
    if not file.is_file():
        raise ValueError(f"model.weights: {file} does not exist")
    try:
        load_dense_state(module, _match_keys(safetensors.torch.load_file(file), module))
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"model.weights: {file} is not a safetensors file. "
            "Save it with safetensors.torch.save_file(model.state_dict(), PATH)"
        ) from error
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"model.weights: {file} doesn't fit the model. {reason}") from error


def _match_keys(state: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Return `state` under the keys of `module`, whichever of the two had a wrapper."""
    expected = get_dense_state(module)
    keys = dict(zip(_strip_wrapper_prefixes(expected), expected, strict=True))
    stripped = zip(_strip_wrapper_prefixes(state), state.values(), strict=True)
    matched = {keys.get(key, key): tensor for key, tensor in stripped}
    # safetensors' save_model keeps one name of each tied parameter.
    by_address = {expected[key].data_ptr(): matched[key] for key in expected.keys() & matched}
    tied = {k: by_address[t.data_ptr()] for k, t in expected.items() if t.data_ptr() in by_address}
    return tied | matched


def _strip_wrapper_prefixes(keys: Iterable[str]) -> list[str]:
    stripped = [key.replace(COMPILED_PREFIX, "") for key in keys]
    while stripped and all(key.startswith("module.") for key in stripped):
        stripped = [key.removeprefix("module.") for key in stripped]
    return stripped
