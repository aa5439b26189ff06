"""One run on one node: its data and model, loaded once, and the requests that they serve."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import torch
from msgspec import structs
from torch import Tensor

from client_app.baseline import LocalBaseline
from client_app.evaluation import Evaluator
from client_app.label_flip import FlippedExamples
from client_app.training.cuda_tuning import PROBE_STEP_COUNT
from client_app.training.local_model import TrainingJob, TrainingResult
from client_app.training.trainer import Trainer
from compression.codec import derive_seed
from conf.schema import ClientSettings
from conf.session import Session
from conf.typed import create_builder
from storage.data_checksum import require_unchanged_data
from storage.tensor_file import compute_checksum
from strategies.algorithm import Correction, add_prefix, strip_prefix
from strategies.round.attacks import select_attackers
from strategies.round.client import (
    ClientProtocol,
    DecodedRequest,
    PendingReply,
    RequestRejectedError,
    StateStore,
)
from strategies.round.context import ProtocolContext
from strategies.round.server import Weights
from strategies.round.wire import (
    VALIDATION_LOSS_KEY,
    ClientRequest,
    EvaluatedInDetail,
    Refused,
    Reply,
    Section,
)
from workloads.client_splits import ClientSplits
from workloads.device import choose_device, retain_freed_memory
from workloads.fingerprint import iterate_fingerprint
from workloads.module import GENERATOR_LOCK
from workloads.personalization import SharedModel
from workloads.scorer import synchronize_stream
from workloads.source import Description, Examples
from workloads.workload import Workload

if TYPE_CHECKING:
    from client_app.private_trainer import PrivateTrainer

_PERSONAL_PREFIX, _BASELINE_PREFIX = "site/personal", "site/baseline"
_OPTIMIZER_PREFIX = "site/optimizer"


class ModelMismatchError(ValueError):
    """The server's weights don't fit the model that this node built."""


class Worker:
    def __init__(
        self,
        session: Session,
        settings: ClientSettings,
        store: StateStore,
        model_directory: Path,
        *,
        simulated: bool,
    ) -> None:
        """`settings` are the session's, after a site has applied its overrides."""
        retain_freed_memory()
        if settings.threads is not None:
            torch.set_num_threads(settings.threads)
        self._session, self._settings, self._store = session, settings, store
        self._simulated, self._model_directory = simulated, model_directory
        description = msgspec.convert(session.description, Description)
        self._workload = Workload(
            create_builder(settings), description, settings.seed, choose_device(settings.device)
        )
        self._check_initial_weights()
        self._exact_request: ClientRequest | None = None
        """It has the model of the last evaluation, which a delivery then need not send again."""
        self.private_trainer: PrivateTrainer | None = None
        if settings.privacy.protects_examples:
            from client_app import private_trainer  # It imports Opacus, which takes seconds.

            self.private_trainer = private_trainer.PrivateTrainer(
                self._workload, session, settings, model_directory.parent, is_simulated=simulated
            )

    def require_unchanged_data(self, state_directory: Path) -> None:
        require_unchanged_data(state_directory, lambda: iterate_fingerprint(self._workload.data))

    def _check_initial_weights(self) -> None:
        checksum = compute_checksum(self._workload.model.copy_state_dict())
        self.has_initial_weights = checksum == self._session.origin

    def load_initial_weights(self, state: Mapping[str, Tensor]) -> None:
        """Take the server's initial weights, where this node's seed didn't give the same."""
        problem = "this site's model differs from the server's"
        try:
            self._workload.model.load_state_dict(state)
        except RuntimeError as error:
            raise ModelMismatchError(f"{problem}. {error}") from error
        self._check_initial_weights()
        if not self.has_initial_weights:
            raise ModelMismatchError(f"{problem} in its dtypes or ties")

    @cached_property
    def _protocol(self) -> ClientProtocol:
        build = create_builder(self._settings)
        context = ProtocolContext.from_model(
            self._shared,
            build("strategy"),
            build("compression"),
            self._settings.seed,
            self._settings.local.momentum,
            is_masked=self._session.masking is not None,
        )
        return ClientProtocol(context, self._store)

    @property
    def context(self) -> ProtocolContext:
        return self._protocol.context

    @cached_property
    def _shared(self) -> SharedModel:
        return SharedModel(self._workload.model, self._settings.local.personalized_parameters)

    @cached_property
    def _initial_weights(self) -> Weights:
        context = self._protocol.context
        return Weights(
            *self._shared.merge_state(context.initial_weights, context.initial_buffers, {})
        )

    @cached_property
    def _baseline(self) -> LocalBaseline:
        return LocalBaseline(self._protocol.context.algorithm, self._initial_weights, self._trainer)

    @cached_property
    def _splits(self) -> ClientSplits:
        settings, is_partitioned = self._settings, self._simulated or self._workload.data.public
        return ClientSplits(
            self._workload,
            settings.clients.total if is_partitioned else None,
            settings.validation.fraction,
            is_natural=settings.partition.get("name") == "natural",
            protects_people=settings.privacy.protects_examples,
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(
            workload=self._workload,
            splits=self._splits,
            batch_size=self._session.evaluation_batch_size,
            is_simulated=self._simulated,
        )

    @cached_property
    def _trainer(self) -> Trainer:
        """The probe is the same whichever round this worker starts in."""
        workload, local = self._workload, self._settings.local
        train = workload.data.train
        partitions = self._splits.partitions
        max_size = len(train) if partitions is None else int(partitions.sizes.max())
        batch_size = min(local.batch_size, max_size)
        probe = TrainingJob(
            model=self._initial_weights.model,
            buffers=self._initial_weights.buffers,
            correction=Correction(),
            examples=train,
            indices=torch.arange(PROBE_STEP_COUNT * batch_size) % len(train),
            epochs=1,
            batch_size=batch_size,
            lr=local.lr,
            seed=0,
        )
        return Trainer(workload.model, workload.task, local, probe)

    def serve_requests(self, requests: Sequence[ClientRequest]) -> list[Reply]:
        with GENERATOR_LOCK:
            return self._serve_requests(requests)

    def _serve_requests(self, requests: Sequence[ClientRequest]) -> list[Reply]:
        protocol = self._protocol  # It reads the initial weights, so it precedes any evaluation.
        replies: list[Reply] = []
        in_training: deque[tuple[DecodedRequest, TrainingJob]] = deque()

        def iterate_jobs() -> Iterator[TrainingJob]:
            for request in requests:
                try:
                    if request.lr is None:
                        replies.append(self._evaluate_model(request))
                    else:
                        in_training.append(self._prepare_job(request, request.lr))
                        yield in_training[-1][1]
                except RequestRejectedError as rejection:
                    replies.append(Refused(request.state_id, rejection.cause, rejection.detail))

        pending_replies: list[PendingReply] = []
        jobs: list[TrainingJob] = []
        for result in (self.private_trainer or self._trainer).train_clients(iterate_jobs()):
            decoded, job = in_training.popleft()
            pending_replies.append(self._compress_update(decoded, job, result))
            jobs += [job] * self._session.local_baselines
        if jobs:
            pending_replies = list(map(self._train_baseline, pending_replies, jobs))
        replies += protocol.build_replies(pending_replies)
        by_state_id = {reply.state_id: reply for reply in replies}
        return [by_state_id[request.state_id] for request in requests]

    def _prepare_job(self, request: ClientRequest, lr: float) -> tuple[DecodedRequest, TrainingJob]:
        indices, private = self._splits.get_train_indices(request.client), self.private_trainer
        # A private site doesn't reveal that the server's settings select none of its examples.
        if not len(indices) and (self._simulated or private is None):
            raise RequestRejectedError("empty")
        decoded = self._protocol.decode_request(request)
        model, buffers = self._merge_personal_state(decoded)
        correction = self._protocol.compute_correction(decoded)
        if self._shared.is_personalized:
            anchor, shift, expand = correction.anchor, correction.shift, self._shared.expand_vector
            correction = replace(
                correction,
                anchor=None if anchor is None else expand(anchor, model),
                shift=None if shift is None else expand(shift, torch.zeros_like(model)),
            )
        local, seed = self._settings.local, self._settings.seed
        job = TrainingJob(
            model=model,
            buffers=buffers,
            correction=correction,
            examples=self._get_train_examples(request.client),
            indices=indices,
            epochs=local.epochs,
            batch_size=local.batch_size,
            lr=lr,
            seed=derive_seed(seed, "training", request.round, request.client),
            steps=local.steps,
            order_seed=derive_seed(seed, "order", client=request.client),
            accumulation_steps=local.accumulation_steps,
            round=request.round,
            optimizer_state=strip_prefix(_OPTIMIZER_PREFIX, decoded.state),
        )
        return decoded, private.charge_job(request.client, job) if private else job

    @cached_property
    def _label_flip_clients(self) -> frozenset[int]:
        if not (self._simulated and (fraction := self._session.label_flip_fraction)):
            return frozenset()
        return select_attackers(fraction, len(self._splits.names), self._settings.seed)

    def _get_train_examples(self, client: int) -> Examples:
        train, classes = self._workload.data.train, self._workload.description.classes or ()
        return FlippedExamples(train, len(classes)) if client in self._label_flip_clients else train

    def _merge_personal_state(self, decoded: DecodedRequest) -> Weights:
        state = strip_prefix(_PERSONAL_PREFIX, decoded.state)
        return Weights(*self._shared.merge_state(decoded.model, decoded.buffers, state))

    def _compress_update(
        self, decoded: DecodedRequest, job: TrainingJob, result: TrainingResult
    ) -> PendingReply:
        shared, loss = self._shared, result.loss
        site_state = add_prefix(_OPTIMIZER_PREFIX, result.optimizer_state)
        if shared.is_personalized:
            state = shared.get_personal_state(job.model + result.delta, result.buffers)
            site_state |= add_prefix(_PERSONAL_PREFIX, state)
            loss = loss.where(state["weights"].isfinite().all(), torch.nan)
        return self._protocol.compress_update(
            replace(decoded, state={**decoded.state, **site_state}),
            delta=shared.select_vector(result.delta),
            buffers=shared.select_buffers(result.buffers),
            example_count=job.reported_example_count,
            lr_sum=job.lr * job.step_count,
            loss=loss,
        )

    def _train_baseline(self, pending: PendingReply, job: TrainingJob) -> PendingReply:
        def validate(weights: Weights) -> float | None:
            metrics = self._evaluator.score_validation(pending.request.client, weights)
            return metrics.get(VALIDATION_LOSS_KEY)

        state = self._baseline.train_round(
            strip_prefix(_BASELINE_PREFIX, pending.state), job, validate
        )
        synchronize_stream(self._workload.device)
        return replace(pending, state={**pending.state, **add_prefix(_BASELINE_PREFIX, state)})

    def store_model(self, request: ClientRequest, checksum: str) -> None:
        """Write the server's model, which has `checksum`, or reject with `mismatch` to get it."""
        if not len(request.model.data):
            if (evaluated := self._exact_request) is None:
                raise RequestRejectedError("mismatch")
            request = structs.replace(request, model=evaluated.model, buffers=evaluated.buffers)
        decoded, self._exact_request = self._protocol.decode_request(request), None
        if compute_checksum(Weights(decoded.model, decoded.buffers).to_tensors()) != checksum:
            raise RequestRejectedError("mismatch")
        weights = self._merge_personal_state(decoded)
        self._evaluator.write_model(request.client, weights, self._settings, self._model_directory)

    def _evaluate_model(self, request: ClientRequest) -> Reply:
        if self.private_trainer is not None:
            raise RequestRejectedError("failed", "privacy.epsilon withholds its scores")
        evaluator, client = self._evaluator, request.client
        is_final = request.exact and request.round > 0
        if is_final and not self._simulated:
            self._exact_request = request
        elif is_final and self._shared.is_personalized:
            weights = self._merge_personal_state(self._protocol.decode_request(request))
            evaluator.write_model(client, weights, self._settings, self._model_directory)
        evaluator.require_test_examples(client)
        decoded = self._protocol.decode_request(request)
        state = strip_prefix(_BASELINE_PREFIX, decoded.state)
        baseline = self._baseline.get_weights(state) if state and request.exact else None
        weights = self._merge_personal_state(decoded)
        score, metrics = evaluator.score_model(client, weights, baseline, is_final=is_final)
        reply = self._protocol.build_evaluation_reply(decoded, score.example_count, metrics)
        if score.statistics is None:
            return reply
        statistics = Section(score.statistics.serialize())
        return EvaluatedInDetail(**structs.asdict(reply), statistics=statistics)
