"""What a run on `data=text` records in its description, and its loss."""

import logging
import math

from torch import Tensor, nn

from workloads.source import Description
from workloads.versions import add_preprocessing

log = logging.getLogger("fedcams")

TOKENS_KIND = "tokens"


def is_tokenized(description: Description) -> bool:
    """Whether the run has `data=text`."""
    return description.preprocessing.get("kind") == TOKENS_KIND


def predicts_tokens(description: Description) -> bool:
    """Whether the targets are token ids, and not the tags of token classification."""
    return is_tokenized(description) and description.classes is None


def is_encoder_decoder(description: Description) -> bool:
    return bool(description.preprocessing.get("is_encoder_decoder"))


def adapt_description(description: Description, module: nn.Module) -> Description:
    """Add what the encoding of `data=text` must know about a transformers model in `module`."""
    if not is_tokenized(description):
        return description
    if getattr(_find_config(module), "is_encoder_decoder", False):
        description = add_preprocessing(description, is_encoder_decoder=True)
    position_count = get_position_count(module)
    if 0 < position_count < description.preprocessing["max_length"]:
        log.info("data.max_length is reduced to the model's %d positions", position_count)
        description = add_preprocessing(description, max_length=position_count)
    return description


def get_position_count(module: nn.Module) -> int:
    """Return the longest sequence that a transformers model takes, or 0 without a limit."""
    return max(0, getattr(_find_config(module), "max_position_embeddings", None) or 0)


def _find_config(module: nn.Module) -> object:
    return next((child.config for child in module.modules() if hasattr(child, "config")), None)


def compute_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy over the labelled `targets`, or 0 if there are none."""
    if logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"the model gives outputs of shape {tuple(logits.shape)} for targets of shape "
            f"{tuple(targets.shape)}, and data=text needs (batch, length, vocabulary size): use "
            "model=gpt or model=hf"
        )
    total = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return total / (targets >= 0).sum().clamp(min=1)


def compute_perplexity(loss: float) -> float:
    """Return exp(`loss`), limited to about 1e304 so that it is a JSON number."""
    return math.exp(min(loss, 700))
