"""A trained language model's answers to new prompts, and a tagger's tags for new words."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workloads.data.corpus.encoder import RowEncoder
from workloads.data.corpus.records import (
    Message,
    RecordReader,
    decode_row,
    find_field,
    get_field,
    is_json_lines,
    locate_errors,
)
from workloads.language import get_position_count
from workloads.task import Task, get_main_output

Prompt = str | list[str] | list[Message]
"""A text, the words of a sentence, or a conversation."""


class TextPredictor:
    """Decoding is greedy, so a prompt always has the same answer."""

    def __init__(
        self, module: nn.Module, task: Task, tokenizer_name: str | None, device: torch.device
    ) -> None:
        self._module, self._task, self._device = module, task, device
        self._encoder = RowEncoder(tokenizer_name, task.description)
        self._classes = task.description.classes

    def predict_file(
        self, path: Path, reader: RecordReader, max_new_tokens: int
    ) -> Iterator[tuple[int, str | list[str]]]:
        """Yield the number of each line that is not blank, and the prediction for it."""
        for line_number, line in reader.iterate_lines(path):
            with locate_errors(path, line_number):
                prompt: Prompt = line.rstrip("\n")
                if is_json_lines(path):
                    prompt = self._parse_prompt(decode_row(line), reader.input_field)
                prediction = self.predict_prompt(prompt, max_new_tokens)
            yield line_number, prediction

    def _parse_prompt(self, row: dict[str, Any], input_field: str | None) -> Prompt:
        names = ("tokens", "text") if self._classes else ("messages", "prompt", "text")
        kind = str | list[str] if self._classes else str | list[Message]
        prompt: Prompt = get_field(row, input_field or find_field(row, names), kind)
        return prompt

    @torch.no_grad()
    def predict_prompt(self, prompt: Any, max_new_tokens: int) -> str | list[str]:
        """Return the text that follows a `Prompt` or, in token classification, each word's tag."""
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens={max_new_tokens} must be at least 1")
        if self._classes is not None:
            words = prompt.split() if isinstance(prompt, str) else prompt
            return self._tag_words(words, self._classes)
        if not (ids := self._encode_prompt(prompt)):
            raise ValueError("the prompt is empty")
        has_generate = hasattr(self._module, "generate")
        generate = self._generate_with_transformers if has_generate else self._generate_in_window
        return self._encoder.tokenizer.decode(generate(ids, max_new_tokens))

    def _encode_prompt(self, prompt: str | list[Message]) -> list[int]:
        encoder = self._encoder
        if not isinstance(prompt, str):  # A row of the training data still has its answer.
            has_answer = bool(prompt) and prompt[-1].role == "assistant"
            return encoder.encode_prompt(prompt[:-1] if has_answer else prompt, is_pair=False)
        if self._task.description.preprocessing["format"] == "text":
            return encoder.tokenizer.encode(prompt, add_special_tokens=True)
        return encoder.encode_prompt([Message("user", prompt)], is_pair=True)

    def _generate_with_transformers(self, ids: list[int], max_new_tokens: int) -> list[int]:
        model: Any = self._module
        prefix_length = 1 if self._encoder.is_encoder_decoder else len(ids)
        if position_count := get_position_count(model):
            if len(ids) >= position_count:
                raise ValueError(
                    f"the prompt has {len(ids)} tokens, and the model {position_count} positions"
                )
            max_new_tokens = min(max_new_tokens, position_count - prefix_length)
        stored_ids = model.generation_config.eos_token_id
        stored_ids = [stored_ids] if isinstance(stored_ids, int) else stored_ids or []
        input_ids = torch.tensor([ids], device=self._device)
        output = model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            eos_token_id=[*self._encoder.end_ids, *stored_ids] or None,
        )
        new_ids: list[int] = output[0, prefix_length:].tolist()
        return new_ids

    def _generate_in_window(self, ids: list[int], max_new_tokens: int) -> list[int]:
        """The model sees the last `data.max_length` tokens, as in training."""
        new_ids: list[int] = []
        while len(new_ids) < max_new_tokens:
            window = (ids + new_ids)[-self._encoder.max_length :]
            next_id = int(
                self._compute_logits(torch.tensor([window]).to(self._device))[-1].argmax()
            )
            if next_id in self._encoder.end_ids:
                break
            new_ids.append(next_id)
        return new_ids

    def _tag_words(self, words: Sequence[str], classes: Sequence[str]) -> list[str]:
        """A sentence longer than `data.max_length` is tagged in parts."""
        tags: list[str] = []
        while remaining_words := words[len(tags) :]:
            ids, word_indices = self._encoder.encode_words(remaining_words)
            input_ids = torch.tensor([ids], device=self._device)
            inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
            predicted = self._compute_logits(inputs).argmax(dim=-1).tolist()
            by_word = dict(zip(word_indices, (classes[index] for index in predicted), strict=True))
            # A word without tokens, such as a control character, has no tag.
            tags += [by_word.get(index, "") for index in range(max([0, *word_indices]) + 1)]
        return tags

    def _compute_logits(self, inputs: Any) -> torch.Tensor:
        """Return the logits (length, outputs) of a batch's only example."""
        return get_main_output(self._task.forward(self._module, inputs))[0]
