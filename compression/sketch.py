"""The upload of `twoway` under secure aggregation: a random linear map that the cohort shares.

A masked value looks uniform, so entropy coding and a client's own factors can't be used. Each
tensor's values get random signs and are added up in fewer buckets, which is a count sketch
(Charikar, Chen and Farach-Colton, 2002). With `size / (1 + V)` buckets, its transpose gives an
unbiased estimate whose noise has V times the signal's variance, and `compression.subspace` a better
one. A rotation makes the buckets Gaussian, so that few bits hold their sum.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compression.codec import (
    DecodedSum,
    Layout,
    LinearCodec,
    LinearPayload,
    Segment,
    SketchStatistics,
)
from compression.factors import compute_relative_variance
from compression.rotation import draw_signs, get_block_shape, rotate_blocks, unrotate_blocks
from compression.subspace import Subspace
from compression.tensor_ops import compute_norms

# A tensor's V is at most its size over this.
_VALUES_PER_UNIT_VARIANCE = 256
# Rounding's variance: at most this fraction of a whole tensor's, or this of a sketch's remainder.
_MAX_ROUNDING_VARIANCE, _SKETCH_ROUNDING_VARIANCE = 0.15, 0.25
_MIN_REMAINDER = 0.05
_MIN_MATRIX_SIZE = 1024


class _TensorPlan(NamedTuple):
    size: int
    block_shape: tuple[int, int]
    variance: float

    @property
    def bucket_count(self) -> int:
        return math.prod(self.block_shape)


class _TensorSketch:
    """One round's map for a tensor, which is cut into rows that are shifted and added."""

    def __init__(
        self, plan: _TensorPlan, signs: Tensor, block_signs: Tensor, generator: np.random.Generator
    ) -> None:
        self._signs, self._block_signs = signs, block_signs.view(plan.block_shape)
        count = self.bucket_count = plan.bucket_count
        self._padding_size = -plan.size % count
        shifts = generator.integers(count, size=-(-plan.size // count)).tolist()
        self._lengths = [length for shift in shifts for length in (count - shift, shift)]

    def compute_buckets(self, tensor: Tensor) -> Tensor:
        values = torch.nn.functional.pad(tensor.reshape(-1) * self._signs, (0, self._padding_size))
        parts = values.split(self._lengths)
        shifted = [part for pair in zip(parts[1::2], parts[::2], strict=True) for part in pair]
        return torch.cat(shifted).view(-1, self.bucket_count).sum(0)

    def expand_buckets(self, buckets: Tensor) -> Tensor:
        doubled, count = buckets.repeat(2), self.bucket_count
        rows = [doubled[shift : shift + count] for shift in self._lengths[1::2]]
        return torch.cat(rows)[: len(self._signs)].mul_(self._signs)

    def rotate_buckets(self, buckets: Tensor) -> Tensor:
        # The blocks are interleaved, so that they have the same energy.
        blocks = buckets.view(-1, len(self._block_signs)).T.contiguous()
        return rotate_blocks(blocks, self._block_signs).view(-1)

    def unrotate_buckets(self, coefficients: Tensor) -> Tensor:
        signs = self._block_signs
        return unrotate_blocks(coefficients.view_as(signs), signs).T.reshape(-1)


@dataclass(frozen=True)
class SharedSketch(LinearCodec):
    """A tolerance is V * (1 + V)."""

    def compute_feedback_gains(self, layout: Layout) -> list[float]:
        """A client doesn't know the error of the server's estimate."""
        return [0.0] * len(layout.sizes)

    def list_segments(self, layout: Layout, state: Mapping[str, Tensor]) -> list[Segment]:
        plans, remainders = _plan_tensors(self, layout), _get_remainders(state, layout)
        return [
            Segment(plan.bucket_count, _SKETCH_ROUNDING_VARIANCE * remainder)
            if plan.bucket_count < plan.size
            else Segment(plan.bucket_count, min(plan.variance * remainder, _MAX_ROUNDING_VARIANCE))
            for plan, remainder in zip(plans, remainders.tolist(), strict=True)
        ]

    def compress(self, vector: Tensor, layout: Layout, *, seed: int, round: int) -> LinearPayload:
        tensors = vector.split(layout.sizes)
        parts = [
            sketch.rotate_buckets(sketch.compute_buckets(tensors[index]))
            for index, sketch in self._draw_sketches(seed, layout, vector.device)
        ]
        return LinearPayload(self, seed, torch.cat(parts))

    def decompress(self, payload: LinearPayload, layout: Layout) -> Tensor:
        triples = self._iterate_buckets(payload, layout)
        return torch.cat([sketch.expand_buckets(buckets) for _, sketch, buckets in triples])

    def decode_sum(
        self, payload: LinearPayload, layout: Layout, state: Mapping[str, Tensor]
    ) -> DecodedSum:
        vector, next_state = torch.empty(layout.size), dict(state)
        tensors = vector.split(layout.sizes)
        norms, remainders = np.zeros(len(tensors)), _get_remainders(state, layout).copy()
        for index, sketch, buckets in self._iterate_buckets(payload, layout):
            (norms[index],), shape = compute_norms([buckets]), layout.shapes[index]
            tensor, keys = tensors[index], [f"{side}/{index}" for side in Subspace._fields]
            tensor[:] = sketch.expand_buckets(buckets)
            if len(shape) < 2 or len(tensor) < _MIN_MATRIX_SIZE or not norms[index]:
                continue
            matrix = tensor.view(shape[0], -1)
            if keys[0] not in state:
                subspace = Subspace.from_matrix(matrix, payload.seed)
                next_state |= zip(keys, subspace, strict=True)
                remainders[index] = max(subspace.guess_remainder(), _MIN_REMAINDER)
                continue
            subspace = Subspace(*(state[key] for key in keys))
            if len(buckets) < len(tensor):
                matrix[:], remainder = subspace.fit_sketch(sketch, buckets)
            else:
                remainder = subspace.measure_remainder(matrix)
            next_state |= zip(keys, subspace.add_matrix(matrix), strict=True)
            remainders[index] = math.sqrt(remainders[index] * max(remainder, _MIN_REMAINDER))
        next_state["remainders"] = torch.from_numpy(remainders)
        return DecodedSum(vector, next_state, SketchStatistics(norms, remainders))

    def _iterate_buckets(
        self, payload: LinearPayload, layout: Layout
    ) -> Iterator[tuple[int, _TensorSketch, Tensor]]:
        rest = payload.coefficients
        for index, sketch in self._draw_sketches(payload.seed, layout, rest.device):
            coefficients, rest = rest.tensor_split([sketch.bucket_count])
            yield index, sketch, sketch.unrotate_buckets(coefficients)

    def _draw_sketches(
        self, seed: int, layout: Layout, device: torch.device
    ) -> Iterator[tuple[int, _TensorSketch]]:
        """Yield the index and the sketch of each tensor that isn't empty."""
        plans = _plan_tensors(self, layout)
        counts = [count for plan in plans for count in (plan.size, plan.bucket_count)]
        signs = draw_signs(seed, sum(counts), device).split(counts)
        generator = np.random.Generator(np.random.PCG64(seed).jumped())
        for index, plan in enumerate(plans):
            if plan.size:
                yield index, _TensorSketch(plan, signs[2 * index], signs[2 * index + 1], generator)


def _get_remainders(state: Mapping[str, Tensor], layout: Layout) -> np.ndarray:
    return state["remainders"].numpy() if state else np.ones(len(layout.sizes))


@lru_cache(maxsize=4)
def _plan_tensors(codec: SharedSketch, layout: Layout) -> list[_TensorPlan]:
    """Every machine must get the same shapes, so this uses only IEEE 754's exact operations."""
    sizes = np.array(layout.sizes)
    limits = np.minimum(codec.max_relative_variance, sizes / _VALUES_PER_UNIT_VARIANCE)
    variances = np.minimum(compute_relative_variance(codec.tolerances, 1.0), limits)
    plans = []
    for size, variance in zip(layout.sizes, variances.tolist(), strict=True):
        # Below 1, the values that share a bucket would have more than the requested noise.
        count = size if variance < 1 else math.ceil(size / (1 + variance))
        plans.append(_TensorPlan(size, get_block_shape(count) if size else (0, 0), variance))
    return plans
