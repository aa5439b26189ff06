"""model=gpt: a decoder-only transformer over bytes, to train from scratch."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workloads.source import Description

VOCABULARY_SIZE = 256
_HEAD_SIZE = 32
_INITIAL_STD = 0.02
_ROTARY_BASE = 10_000


def gpt(description: Description, width: int = 128, depth: int = 4) -> nn.Module:
    is_sequence = description.preprocessing.get("kind") not in ("image", "table")
    if not is_sequence or description.outputs > VOCABULARY_SIZE:
        raise ValueError(
            "model=gpt needs sequences of bytes, with at most 256 classes for each position: use "
            "data=text without data.tokenizer"
        )
    return GPT(width, depth)


class GPT(nn.Module):
    """GPT-2's blocks without biases or dropout. Rotary positions allow any sequence length."""

    class_axis = -1

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        if width < 1 or width % _HEAD_SIZE:
            raise ValueError(f"width={width} must be a positive multiple of {_HEAD_SIZE}")
        if depth < 1:
            raise ValueError(f"depth={depth} must be at least 1")
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, VOCABULARY_SIZE, bias=False)
        self._checkpoint: Callable[..., Tensor] | None = None
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                # The residual stream sums 2 * depth outputs.
                divisor = math.sqrt(2 * depth) if name.endswith("_output") else 1
                nn.init.normal_(layer.weight, std=_INITIAL_STD / divisor)

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: Mapping[str, Any]
    ) -> None:
        """The signature is that of transformers. No block draws random numbers."""
        self._checkpoint = partial(
            checkpoint, preserve_rng_state=False, **gradient_checkpointing_kwargs
        )

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return the logits (batch, length, 256) of the byte after each of `input_ids`."""
        x = self.embedding(input_ids)
        cos, sin = _compute_rotations(input_ids.shape[1], x.device)
        for block in self.blocks:
            x = self._checkpoint(block, x, cos, sin) if self._checkpoint else block(x, cos, sin)
        logits: Tensor = self.head(self.norm(x))
        return logits


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention_input = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_input = nn.Linear(width, 4 * width, bias=False)
        self.mlp_output = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.attention_input(self.attention_norm(x)).unflatten(-1, (3, -1, _HEAD_SIZE))
        query, key, value = (part.transpose(1, 2) for part in heads.unbind(2))
        attended = nn.functional.scaled_dot_product_attention(
            _rotate_pairs(query, cos, sin), _rotate_pairs(key, cos, sin), value, is_causal=True
        )
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        output: Tensor = self.mlp_output(nn.functional.gelu(self.mlp_input(self.mlp_norm(x))))
        return x + output


def _compute_rotations(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the factors of `_rotate_pairs` (Su et al., arXiv 2104.09864), (length, head size)."""
    exponents = torch.arange(0, _HEAD_SIZE, 2, device=device) / _HEAD_SIZE
    angles = torch.arange(length, device=device)[:, None] * _ROTARY_BASE**-exponents
    return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(_HEAD_SIZE // 2, -1), sin).to(x.dtype)
