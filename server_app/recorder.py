"""Evaluates, logs and checkpoints each round, beside the next one."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np

from server_app.progress import Record, Summary, format_scores
from server_app.run_directory import DETAILS_FILE, INITIAL_SCORES_FILE, Checkpoint, RunDirectory
from strategies.round.server import Diverged, Snapshot, Weights
from strategies.round.wire import ByteCounter
from workloads.device import is_thread_safe, use_background_stream
from workloads.scorer import Scorer, synchronize_stream
from workloads.task import Score
from workloads.workload import Workload

log = logging.getLogger("fedcams")

_CODER_THREAD_COUNT = 4


class Observer(Protocol):
    def on_start(self, summary: Summary) -> None:
        """Before the first round that runs. `summary` is kept up to date from then on."""

    def on_round_saved(self, record: Record) -> None:
        """After the round's checkpoint, from another thread."""

    def on_stop(self) -> None:
        """After the last round, also when the run fails."""


@dataclass(frozen=True, kw_only=True)
class ServerEvaluation:
    """What the server evaluates beside its test set."""

    thread_count: int = 1
    validation_indices: np.ndarray | None = None
    """In a simulation, those of the training examples that are held out."""
    site_indices: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each client's own test examples, if it has any."""


class Recorder:
    def __init__(
        self,
        directory: RunDirectory,
        workload: Workload,
        summary: Summary,
        observers: Sequence[Observer],
        evaluation: ServerEvaluation | None,
        saved: Weights,
    ) -> None:
        self._directory, self._workload = directory, workload
        self._summary, self._observers, self._evaluation = summary, observers, evaluation
        self._scorer: Scorer | None = None
        self._is_binary = len(workload.description.classes or ()) == 2
        initialize_thread = partial(use_background_stream, workload.device)
        self._writer = ThreadPoolExecutor(1, "recorder", initialize_thread)
        self._evaluator = ThreadPoolExecutor(1, "evaluator", initialize_thread)
        self._coders = ThreadPoolExecutor(_CODER_THREAD_COUNT, "coder", initialize_thread)
        self._pending: Future[Record] | None = None
        self.saved = saved
        """The best checkpointed model or, without validation, the newest."""
        self.class_accuracy: list[float | None] | None = None

    def score_initial_model(self) -> Record:
        """Evaluate the model of round 0 on the server's test set."""
        scorer = self._get_scorer()
        synchronize_stream(self._workload.device)
        score = self._evaluator.submit(scorer, *self.saved).result()
        scores = _name_scores(score, with_auroc=self._is_binary)
        return {name: value for name, value in scores.items() if math.isfinite(value)}

    def save_initial_scores(self, row: Record) -> None:
        self._directory.write_json(INITIAL_SCORES_FILE, row)
        self._summary.initial_row = row
        log.info("Before round 1: %s", format_scores(row))

    def _get_scorer(self) -> Scorer:
        """Call it between rounds: its probe needs PyTorch's generators, which training holds."""
        assert self._evaluation is not None
        if self._scorer is None:
            batch_size = self._summary.settings.eval.batch_size
            self._scorer = Scorer(self._workload, self._evaluation.thread_count, batch_size)
        return self._scorer

    def submit_round(
        self,
        checkpoint: Checkpoint,
        record: Record,
        state_writes: Sequence[Future[None]],
        *,
        evaluate: bool,
        details: Record | None,
    ) -> None:
        """Waits for the previous round: clients keep state for only one checkpoint in progress.

        `details` are given in the run's last round. If they are empty, the server computes them.
        """
        record = record | {"timestamp": round(time.time(), 3)}
        self.wait_until_saved()
        if evaluate and self._evaluation:
            self._get_scorer()
        synchronize_stream(self._workload.device)
        if self._summary.best_row:
            checkpoint = replace(checkpoint, snapshot=replace(checkpoint.snapshot, best=self.saved))
        snapshot = checkpoint.snapshot if evaluate and self._evaluation else None
        metrics = self._evaluator.submit(self._complete_record, record, snapshot, details)
        self._pending = self._writer.submit(
            self._save_round, checkpoint, metrics, state_writes, details
        )
        if not is_thread_safe(self._workload.device):
            self.wait_until_saved()

    def wait_until_saved(self) -> Record:
        """Return the last round's row."""
        return {} if self._pending is None else self._pending.result()

    def close(self) -> None:
        for executor in (self._writer, self._evaluator, self._coders):
            executor.shutdown()
        if self._scorer is not None:
            self._scorer.close()

    def _save_round(
        self,
        checkpoint: Checkpoint,
        metrics: Future[Record],
        state_writes: Sequence[Future[None]],
        details: Record | None,
    ) -> Record:
        summary, snapshot = self._summary, checkpoint.snapshot
        with self._directory.checkpoints.stage_checkpoint(checkpoint):
            for write in state_writes:
                write.result()
            # Write metrics before the checkpoint: resume can truncate rows, not recover them.
            self._directory.append_metrics(record := metrics.result())
            if details is not None or summary.details:
                details = details | {"last_round": snapshot.round} if details else {}
                self._directory.write_json(DETAILS_FILE, details)
        if summary.best_row is None or summary.is_best(record):
            self.saved = Weights(snapshot.model, snapshot.buffers)
        summary.details = details or {}
        summary.add_row(record)
        for observer in self._observers:
            observer.on_round_saved(record)
        return record

    def _complete_record(
        self, record: Record, snapshot: Snapshot | None, details: Record | None
    ) -> Record:
        # Evaluation is first, so that the coders don't hold the GIL while training is launched.
        scores = {} if snapshot is None else self._evaluate_snapshot(snapshot, record, details)
        byte_counts = {
            key: value.counted_bytes + sum(self._coders.map(len, value.deferred_frames))
            for key, value in record.items()
            if isinstance(value, ByteCounter)
        }
        return record | byte_counts | scores

    def _evaluate_snapshot(
        self, snapshot: Snapshot, record: Record, details: Record | None
    ) -> Record:
        """Return the row's scores, and fill in `details` if they are given."""
        scorer, evaluation, data, summary = (
            self._scorer,
            self._evaluation,
            self._workload.data,
            self._summary,
        )
        assert scorer is not None and evaluation is not None and data.test is not None
        score = scorer(snapshot.model, snapshot.buffers, detailed=details is not None)
        if not math.isfinite(score.metrics["loss"]):
            raise Diverged(snapshot.round, "the test loss is not finite")
        scores, round = _name_scores(score, with_auroc=self._is_binary), snapshot.round
        if evaluation.validation_indices is not None:
            metrics = scorer.score_subset(data.train, evaluation.validation_indices).metrics
            if math.isfinite(metrics.get("loss", math.nan)):
                scores["validation_loss"] = metrics["loss"]
        if summary.best_row is None or summary.is_best(record | scores):
            self.class_accuracy = score.class_accuracy
        elif details is not None:
            score, round = scorer(*self.saved, detailed=True), summary.best_row["round"]
            self.class_accuracy = score.class_accuracy
        if details is not None:
            details |= score.statistics.compute_details() if score.statistics else {}
            details |= _name_scores(score) | {"round": round}
            for name, indices in evaluation.site_indices.items():
                site_scores = _name_scores(scorer.score_subset(data.test, indices, detailed=True))
                details.setdefault("sites", {})[name] = {"examples": len(indices), **site_scores}
        return scores


def _name_scores(score: Score, *, with_auroc: bool = True) -> Record:
    auroc = score.statistics.compute_scores() if score.statistics and with_auroc else {}
    return auroc | {f"test_{name}": value for name, value in score.metrics.items()}
