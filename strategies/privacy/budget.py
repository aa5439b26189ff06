"""Charges a run's steps to a ledger before they are taken."""

from collections.abc import Callable
from pathlib import Path

from storage.privacy_ledger import RunBudget, update_ledger

_ROUNDING_TOLERANCE = 1e-9


class BudgetExceededError(ValueError):
    """The message holds only settings and epsilons, so it may be sent to the server."""


def charge_steps(
    path: Path,
    run: str,
    epsilon: float,
    delta: float,
    create_budget: Callable[[], RunBudget],
    get_step_count: Callable[[RunBudget], int],
) -> tuple[RunBudget, int]:
    """Return the run's budget, and how many of `get_step_count(budget)` steps it still had.

    `create_budget` is called for a run that the ledger at `path` lacks. A charge is never returned,
    so a repeated round pays again.
    """
    with update_ledger(path) as ledger:
        if run not in ledger.runs:
            limit, total = ledger.max_total_epsilon, ledger.total_epsilon
            if limit is not None and total + epsilon > limit + _ROUNDING_TOLERANCE:
                raise BudgetExceededError(
                    f"earlier runs have used epsilon {total:g} of this site's "
                    f"privacy.max_total_epsilon={limit:g}, and this run needs {epsilon:g}"
                )
            ledger.runs[run] = create_budget()
        budget = ledger.runs[run]
        if budget.epsilon > epsilon or budget.delta > delta:
            raise BudgetExceededError(
                f"this run began with privacy.epsilon={budget.epsilon:g} and privacy.delta="
                f"{budget.delta:g}, and can't continue with {epsilon:g} and {delta:g}"
            )
        step_count = min(get_step_count(budget), budget.max_step_count - budget.step_count)
        budget.step_count += step_count
    return budget, step_count
