"""The server's estimate of a matrix from its sketch, using the subspace of earlier rounds' sums.

In a layer of a classifier, 1% of the products of earlier sums' singular vectors hold some 85% of
the next sum's energy. Least squares recovers that part from the sketch, and only the remainder is
estimated by the sketch's transpose. The result stays unbiased, and its noise falls with the
remainder's energy. Clients need none of this, so it costs no bytes.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

# The leading vectors of one side combine with nearly all of the other's, so one side has more.
_SHORTER_RANK, _LONGER_RANK = 128, 64
_DECAY = 0.88
# The noise of earlier estimates has added about this fraction of the last eigenvalue to each.
_NOISE_FRACTION = 0.75
# The subspace's dimension over the number of buckets. A larger one amplifies the noise.
_DIMENSION_FRACTION = 0.2
# At that fraction, each iteration of conjugate gradients halves the error.
_ITERATION_COUNT = 5
_TYPICAL_SIZE_RATIO = 64


class Sketch(Protocol):
    def compute_buckets(self, tensor: Tensor) -> Tensor: ...

    def expand_buckets(self, buckets: Tensor) -> Tensor:
        """The transpose of `compute_buckets`. Its result is flat."""


class Subspace(NamedTuple):
    """For rows and columns: a moving second moment's eigenvectors, times its eigenvalues."""

    left: Tensor
    right: Tensor

    @classmethod
    def from_matrix(cls, matrix: Tensor, seed: int) -> "Subspace":
        draw_normal = np.random.default_rng(seed).standard_normal
        ranks = (_SHORTER_RANK, _LONGER_RANK)[:: 1 if len(matrix) <= matrix.shape[1] else -1]
        shapes = [(n, min(n, rank)) for n, rank in zip(matrix.shape, ranks, strict=True)]
        sides = (torch.from_numpy(draw_normal(shape, np.float32)) for shape in shapes)
        subspace = cls(*(torch.linalg.qr(side).Q for side in sides))
        for _ in range(2):  # With negligible eigenvalues, each step is one of power iteration.
            subspace = cls(*(1e-6 * side for side in subspace)).add_matrix(matrix)
        return subspace

    def guess_remainder(self) -> float:
        """After `from_matrix`, return its energy outside a few leading singular vectors."""
        rank = min(len(self.left), len(self.right), _LONGER_RANK) // 16
        return max(0.0, 1 - float(self.left[:, :rank].square().sum(0).sqrt().sum()))

    def add_matrix(self, matrix: Tensor) -> "Subspace":
        if not 1e-15 < (norm := float(matrix.norm())) < 1e15:
            return self
        matrix = matrix / norm
        return Subspace(_update_side(self.left, matrix), _update_side(self.right, matrix.T))

    def _select_products(self, max_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return both bases, and a 1 for each product of their vectors that has a high variance."""
        (left, left_values), (right, right_values) = map(_split_side, self)
        variances = torch.outer(*(v - _NOISE_FRACTION * v[-1] for v in (left_values, right_values)))
        order = variances.view(-1).argsort(descending=True, stable=True)
        is_selected = torch.zeros(variances.numel()).index_fill_(0, order[:max_count], 1)
        return left, right, is_selected.view_as(variances)

    def measure_remainder(self, matrix: Tensor) -> float:
        """Return about the fraction that `fit_sketch` would, had `matrix` been sketched."""
        left, right, is_selected = self._select_products(matrix.numel() // _TYPICAL_SIZE_RATIO)
        products = is_selected * (left.T @ matrix @ right)
        return 1 - float(products.double().norm() / matrix.double().norm()) ** 2

    def fit_sketch(self, sketch: Sketch, buckets: Tensor) -> tuple[Tensor, float]:
        """Return the estimate, and the fraction of the energy that is outside the subspace."""
        left, right, is_selected = self._select_products(int(_DIMENSION_FRACTION * len(buckets)))

        def expand_buckets(values: Tensor) -> Tensor:
            return sketch.expand_buckets(values).view(len(left), len(right))

        # Conjugate gradients on the normal equations, for buckets of norm 1.
        scale = float(buckets.double().norm())
        residual = (buckets.double() / scale).float()
        solution, direction = torch.zeros(2, *is_selected.shape)
        previous_square = 1.0
        for _ in range(_ITERATION_COUNT):
            gradient = is_selected * (left.T @ expand_buckets(residual) @ right)
            if (square := float(gradient.square().sum())) < 1e-12:
                break
            direction = gradient + square / previous_square * direction
            image = sketch.compute_buckets(left @ direction @ right.T)
            step, previous_square = square / float(image @ image), square
            solution += step * direction
            residual -= step * image
        # The fit has absorbed the same fraction of the remainder as it has dimensions.
        gain = len(buckets) / (len(buckets) - float(is_selected.sum()))
        estimate = expand_buckets(gain * residual).addmm_(left, solution @ right.T)
        return estimate.mul_(scale), min(gain * float(residual @ residual), 1.0)


def _split_side(side: Tensor) -> tuple[Tensor, Tensor]:
    values = side.norm(dim=0)
    return side / values, values


def _update_side(side: Tensor, matrix: Tensor) -> Tensor:
    """One step of subspace iteration on the moving sum of `matrix @ matrix.T`."""
    product = torch.addmm(side, matrix, matrix.T @ _split_side(side)[0], beta=_DECAY)
    vectors, values, _ = torch.linalg.svd(product, full_matrices=False)
    # Contiguous, as after a resume: the layout changes how products are rounded.
    return vectors.contiguous() * values.clamp_(min=1e-9)
