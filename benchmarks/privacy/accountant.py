"""The epsilon that fedcams reports, against that of dp-accounting's PLD accountant.

    python -m benchmarks.privacy.accountant

dp-accounting pins old releases of other packages: install it with `pip install --no-deps
dp-accounting dm-tree wrapt absl-py`.
"""

from itertools import product

import dp_accounting

from storage.privacy_ledger import RunBudget
from strategies.privacy.accounting import calibrate_noise, compute_spent_epsilon

DELTA = 1e-5

if __name__ == "__main__":
    ratios = []
    plans = ((1, 30), (1 / 2, 60), (1 / 30, 300), (1 / 234, 7020))
    for epsilon, (rate, step_count) in product((0.5, 3, 8), plans):
        multiplier = calibrate_noise(epsilon, DELTA, rate, step_count)
        for count in (step_count // 30, step_count // 4, step_count - 7, step_count):
            budget = RunBudget(
                epsilon=epsilon,
                delta=DELTA,
                count_epsilon=0,
                unit_count=1,
                sampling_rate=rate,
                noise_multiplier=multiplier,
                max_step_count=step_count,
                step_count=count,
            )
            step = dp_accounting.GaussianDpEvent(multiplier)
            accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-4)
            accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, step), count)
            actual, expected = compute_spent_epsilon(budget), accountant.get_epsilon(DELTA)
            ratios.append(actual / expected)
            print(f"{rate:.4f} {multiplier!r} {count}: {actual:.4f} against {expected:.4f}")
    print(f"{len(ratios)} cases, from {min(ratios) - 1:+.2%} to {max(ratios) - 1:+.2%}")
