"""NumPy's PCG64 stream on any device, so that every machine draws the same random bits.

The generator's 128-bit state follows `s = a * s + increment`. After `i` steps it is therefore
`s + C_i * ((a - 1) * s + increment)`, where `C_i = 1 + a + ... + a**(i - 1)` doesn't depend on the
seed. With a table of `C_i`, a device computes all outputs at once.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 1 << 128
_LOW_32_BITS = 0xFFFFFFFF
_MAX_TABLE_LENGTH = 1 << 22
# Scalar tensors, because backends written in Python take no numbers in bitwise operators.
_LOW_HALF_MASK, _HALF_SHIFT, _ROTATION_MASK, _ROTATION_SHIFT = torch.tensor(
    [_LOW_32_BITS, 32, 63, 58]
)

_Uint128 = tuple[Tensor, Tensor]
"""The high and the low 64 bits, as int64."""


def draw_bytes(generator: np.random.PCG64, count: int, device: torch.device) -> Tensor:
    """Return the next `count` bytes of `generator.random_raw`, which NumPy never changes."""
    word_count = -(-count // 8)
    if device.type == "cpu":
        words = generator.random_raw(word_count).astype("<u8", copy=False)
        return torch.from_numpy(words.view(np.uint8)[:count])
    return compute_words(generator, word_count, device).view(torch.uint8)[:count]


def compute_words(generator: np.random.PCG64, count: int, device: torch.device) -> Tensor:
    """Return `generator.random_raw(count)` as int64, computed on `device`."""
    words = torch.empty(count, dtype=torch.int64, device=device)
    for chunk in words.split(_MAX_TABLE_LENGTH):
        state, increment = (generator.state["state"][key] for key in ("state", "inc"))
        high, low = _build_table(1 << len(chunk).bit_length(), device)
        factor = ((_MULTIPLIER - 1) * state + increment) % _MODULUS
        high, low = _multiply_add((high[: len(chunk)], low[: len(chunk)]), factor, state)
        # The output function rotates high ^ low to the right, by the state's top 6 bits.
        folded, rotation = high ^ low, (high >> _ROTATION_SHIFT) & _ROTATION_MASK
        complement = 63 - rotation
        shifted = (folded >> rotation) & ~(torch.full_like(folded, -2) << complement)
        torch.bitwise_or(shifted, (2 * folded) << complement, out=chunk)
        generator.advance(len(chunk))
    return words


@lru_cache(maxsize=4)
def _build_table(length: int, device: torch.device) -> _Uint128:
    """Return C_1 to C_length, by doubling: C_(m + j) = a**m * C_j + C_m."""
    high = torch.zeros(1, dtype=torch.int64, device=device)
    low, power, total = high + 1, _MULTIPLIER, 1
    while len(low) < min(length, _MAX_TABLE_LENGTH):
        next_high, next_low = _multiply_add((high, low), power, total)
        high, low = torch.cat([high, next_high]), torch.cat([low, next_low])
        power, total = power * power % _MODULUS, (power + 1) * total % _MODULUS
    return high, low


def _multiply_add(values: _Uint128, factor: int, addend: int) -> _Uint128:
    """Return `values * factor + addend` modulo 2**128. Products of int64 wrap around."""
    high, low = values
    x0, x1 = low & _LOW_HALF_MASK, _get_high_half(low)
    f0, f1 = factor & _LOW_32_BITS, factor >> 32 & _LOW_32_BITS
    first = x0 * f0 + (addend & _LOW_32_BITS)
    second = _get_high_half(first).add_(x1, alpha=f0).add_(addend >> 32 & _LOW_32_BITS)
    third = (second & _LOW_HALF_MASK).add_(x0, alpha=f1)
    carry = _get_high_half(second).add_(_get_high_half(third)).add_(x1, alpha=f1)
    carry.add_(high, alpha=_to_int64(factor)).add_(low, alpha=_to_int64(factor >> 64))
    return carry.add_(_to_int64(addend >> 64)), low * _to_int64(factor) + _to_int64(addend)


def _get_high_half(words: Tensor) -> Tensor:
    return (words >> _HALF_SHIFT) & _LOW_HALF_MASK


def _to_int64(value: int) -> int:
    """Return the low 64 bits of `value` as a signed integer."""
    return (value + 2**63) % 2**64 - 2**63
