"""A worker's training under `privacy.epsilon`: each job is charged to a ledger, and then run."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from client_app.training.local_model import TrainingJob, TrainingResult
from client_app.training.private_model import PrivacyUnits, PrivateJob, PrivateModel
from client_app.validation import BudgetRejectedError, ConfigRejectedError
from conf.schema import ClientSettings
from conf.session import Session
from storage.privacy_ledger import LEDGER_FILE, RunBudget
from strategies.privacy.accounting import calibrate_noise, compute_spent_epsilon
from strategies.privacy.budget import BudgetExceededError, charge_steps
from strategies.privacy.randomness import draw_noisy_count
from workloads.optimizer import enable_gradient_checkpointing
from workloads.privacy_check import require_private_model
from workloads.workload import Workload

log = logging.getLogger("fedcams")

_COUNT_EPSILON_FRACTION = 0.02


class PrivateTrainer:
    def __init__(
        self,
        workload: Workload,
        session: Session,
        settings: ClientSettings,
        directory: Path,
        *,
        is_simulated: bool,
    ) -> None:
        """`directory` is a site's state directory, or a simulation's run directory."""
        require_private_model(workload.model.module)
        if session.local_baselines or not session.max_client_rounds:
            raise ConfigRejectedError("privacy.epsilon needs a number of rounds, and no baselines")
        self._local, self._privacy = settings.local, settings.privacy
        self._run, self._round_count = session.run, session.max_client_rounds
        self._workload, self._directory, self._is_simulated = workload, directory, is_simulated
        if self._local.gradient_checkpointing:
            enable_gradient_checkpointing(workload.model.module)
        self._model = PrivateModel(
            workload.model, workload.task, self._local, self._privacy.clip_norm
        )
        self.epsilon = 0.0
        """The most that one of this worker's clients has spent in the run."""

    def charge_job(self, client: int, job: TrainingJob) -> PrivateJob:
        """Return the job to train. Its counts depend on the data only through the noisy count."""
        epsilon = self._privacy.epsilon
        assert epsilon is not None
        units = PrivacyUnits(job.indices, self._workload.data.person_ids)
        # A site has one ledger, whichever client number the server gives it.
        path = self._directory / (f"privacy/{client}.json" if self._is_simulated else LEDGER_FILE)
        try:
            budget, step_count = charge_steps(
                path,
                self._run,
                epsilon,
                self._privacy.delta,
                partial(self._create_budget, epsilon, len(units)),
                lambda budget: self._count_round_steps(budget.sampling_rate),
            )
        except BudgetExceededError as error:
            raise BudgetRejectedError(str(error)) from error
        self.epsilon = max(self.epsilon, compute_spent_epsilon(budget))
        planned_count = self._count_round_steps(budget.sampling_rate)
        if step_count < planned_count:
            log.warning(
                "Round %d: client %d has spent privacy.epsilon=%g, and takes %d of its %d steps",
                *(job.round, client, budget.epsilon, step_count, planned_count),
            )
        return PrivateJob(
            **vars(replace(job, steps=planned_count)),
            units=units,
            budget=budget,
            charged_step_count=step_count,
        )

    def train_clients(self, jobs: Iterable[TrainingJob]) -> Iterator[TrainingResult]:
        for job in jobs:
            assert isinstance(job, PrivateJob)
            yield self._model.train_privately(job)

    def _count_round_steps(self, sampling_rate: float) -> int:
        return self._local.steps or self._local.epochs * round(1 / sampling_rate)

    def _create_budget(self, epsilon: float, unit_count: int) -> RunBudget:
        """The steps depend on the noisy count, so the two epsilons are added, not composed."""
        count_epsilon, delta = _COUNT_EPSILON_FRACTION * epsilon, self._privacy.delta
        noisy_count = draw_noisy_count(unit_count, count_epsilon)
        batch_size = self._local.batch_size * self._local.accumulation_steps
        rate = 1 / max(1, round(noisy_count / batch_size))
        step_count = self._round_count * self._count_round_steps(rate)
        noise_multiplier = calibrate_noise(epsilon - count_epsilon, delta, rate, step_count)
        if not self._is_simulated:
            log.info(
                "This run may spend epsilon %g at delta %g: %d steps, with a sampling rate of "
                "%.3g and a noise multiplier of %.3g",
                *(epsilon, delta, step_count, rate, noise_multiplier),
            )
        return RunBudget(
            epsilon=epsilon,
            delta=delta,
            count_epsilon=count_epsilon,
            unit_count=noisy_count,
            sampling_rate=rate,
            noise_multiplier=noise_multiplier,
            max_step_count=step_count,
        )
