"""Texts to a model's inputs, through a Hugging Face tokenizer."""

import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workloads.data.agreement import normalize_name
from workloads.hub import import_transformers
from workloads.source import Batch, Description
from workloads.tensors import get_class_labels
from workloads.versions import is_version_1


class Tokenizer:
    def __init__(self, name: str, description: Description, revision: str | None = None) -> None:
        """`name` is a model on the Hub or a directory."""
        max_length = description.preprocessing["max_length"]
        options = {} if is_version_1(description) else {"split_special_tokens": True}
        self.pretrained = load_pretrained_tokenizer(name, revision, **options)
        # That option is not enough for T5, whose vocabulary has `</s>` as an ordinary piece too.
        tokens = [token for token in self.pretrained.all_special_tokens if options and token[1:]]
        self._special_tokens = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        if self.pretrained.pad_token is None:  # Models that only generate text have none.
            self.pretrained.pad_token = self.pretrained.eos_token
        self.pretrained.model_max_length = min(max_length, self.pretrained.model_max_length)
        self._lock = threading.Lock()  # A call changes the tokenizer's padding settings.

    def __call__(self, texts: list[str]) -> dict[str, Tensor]:
        texts = [
            self._special_tokens.sub(split_special_token, normalize_name(text)) for text in texts
        ]
        with self._lock:
            return dict(self.pretrained(texts, padding=True, truncation=True, return_tensors="pt"))


def load_pretrained_tokenizer(name: str, revision: str | None, **options: Any) -> Any:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=False, **options
    )
    _require_vocabulary(name, tokenizer)
    return tokenizer


def split_special_token(match: re.Match[str]) -> str:
    return f"{match[0][0]} {match[0][1:]}"


def _require_vocabulary(name: str, tokenizer: Any) -> None:
    """Without files, AutoTokenizer builds a tokenizer that maps every word to the unknown token."""
    file_names = sorted({"tokenizer.json", *tokenizer.vocab_files_names.values()})
    if any(Path(name, file_name).is_file() for file_name in file_names):
        return
    # SentencePiece's default vocabulary has one ordinary token, the word boundary.
    special_tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
    if len(tokenizer) - len(special_tokens) <= 1:
        raise ValueError(
            f"{name} has no tokenizer files ({' or '.join(file_names)}): add them with "
            "tokenizer.save_pretrained, or set data.tokenizer=NAME"
        )


@dataclass(frozen=True)
class TextExamples:
    read: Callable[[list[int]], list[str]]
    targets: Tensor
    tokenizer: Tokenizer
    device: torch.device

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def labels(self) -> np.ndarray | None:
        return get_class_labels(self.targets)

    def iterate_batches(
        self, indices: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        for part in indices.split(batch_size) if len(indices) else ():
            tokens = self.tokenizer(self.read(part.tolist()))
            inputs = {name: value.to(self.device) for name, value in tokens.items()}
            yield inputs, self.targets[part].to(self.device)
