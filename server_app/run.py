"""A run from its settings to its directory, new or resumed."""

import copy
import dataclasses
import hashlib
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.torch

from conf.schema import ClientSettings, Settings, SettingsError
from conf.session import Masking, Session, get_site_settings
from conf.stored import keep_lr_changes, keep_stored_rule, require_same_meaning
from conf.typed import create_builder
from server_app.failures import explain_early_stop, explain_memory_errors, run_on_exit
from server_app.local_training_check import check_local_training
from server_app.log_file import copy_log_to_file
from server_app.masking import find_masking_obstacle, require_masks_if_set
from server_app.model_delivery import ModelDelivery
from server_app.private_run import (
    check_privacy_settings,
    count_max_client_rounds,
    require_calibrated_rounds,
    to_private_row,
)
from server_app.progress import Record, Summary
from server_app.provenance import record_provenance
from server_app.recorder import Observer, Recorder, ServerEvaluation
from server_app.robustness import Robustness
from server_app.round_runner import RoundRunner
from server_app.run_directory import (
    DETAILS_FILE,
    INITIAL_SCORES_FILE,
    Checkpoint,
    CheckpointMetadata,
    RunDirectory,
)
from storage.data_checksum import require_unchanged_data
from storage.tensor_file import compute_checksum
from strategies.flower.strategy import RequestDispatcher, RoundStrategy
from strategies.round.context import ProtocolContext
from strategies.round.coordinator import RoundPolicy, SessionBootstrap
from strategies.round.server import ServerProtocol, Weights
from strategies.round.wire import Section
from transport.base import BATCH_BYTES
from workloads.device import choose_device, get_batch_bytes, retain_freed_memory
from workloads.fingerprint import iterate_fingerprint
from workloads.personalization import SharedModel
from workloads.source import Description, Source, Survey
from workloads.weights import describe_new_run, load_weights
from workloads.workload import Workload, pin_model


class Run:
    """Checks all that it can in `__init__` and `build_workload`, before it writes anything."""

    def __init__(
        self, settings: Settings, exits: ExitStack, *, resume: bool, is_simulated: bool = True
    ) -> None:
        """With `resume`, a run that `output` already holds is continued."""
        retain_freed_memory()
        settings = keep_lr_changes(keep_stored_rule(settings)) if resume else settings
        self.settings, self._exits = settings, exits
        self._set_log_directory = exits.enter_context(copy_log_to_file())
        build = create_builder(settings)
        self.algorithm, self._scheme = build("strategy"), build("compression")
        self._robustness = Robustness(settings, self.algorithm, self._scheme)
        self.source: Source = build("data")
        build("partition")
        check_privacy_settings(settings, self.algorithm, self.source)
        self._device = choose_device(settings.device)
        self._directory = None if settings.output is None else RunDirectory(Path(settings.output))
        self._is_locked = False
        self.summary = Summary(settings, Path())
        self.stored: Checkpoint | None = None
        if self._directory is not None and resume and self._directory.contains_run():
            self._load_checkpoint(self._directory)
        elif self._directory is not None:
            self._directory.require_unused()
        if self.stored is None:
            self.algorithm.check_scheme(self._scheme)
        self.masking_obstacle = self._find_masking_obstacle(is_simulated=is_simulated)
        """Why the run has no secure aggregation. It is final once `build_workload` is called."""
        require_masks_if_set(settings, self.masking_obstacle)

    def _load_checkpoint(self, directory: RunDirectory) -> None:
        self._exits.enter_context(directory.lock())
        self._is_locked = True
        self.stored = directory.checkpoints.load_newest()
        if self.stored is not None:
            for row in directory.read_metrics(self.stored.snapshot.round):
                self.summary.add_row(row)
            self.summary.details = directory.read_json(DETAILS_FILE)
            self.summary.initial_row = directory.read_json(INITIAL_SCORES_FILE)
        elif directory.has_results():
            raise SettingsError(f"{directory.path} has results but no checkpoint to resume from")

    def _find_masking_obstacle(self, *, is_simulated: bool) -> str | None:
        if self.stored is None:
            return find_masking_obstacle(
                self.settings, self.algorithm, self._scheme, is_simulated=is_simulated
            )
        return (
            None if self.stored.metadata.is_masked else "the run began without secure aggregation"
        )

    def get_stored_description(self) -> Description | None:
        if self.stored is None:
            return None
        return msgspec.convert(self.stored.metadata.description, Description)

    def describe_data(self, surveys: Mapping[str, Survey]) -> Description:
        settings = self.settings
        return describe_new_run(self.source, surveys, settings.data, settings.model.get("weights"))

    def build_workload(self, description: Description) -> Workload:
        """Build the model with its initial weights."""
        settings = self.settings
        description = pin_model(settings.model, description, is_new_run=self.stored is None)
        self._exits.enter_context(explain_memory_errors(settings, description))
        workload = Workload(create_builder(settings), description, settings.seed, self._device)
        self._origin = compute_checksum(workload.model.copy_state_dict())
        self._from_seed = settings.model.get("weights") is None
        if self.stored is not None and self._directory is not None:
            if self._origin != self.stored.metadata.origin:
                workload.model.load_state_dict(self._directory.checkpoints.load_initial_weights())
                self._origin = self.stored.metadata.origin
        elif not self._from_seed:
            load_weights(workload.model.module, Path(settings.model["weights"]))
            self._origin = compute_checksum(workload.model.copy_state_dict())
        check_local_training(settings, self.algorithm, workload.model)
        self._robustness.check_workload(workload)
        self.workload = workload
        self._shared = SharedModel(workload.model, settings.local.personalized_parameters)
        self.context = ProtocolContext.from_model(
            self._shared,
            self.algorithm,
            self._scheme,
            settings.seed,
            settings.local.momentum,
            is_masked=self.masking_obstacle is None,
        )
        return workload

    def require_continuable(self, data: str | None) -> None:
        self._robustness.check_federation(self.settings, is_simulated=data is not None)
        if self.stored is None:
            return
        metadata, round = self.stored.metadata, self.stored.snapshot.round
        if (metadata.data is None) != (data is None):
            was = "a simulation" if metadata.sites is None else "a deployment"
            raise SettingsError(f"{self.settings.output} is {was}, and can only continue as one")
        require_same_meaning(metadata.settings, self.settings, round)
        require_calibrated_rounds(metadata.settings, self.settings)
        if self.settings.rounds < round:
            raise SettingsError(f"rounds={self.settings.rounds}, but the run has {round} already")
        if metadata.data != data:
            raise SettingsError(
                "the training data's size or labels have changed since the run began"
            )

    def open_directory(
        self, *, data: str | None, sites: list[str] | None, base: Path, has_data: bool
    ) -> RunDirectory:
        """Lock the directory, which is under `base` if `output` isn't set.

        `has_data` says that the run uses data on this machine.
        """
        directory = self._directory or RunDirectory.create_timestamped(
            base / "runs", self.settings.strategy["name"]
        )
        if not self._is_locked:
            self._exits.enter_context(directory.lock())
            directory.require_unused()
        if has_data and self.stored is not None:
            self._require_unchanged_data(directory)
        self.directory = directory
        self._set_log_directory(directory.path)
        self.settings = dataclasses.replace(self.settings, output=str(directory.path))
        self._metadata = CheckpointMetadata(
            run=self.stored.metadata.run if self.stored else uuid.uuid4().hex,
            settings=self.settings,
            description=msgspec.to_builtins(self.workload.description),
            origin=self._origin,
            data=data,
            sites=sites,
            is_masked=self.context.is_masked,
        )
        directory.write_config(self.settings)
        directory.write_json("description.json", self._metadata.description)
        self._server = ServerProtocol(self.context, self.stored.snapshot if self.stored else None)
        if self.stored is None:
            directory.checkpoints.save_initial_weights(self.workload.model.copy_state_dict())
            with directory.checkpoints.stage_checkpoint(
                Checkpoint(self._metadata, self._server.close_round())
            ):
                pass
            if has_data:
                self._require_unchanged_data(directory)
        self.summary.settings, self.summary.directory = self.settings, directory.path
        directory.rewind_metrics(self._server.version)
        self._saved = Weights(self._server.model, self._server.buffers)
        best_row, best = self.summary.best_row, self.stored and self.stored.snapshot.best
        if best and best_row and best_row["round"] < self._server.version:
            self._saved = best.to(self.context.device)
        components: dict[str, Any] = {"strategy": self.algorithm, "compression": self._scheme}
        components |= {"model": self.workload.model.module, "task": self.workload.task}
        components |= self._robustness.components
        round = self._server.version
        record_provenance(
            directory.path, round, components, will_train=not self.summary.is_finished
        )
        self.stored = None  # Its tensors would otherwise stay in memory for the whole run.
        return directory

    def _require_unchanged_data(self, directory: RunDirectory) -> None:
        require_unchanged_data(
            directory.checkpoints.directory, lambda: iterate_fingerprint(self.workload.data)
        )

    def build_session(self, settings: ClientSettings, store: Path | None = None) -> Session:
        masking = Masking(self.settings.weighting, self.settings.faults.max_examples)
        return Session(
            run=self._metadata.run,
            settings=settings,
            description=self._metadata.description,
            origin=self._origin,
            simulation_store=str(store) if store else None,
            label_flip_fraction=self._robustness.label_flip_fraction if store else 0.0,
            evaluation_batch_size=self.settings.eval.batch_size,
            local_baselines=self.settings.eval.local_baselines,
            masking=masking if self.context.is_masked else None,
            max_client_rounds=count_max_client_rounds(self.settings),
        )

    def _build_bootstrap(self) -> SessionBootstrap:
        session = self.build_session(get_site_settings(self.settings)).serialize()
        return SessionBootstrap(
            digest=hashlib.blake2b(session, digest_size=8).digest(),
            session=Section(session),
            load_initial_weights=cache(
                lambda: safetensors.torch.save(self.directory.checkpoints.load_initial_weights())
            ),
            weight_triggers=["no-origin"] if self._from_seed else ["no-origin", "new"],
        )

    def _build_policy(self, batch_bytes: int, population: int) -> RoundPolicy:
        settings = self.settings
        policy = RoundPolicy(
            weighting=settings.weighting,
            quorum=settings.faults.quorum,
            max_examples=settings.faults.max_examples,
            local_epochs=settings.local.epochs,
            local_steps=settings.local.steps,
            retries_failures=self._metadata.sites is None,
            has_site_models=settings.has_site_models,
            updates_per_check=get_batch_bytes(self.context.device) // self._server.model.nbytes,
            max_buffer_bytes=2 * batch_bytes,
            open_spill_file=lambda: tempfile.TemporaryFile(dir=self.directory.path),  # noqa: SIM115
        )
        return self._robustness.adapt_policy(policy, population)

    def run_rounds(
        self,
        dispatcher: RequestDispatcher,
        observers: Sequence[Observer],
        *,
        evaluation: ServerEvaluation | None,
        clients: msgspec.Raw | None,
        batch_bytes: int = BATCH_BYTES,
        callback: Callable[[Record], object] | None = None,
        take_state_writes: Callable[[], Sequence[Future[None]]] = list,
    ) -> Summary:
        """Run the remaining rounds. `clients` is given where the server knows their data.

        Without `evaluation` the sites evaluate. Each checkpoint waits for the writes of clients'
        state that `take_state_writes` returns.
        """
        settings, summary, first = self.settings, self.summary, self._server.version + 1
        policy = self._build_policy(batch_bytes, len(dispatcher.names))
        client_privacy = None
        if settings.privacy.unit == "client":
            from server_app.client_privacy import ClientPrivacy  # It imports Opacus.

            client_privacy = ClientPrivacy(settings, self._metadata.run, self.directory.path)
            policy = client_privacy.adapt_policy(policy)
        strategy = RoundStrategy()
        strategy.begin_run(self._server, policy, self._build_bootstrap(), dispatcher)
        coordinator = strategy.coordinator
        recorder = Recorder(
            self.directory, self.workload, summary, observers, evaluation, self._saved
        )
        del self._saved

        def add_epsilon(row: Record) -> Record:
            epsilon = (client_privacy or coordinator).epsilon
            return to_private_row(row, max(epsilon, summary.epsilon or 0))

        runner = RoundRunner(
            strategy=strategy,
            recorder=recorder,
            summary=summary,
            metadata=self._metadata,
            class_count=len(self.workload.description.classes or ()),
            server_evaluates=evaluation is not None,
            is_personalized=self._shared.is_personalized,
            describe_training=partial(self._robustness.describe_round, coordinator),
            complete_row=dict if settings.privacy.epsilon is None else add_epsilon,
            take_state_writes=take_state_writes,
        )

        def write_clients() -> None:
            entries = clients or [
                {"name": name, "examples": coordinator.example_counts.get(name), "labels": None}
                for name in dispatcher.names
            ]
            classes = self.workload.description.classes
            self.directory.write_clients(
                {"classes": classes, "class_accuracy": recorder.class_accuracy, "clients": entries},
            )

        def save_results() -> None:
            recorder.close()
            self._saved = recorder.saved
            if summary.round >= first:
                self.save_model(recorder.saved)
                write_clients()

        write_clients()
        summary.has_trained = True
        with ExitStack() as finish:
            for observer in observers:
                observer.on_start(summary)
                finish.callback(observer.on_stop)
            finish.enter_context(explain_early_stop(summary))
            finish.enter_context(run_on_exit(save_results))
            if first == 1:
                runner.score_initial_model()
            for round in range(first, settings.rounds + 1):
                is_last = runner.run_round(round)
                # A copy, because the summary keeps the row.
                result = callback(copy.deepcopy(recorder.wait_until_saved())) if callback else None
                if is_last or result is True or result is np.True_:
                    break
            recorder.wait_until_saved()
        return summary

    def finish_if_complete(self) -> bool:
        """If no round is left, write the model (a crash may have prevented it) and return True."""
        if self.summary.is_finished:
            self.save_model(self._saved)
        return self.summary.is_finished

    def create_delivery(
        self, clients: Sequence[int], ready_clients: Sequence[int]
    ) -> ModelDelivery:
        """Call it after the last round."""
        server, summary, weights = self._server, self.summary, self._saved
        build_request = server.prepare_exact_evaluation(
            summary.round,
            weights if summary.best_row else None,
            reads_state=self._shared.is_personalized,
        )
        checksum = compute_checksum(weights.to_tensors())
        return ModelDelivery(
            self._build_bootstrap(), build_request, checksum, clients, ready_clients
        )

    def save_model(self, weights: Weights) -> None:
        self.workload.model.set_weights(*self._shared.merge_state(*weights, {}))
        self.directory.write_model(self.workload.model.copy_state_dict(unwrap=True))
        self.workload.export_model(self.directory.path)
        self.directory.write_json("summary.json", self.summary.to_json())
