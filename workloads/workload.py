"""A run's model, task and data, built in the same way on the server and on every node."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from workloads.language import adapt_description, is_tokenized
from workloads.models.hf_export import create_adapter_export
from workloads.module import FlatModel, call_model
from workloads.partitions import Partition, Partitions
from workloads.preflight import check_model_on_data, explain_failure
from workloads.source import Data, Description, Source, Tree
from workloads.task import Task, can_reshape_targets, get_main_output
from workloads.versions import add_preprocessing, get_model_pins

# Their functions take `num_classes` through **kwargs, and default to ImageNet's 1,000.
_FACTORY_PACKAGES = ("torchvision.models.", "timm.")

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

# One entry: the runs of a sweep, and a server and client in one process, load their data once.
_loaded: list[tuple[tuple[Source, Description, torch.device], Data]] = []
_partitioned: list[tuple[Data, tuple[Partition, int, int], Partitions]] = []


def clear_data_cache() -> None:
    _loaded.clear()
    _partitioned.clear()


def has_fork_safe_data() -> bool:
    """Return whether forked processes can read the data that was loaded last."""
    splits = [split for _, data in _loaded for split in (data.train, data.test or data.train)]
    return bool(splits) and all(getattr(split, "is_fork_safe", False) for split in splits)


def pin_model(
    component: Mapping[str, Any], description: Description, *, is_new_run: bool
) -> Description:
    """Add what all sites and every resume must share about the model, beyond its settings.

    `component` holds the settings of the group `model`.
    """
    target = str(component["_target_"])
    if target == "workloads.models.hf.hf":
        from workloads.models.hf import pin_pretrained

        return pin_pretrained(component, description, is_new_run=is_new_run)
    # Saved or pretrained weights fix the size of the head.
    has_weights = component.get("weights") or component.get("pretrained")
    if is_new_run and not has_weights and target.startswith(_FACTORY_PACKAGES):
        with suppress(ImportError, AttributeError):  # Building the model reports a wrong name.
            factory = pkgutil.resolve_name(":".join(target.rsplit(".", 1)))
            if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values()):
                return add_preprocessing(description, model={"pass_num_classes": True})
    return description


def build_model(
    build: Callable[..., Any], description: Description, data_tokenizer: str | None = None
) -> nn.Module:
    """Build the model. Its constructor gets the entries of `context` that it has parameters for."""
    context = {
        "description": description,
        "in_features": math.prod(description.input_shape),
        "out_features": description.outputs,
        "num_classes": description.outputs,
        "data_tokenizer": data_tokenizer,
    }
    if get_model_pins(description).get("pass_num_classes"):
        context["variadic_keys"] = ("num_classes",)
    module = build("model", **context)
    if not isinstance(module, nn.Module):
        raise ValueError(f"model._target_ gave a {type(module).__name__}, not a torch.nn.Module")
    if lazy := [name for name, t in module.state_dict(keep_vars=True).items() if is_lazy(t)]:
        with torch.no_grad(), explain_failure(f"zeros as inputs, to initialise {lazy[0]}"):
            call_model(module.eval(), create_zero_inputs(description, 1))
    return module


def create_zero_inputs(description: Description, batch_size: int) -> Tree:
    """Return a batch of zeros, for a server that has no data."""
    default = [{"name": "", "shape": description.input_shape, "dtype": "float32"}]
    inputs = {
        entry["name"]: torch.zeros(batch_size, *entry["shape"], dtype=_DTYPES[entry["dtype"]])
        for entry in description.preprocessing.get("inputs", default)
    }
    if list(inputs) == list(map(str, range(len(inputs)))):
        return tuple(inputs.values())
    return inputs.get("", inputs)


@torch.no_grad()
def resolve_output_count(build: Callable[..., Any], description: Description) -> Description:
    """Return `description` with the number of outputs at which the model fits its `target_shape`.

    Integers of shape (4,) may be four labels or a class for each of four tokens. Floats of shape
    (1, 8, 8) may need one channel or 64 values. Only the model can tell.
    """
    preprocessing = dict(description.preprocessing)
    shape = preprocessing.pop("target_shape")
    description = replace(description, preprocessing=preprocessing)
    if description.classes is None:
        candidates = [
            replace(description, outputs=n) for n in dict.fromkeys((shape[0], shape[-1], 1))
        ]
    else:
        has_names = len(description.classes) == shape[0]
        classes = description.classes if has_names else tuple(map(str, range(shape[0])))
        multi_label = add_preprocessing(description, multi_label=True)
        candidates = [replace(multi_label, outputs=shape[0], classes=classes)]
    if "inputs" not in preprocessing:
        return candidates[0]
    targets = torch.empty(2, *shape, device="meta")
    for candidate in candidates:
        with suppress(Exception):  # A model may reject a wrong number in any way.
            model, task = build_model(build, candidate).eval(), build("task", description=candidate)
            outputs = get_main_output(task.forward(model, create_zero_inputs(candidate, 2)))
            if outputs.shape == targets.shape or (
                candidate.classes is None and can_reshape_targets(outputs, targets)
            ):
                return candidate
    return description


class Workload:
    def __init__(
        self, build: Callable[..., Any], description: Description, seed: int, device: torch.device
    ) -> None:
        """`build(group, **context)` makes the run's choice for a group of settings."""
        if "target_shape" in description.preprocessing:
            description = resolve_output_count(build, description)
        self.device = device
        self.source: Source = build("data")
        self.task: Task = build("task", description=description)
        self._partition: Partition = build("partition")
        self._seed = seed
        torch.default_generator.manual_seed(seed)
        tokenizer = getattr(self.source, "tokenizer", None)
        module = build_model(build, description, tokenizer)
        self._export = getattr(module, "export_to_run", None) or create_adapter_export(module)
        self.model = FlatModel(module, device, saves_frozen_base=not is_tokenized(description))
        self.description = adapt_description(description, module)

    @cached_property
    def data(self) -> Data:
        key = (self.source, self.description, self.device)
        if not _loaded or _loaded[0][0] != key:
            clear_data_cache()
            _loaded.append((key, self.source.load(self.description, self.device)))
        check_model_on_data(self.model, self.task, _loaded[0][1])
        return _loaded[0][1]

    def create_partitions(self, client_count: int) -> Partitions:
        """Return each client's training indices. A natural partition ignores `client_count`."""
        data, key = self.data, (self._partition, client_count, self._seed)
        if not any(other is data and other_key == key for other, other_key, _ in _partitioned):
            rng = np.random.default_rng(self._seed)
            parts = self._partition.split(data, client_count, rng)
            if not isinstance(parts, Partitions):
                parts = Partitions.from_parts(list(parts.values()), list(parts))
            _partitioned[:] = [(data, key, parts)]
        return _partitioned[0][2]

    def export_model(self, directory: Path) -> None:
        """Write the model in its library's format too, if it has one."""
        if self._export is not None:
            self._export(directory)
