"""A Hugging Face checkpoint with the head that a run needs, and its load report checked."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from workloads.data.agreement import find_class_indices, format_list
from workloads.hub import import_transformers


class LoadedModel(NamedTuple):
    model: Any
    new_keys: set[str]
    """The tensors whose values are not the checkpoint's."""
    head_modules: list[str]
    """The modules that train in full beside an adapter."""


def load_classifier(
    auto_class: Any,
    pretrained: str,
    revision: str | None,
    classes: Sequence[str],
    *,
    allow_missing_weights: bool,
    dtype: str,
) -> LoadedModel:
    """Load `pretrained` with one output for each of `classes`.

    The output layer is kept if the checkpoint has the same class names, in any order and letter
    case. Otherwise it is initialised at random.

    Raises:
        ValueError: The checkpoint lacks a weight outside the head, or has it in another shape.
    """
    stored_labels = load_config(pretrained, revision).id2label
    model, report, new_keys = _load_checkpoint(
        auto_class,
        pretrained,
        revision=revision,
        dtype=dtype,
        id2label=dict(enumerate(classes)),
        label2id={name: index for index, name in enumerate(classes)},
    )
    # `pipeline` chooses between softmax and sigmoid by this.
    model.config.problem_type = "single_label_classification" if len(classes) > 1 else "regression"
    output_keys = _find_output_keys(model)
    head_modules = _list_head_modules(model, new_keys, output_keys)
    missing_keys = sorted(
        key
        for key in new_keys
        if not key.startswith(tuple(f"{name}." for name in head_modules))
        and not key.endswith("num_batches_tracked")
    )
    if not allow_missing_weights:
        _reject_missing_keys(model, missing_keys, report)
    stored_classes = [str(stored_labels[index]) for index in sorted(stored_labels)]
    stored_indices = find_class_indices(classes, stored_classes).tolist()
    if stored_indices != list(range(len(classes))):
        loaded_layer = [model.get_parameter(key) for key in sorted(output_keys - new_keys)]
        _adapt_output_layer(loaded_layer, stored_indices, model.config)
        new_keys |= output_keys
    return LoadedModel(model, new_keys, head_modules)


def load_generator(
    auto_class: Any, pretrained: str, revision: str | None, dtype: str
) -> LoadedModel:
    """Load a language model. Raise `ValueError` if the checkpoint lacks any of its weights."""
    model, report, new_keys = _load_checkpoint(
        auto_class, pretrained, revision=revision, dtype=dtype
    )
    _reject_missing_keys(model, sorted(new_keys), report)
    return LoadedModel(model, set(), [])


def load_config(pretrained: str, revision: str | None) -> Any:
    return import_transformers().AutoConfig.from_pretrained(
        pretrained, revision=revision, trust_remote_code=False
    )


def _load_checkpoint(auto_class: Any, pretrained: str, **options: Any) -> tuple[Any, Any, set[str]]:
    """Return the model, its load report, and the keys whose values are not the checkpoint's."""
    model, report = auto_class.from_pretrained(
        pretrained,
        ignore_mismatched_sizes=True,
        use_safetensors=True,
        output_loading_info=True,
        trust_remote_code=False,
        **options,
    )
    return model, report, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _reject_missing_keys(model: Any, missing_keys: list[str], report: Any) -> None:
    if missing_keys:
        unexpected_keys = sorted(report["unexpected_keys"])
        raise ValueError(
            f"the checkpoint lacks {len(missing_keys)} weight(s) of {type(model).__name__}, or has "
            f"them in another shape, such as {format_list(missing_keys, 2)}"
            + f". It has others, such as {format_list(unexpected_keys, 2)}"
            * bool(unexpected_keys)
        )


def _find_output_keys(model: Any) -> set[str]:
    """Return the parameters whose shape depends on the number of classes."""
    config = copy.deepcopy(model.config)
    config.num_labels += 1
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in type(model)(config).named_parameters()}
    return {name for name, tensor in model.named_parameters() if tensor.shape != shapes[name]}


def _list_head_modules(model: Any, new_keys: set[str], output_keys: set[str]) -> list[str]:
    """Return the modules beside the body, the output layer, and a pooler that is new.

    Checkpoints of masked language models have no pooler.
    """
    sizes = {
        name: sum(parameter.numel() for parameter in child.parameters())
        for name, child in model.named_children()
    }
    if (body := model.base_model_prefix) not in sizes:  # As in CLIP's image classifier.
        body = max(sizes, key=sizes.__getitem__)
    names = {name for name, size in sizes.items() if size and name != body}
    names |= {key.rpartition(".")[0] for key in output_keys if key.startswith(f"{body}.")}
    if any(key.startswith(f"{body}.pooler.") for key in new_keys):
        names.add(f"{body}.pooler")
    return sorted(names)


@torch.no_grad()
def _adapt_output_layer(
    parameters: list[nn.Parameter], stored_indices: list[int], config: Any
) -> None:
    """`stored_indices` has the checkpoint's index for each of the run's classes, or -1."""
    is_permutation = sorted(stored_indices) == list(range(len(stored_indices)))
    for parameter in parameters:
        if is_permutation:
            parameter.copy_(parameter[stored_indices])
        elif parameter.dim() > 1:
            parameter.normal_(std=getattr(config, "initializer_range", 0.02))
        else:
            parameter.zero_()
