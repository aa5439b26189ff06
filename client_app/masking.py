"""A site's secure aggregation: its policy, its keys, and the update that waits for a cohort."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from client_app.opening_log import OpeningFile
from client_app.validation import ConfigRejectedError
from client_app.worker import Worker
from compression.dense import WholeModel, decompress_buffers
from conf.schema import DEFAULT_MIN_COHORT_SIZE, MASKING_KEY, MIN_COHORT_KEY, ClientSettings
from conf.session import Session
from storage.tensor_file import DamagedFileError, read_tensors, write_tensors
from strategies.round.secure.client import HeldUpdate, MaskingClient, hold_update
from strategies.round.secure.keys import PEERS_FILE, SITE_CERTIFICATE_FILE, MaskingKey
from strategies.round.secure.summands import Summands
from strategies.round.wire import (
    ClientRequest,
    Credential,
    Masked,
    MaskRequest,
    Refused,
    Replies,
    Reply,
    Response,
    SeedRequest,
    Trained,
    sanitize_text,
)

log = logging.getLogger("fedcams")

_OPENINGS_FILE, _HELD_FILE = "opened-rounds.jsonl", "held-update.safetensors"
_ARRAY_FIELDS = ("coefficients", "buffer_changes")


class UnmaskedRunError(ConfigRejectedError):
    """This site requires masks, and the run has none."""


class MaskingSite(Protocol):
    name: str
    state_directory: Path
    overrides: dict[str, Any]
    kit_directory: Path | None
    is_resident: bool
    """False if each message starts a new process, as on a stock SuperNode."""


class SiteMasking:
    def __init__(self, site: MaskingSite) -> None:
        self._site, self._is_required = site, site.overrides.get(MASKING_KEY) is True
        default_size = DEFAULT_MIN_COHORT_SIZE if self._is_required else 2
        self._min_cohort_size: int = site.overrides.get(MIN_COHORT_KEY) or default_size
        self._held: tuple[str, HeldUpdate] | None = None
        """The run and its update."""
        self._logs: dict[str, OpeningFile] = {}
        self._unmasked_reason = ""
        self._announced_runs: set[str] = set()

    @cached_property
    def _client(self) -> MaskingClient | None:
        site, directory = self._site, self._site.kit_directory
        if directory is None or site.overrides.get(MASKING_KEY) is False:
            return None
        site_key = load_ssh_private_key((directory / "site.key").read_bytes(), None)
        authority = x509.load_pem_x509_certificate((directory / "ca.crt").read_bytes()).public_key()
        assert isinstance(site_key, ec.EllipticCurvePrivateKey)
        assert isinstance(authority, ec.EllipticCurvePublicKey)
        path = directory / SITE_CERTIFICATE_FILE
        key = MaskingKey(
            site.name, site_key, authority, path.read_bytes() if path.exists() else b""
        )
        path = directory / PEERS_FILE
        peers = (
            msgspec.json.decode(path.read_bytes(), type=list[Credential]) if path.exists() else []
        )
        return MaskingClient(key, self._min_cohort_size, {peer.key_id: peer for peer in peers})

    def _get_log(self, run: str) -> OpeningFile:
        if run not in self._logs:
            self._logs = {run: OpeningFile(self._site.state_directory / run / _OPENINGS_FILE)}
        return self._logs[run]

    def accept_offer(self, settings: ClientSettings, unmasked_reason: str) -> Credential | None:
        """Check the settings of a `Hello`, and return this site's credential if it has one."""
        self._unmasked_reason = sanitize_text(unmasked_reason)
        if self._is_required and unmasked_reason:
            raise self._reject_unmasked_run()
        if self._is_required and self._client is None:
            raise ConfigRejectedError(f"{MASKING_KEY}=true needs kit=DIRECTORY in the node config")
        size = settings.clients.max_cohort_size
        if size < self._min_cohort_size and not unmasked_reason:
            raise ConfigRejectedError(
                f"the run has cohorts of {size}, and this site's {MIN_COHORT_KEY} is "
                f"{self._min_cohort_size}"
            )
        return None if self._client is None else self._client.key.credential

    def _get_unmasked_reason(self) -> str:
        return self._unmasked_reason or "not every site has a certified key"

    def _reject_unmasked_run(self) -> UnmaskedRunError:
        return UnmaskedRunError(
            f"this site has {MASKING_KEY}=true, and the run has no masks: "
            f"{self._get_unmasked_reason()}"
        )

    def check_session(self, session: Session) -> None:
        """Call it before any work. Raises `ConfigRejectedError`."""
        is_masked = session.masking is not None
        if is_masked and self._client is None:
            raise ConfigRejectedError("the run has secure aggregation, and this site has no keys")
        if not is_masked and self._is_required:
            raise self._reject_unmasked_run()
        if not is_masked and self._get_log(session.run).has_openings():
            raise ConfigRejectedError("the run began with masks, and now asks for plain updates")
        if is_masked:
            self._session_hash = hashlib.sha256(
                msgspec.json.encode(asdict(session), order="sorted")
            )
        if session.run not in self._announced_runs:
            self._announced_runs.add(session.run)
            if is_masked:
                log.info("Secure aggregation is on: the server learns only each cohort's sum")
            else:
                reason = self._get_unmasked_reason()
                log.warning("This site's update is visible to the server: %s", reason)

    def hold_updates(
        self,
        session: Session,
        worker: Worker,
        requests: Sequence[ClientRequest],
        replies: Sequence[Reply],
    ) -> list[Reply]:
        """Return the `replies` that may leave the site."""
        if session.masking is None:
            return list(replies)
        return [
            self._hold_update(session, worker, request, reply)
            if isinstance(reply, Trained)
            else reply
            for request, reply in zip(requests, replies, strict=True)
        ]

    def _hold_update(
        self, session: Session, worker: Worker, request: ClientRequest, reply: Trained
    ) -> Reply:
        assert request.lr is not None and session.masking is not None
        context = worker.context
        binding = self._session_hash.copy()
        binding.update(msgspec.msgpack.encode([request.round, request.lr]))
        binding.update(request.buffers.data)
        if isinstance(context.scheme.sync, WholeModel):  # Otherwise each site has its own copy.
            binding.update(request.model.data)
            binding.update(request.guide.data if request.guide else b"")
        update = hold_update(
            Summands.from_reply(context, request.round, reply),
            reply,
            client=request.client,
            lr=request.lr,
            rules=session.masking,
            old_buffers=decompress_buffers(request.buffers.content, context.initial_buffers),
            binding=binding.digest(),
        )
        if isinstance(update, Refused):
            return update
        self._store_update(session.run, update)
        return update.build_reply(reply.stored, self._get_log(session.run))

    def get_held_loss(self) -> float:
        """Return the training loss of the update that waits, for the site's own log."""
        assert self._held is not None
        weight, weighted_loss, *_ = self._held[1].contribution.scalars
        return weighted_loss / weight

    def handle_request(self, request: MaskRequest | SeedRequest) -> Response:
        held = self._held or self._load_update()
        if self._client is None or held is None:
            detail = "it has no update to share: it may have restarted"
            return Replies([Refused(request.state_id, "failed", detail)])
        run, update = held
        response = self._client.handle_request(request, update, self._get_log(run))
        if isinstance(response, Masked):
            self._store_update(run, update)
        for reply in response.replies if isinstance(response, Replies) else ():
            if isinstance(reply, Refused) and reply.detail:
                log.warning("Round %d: no reply (%s)", update.round, reply.detail)
        return response

    def _store_update(self, run: str, update: HeldUpdate) -> None:
        self._held = run, update
        if not self._site.is_resident:
            values = {name: getattr(update.contribution, name) for name in _ARRAY_FIELDS}
            tensors = {name: torch.from_numpy(array) for name, array in values.items()}
            names = {id(array): name for name, array in values.items()}
            metadata = msgspec.to_builtins(self._held, enc_hook=lambda array: names[id(array)])
            write_tensors(self._site.state_directory / _HELD_FILE, tensors, metadata, mode=0o600)

    def _load_update(self) -> tuple[str, HeldUpdate] | None:
        with suppress(FileNotFoundError, DamagedFileError):
            tensors, metadata = read_tensors(self._site.state_directory / _HELD_FILE)
            return msgspec.convert(
                metadata, tuple[str, HeldUpdate], dec_hook=lambda _, name: tensors[name].numpy()
            )
        return None
