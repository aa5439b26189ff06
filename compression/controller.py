"""The controller of `twoway`: it measures each tensor's sensitivity, and sets the noise from it.

Every published model holds a small, fresh random probe. Local training removes a fraction of any
perturbation, so the cohort's mean delta correlates negatively with the probe. That fraction is the
tensor's sensitivity: for SGD, about the sum of the local rates times the Hessian's mean eigenvalue.
The measurement needs only the mean delta: no loss, no extra pass, and no single client's update.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compression.codec import Layout, SketchStatistics
from compression.sync import CohortSummary
from compression.tensor_ops import compute_norms

_SENSITIVITY_DECAY = 0.97
_VARIANCE_DECAY = 0.8
# Until it is measured, a tensor of n values has the sensitivity _PRIOR_SCALE / sqrt(n).
_PRIOR_SCALE = 8
# A larger cohort cancels more of the variance that noise causes, but none of the bias.
_MAX_COHORT_SIZE = 16
# With fewer clients, the server's model starts to fit each client's grid noise.
_SMALL_COHORT_SIZE = 8
# Above this mean sensitivity, a model has few directions left in which noise is harmless.
_HIGH_MEAN_SENSITIVITY = 1e-3
# A model much smaller than this has little redundancy to absorb noise, and costs few bits.
_SMALL_MODEL_SIZE = 2**16
# A tensor that barely moves may have the noise of one with this fraction of the largest variance.
_MIN_VARIANCE_FRACTION = 1 / 16
_MIN_MARGIN = 0.25
# Factors of `upload_limit`, for the relative variance of a sketch.
_WEIGHT_FACTOR, _MIN_VARIANCE_FACTOR = 1.2, 0.45
_MIN_SKETCH_MARGIN = 1 / 32
_MIN_PARTICIPATION = 0.1
# The largest share of the squared relative errors that one tensor may take.
_MAX_SHARE = 0.65
# A tensor that starts at zero, as in an adapter, corrects others: its norm understates their scale.
_ZERO_START_SHARE = 0.2


def compute_reference_variances(norms: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the unit of each tensor's noise: its delta's mean square, at most the whole delta's.

    A small tensor with a large delta then raises neither its own noise nor that of the others.
    """
    variances: np.ndarray = norms**2 / np.maximum(layout.sizes, 1)
    return variances.clip(max=math.hypot(*norms) ** 2 / layout.size)


class Estimates(NamedTuple):
    """All of the controller's state. The first three are moving sums, with a value per tensor."""

    weighted_sums: np.ndarray
    """Of the measured sensitivities, each divided by its variance."""
    precisions: np.ndarray
    """Of the reciprocals of those variances."""
    delta_variances: np.ndarray
    """`compute_reference_variances` for one client's delta; 0 until it is measured."""
    cohort: np.ndarray
    """The last cohort's effective size, and its fraction of the population."""
    sketch: np.ndarray
    """A row of `SketchStatistics.remainders`, and one of the mean's energy over the weights'."""

    @classmethod
    def create_empty(cls, layout: Layout) -> "Estimates":
        sums, variances = np.zeros((2, len(layout.sizes)))
        precisions = np.array(layout.sizes) / _PRIOR_SCALE**2
        return cls(sums, precisions, variances, np.ones(2), np.ones((2, len(sums))))

    def compute_sensitivities(self) -> np.ndarray:
        """Return upper confidence bounds, so that uncertainty costs only bytes."""
        precisions = np.maximum(self.precisions, 1.0)
        bounds = np.maximum(self.weighted_sums, 0) / precisions + precisions**-0.5
        sensitivities: np.ndarray = bounds.clip(0, 1)
        return sensitivities

    def compute_mean_sensitivity(self, layout: Layout) -> float:
        """Return a lower confidence bound, because each tensor already pays for its uncertainty."""
        fractions, precisions = np.array(layout.sizes) / layout.size, np.maximum(self.precisions, 1)
        standard_error = math.hypot(*fractions / precisions**0.5)
        return float(fractions @ (self.weighted_sums / precisions)) - standard_error

    def add_sketch(self, statistics: SketchStatistics, weight_norms: np.ndarray) -> "Estimates":
        squares = statistics.norms**2
        energies = squares / np.maximum(weight_norms**2, squares + 1e-100)
        previous = np.where(self.sketch[1] < 1, self.sketch[1], energies)
        return self._replace(sketch=np.stack([statistics.remainders, (previous + energies) / 2]))

    def add_round(
        self, cohort: CohortSummary, probe: tuple[Tensor, np.ndarray] | None, layout: Layout
    ) -> "Estimates":
        """`probe` is a vector of +-1 and each tensor's amplitude. Version 0 has none."""
        parts = cohort.mean_delta.split(layout.sizes)
        norms, previous = compute_norms(parts), self.delta_variances
        variances = compute_reference_variances(
            cohort.sketch.norms if cohort.sketch else norms, layout
        )
        variances *= min(cohort.effective_size, _MAX_COHORT_SIZE)
        # A geometric mean, so that one outlier can't coarsen the next ten rounds.
        smoothed = previous**_VARIANCE_DECAY * variances ** (1 - _VARIANCE_DECAY)
        estimates = self._replace(
            delta_variances=np.where(smoothed > 0, smoothed, np.maximum(previous, variances)),
            cohort=np.array([cohort.effective_size, cohort.participation]),
        )
        if probe is None:
            return estimates
        signs, amplitudes = probe
        products = torch.stack(list(map(torch.dot, parts, signs.split(layout.sizes)))).tolist()
        # A regression of the delta on the probe. Its slope is product / (size * amplitude), with
        # the standard error norm / (size * amplitude). A delta of zero has no information.
        divisors = np.where(norms > 0, norms, np.inf)
        inverse_errors = np.array(layout.sizes) * amplitudes.astype(float) / divisors
        weighted_slopes = inverse_errors * np.array(products) / divisors
        return estimates._replace(
            weighted_sums=_SENSITIVITY_DECAY * self.weighted_sums - weighted_slopes,
            precisions=_SENSITIVITY_DECAY * self.precisions + inverse_errors**2,
        )


@dataclass(frozen=True)
class NoiseLimits:
    """The rules that turn `Estimates` into the download's steps and the upload's tolerances."""

    weight_limit: float
    """At any depth, the layers' squared relative errors sum to at most `weight_limit**2 / 12`,
    besides those of tensors that start at zero."""
    response_limit: float
    """The grid noise's variance times the tensor's sensitivity, over the variance of a delta."""
    upload_limit: float
    """A tensor's tolerance (`compression.lowrank`) times its sensitivity."""

    def compute_steps(
        self, estimates: Estimates, model: Tensor, starts_at_zero: np.ndarray, layout: Layout
    ) -> np.ndarray:
        sizes = np.maximum(layout.sizes, 1)
        cohort_size, participation = estimates.cohort
        shares = (sizes / max(layout.size, _SMALL_MODEL_SIZE)).clip(max=_MAX_SHARE)
        shares = np.where(starts_at_zero, np.maximum(shares, _ZERO_START_SHARE), shares)
        norms = compute_norms(model.split(layout.sizes))
        by_weights = self.weight_limit * norms * np.sqrt(shares / sizes)
        population_margin = min(cohort_size / participation / _SMALL_COHORT_SIZE, 1)
        by_weights *= max(population_margin * _compute_size_margin(layout), _MIN_MARGIN)
        sensitivities = estimates.compute_sensitivities()
        margin = self._compute_response_margin(estimates, layout)
        units = estimates.delta_variances
        units = units.clip(min=_MIN_VARIANCE_FRACTION * units.max() * (units > 0))
        variances = self.response_limit * margin * units / sensitivities
        steps: np.ndarray = np.minimum(by_weights, np.sqrt(12 * variances))
        return steps

    def _compute_response_margin(self, estimates: Estimates, layout: Layout) -> float:
        return max(math.sqrt(_compute_redundancy(estimates, layout)), _MIN_MARGIN)

    def compute_tolerances(self, estimates: Estimates, layout: Layout) -> np.ndarray:
        """They are lower for clients that are rarely drawn, whose feedback cancels less noise."""
        factor = max(estimates.cohort[1], _MIN_PARTICIPATION) ** 0.5 * _compute_size_margin(layout)
        tolerances: np.ndarray = self.upload_limit * factor / estimates.compute_sensitivities()
        return tolerances


class SketchNoiseLimits(NoiseLimits):
    """For a shared sketch, whose noise no feedback cancels: a sensitive model gets far less."""

    def _compute_response_margin(self, estimates: Estimates, layout: Layout) -> float:
        return max(_compute_redundancy(estimates, layout), _MIN_SKETCH_MARGIN)

    def compute_tolerances(self, estimates: Estimates, layout: Layout) -> np.ndarray:
        margin = self._compute_response_margin(estimates, layout) * _compute_size_margin(layout)
        by_response = self.upload_limit * margin / estimates.compute_sensitivities()
        # Training never removes noise from flat directions, where it acts like larger weights. So
        # steps that are large beside the weights get less, above all if they have no structure.
        remainders, energies = estimates.sketch
        factors = (margin * np.minimum(2 * (1 - remainders), 1)) ** 2
        variances = _WEIGHT_FACTOR * self.upload_limit * factors / np.sqrt(energies + 1e-20)
        variances = np.maximum(variances, _MIN_VARIANCE_FACTOR * self.upload_limit)
        tolerances: np.ndarray = np.minimum(by_response, variances * (1 + variances))
        return tolerances


def _compute_redundancy(estimates: Estimates, layout: Layout) -> float:
    """Return 1 for a large cohort and a model that has many directions for harmless noise."""
    sensitivity = max(estimates.compute_mean_sensitivity(layout), _HIGH_MEAN_SENSITIVITY)
    cohort_margin: float = min(estimates.cohort[0] / _SMALL_COHORT_SIZE, 1)
    return cohort_margin * (_HIGH_MEAN_SENSITIVITY / sensitivity)


def _compute_size_margin(layout: Layout) -> float:
    return min(max(layout.size / _SMALL_MODEL_SIZE, _MIN_MARGIN), 1)
