"""The upload of `twoway`: a few rank-one terms for each matrix, and the remainder rotated.

An unbiased code at a low rate costs bits in proportion to the energy that it carries, and much of
a delta's energy lies in a few singular vectors. Whatever their quantized factors miss is in the
remainder, whose code (`compression.rotation`) is unbiased, so the sum is unbiased too.

    rotation's key (u32) | each matrix's rank (u8) | scales | integers

The scales are each tensor's step, each block's gain, then each term's weight. The integers
(`compression.sparse`) are each group's levels, each matrix's two factors, then a 1 for each row of
a matrix that is all zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compression.codec import Layout, TunedCodec
from compression.controller import compute_reference_variances
from compression.errors import WireError
from compression.factors import Factors, MatrixSpec, compute_relative_variance, factorize_matrices
from compression.payload import Bytes, Payload
from compression.rotation import (
    compute_relative_steps,
    draw_signs,
    get_block_shape,
    quantize_coefficients,
    rotate_blocks,
    unrotate_blocks,
)
from compression.scales import (
    MIN_SCALE,
    pack_scales,
    round_to_scales,
    truncate_to_scales,
    unpack_scales,
)
from compression.sparse import Sparse, pack_sparse, unpack_sparse
from compression.tensor_ops import CPU, compute_norms, transfer_tensors

MAX_RANK = 16
_KEY_BYTES = 4
# Smaller tensors are rotated together, and are not factorized.
_MIN_GROUP_SIZE = 1024
# A tensor's relative noise variance is at most its size over this: some 20 levels stay nonzero.
_VALUES_PER_UNIT_VARIANCE = 256
# The fraction of the best gain for one round, 1 / (1 + V); twice that gain would be unstable.
_FEEDBACK_FRACTION = 0.7


class _Matrix(NamedTuple):
    tensor_index: int
    row_count: int
    column_count: int
    max_rank: int


class _Structure(NamedTuple):
    """How a layout is coded. Both sides derive it from the shapes."""

    matrices: list[_Matrix]
    groups: list[list[int]]
    """The indices of the tensors that are rotated together."""
    block_shapes: list[tuple[int, int]]
    """Each group's number of blocks, and their length."""
    padded_sizes: list[int]

    def split_blocks(self, vector: Tensor) -> list[Tensor]:
        """Return each group's part of `vector`, with a row for each block."""
        return list(map(Tensor.view, vector.split(self.padded_sizes), self.block_shapes))


@dataclass(frozen=True, eq=False)
class LowRankPayload(Payload):
    key: int
    steps: np.ndarray
    gains: Tensor
    """For each block, the factor that makes its levels unbiased."""
    levels: Sparse
    level_count: int
    factors: Sequence[Factors]
    zero_rows: Sequence[Tensor]
    """For each matrix, 1.0 for a row that is all zero, and else 0.0."""

    has_closed_form_size = False

    @cached_property
    def _serialized(self) -> bytes:
        sides = [side.reshape(-1) for terms in self.factors for side in (terms.left, terms.right)]
        scales, integers = transfer_tensors(
            [
                torch.cat([self.gains, *(terms.scales for terms in self.factors)]),
                torch.cat([self.gains[:0], *sides, *self.zero_rows]),
            ],
            CPU,
        )
        levels, others = self.levels.to(CPU), Sparse.from_dense(integers)
        positions = torch.cat([levels.positions, others.positions + self.level_count])
        return b"".join(
            [
                self.key.to_bytes(_KEY_BYTES, "little"),
                bytes(len(terms.scales) for terms in self.factors),
                pack_scales(np.concatenate([self.steps, scales.numpy()])),
                pack_sparse(Sparse(positions, torch.cat([levels.values, others.values]))),
            ]
        )

    @property
    def byte_count(self) -> int:
        return len(self._serialized)

    def serialize(self) -> bytes:
        return self._serialized


@dataclass(frozen=True)
class LowRankRotation(TunedCodec[LowRankPayload]):
    """A tolerance is in units of the whole vector's mean square, and applies to the remainder."""

    def compute_feedback_gains(self, layout: Layout) -> list[float]:
        """The residual is only noise, so a partial gain delays no part of a delta.

        A server's momentum would turn a delay into oscillation. Yet the sum of all errors stays
        bounded, also in the directions that training never corrects.
        """
        variances = compute_relative_variance(self.tolerances, np.ones(len(layout.sizes)))
        return list(_FEEDBACK_FRACTION / (1 + variances.clip(max=self.max_relative_variance)))

    def compress(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> LowRankPayload:
        structure, device = _build_structure(layout), vector.device
        tensors = vector.detach().clone().split(layout.sizes)
        norms = compute_norms(tensors)
        noise_levels = compute_reference_variances(norms, layout) * self.tolerances
        matrices = [tensors[m.tensor_index].view(m.row_count, -1) for m in structure.matrices]
        zero_rows = [(matrix.abs().amax(1) == 0).float() for matrix in matrices]
        specs = [
            MatrixSpec(matrix, norms[index], noise_levels[index], max_rank)
            for matrix, (index, *_, max_rank) in zip(matrices, structure.matrices, strict=True)
        ]
        factors = factorize_matrices(specs, np.random.PCG64(seed).jumped())
        for matrix, terms in zip(matrices, factors, strict=True):
            terms.add_to(matrix, -1)
        steps = self._choose_steps(compute_norms(tensors), noise_levels, layout)
        torch._foreach_mul_(tensors, (1 / steps.astype(float)).tolist())

        key, level_count = seed % 2 ** (8 * _KEY_BYTES), sum(structure.padded_sizes)
        signs = structure.split_blocks(draw_signs(key, level_count, device))
        levels, products = [], []
        for group, group_signs in zip(structure.groups, signs, strict=True):
            padding = vector.new_zeros(group_signs.numel() - sum(layout.sizes[i] for i in group))
            blocks = torch.cat([*(tensors[i] for i in group), padding]).view_as(group_signs)
            rotated = rotate_blocks(blocks, group_signs)
            squares = torch.linalg.vecdot(rotated, rotated)
            # The step suits the group's mean energy, so each block is scaled to that.
            scales = (squares.mean() / squares).sqrt_().nan_to_num_(0, 0)
            group_levels = quantize_coefficients(rotated, scales[:, None])
            levels.append(group_levels.view(-1))
            products.append(torch.stack([squares, torch.linalg.vecdot(rotated, group_levels)]))
        energies, projections = np.array(torch.cat(products, 1).tolist())
        gains = round_to_scales(energies / np.where(projections > 0, projections, np.inf))
        return LowRankPayload(
            key,
            steps,
            torch.from_numpy(gains).to(device),
            Sparse.from_dense(torch.cat(levels)),
            level_count,
            factors,
            zero_rows,
        )

    def _choose_steps(
        self, norms: np.ndarray, noise_levels: np.ndarray, layout: Layout
    ) -> np.ndarray:
        """Return each tensor's step, from the `norms` of the remainders."""
        structure, sizes = _build_structure(layout), np.array(layout.sizes)
        variances = np.maximum(norms**2 / np.maximum(sizes, 1), 1e-100)
        limits = np.minimum(self.max_relative_variance, sizes / _VALUES_PER_UNIT_VARIANCE)
        ratios = np.minimum(compute_relative_variance(noise_levels, variances), limits)
        # A group shares one quantizer. Each of its tensors is scaled to the same noise variance.
        deviations = np.sqrt(np.maximum(ratios, 1e-5) * variances)
        steps = np.ones(len(sizes))
        for group, padded_size in zip(structure.groups, structure.padded_sizes, strict=True):
            variance = max(np.sum((norms[group] / deviations[group]) ** 2) / padded_size, 1e-9)
            steps[group] = deviations[group] * variance**0.5 * compute_relative_steps(1 / variance)
        return truncate_to_scales(np.where(norms > 0, steps, 0))

    def decompress(self, payload: LowRankPayload, layout: Layout) -> Tensor:
        structure, device = _build_structure(layout), payload.gains.device
        levels = payload.levels.to_dense(payload.level_count, torch.float32)
        signs = draw_signs(payload.key, payload.level_count, device)
        parts = [levels[:0]] * len(layout.sizes)
        for group, group_levels, group_signs, gains in zip(
            structure.groups,
            structure.split_blocks(levels),
            structure.split_blocks(signs),
            payload.gains.split([count for count, _ in structure.block_shapes]),
            strict=True,
        ):
            sizes = [layout.sizes[index] for index in group]
            blocks = unrotate_blocks(group_levels, group_signs).mul_(gains[:, None])
            values = blocks.view(-1)[: sum(sizes)]
            for index, part in zip(group, values.split(sizes), strict=True):
                parts[index] = part
        vector = torch.cat(parts)
        tensors = vector.split(layout.sizes)
        # The smallest step marks a remainder that is zero, which must not get its group's noise.
        torch._foreach_mul_(tensors, np.where(payload.steps > MIN_SCALE, payload.steps, 0).tolist())
        for shape, terms, zero_rows in zip(
            structure.matrices, payload.factors, payload.zero_rows, strict=True
        ):
            matrix = tensors[shape.tensor_index].view(shape.row_count, -1)
            terms.add_to(matrix)
            matrix.mul_((zero_rows == 0).float()[:, None])
        return vector

    def deserialize(self, data: Bytes, layout: Layout, device: torch.device) -> LowRankPayload:
        matrices, _, block_shapes, padded_sizes = _build_structure(layout)
        block_count = sum(count for count, _ in block_shapes)
        header_size = _KEY_BYTES + len(matrices)
        ranks = list(data[_KEY_BYTES:header_size])
        if len(data) < header_size or any(
            rank > matrix.max_rank for rank, matrix in zip(ranks, matrices, strict=True)
        ):
            raise WireError("the upload's ranks are missing or too high for this model")
        tensor_count, level_count = len(layout.sizes), sum(padded_sizes)
        scales, rest = unpack_scales(data[header_size:], tensor_count + block_count + sum(ranks))
        shapes: list[tuple[int, ...]] = [
            (rank, length)
            for rank, matrix in zip(ranks, matrices, strict=True)
            for length in (matrix.row_count, matrix.column_count)
        ]
        shapes += [(matrix.row_count,) for matrix in matrices]
        sizes = list(map(math.prod, shapes))
        positions, values = unpack_sparse(rest, level_count + sum(sizes))
        end = int(torch.searchsorted(positions, level_count))
        others = Sparse(positions[end:] - level_count, values[end:])
        parts = others.to_dense(sum(sizes), torch.float32).to(device).split(sizes)
        arrays = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        sides, zero_rows = arrays[: 2 * len(matrices)], arrays[2 * len(matrices) :]
        device_scales = torch.from_numpy(scales[tensor_count:]).to(device)
        gains, *term_scales = device_scales.split([block_count, *ranks])
        payload = LowRankPayload(
            int.from_bytes(data[:_KEY_BYTES], "little"),
            scales[:tensor_count],
            gains,
            Sparse(positions[:end], values[:end]).to(device),
            level_count,
            list(map(Factors, term_scales, sides[::2], sides[1::2])),
            zero_rows,
        )
        # Only scales that no stable training produces can overflow float32.
        if scales.max() > 2.0**40 and not self.decompress(payload, layout).isfinite().all():
            raise WireError("the upload has values that are not finite")
        return payload


@lru_cache(maxsize=4)
def _build_structure(layout: Layout) -> _Structure:
    sizes, matrices = layout.sizes, []
    large = [index for index, size in enumerate(sizes) if size >= _MIN_GROUP_SIZE]
    small = [index for index, size in enumerate(sizes) if 0 < size < _MIN_GROUP_SIZE]
    for index in large:
        row_count = layout.shapes[index][0]
        column_count = sizes[index] // row_count
        if (shorter := min(row_count, column_count)) >= 4:
            matrices.append(_Matrix(index, row_count, column_count, min(MAX_RANK, shorter // 4)))
    groups = [[index] for index in large] + ([small] if small else [])
    shapes = [get_block_shape(sum(sizes[index] for index in group)) for group in groups]
    return _Structure(matrices, groups, shapes, list(map(math.prod, shapes)))
