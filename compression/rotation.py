"""A random rotation, and an unbiased quantizer for the Gaussian coefficients that it produces.

The quantizer has a dead zone, and its result is scaled so that its projection on the input is the
input. Over the rotations it is then unbiased, as in EDEN (Vargaftik et al., arXiv 2108.08842). With
a noise variance of V times the signal's, it needs about 1 / V bits a value for V above 2. The
rate-distortion bound is 0.72 / V, and stochastic rounding needs about 5 / V.
"""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from compression.pcg64 import draw_bytes

# A magnitude is rounded up from this fraction of a step below an integer; 0.5 has no dead zone.
_ROUNDING_OFFSET = 0.375
# An FFT that exceeds the processor's cache takes several times longer for each value.
_MAX_BLOCK_LENGTH = 2**17


def get_block_shape(size: int) -> tuple[int, int]:
    """Return the number of blocks that hold `size` values, and a length that the FFT is fast for.

    The length is even. Padding adds at most 1/8 to `size`.
    """
    length = -(-size // -(-size // _MAX_BLOCK_LENGTH))
    unit = 1 << max(length.bit_length() - 5, 1)
    length = -(-length // unit) * unit
    return -(-size // length), length


def draw_signs(seed: int, count: int, device: torch.device) -> Tensor:
    return (
        draw_bytes(np.random.PCG64(seed), count, device).view(torch.int8).float().add_(0.5).sign_()
    )


def rotate_blocks(blocks: Tensor, signs: Tensor) -> Tensor:
    """Apply `signs` and a unitary FFT to each row, twice: once would map a spike to a sinusoid."""
    for _ in range(2):
        pairs = torch.view_as_complex((blocks * signs).view(len(blocks), -1, 2))
        blocks = torch.view_as_real(torch.fft.fft(pairs, norm="ortho")).view_as(signs)
    return blocks


def unrotate_blocks(blocks: Tensor, signs: Tensor) -> Tensor:
    for _ in range(2):
        pairs = torch.fft.ifft(torch.view_as_complex(blocks.view(len(blocks), -1, 2)), norm="ortho")
        blocks = torch.view_as_real(pairs).view_as(signs).mul_(signs)
    return blocks


def quantize_coefficients(coefficients: Tensor, scales: Tensor) -> Tensor:
    """Return integers as floats. `coefficients * scales` are in units of the step."""
    return coefficients.abs().mul_(scales).add_(_ROUNDING_OFFSET).floor_().copysign_(coefficients)


def compute_relative_steps(relative_variances: ArrayLike) -> np.ndarray:
    """Return step / standard deviation, for each ratio of noise variance to signal variance."""
    log_variances, log_steps = _build_variance_table()
    steps: np.ndarray = np.exp(np.interp(np.log(relative_variances), log_variances, log_steps))
    return steps


@cache
def _build_variance_table() -> tuple[np.ndarray, np.ndarray]:
    """For y ~ N(0, 1) and its level q, the relative noise variance is E[q**2] / E[q y]**2 - 1."""
    steps = torch.logspace(-7, 2.5, 39, base=2, dtype=torch.float64)
    levels = torch.arange(1, 1200, dtype=torch.float64)
    thresholds = steps[:, None] * (levels - _ROUNDING_OFFSET)
    squares = (torch.erfc(thresholds / math.sqrt(2)) * (2 * levels - 1)).sum(1)
    products = torch.exp(-(thresholds**2) / 2).sum(1) * math.sqrt(2 / math.pi)
    return (squares / products**2 - 1).log().numpy(), steps.log().numpy()
