"""A dialogue or a tagged sentence as a model's input ids and target ids."""

from collections.abc import Sequence
from typing import NamedTuple

from workloads.data.agreement import find_class_indices
from workloads.data.corpus.records import Dialogue, Message, TaggedWords
from workloads.data.corpus.tokenizers import PretrainedTokenizer, load_tokenizer
from workloads.hub import get_pinned_revision
from workloads.language import is_encoder_decoder
from workloads.source import DataError, Description
from workloads.task import IGNORE_INDEX


class EncodedRow(NamedTuple):
    input_ids: list[int]
    target_ids: list[int]
    is_truncated: bool


class RowEncoder:
    """Training and generation share it, so a prompt has the same ids in both."""

    def __init__(self, tokenizer_name: str | None, description: Description) -> None:
        revision = get_pinned_revision(description, tokenizer_name) if tokenizer_name else None
        tokenizer = load_tokenizer(tokenizer_name, revision, for_words=bool(description.classes))
        self.tokenizer, self._classes = tokenizer, description.classes or ()
        self.max_length = int(min(description.preprocessing["max_length"], tokenizer.max_length))
        self.is_encoder_decoder = is_encoder_decoder(description)
        self.end_ids = [] if tokenizer.end_id is None else [tokenizer.end_id]
        self._chat_tokenizer: PretrainedTokenizer | None = None
        uses_template = description.preprocessing["chat_template"] and not self.is_encoder_decoder
        if uses_template and isinstance(tokenizer, PretrainedTokenizer):
            self._chat_tokenizer = tokenizer if tokenizer.pretrained.chat_template else None

    def encode_row(self, row: Dialogue | TaggedWords) -> EncodedRow:
        if isinstance(row, TaggedWords):
            return self._encode_tags(row)
        if self.is_encoder_decoder:
            return self._encode_source_and_target(row)
        ids, is_answer = self._encode_dialogue(row)
        targets = [i if flag else IGNORE_INDEX for i, flag in zip(ids, is_answer, strict=True)]
        length = min(len(ids), self.max_length)
        return EncodedRow(ids[: length - 1], targets[1:length], len(ids) > length)

    def encode_prompt(self, messages: Sequence[Message], *, is_pair: bool) -> list[int]:
        """Return the ids that precede the answer to `messages`."""
        if self._chat_tokenizer is not None:
            return self._chat_tokenizer.encode_chat_prompt(messages)
        text = _format_turns(messages, is_pair=is_pair)
        return self.tokenizer.encode(text, add_special_tokens=True)

    def encode_words(self, words: Sequence[str]) -> tuple[list[int], list[int]]:
        if not isinstance(self.tokenizer, PretrainedTokenizer):
            raise DataError("tagged words need a tokenizer: use model=hf, or set data.tokenizer")
        return self.tokenizer.encode_words(words, self.max_length)

    def _encode_dialogue(self, row: Dialogue) -> tuple[list[int], list[bool]]:
        """Return the ids, and for each whether the loss includes it."""
        if self._chat_tokenizer is not None:
            return self._chat_tokenizer.encode_chat(row.messages)
        ids: list[int] = []
        is_answer: list[bool] = []
        start = 0
        for index, message in enumerate(row.messages):
            if message.role == "assistant":
                text = _format_turns(row.messages[start:index], is_pair=row.is_pair)
                prompt = self.tokenizer.encode(text, add_special_tokens=not ids)
                answer = self.tokenizer.encode(message.content) + self.end_ids
                ids += prompt + answer
                is_answer += [False] * len(prompt) + [True] * len(answer)
                start = index + 1
        return ids, is_answer

    def _encode_source_and_target(self, row: Dialogue) -> EncodedRow:
        """The target is the last answer."""
        index = max(i for i, message in enumerate(row.messages) if message.role == "assistant")
        source = self.encode_prompt(row.messages[:index], is_pair=row.is_pair)
        target = self.tokenizer.encode(row.messages[index].content, add_special_tokens=True)
        is_truncated = max(len(source), len(target)) > self.max_length
        return EncodedRow(self._truncate_ids(source), self._truncate_ids(target), is_truncated)

    def _truncate_ids(self, ids: list[int]) -> list[int]:
        """Keep the last id, which is the end token of an encoder-decoder model."""
        return ids[:-1][: self.max_length - 1] + ids[-1:]

    def _encode_tags(self, row: TaggedWords) -> EncodedRow:
        """Only a word's first token has a target, so the scores count words."""
        ids, word_indices = self.encode_words(row.words)
        classes = find_class_indices(row.tags, self._classes).tolist()
        targets = [IGNORE_INDEX if i < 0 or classes[i] < 0 else classes[i] for i in word_indices]
        is_truncated = len(ids) == self.max_length and max(word_indices) < len(row.words) - 1
        return EncodedRow(ids, targets, is_truncated)


def _format_turns(messages: Sequence[Message], *, is_pair: bool) -> str:
    """Return the text before an answer, for a tokenizer without a chat template."""
    if is_pair:
        return messages[0].content
    return "".join(f"{message.role}: {message.content}\n" for message in messages) + "assistant:\n"
