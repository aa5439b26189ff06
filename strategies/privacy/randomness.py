"""Sampling and noise that no seed reproduces. Each draw has a new key from the system.

PyTorch's CPU generator keeps only 32 bits of a seed, which a server could search.
"""

import math
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_CHUNK_SIZE = 1 << 15  # Its float64 temporaries fit in a CPU's cache.


def draw_uniform(count: int) -> Tensor:
    """Return float64 values in (0, 1), with 52 random bits each."""
    cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16)))
    bits = np.frombuffer(cipher.encryptor().update(bytes(8 * count)), np.uint64)
    return torch.from_numpy((bits >> 12).view(np.int64)).double().add_(0.5).mul_(2.0**-52)


def draw_gaussian(count: int, standard_deviation: float) -> Tensor:
    """Return float32 values on the CPU, from the Box-Muller transform in float64."""
    noise = torch.empty(2, -(-count // 2))
    for chunk in noise.split(_CHUNK_SIZE, dim=1):
        radius, angle = draw_uniform(chunk.numel()).view(chunk.shape)
        radius.log_().mul_(-2 * standard_deviation**2).sqrt_()
        angle.mul_(2 * math.pi)
        chunk[0], chunk[1] = angle.cos().mul_(radius), angle.sin_().mul_(radius)
    return noise.view(-1)[:count]


def draw_noisy_count(count: int, epsilon: float) -> int:
    """Return `count` plus discrete Laplace noise, and at least 1."""
    first, second = (draw_uniform(2).log() / -epsilon).floor().tolist()  # Two geometric values.
    return max(1, count + int(first - second))


def sample_poisson(count: int, rate: float) -> Tensor:
    """Return the indices of a sample that has each of `count` with the probability `rate`."""
    return (draw_uniform(count) < rate).nonzero().view(-1)
