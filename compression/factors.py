"""Quantized leading singular terms of matrices, for `compression.lowrank`.

Products with a matrix run on its device. The decompositions are tiny, and run on the host, where
they are faster. All matrices share each transfer, so their number adds no synchronisation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from compression.scales import truncate_to_scales
from compression.tensor_ops import CPU, transfer_tensors

MAX_INTEGER = 2**14
# The factors' rounding step, over the standard deviation of the remainder plus its noise.
_RESOLUTION = 3.0
# Below 0.5, it gives the factors a dead zone. Their bias is corrected by the remainder.
_ROUNDING_OFFSET = 0.42
# The factors' code is nearer to its entropy bound than the remainder's.
_FACTOR_COST = 0.75


class MatrixSpec(NamedTuple):
    matrix: Tensor
    norm: float
    noise_level: float
    """The noise variance of the remainder's code at high rates; see `compute_relative_variance`."""
    max_rank: int


class Factors(NamedTuple):
    """The matrix `left.T @ diag(scales) @ right`. Both sides hold integers, one row a term."""

    scales: Tensor
    left: Tensor
    right: Tensor

    def add_to(self, matrix: Tensor, sign: int = 1) -> None:
        if len(self.scales):
            matrix.addmm_(self.left.T * self.scales, self.right, alpha=sign)


def compute_relative_variance(noise_level: ArrayLike, variance: ArrayLike) -> np.ndarray:
    """Return the ratio V of noise to signal that minimizes V * variance + noise_level * rate.

    An unbiased code has the rate log(1 + 1 / V), so V * (1 + V) = noise_level / variance.
    """
    ratio = np.divide(noise_level, variance)
    relative_variance: np.ndarray = ratio / (0.5 + np.sqrt(0.25 + ratio))
    return relative_variance


def factorize_matrices(specs: Sequence[MatrixSpec], generator: np.random.PCG64) -> list[Factors]:
    """Return, for each matrix, the leading singular terms that save more bits than they cost."""
    in_range = [1e-15 < spec.norm < 1e15 for spec in specs]
    selected = [spec for spec, is_selected in zip(specs, in_range, strict=True) if is_selected]
    factors = iter(_factorize(selected, generator) if selected else ())
    return [
        next(factors) if is_selected else _create_empty_factors(spec.matrix)
        for spec, is_selected in zip(specs, in_range, strict=True)
    ]


def _create_empty_factors(matrix: Tensor) -> Factors:
    return Factors(matrix.new_empty(0), *(matrix.new_empty(0, length) for length in matrix.shape))


def _factorize(specs: Sequence[MatrixSpec], generator: np.random.PCG64) -> list[Factors]:
    """A randomised range finder (Halko, Martinsson and Tropp, 2011), on matrices of norm 1."""
    matrices, device = [spec.matrix for spec in specs], specs[0].matrix.device
    draw_normal = np.random.Generator(generator).standard_normal
    probes = [
        torch.from_numpy(draw_normal((s.max_rank, len(s.matrix)), np.float32) / np.float32(s.norm))
        for s in specs
    ]
    sketches = [
        probe @ matrix @ matrix.T
        for probe, matrix in zip(transfer_tensors(probes, device), matrices, strict=True)
    ]
    bases = [torch.linalg.qr(sketch.T).Q.T for sketch in transfer_tensors(sketches, CPU)]
    projections = list(map(torch.matmul, transfer_tensors(bases, device), matrices))
    grams = transfer_tensors([projection @ projection.T for projection in projections], CPU)
    terms = [tensor for parts in map(_select_terms, specs, bases, grams) for tensor in parts]
    terms = transfer_tensors(terms, device)
    return [
        Factors(scales, left, _round_factor(rotation @ projection))
        for scales, left, rotation, projection in zip(
            terms[::3], terms[1::3], terms[2::3], projections, strict=True
        )
    ]


def _round_factor(values: Tensor) -> Tensor:
    return values.abs().add_(_ROUNDING_OFFSET).floor_().copysign_(values)


def _select_terms(spec: MatrixSpec, basis: Tensor, gram: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scales, the left factor, and the map from the projection to the right factor."""
    # NumPy's eigh would wake a second thread pool, which then spins during training.
    energies, vectors = map(Tensor.numpy, torch.linalg.eigh(gram.double()))
    energies, vectors = energies[::-1].clip(min=0), vectors.T[::-1]
    rank, resolution = _choose_rank(spec, energies)
    singular_values, rotation = np.sqrt(energies[:rank]), vectors[:rank] / resolution
    left = torch.from_numpy((rotation * singular_values[:, None]).astype(np.float32)) @ basis
    scales = torch.from_numpy(truncate_to_scales(resolution**2 / singular_values))
    return scales, _round_factor(left), torch.from_numpy(rotation.astype(np.float32))


def _choose_rank(spec: MatrixSpec, energies: np.ndarray) -> tuple[int, float]:
    """Return the rank and the factors' rounding step that minimize noise plus bits.

    `energies` are the squared singular values, in decreasing order. The cost of each rank is that
    of `compute_relative_variance` for its remainder, plus its factors' bits in the same unit.
    """
    size, ranks = spec.matrix.numel(), np.arange(len(energies) + 1)
    omitted_energies = (spec.norm**2 - np.cumsum([0, *energies])).clip(min=1e-6 * spec.norm**2)
    squared_resolutions = np.zeros(len(ranks))
    for _ in range(3):  # The remainder includes the factors' rounding errors.
        rounding_energies = ranks * sum(spec.matrix.shape) * squared_resolutions / 12
        variances = (omitted_energies + rounding_energies) / size
        ratios = compute_relative_variance(spec.noise_level, variances)
        squared_resolutions = _RESOLUTION**2 * variances * (1 + ratios)
    costs = size * (ratios * variances / spec.noise_level + np.log1p(1 / ratios))
    for length in spec.matrix.shape:
        # A Gaussian rounded to integers has an entropy of about log(1 + 2 pi e variance) / 2.
        entropies = np.log1p(17 * energies / (length * squared_resolutions[:, None]))
        costs += _FACTOR_COST * length * np.tril(entropies, -1).sum(1)
    rank = int(costs.argmin())
    return rank, max(math.sqrt(squared_resolutions[rank]), spec.norm / MAX_INTEGER)
