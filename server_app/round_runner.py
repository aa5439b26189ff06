"""One round of a run: its training, the scores that sites contribute, and its row."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from server_app.progress import Record, Summary
from server_app.recorder import Recorder
from server_app.run_directory import Checkpoint, CheckpointMetadata
from server_app.site_scores import build_site_scores, build_validation_scores
from strategies.flower.strategy import RoundStrategy


@dataclass(frozen=True, kw_only=True)
class RoundRunner:
    strategy: RoundStrategy
    recorder: Recorder
    summary: Summary
    metadata: CheckpointMetadata
    class_count: int
    server_evaluates: bool
    is_personalized: bool
    describe_training: Callable[[], Record]
    """Returns further keys for the row, before an evaluation replaces the coordinator's phase."""
    complete_row: Callable[[Record], Record]
    take_state_writes: Callable[[], Sequence[Future[None]]]
    """Returns the writes of clients' state for which the round's checkpoint must wait."""

    @property
    def _sites_evaluate(self) -> bool:
        return not self.server_evaluates and self.summary.settings.privacy.epsilon is None

    def score_initial_model(self) -> None:
        if self.server_evaluates:
            self.recorder.save_initial_scores(self.recorder.score_initial_model())
        elif self._sites_evaluate:
            self.strategy.evaluate_model(0, exact=True)
            self.strategy.count_traffic_as_setup()
            self.recorder.save_initial_scores(self._build_site_scores()[0])

    def run_round(self, round: int) -> bool:
        """Return whether it is the last. The recorder saves it beside the next one."""
        strategy, settings, metadata = self.strategy, self.summary.settings, self.metadata
        strategy.begin_training(round, settings.local.get_lr(round))
        record = strategy.complete_training() | self.describe_training()
        if settings.validation.fraction:
            self.recorder.wait_until_saved()
        is_last = round == settings.rounds or self.summary.should_stop
        is_due = is_last or round % settings.eval.every == 0
        details: Record = {}
        if is_due and self._sites_evaluate:
            scores, details = self._evaluate_at_sites(round, is_last=is_last)
            record |= scores
        elif is_due and settings.validation.fraction and metadata.sites is not None:
            strategy.evaluate_model(round, exact=False)
            record |= build_validation_scores(strategy.coordinator)
        snapshot, cost = strategy.close_round()
        if metadata.sites is not None:
            metadata = dataclasses.replace(metadata, sites=list(strategy.coordinator.names))
        self.recorder.submit_round(
            Checkpoint(metadata, snapshot),
            self.complete_row(record | cost),
            self.take_state_writes(),
            evaluate=is_due,
            details=details if is_last else None,
        )
        return is_last

    def _build_site_scores(self) -> tuple[Record, Record]:
        coordinator, is_simulated = self.strategy.coordinator, self.metadata.sites is None
        return build_site_scores(coordinator, self.class_count, is_simulated=is_simulated)

    def _evaluate_at_sites(self, round: int, *, is_last: bool) -> tuple[Record, Record]:
        """Return the row's scores and, in the last round, the saved model's details."""
        strategy, summary, saved = self.strategy, self.summary, self.recorder.saved
        strategy.evaluate_model(round, exact=is_last)
        row, details = self._build_site_scores()
        row |= build_validation_scores(strategy.coordinator)
        if summary.is_best(row) and self.is_personalized:
            strategy.coordinator.server.state_index.mark_best()
        if not is_last or not summary.best_row or summary.is_best(row):
            return row, details | {"round": round}
        strategy.evaluate_model(round, exact=True, best=saved)
        _, best_details = self._build_site_scores()
        for name, scores in best_details["sites"].items():  # A baseline has its own best round.
            last_scores = details["sites"].get(name, {})
            scores |= {key: value for key, value in last_scores.items() if key.startswith("local_")}
        return row, best_details | {"round": summary.best_row["round"]}
