"""A client's side of a secure sum. It trusts nothing that the server says."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec
from torch import Tensor

from compression.codec import derive_seed
from compression.errors import WireError
from strategies.round.client import RequestRejectedError
from strategies.round.secure.fixed_point import Contribution, Quantization, encode_contribution
from strategies.round.secure.keys import MaskingKey, Peer, derive_key
from strategies.round.secure.summands import Summands
from strategies.round.wire import (
    MASK_KEY_BYTES,
    NONCE_BYTES,
    Credential,
    Masked,
    MaskRequest,
    Ready,
    Refused,
    Replies,
    Response,
    Revealed,
    Section,
    SeedRequest,
    Trained,
)


class Opening(NamedTuple):
    """The cohort under which a client has let a round's update be opened."""

    clients: list[int]
    digest: str
    """Of the members' keys."""


class WeightRules(Protocol):
    @property
    def weighting(self) -> str: ...

    @property
    def max_examples(self) -> int: ...


class OpeningLog(Protocol):
    def get_opening(self, round: int) -> Opening | None: ...

    def record_opening(self, round: int, opening: Opening) -> None:
        """It is on the disk when this returns."""


@dataclass(kw_only=True)
class HeldUpdate:
    """A trained update that waits for its cohort."""

    contribution: Contribution
    client: int
    round: int
    state_id: int
    binding: bytes
    """A hash of what the whole cohort must have trained on. Otherwise its masks don't cancel."""
    dither_seed: int
    nonce: bytes
    """It keeps the server from making a client use its masks again, on another update."""
    opening: Opening | None = None
    """The cohort of the last masked upload."""
    seed: bytes = b""
    """The key of that upload's own mask."""

    def build_reply(self, stored: bool, log: OpeningLog) -> Ready:
        opening = log.get_opening(self.round)
        return Ready(self.state_id, stored, self.nonce, opening.clients if opening else [])


def hold_update(
    summands: Summands,
    reply: Trained,
    *,
    client: int,
    lr: float,
    rules: WeightRules,
    old_buffers: Sequence[Tensor],
    binding: bytes,
) -> HeldUpdate | Refused:
    if reply.examples > rules.max_examples:
        return Refused(reply.state_id, "too-large")
    weight = reply.examples if rules.weighting == "examples" else 1
    if (contribution := summands.build_contribution(reply, weight, lr, old_buffers)) is None:
        return Refused(reply.state_id, "not-finite")
    return HeldUpdate(
        contribution=contribution,
        client=client,
        round=summands.round,
        state_id=reply.state_id,
        binding=binding,
        dither_seed=derive_seed(summands.context.seed, "dither", summands.round),
        nonce=secrets.token_bytes(NONCE_BYTES),
    )


def _reject_request(detail: str) -> RequestRejectedError:
    return RequestRejectedError("failed", f"it refuses to share its update: {detail}")


class MaskingClient:
    def __init__(
        self, key: MaskingKey, min_cohort_size: int, kit_credentials: Mapping[bytes, Credential]
    ) -> None:
        """`kit_credentials` are those that the server need not send, by their `key_id`."""
        self.key, self._min_cohort_size = key, min_cohort_size
        self._kit_credentials = kit_credentials
        self._peers: dict[bytes, tuple[Peer, bytes]] = {}

    def handle_request(
        self, request: MaskRequest | SeedRequest, held: HeldUpdate, log: OpeningLog
    ) -> Response:
        try:
            if isinstance(request, MaskRequest):
                return self._mask_update(request, held, log)
            return self._reveal_seed(request, held, log)
        except RequestRejectedError as rejection:
            return Replies([Refused(request.state_id, rejection.cause, rejection.detail)])

    def _mask_update(self, request: MaskRequest, held: HeldUpdate, log: OpeningLog) -> Masked:
        clients, contribution = request.cohort, held.contribution
        if held.state_id != request.state_id or held.client not in clients:
            raise _reject_request("the request is not for the update that it has")
        if clients != sorted(set(clients)) or not (
            len(clients) == len(request.key_ids) == len(request.nonces) / NONCE_BYTES
        ):
            raise _reject_request("the cohort is malformed")
        rank = clients.index(held.client)
        if request.nonces[NONCE_BYTES * rank :][:NONCE_BYTES] != held.nonce:
            raise _reject_request("the cohort is a replay of an earlier one")
        if len(clients) < self._min_cohort_size:
            raise _reject_request(
                f"the cohort has size {len(clients)}, and this site's "
                f"privacy.min_cohort_size is {self._min_cohort_size}"
            )
        members = self._verify_members(request, rank)
        peers = [peer for peer, _ in members]
        opening = Opening(clients, _hash_values(sorted(peers)).hex())
        _require_same_cohort(held.round, opening, log)
        try:
            quantization = Quantization.deserialize(request.quantization, len(contribution.terms))
        except WireError as error:
            raise _reject_request(str(error)) from error
        sizes = [term.size for term in contribution.terms]
        context = _hash_values([held.binding, peers, request.nonces, request.quantization, sizes])
        held.opening, held.seed = opening, secrets.token_bytes(MASK_KEY_BYTES)
        signed_keys = [
            (1 if index > rank else -1, derive_key(secret, context, MASK_KEY_BYTES))
            for index, (_, secret) in enumerate(members)
            if index != rank
        ]
        vector = encode_contribution(
            contribution, quantization, held.dither_seed, rank / len(clients)
        )
        vector.add_masks([(1, held.seed), *signed_keys])
        return Masked(held.state_id, Section(vector.serialize()))

    def _verify_members(self, request: MaskRequest, rank: int) -> list[tuple[Peer, bytes]]:
        sent = {credential.key_id: credential for credential in request.credentials}
        members = []
        for index, key_id in enumerate(request.key_ids):
            if index != rank and (key_id in sent or key_id not in self._peers):
                if (credential := sent.get(key_id) or self._kit_credentials.get(key_id)) is None:
                    raise RequestRejectedError("no-keys")
                try:
                    self._peers[key_id] = self.key.verify_peer(credential)
                except ValueError as error:
                    client = request.cohort[index]
                    raise _reject_request(f"client {client}'s key is invalid: {error}") from error
            members.append((self.key.peer, b"") if index == rank else self._peers[key_id])
        if len({peer.name_hash for peer, _ in members}) < len(members):
            raise _reject_request("the cohort has one site twice")
        return members

    def _reveal_seed(self, request: SeedRequest, held: HeldUpdate, log: OpeningLog) -> Revealed:
        if held.state_id != request.state_id or held.opening is None:
            raise _reject_request("the request is not for the update that it has masked")
        _require_same_cohort(held.round, held.opening, log)
        if log.get_opening(held.round) is None:
            log.record_opening(held.round, held.opening)
        return Revealed(held.state_id, held.seed)


def _require_same_cohort(round: int, opening: Opening, log: OpeningLog) -> None:
    """Two sums whose cohorts differ by one site would give that site's update away."""
    earlier = log.get_opening(round)
    if earlier is not None and earlier.digest != opening.digest:
        raise _reject_request(f"it has opened round {round} under another cohort")


def _hash_values(values: Sequence[object]) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(values)).digest()
