"""Text to token ids and back: by a Hugging Face tokenizer, or as UTF-8 bytes."""

import re
from collections.abc import Sequence
from typing import Protocol

from workloads.data.corpus.records import Message
from workloads.data.text import load_pretrained_tokenizer, split_special_token

# Unicode reserves these noncharacters for a program's internal use.
_ANSWER_START, _ANSWER_END = "\ufdd0", "\ufdd1"
_REMOVE_MARKERS = str.maketrans("", "", _ANSWER_START + _ANSWER_END)


class TextTokenizer(Protocol):
    vocabulary_size: int
    max_length: float
    end_id: int | None
    """The token after a document or an answer."""

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class ByteTokenizer:
    vocabulary_size = 256
    max_length = float("inf")
    end_id: int | None = 0

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(index for index in ids if 0 < index < 256).decode(errors="replace")


class PretrainedTokenizer:
    """A special token in a user's text, such as `<|im_end|>`, is encoded as ordinary text."""

    def __init__(self, name: str, revision: str | None, *, for_words: bool) -> None:
        """With `for_words`, a byte-level tokenizer encodes each word as it does after a space."""
        options = {"add_prefix_space": True} if for_words else {}
        self.pretrained = pretrained = load_pretrained_tokenizer(name, revision, **options)
        self.vocabulary_size: int = len(pretrained)
        self.max_length: float = pretrained.model_max_length
        self.end_id: int | None = pretrained.eos_token_id
        added = [
            token.content for token in pretrained.added_tokens_decoder.values() if token.special
        ]
        tokens = sorted({*pretrained.all_special_tokens, *added}, key=len, reverse=True)
        pattern = "|".join(re.escape(token) for token in tokens if token[1:]) or "(?!)"
        self._special_tokens = re.compile(pattern)
        self._turn_end = re.compile(rf"\s*(?:{pattern})?\s*")

    def _escape_text(self, text: str) -> str:
        return self._special_tokens.sub(split_special_token, text.translate(_REMOVE_MARKERS))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        ids: list[int] = self.pretrained.encode(
            self._escape_text(text), add_special_tokens=add_special_tokens
        )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.pretrained.decode(ids, skip_special_tokens=True))

    def encode_words(self, words: Sequence[str], max_length: int) -> tuple[list[int], list[int]]:
        """Return the ids, and for each the index of the word that it starts, or -1."""
        encoding = self.pretrained(
            list(map(self._escape_text, words)),
            is_split_into_words=True,
            truncation=True,
            max_length=max_length,
        )
        indices = encoding.word_ids()
        pairs = zip(indices, [None, *indices], strict=False)
        return encoding["input_ids"], [-1 if i in (None, previous) else i for i, previous in pairs]

    def encode_chat_prompt(self, messages: Sequence[Message]) -> list[int]:
        """Return the ids after which the model writes the next answer."""
        contents = [self._escape_text(message.content) for message in messages]
        text = self._render_chat(messages, contents, add_generation_prompt=True)
        ids: list[int] = self.pretrained.encode(text, add_special_tokens=False)
        return ids

    def encode_chat(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """Return the ids, and for each whether it is in an answer or ends an answer's turn.

        Few templates mark their answers, so markers around each answer pass through the template.
        """
        contents = [self._escape_text(message.content) for message in messages]
        for index, message in enumerate(messages):
            if message.role == "assistant" and (answer := contents[index].strip()):
                marked = _ANSWER_START + answer + _ANSWER_END  # A template may strip whitespace.
                contents[index] = contents[index].replace(answer, marked, 1)
        marked_text = self._render_chat(messages, contents, add_generation_prompt=False)
        text = marked_text.translate(_REMOVE_MARKERS)
        markers = list(re.finditer(f"[{_ANSWER_START}{_ANSWER_END}]", marked_text))
        if not re.fullmatch(f"({_ANSWER_START}{_ANSWER_END})+", "".join(m[0] for m in markers)):
            raise ValueError("the chat template rewrites an answer: set data.chat_template=false")
        positions = [marker.start() - index for index, marker in enumerate(markers)]
        spans = [
            (start, turn_end.end())
            for start, end in zip(positions[::2], positions[1::2], strict=True)
            if (turn_end := self._turn_end.match(text, end))
        ]
        encoding = self.pretrained(text, add_special_tokens=False, return_offsets_mapping=True)
        return encoding["input_ids"], [
            any(start < token_end and token_start < end for start, end in spans)
            for token_start, token_end in encoding["offset_mapping"]
        ]

    def _render_chat(
        self, messages: Sequence[Message], contents: Sequence[str], *, add_generation_prompt: bool
    ) -> str:
        from jinja2 import TemplateError

        rows = [{"role": m.role, "content": c} for m, c in zip(messages, contents, strict=True)]
        try:
            return str(
                self.pretrained.apply_chat_template(
                    rows, tokenize=False, add_generation_prompt=add_generation_prompt
                )
            )
        except TemplateError as error:
            raise ValueError(f"the chat template rejects these messages: {error}") from error


def load_tokenizer(
    name: str | None, revision: str | None = None, *, for_words: bool = False
) -> TextTokenizer:
    if name is None:
        return ByteTokenizer()
    try:
        return PretrainedTokenizer(name, revision, for_words=for_words)
    except OSError as error:
        raise ValueError(f"the tokenizer of {name} can't be loaded: {error}") from error
