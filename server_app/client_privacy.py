"""A simulation's rounds under `privacy.unit=client`: a secret Poisson cohort, and a noisy mean."""

import logging
from dataclasses import replace
from pathlib import Path

from conf.schema import Settings
from storage.privacy_ledger import LEDGER_FILE, RunBudget
from strategies.privacy.accounting import calibrate_noise, compute_spent_epsilon
from strategies.privacy.budget import charge_steps
from strategies.privacy.client_mean import NoisyMean
from strategies.privacy.randomness import sample_poisson
from strategies.round.coordinator import RoundPolicy
from strategies.round.server import ServerProtocol

log = logging.getLogger("fedcams")


class ClientPrivacy:
    def __init__(self, settings: Settings, run: str, directory: Path) -> None:
        privacy, clients = settings.privacy, settings.clients
        assert privacy.epsilon is not None
        self._run, self._path = run, directory / LEDGER_FILE
        self._clip_norm, self._expected_count = privacy.clip_norm, clients.max_cohort_size
        rate = clients.max_cohort_size / clients.total
        self._budget = RunBudget(
            epsilon=privacy.epsilon,
            delta=privacy.delta,
            count_epsilon=0,
            unit_count=clients.total,
            sampling_rate=rate,
            noise_multiplier=calibrate_noise(privacy.epsilon, privacy.delta, rate, settings.rounds),
            max_step_count=settings.rounds,
        )
        self._is_charged = False

    @property
    def epsilon(self) -> float:
        return compute_spent_epsilon(self._budget)

    def adapt_policy(self, policy: RoundPolicy) -> RoundPolicy:
        """A cohort of any size makes a round, an empty one too."""
        return replace(
            policy, quorum=0, sample_cohort=self._sample_cohort, create_mean=self._create_mean
        )

    def _sample_cohort(self) -> list[int]:
        budget = self._budget
        self._budget, step_count = charge_steps(
            self._path, self._run, budget.epsilon, budget.delta, lambda: budget, lambda _: 1
        )
        self._is_charged = step_count > 0
        if not self._is_charged:
            log.warning("Repeated rounds have spent privacy.epsilon, so this one has no clients")
            return []
        return sample_poisson(self._budget.unit_count, self._budget.sampling_rate).tolist()

    def _create_mean(self, server: ServerProtocol) -> NoisyMean:
        return NoisyMean(
            server.context.algorithm,
            server.model,
            server.buffers,
            clip_norm=self._clip_norm,
            noise_multiplier=self._budget.noise_multiplier if self._is_charged else 0,
            expected_count=self._expected_count,
        )
