"""Which head of a Hugging Face model fits a checkpoint and a run's data."""

import statistics
from typing import Any, Literal

from workloads.hub import import_transformers
from workloads.language import is_tokenized
from workloads.source import Description

Head = Literal["auto", "classification", "token_classification", "causal_lm", "seq2seq"]

_PROMPT_COLUMNS = ("prompt", "instruction")
_MIN_SENTENCE_WORD_COUNT = 4


def resolve_head(head: Head, config: Any, description: Description) -> Head:
    """Return the one head that fits, or raise `ValueError` if `head` names another."""
    expected: Head
    if not is_tokenized(description):
        expected, advice = "classification", "For text generation or tagged words set data=text"
    elif description.classes is not None:
        expected, advice = "token_classification", "The data has a tag for each word"
    elif (generating_head := _find_generating_head(config)) is not None:
        expected, advice = generating_head, "For a classifier of texts set data=hf"
    else:
        raise ValueError(
            f"model.pretrained is a {config.model_type} model, which can't generate text: choose "
            "a decoder or an encoder-decoder, or classify texts with data=hf"
        )
    if head not in ("auto", expected):
        raise ValueError(
            f"head={head} doesn't fit this checkpoint and data, which need {expected}. {advice}"
        )
    return expected


def reject_ambiguous_classes(config: Any, description: Description) -> None:
    """Raise `ValueError` if the classes of `data=hf` may be answers for the model to generate."""
    if description.preprocessing.get("kind") != "text" or not _find_generating_head(config):
        return
    word_count = statistics.median(len(name.split()) for name in description.classes or [""])
    column = str(description.preprocessing.get("column")).lower()
    if column in _PROMPT_COLUMNS or word_count >= _MIN_SENTENCE_WORD_COUNT:
        raise ValueError(
            "model.head=auto is ambiguous: the checkpoint generates text, and data=hf makes each "
            "value of data.label a class. To train it to write them set data=text, and for a "
            "classifier model.head=classification"
        )


def _find_generating_head(config: Any) -> Head | None:
    """BERT has a causal class too, but its attention would see each target."""
    transformers = import_transformers()
    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq"
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_decoder = getattr(config, "is_decoder", False) or not is_encoder
    is_causal = is_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return "causal_lm" if is_causal else None
