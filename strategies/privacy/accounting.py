"""The epsilon of Poisson-sampled Gaussian steps, from Opacus's PRV accountant.

Neighbouring data sets differ by the addition or removal of one unit. Each result is the
accountant's upper bound (Gopi et al., arXiv 2106.02848).
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from scipy.optimize import brentq

from storage.privacy_ledger import RunBudget

_RELATIVE_ERROR = 0.005
_GRID_RATIO = 1.5
_BRACKET_RATIO, _SEARCH_TOLERANCE = 1.2, 0.001
_RENYI_ORDERS = [1.25, 1.5, *range(2, 17), 24, 32, 64, 128, 256, 1024]


@contextmanager
def _configure_opacus() -> Iterator[None]:
    """A Renyi bound only sizes the accountant's grid, and its default orders take up to a second.

    Opacus warns if that bound is loose, and of log(0) at a sampling rate of 1.
    """
    with (
        patch.object(RDPAccountant, "DEFAULT_ALPHAS", _RENYI_ORDERS),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@cache
def calibrate_noise(epsilon: float, delta: float, sampling_rate: float, step_count: int) -> float:
    """Return a noise multiplier at which `step_count` steps spend at most `epsilon`."""

    def compute_excess(multiplier: float) -> float:
        max_error = _RELATIVE_ERROR * epsilon
        return compute_epsilon(multiplier, sampling_rate, step_count, delta, max_error) - epsilon

    # The PRV accountant's memory grows with epsilon, so the search starts at the Renyi bound.
    with _configure_opacus():
        upper = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sampling_rate,
            steps=step_count,
            epsilon_tolerance=_RELATIVE_ERROR * epsilon,
        )
    while compute_excess(upper) > 0:
        upper *= _BRACKET_RATIO
    while compute_excess(upper / _BRACKET_RATIO) < 0:
        upper /= _BRACKET_RATIO
    multiplier: float = brentq(
        compute_excess, upper / _BRACKET_RATIO, upper, rtol=_SEARCH_TOLERANCE
    )
    while compute_excess(multiplier) > 0:
        multiplier *= 1 + _SEARCH_TOLERANCE
    return multiplier


@cache
def compute_epsilon(
    noise_multiplier: float, sampling_rate: float, step_count: int, delta: float, max_error: float
) -> float:
    accountant = PRVAccountant()
    accountant.history = [(noise_multiplier, sampling_rate, step_count)]
    with _configure_opacus():
        return max(max_error, float(accountant.get_epsilon(delta, eps_error=max_error)))


def compute_spent_epsilon(budget: RunBudget) -> float:
    """Return the epsilon of the noisy count and of the steps so far.

    The accountant takes up to a second, so it runs only on a geometric grid of step counts, and
    log(epsilon) is interpolated in log(step_count).
    """
    step_count, max_count = budget.step_count, budget.max_step_count
    if not step_count:
        return budget.count_epsilon
    step_epsilon = budget.epsilon - budget.count_epsilon

    def compute_grid_epsilon(count: int) -> float:
        max_error = _RELATIVE_ERROR * step_epsilon * math.sqrt(count / max_count)
        return compute_epsilon(
            budget.noise_multiplier, budget.sampling_rate, count, budget.delta, max_error
        )

    lower = upper = max_count
    while lower > step_count:
        lower, upper = int(lower / _GRID_RATIO), lower
    epsilon = compute_grid_epsilon(lower)
    if lower < step_count:
        epsilon *= (compute_grid_epsilon(upper) / epsilon) ** math.log(
            step_count / lower, upper / lower
        )
    return min(budget.epsilon, budget.count_epsilon + epsilon)
