"""The accountant, the budget, the secret randomness, and the noisy mean of clients."""

import math

import pytest
import torch
from scipy import optimize, stats

from storage.privacy_ledger import RunBudget, read_ledger
from strategies.fedavg import FedAvg
from strategies.privacy.accounting import calibrate_noise, compute_spent_epsilon
from strategies.privacy.client_mean import NoisyMean
from strategies.privacy.randomness import draw_gaussian, draw_noisy_count, sample_poisson
from strategies.round.aggregation import BufferChanges, ClientUpdate

# The randomness has no seed, so each statistical check fails less than once in 1e8 runs.
MIN_P_VALUE = 1e-9


def test_calibrated_noise_spends_the_epsilon_of_the_analytic_gaussian_mechanism():
    mu = math.sqrt(3) / calibrate_noise(3.0, 1e-5, 1.0, 3)

    def compute_delta(epsilon):  # Balle and Wang, arXiv 1805.06530, Theorem 8.
        cdf = stats.norm.cdf
        return cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * cdf(-mu / 2 - epsilon / mu)

    assert 0.98 * 3 <= optimize.brentq(lambda e: compute_delta(e) - 1e-5, 0, 10) <= 3


@pytest.mark.parametrize(("step_count", "expected"), [(6, 0.180100), (1170, 2.324966)])
def test_sampled_steps_spend_the_epsilon_that_dp_accounting_computes(step_count, expected):
    budget = RunBudget(
        epsilon=2.5,
        delta=1e-5,
        count_epsilon=0.1,
        unit_count=1,
        sampling_rate=1 / 30,
        noise_multiplier=2.15,
        max_step_count=1170,
        step_count=step_count,
    )
    assert 1 <= (compute_spent_epsilon(budget) - 0.1) / expected <= 1.02


def test_a_damaged_ledger_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "privacy.json").write_text('{"runs": {"a"')
    with pytest.raises(OSError, match="the epsilon spent is unknown"):
        read_ledger(tmp_path / "privacy.json")


def test_the_noise_is_gaussian_and_ignores_the_seed():
    torch.manual_seed(0)
    first = draw_gaussian(100_001, 3.0)
    torch.manual_seed(0)
    second = draw_gaussian(100_001, 3.0)
    assert stats.kstest(first, stats.norm(scale=3).cdf).pvalue > MIN_P_VALUE
    assert stats.pearsonr(first, second).pvalue > MIN_P_VALUE
    assert stats.pearsonr(first[:50_000], first[50_001:]).pvalue > MIN_P_VALUE


def test_a_count_has_discrete_laplace_noise():
    errors = torch.tensor([draw_noisy_count(100, 1.0) - 100 for _ in range(2000)])
    for value in (-1, 0, 1):
        count = int((errors == value).sum())
        assert stats.binomtest(count, 2000, stats.dlaplace.pmf(value, 1)).pvalue > MIN_P_VALUE


def test_the_size_of_a_poisson_sample_is_binomial():
    sizes = torch.tensor([len(sample_poisson(4, 0.25)) for _ in range(1000)])
    for size in (0, 1, 2):
        count = int((sizes == size).sum())
        assert stats.binomtest(count, 1000, stats.binom.pmf(size, 4, 0.25)).pvalue > MIN_P_VALUE


def create_mean(size, noise_multiplier):
    options = {"clip_norm": 2.0, "noise_multiplier": noise_multiplier, "expected_count": 4}
    return NoisyMean(FedAvg(), torch.zeros(size), [], **options)


def test_the_mean_of_clients_clips_ignores_weights_and_divides_by_the_expected_count():
    mean, no_changes = create_mean(2, 0), BufferChanges.compute([], [], torch.device("cpu"))
    for delta, weight in (([30.0, 40.0], 1000), ([0.0, 0.4], 1), ([0.0, 0.0], 1)):
        mean.add_update(
            ClientUpdate(
                delta=torch.tensor(delta),
                buffer_changes=no_changes,
                weight=weight,
                lr_sum=1,
                loss=0,
            )
        )
    assert mean.compute_cohort(100).mean.tolist() == pytest.approx([0.3, 0.5])


def test_an_empty_cohort_has_the_full_noise():
    deviation = create_mean(40_000, 3).compute_cohort(100).mean.std()
    assert deviation == pytest.approx(3 * 2 / 4, rel=0.03)
