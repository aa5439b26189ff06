"""A run's Hugging Face model as the directories `huggingface/` and `adapter/`."""

import copy
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from workloads.frozen_base import compute_digest, find_peft_model

EXPORT_DIRECTORY = "huggingface"
_PEFT_PREFIX = "base_model.model."


def compute_frozen_digests(peft_model: Any, new_keys: set[str]) -> dict[str, bytes]:
    """Return the digest of each tensor of the base that loading the pretrained model reproduces."""
    return {
        key: compute_digest([tensor])
        for key, tensor in _iterate_base_tensors(peft_model)
        if key.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".") not in new_keys
    }


def _iterate_base_tensors(peft_model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that peft doesn't save: buffers, and the weights of the base model."""
    for key, tensor in peft_model.state_dict(keep_vars=True).items():
        is_adapter = not {"original_module", *peft_model.peft_config}.isdisjoint(key.split("."))
        if isinstance(tensor, Tensor) and not is_adapter:
            yield key, tensor


def create_adapter_export(module: nn.Module) -> Callable[[Path], None] | None:
    """Return the function that writes `adapter/` for a custom model, if it has an adapter."""
    if not hasattr(peft_model := find_peft_model(module), "save_pretrained"):
        return None
    return partial(export_model, peft_model, None, compute_frozen_digests(peft_model, set()))


def export_model(
    model: Any,
    tokenizer: Any,
    frozen_digests: Mapping[str, bytes],
    run_directory: Path,
    *,
    merge: bool = False,
) -> None:
    """Write the adapter or, without one, the model. `merge` adds the model with its adapter."""
    with tempfile.TemporaryDirectory(prefix=".", dir=run_directory) as temporary_name:
        staging_directory = Path(temporary_name)
        if hasattr(model, "peft_config"):
            _save_adapter(model, frozen_digests, directory := staging_directory / "adapter")
            model = copy.deepcopy(model).merge_and_unload() if merge else None
        if model is not None:
            model.save_pretrained(directory := staging_directory / EXPORT_DIRECTORY)
        if tokenizer is not None:
            tokenizer.save_pretrained(directory)
        # safetensors writes mode 0600, and a config file has the mode that the umask gives.
        for path in staging_directory.rglob("*.safetensors"):
            shutil.copymode(next(path.parent.glob("*config.json")), path)
        for directory in list(staging_directory.iterdir()):
            shutil.rmtree(run_directory / directory.name, ignore_errors=True)
            directory.rename(run_directory / directory.name)


def _save_adapter(peft_model: Any, frozen_digests: Mapping[str, bytes], directory: Path) -> None:
    """Save the adapter with each tensor of the base that is not the pretrained model's.

    Training moves BatchNorm's statistics, and `model.weights` can replace any weight. peft loads
    every key of the file into the model.
    """
    peft_model.save_pretrained(directory, save_embedding_layers=False)
    changed = {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in _iterate_base_tensors(peft_model)
        if frozen_digests.get(key) != compute_digest([tensor])
    }
    # An adapter that is not named `default` has a subdirectory.
    for path in list(directory.rglob("adapter_model.safetensors")) if changed else ():
        tensors = safetensors.torch.load(path.read_bytes()) | changed
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
