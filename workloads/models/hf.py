"""model=hf: a pretrained classifier or language model, whole or through a LoRA adapter."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from workloads.data.corpus.tokenizers import PretrainedTokenizer
from workloads.data.images import IMAGENET_MEAN, IMAGENET_STD, convert_to_channels
from workloads.data.text import Tokenizer
from workloads.extras import require_extra
from workloads.hub import get_pinned_revision, import_transformers, resolve_commit
from workloads.language import TOKENS_KIND, predicts_tokens
from workloads.models.hf_checkpoint import load_classifier, load_config, load_generator
from workloads.models.hf_export import compute_frozen_digests, export_model
from workloads.models.hf_heads import Head, reject_ambiguous_classes, resolve_head
from workloads.models.hf_precision import compute_in_float32
from workloads.source import Description
from workloads.versions import add_preprocessing, get_model_pins, is_version_1

log = logging.getLogger("fedcams")

# For each head, the class of transformers and the task type of peft.
_HEAD_TYPES = {
    "image_classification": ("AutoModelForImageClassification", None),
    "classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "token_classification": ("AutoModelForTokenClassification", "TOKEN_CLS"),
    "causal_lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
}
_KIND_NAMES = {"text": "texts", "image": "images", TOKENS_KIND: "data=text"}


def hf(
    description: Description,
    pretrained: str,
    revision: str | None = None,
    lora_rank: int | None = None,
    lora_alpha: int = 16,
    lora_targets: tuple[str, ...] | None = None,
    data_tokenizer: str | None = None,
    head: Head = "auto",
) -> nn.Module:
    """With LoRA, only the adapter and a classifier's head train, so only they are sent.

    `data_tokenizer` is the run's `data.tokenizer`, which is exported with the model.
    """
    if lora_rank is not None and lora_rank < 1:
        raise ValueError(f"lora_rank={lora_rank} must be at least 1, or null to train all weights")
    kind = _get_kind(description)
    # Such a run's checkpoints hold all weights, and fix which of them train.
    is_unpinned_run = bool(get_model_pins(description).get("is_unpinned"))
    revision = get_pinned_revision(description, pretrained) or revision
    with _translate_errors(pretrained, kind):
        config = load_config(pretrained, revision)
    head = resolve_head(head, config, description)
    class_name, task_type = _HEAD_TYPES["image_classification" if kind == "image" else head]
    auto_class = getattr(import_transformers(), class_name)
    dtype = "auto" if kind == TOKENS_KIND and lora_rank is not None else "float32"
    with _translate_errors(pretrained, kind):
        if predicts_tokens(description):
            model, new_keys, head_modules = load_generator(auto_class, pretrained, revision, dtype)
        else:
            model, new_keys, head_modules = load_classifier(
                auto_class,
                pretrained,
                revision,
                description.classes or ("value",),
                allow_missing_weights=is_unpinned_run,
                dtype=dtype,
            )
        name = data_tokenizer or pretrained
        tokenizer = _attach_tokenizer(
            model, name, revision if name == pretrained else None, description
        )
    if kind == "image":
        _validate_image_shape(model.config, description)
    frozen_digests: dict[str, bytes] = {}
    if lora_rank is not None:
        with require_extra("hf", "LoRA"):
            import peft
        if is_unpinned_run:
            head_modules = ["classifier"] if kind == "image" else []
        lora_config = peft.LoraConfig(
            r=lora_rank,
            lora_alpha=lora_alpha,
            target_modules=list(lora_targets) if lora_targets else "all-linear",
            task_type=task_type,
            fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.modules()),
            modules_to_save=head_modules or None,
        )
        try:
            model = peft.get_peft_model(model, lora_config, revision=revision)
        except ValueError as error:
            raise ValueError(
                f"lora_rank={lora_rank} finds no layer to adapt ({error}): name them with "
                "model.lora_targets=[...], or set model.lora_rank=null"
            ) from error
        compute_in_float32(model)
        frozen_digests = compute_frozen_digests(model, new_keys)
    if head == "token_classification":
        model.class_axis = -1
    merge = head == "classification"  # A merged language model would be a copy of gigabytes.
    model.export_to_run = partial(export_model, model, tokenizer, frozen_digests, merge=merge)
    module: nn.Module = model
    return module


def _attach_tokenizer(model: Any, name: str, revision: str | None, description: Description) -> Any:
    """Return the tokenizer to export with `model`, or None for images."""
    if (kind := _get_kind(description)) == "image":
        return None
    if kind == "text":
        tokenizer = Tokenizer(name, description, revision).pretrained
        model.config.pad_token_id = tokenizer.pad_token_id
        return tokenizer
    tokenizer = PretrainedTokenizer(name, revision, for_words=bool(description.classes)).pretrained
    if tokenizer.vocab_size > (embedding_count := len(model.get_input_embeddings().weight)):
        raise ValueError(
            f"it has {embedding_count} token embeddings, and the tokenizer {tokenizer.vocab_size}"
        )
    return tokenizer


def pin_pretrained(
    component: Mapping[str, Any], description: Description, *, is_new_run: bool
) -> Description:
    """Store the Hub's commit in a new run, and adopt an image model's standardisation."""
    if get_model_pins(description):
        return description
    if not is_new_run:
        return add_preprocessing(description, model={"is_unpinned": True})
    name, kind = str(component["pretrained"]), _get_kind(description)
    with _translate_errors(name, kind):
        commit = resolve_commit(name, component.get("revision"))
        if kind == "image" and not is_version_1(description):
            description = _adopt_standardisation(name, commit, description)
        config = load_config(name, commit)
    if component.get("head") == "auto":
        reject_ambiguous_classes(config, description)
    # A directory's name is private to the server, and the description goes to every site.
    pins = {"pretrained": name if commit else None, "commit": commit}
    return add_preprocessing(description, model=pins)


def _adopt_standardisation(name: str, commit: str | None, description: Description) -> Description:
    """Replace the default `data.mean` and `data.std` by those of the model's image processor."""
    preprocessing, channel_count = description.preprocessing, description.input_shape[0]
    defaults = [
        convert_to_channels(values, channel_count) for values in (IMAGENET_MEAN, IMAGENET_STD)
    ]
    if [preprocessing["mean"], preprocessing["std"]] != defaults:
        return description
    path = import_transformers().utils.cached_file(
        name,
        "preprocessor_config.json",
        revision=commit,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    processor = json.loads(Path(path).read_bytes()) if path else {}
    values: list[Any] = [processor.get("image_mean"), processor.get("image_std")]
    if processor.get("do_normalize") is False:
        values = [0.0, 1.0]
    if None in values:
        return description
    mean, std = (convert_to_channels(np.ravel(value).tolist(), channel_count) for value in values)
    if [mean, std] != defaults:
        log.info("Images are standardised as %s expects: mean %s, std %s", name, mean, std)
    return add_preprocessing(description, mean=mean, std=std)


def _get_kind(description: Description) -> str:
    if (kind := description.preprocessing.get("kind")) not in _KIND_NAMES:
        raise ValueError("model=hf needs texts or images: use data=text, data=hf or data=folder")
    return str(kind)


@contextmanager
def _translate_errors(pretrained: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(
            f"pretrained={pretrained} can't be loaded for {_KIND_NAMES[kind]}: {error}"
        ) from error


def _validate_image_shape(config: Any, description: Description) -> None:
    channels, _, size = description.input_shape
    if channels != (expected := getattr(config, "num_channels", channels)):
        raise ValueError(f"this pretrained model needs data.channels={expected}")
    if config.model_type in ("vit", "deit") and size != config.image_size:
        raise ValueError(f"this pretrained model needs data.size={config.image_size}")
