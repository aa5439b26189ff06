"""A node's responses to the server's requests."""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec
import safetensors.torch
import torch

from client_app.masking import MaskingSite, SiteMasking, UnmaskedRunError
from client_app.validation import COLUMN_KEYS, BudgetRejectedError, ConfigRejectedError
from client_app.worker import ModelMismatchError, Worker
from compression.payload import Bytes
from conf.schema import ClientSettings, SettingsError
from conf.session import Session
from conf.typed import create_builder
from storage.client_state import DiskStateStore
from storage.data_checksum import ChangedDataError
from storage.tensor_file import DamagedFileError, read_tensors, replace_atomically, write_tensors
from strategies.round import wire
from strategies.round.client import RequestRejectedError, StateStore
from strategies.round.wire import (
    Cause,
    Delivery,
    Hello,
    Introduction,
    MaskRequest,
    Notice,
    PrivateReplies,
    Refused,
    Replies,
    Reply,
    Request,
    Response,
    SeedRequest,
    Work,
)
from workloads.device import choose_device, get_device_name, is_out_of_memory
from workloads.source import DataError, DescriptionMismatchError, create_site_survey

log = logging.getLogger("fedcams")

# What the server is told of a site's failure. An exception's message could quote the site's data.
_FAILURES: dict[type[Exception], str] = {
    MemoryError: "it ran out of memory; a smaller local.batch_size needs less",
    torch.OutOfMemoryError: "its GPU ran out of memory; a smaller local.batch_size needs less",
    ModelMismatchError: "its model differs from the server's",
    ChangedDataError: "its data has changed since the run began",
    DataError: "it can't use its data",
    SettingsError: "it can't use the run's settings",
    OSError: "it can't read or write its disk",
}
_PERMANENT_ERRORS = (
    ChangedDataError,
    DescriptionMismatchError,
    UnmaskedRunError,
    BudgetRejectedError,
)


class Site(MaskingSite, Protocol):
    """A deployed node, as opposed to a simulation's worker."""

    def apply_overrides(self, settings: ClientSettings) -> ClientSettings:
        """Return the settings with this site's choices. `SettingsError` rejects them."""


class RequestHandler:
    def __init__(
        self, site: Site | None, simulation_store: Callable[[Path], StateStore] = DiskStateStore
    ) -> None:
        self._site = site
        self.masking = None if site is None else SiteMasking(site)
        self._simulation_store = simulation_store
        self._current: tuple[bytes, Session, Worker] | None = None
        self.is_run_finished = False
        """Whether the server has said that its run is over."""
        self.rejection_error: Exception | None = None
        """Why this site could not accept the run that it was last offered."""
        self.model_directory: Path | None = None
        """Where this site has stored the model of the run."""

    def handle_request(self, request: Bytes | wire.Frame) -> wire.Frame:
        message: Request = wire.unpack(request, Request)
        response: Response
        if isinstance(message, Work):
            response = self._attach_epsilon(self._handle_work(message))
        elif isinstance(message, Hello):
            response = self._handle_hello(message)
        elif isinstance(message, Notice):
            response = self._handle_notice(message)
        else:
            response = self._handle_sum_request(message)
        return wire.Frame(response)

    def _handle_sum_request(self, request: MaskRequest | SeedRequest) -> Response:
        try:
            assert self.masking is not None
            return self.masking.handle_request(request)
        except Exception as error:
            return Replies([Refused(request.state_id, "failed", self._describe_error(error))])

    def _attach_epsilon(self, replies: list[Reply]) -> Replies:
        trainer = self._current[2].private_trainer if self._current else None
        return PrivateReplies(replies, trainer.epsilon) if trainer else Replies(replies)

    def _handle_notice(self, notice: Notice) -> Replies:
        if notice.text:
            log.info("The server says: %r", notice.text)
        self.is_run_finished = notice.final
        return Replies([])

    def _handle_hello(self, hello: Hello) -> Introduction:
        name = "" if self._site is None else self._site.name
        self.rejection_error, self.model_directory, self.is_run_finished = None, None, False
        try:
            settings = self._apply_overrides(
                msgspec.json.decode(hello.settings.data, type=ClientSettings)
            )
            device = get_device_name(choose_device(settings.device))
            if self.masking is None:
                return Introduction(name, device, None)
            credential = self.masking.accept_offer(settings, hello.unmasked_reason)
            columns = (key.split(".") for key in COLUMN_KEYS)
            chosen_columns = {
                f"{g}.{k}": v for g, k in columns if (v := getattr(settings, g).get(k))
            }
            log.info(
                "The run uses data=%r and model=%r%s",
                *(settings.data.get("name"), settings.model.get("name")),
                "".join(f", {key}={value!r}" for key, value in chosen_columns.items()),
            )
            source, is_private = create_builder(settings)("data"), bool(settings.privacy.epsilon)
            survey = msgspec.json.encode(create_site_survey(source, is_private=is_private))
            log.info("This site sends the survey %s", survey.decode())
            return Introduction(name, device, wire.Section(survey), credential=credential)
        except Exception as error:
            self.rejection_error = error
            return Introduction(name, "", None, self._describe_error(error))

    def _handle_work(self, work: Work) -> list[Reply]:
        try:
            if isinstance(work, Delivery):
                self._store_model(work)
                return []
            session, worker = self._get_worker(work)
            replies = worker.serve_requests(work.requests)
            if self.masking is not None:
                replies = self.masking.hold_updates(session, worker, work.requests, replies)
        except RequestRejectedError as rejection:
            return [Refused(request.state_id, rejection.cause) for request in work.requests]
        except Exception as error:
            if isinstance(error, _PERMANENT_ERRORS):
                self.rejection_error = error
            detail = self._describe_error(error)
            return [Refused(request.state_id, "failed", detail) for request in work.requests]
        if self._site is not None:
            for request, reply in zip(work.requests, replies, strict=True):
                if isinstance(reply, Refused) and reply.cause == "lost-state":
                    log.warning(
                        "This site's state in %s is gone: it starts clean",
                        self._site.state_directory,
                    )
                elif isinstance(reply, Refused):
                    log.warning(
                        "Round %d: no reply (%s)", request.round, reply.detail or reply.cause
                    )
        return replies

    def _store_model(self, delivery: Delivery) -> None:
        assert self._site is not None
        (request,) = delivery.requests
        directory = self._site.state_directory / self._get_session(delivery).run
        # A personalized model also depends on the site's state.
        path, model_id = directory / "model.id", f"{delivery.checksum}-{request.base_state_id}"
        is_stored = path.exists() and path.read_text() == model_id
        if not is_stored or not (directory / "model.safetensors").exists():
            path.unlink(missing_ok=True)
            self._get_worker(delivery)[1].store_model(request, delivery.checksum)
            replace_atomically(path, lambda temporary_path: temporary_path.write_text(model_id))
        self.model_directory = directory
        log.info("The model is in %s", directory)

    def _apply_overrides(self, settings: ClientSettings) -> ClientSettings:
        return settings if self._site is None else self._site.apply_overrides(settings)

    def _get_worker(self, work: Work) -> tuple[Session, Worker]:
        if self._current is None or self._current[0] != work.digest:
            self._current = None
            session = self._get_session(work)
            if self._site is not None and self.masking is not None:
                self.masking.check_session(session)
                directory = self._site.state_directory / session.run
                store: StateStore = DiskStateStore(directory)
            elif session.simulation_store is not None:
                directory = Path(session.simulation_store).with_name("sites")
                store = self._simulation_store(Path(session.simulation_store))
            else:
                raise SettingsError("this node has no name: give it a site in its node config")
            settings = self._apply_overrides(session.settings)
            worker = Worker(session, settings, store, directory, simulated=self._site is None)
            if self._site is not None:
                worker.require_unchanged_data(directory)
            self._current = work.digest, session, worker
        _, session, worker = self._current
        if not worker.has_initial_weights:
            self._load_initial_weights(work, session, worker)
        return session, worker

    def _get_session(self, work: Work) -> Session:
        """A site stores it, because a stock SuperNode starts a new process for each message."""
        path = self._get_path(f"session-{work.digest.hex()}")
        if work.session is None:
            return msgspec.convert(_read_stored(path, "no-session")[1], Session)
        session = msgspec.json.decode(work.session.data, type=Session)
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(path, {}, msgspec.to_builtins(session))
        return session

    def _load_initial_weights(self, work: Work, session: Session, worker: Worker) -> None:
        path = self._get_path(f"origin-{session.run}")
        sent = next(
            (
                request.initial_weights
                for request in work.requests
                if request.initial_weights is not None
            ),
            None,
        )
        if sent is None:
            worker.load_initial_weights(_read_stored(path, "no-origin")[0])
            return
        state = safetensors.torch.load(bytes(sent.data))
        worker.load_initial_weights(state)
        if path is not None:
            write_tensors(path, state)

    def _get_path(self, stem: str) -> Path | None:
        return None if self._site is None else self._site.state_directory / f"{stem}.safetensors"

    def _describe_error(self, error: Exception) -> str:
        if self._site is None:
            return "".join(traceback.format_exception(error))[-4000:]
        if isinstance(error, ConfigRejectedError):
            log.error("This site declines the run: %s", error)
            return f"it declines the run: {error}"[:4000]
        if isinstance(error, DescriptionMismatchError):
            log.error("This site's data doesn't fit the run: %s", error)
            return f"its data doesn't fit the run: {error.public_reason}"[:4000]
        if is_out_of_memory(error) and not isinstance(error, torch.OutOfMemoryError):
            error = MemoryError(str(error))
        known_reason = next(
            (text for kind, text in _FAILURES.items() if isinstance(error, kind)), None
        )
        log.error("%s", error, exc_info=None if known_reason else error)
        return f"{known_reason or f'it raised {type(error).__name__}'} (its log has the details)"


def _read_stored(path: Path | None, cause: Cause) -> tuple[dict[str, torch.Tensor], object]:
    if path is not None:
        with suppress(FileNotFoundError, DamagedFileError):
            return read_tensors(path)
    raise RequestRejectedError(cause)
