"""Simulated clients under secure aggregation: workers train, and this process masks for them.

They run a site's protocol, with real masks and with keys from a temporary authority.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import structs

from compression.errors import WireError
from server_app.clients.simulated import SimulatedClients
from strategies.round.coordinator import RoundCoordinator, RoundPolicy, SessionBootstrap
from strategies.round.secure.client import HeldUpdate, MaskingClient, Opening, hold_update
from strategies.round.secure.coordinator import SecureCoordinator
from strategies.round.secure.keys import MaskingKey, certify_site
from strategies.round.secure.phase import ResponseT, SumPhase
from strategies.round.server import ServerProtocol
from strategies.round.wire import (
    Credential,
    Frame,
    Refused,
    Replies,
    Reply,
    Trained,
    TransportResponse,
    parse_response,
)


class _NoOpenings:
    """A simulation's cohort never changes after an opening."""

    def get_opening(self, round: int) -> Opening | None:
        return None

    def record_opening(self, round: int, opening: Opening) -> None:
        pass


class MaskedSimulatedClients(SimulatedClients):
    def __init__(self, *arguments: Any, min_cohort_size: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._min_cohort_size = min_cohort_size
        self._authority = ec.generate_private_key(ec.SECP256R1())
        self._kit: dict[bytes, Credential] = {}
        self._clients: dict[int, MaskingClient] = {}
        self._updates: dict[int, HeldUpdate] = {}

    def create_coordinator(
        self, server: ServerProtocol, policy: RoundPolicy, bootstrap: SessionBootstrap
    ) -> RoundCoordinator:
        self._policy = policy
        return SecureCoordinator(server, policy, bootstrap, self, self._min_cohort_size)

    def select_cohort(self, ranking: Iterable[int]) -> list[int]:
        self._updates = {}
        return super().select_cohort(ranking)

    def _pass_response(
        self, coordinator: RoundCoordinator, clients: Sequence[int], response: TransportResponse
    ) -> None:
        assert isinstance(coordinator, SecureCoordinator)
        try:
            message = parse_response(response, Replies)
        except WireError:
            pass  # The coordinator reports it.
        else:
            pairs = zip(clients, message.replies, strict=True)
            replies = [self._hold_update(coordinator, *pair) for pair in pairs]
            response = Frame(structs.replace(message, replies=replies))
        coordinator.handle_response(clients, response)

    def _hold_update(self, coordinator: SecureCoordinator, client: int, reply: Reply) -> Reply:
        if not isinstance(reply, Trained):
            return reply
        assert coordinator.lr is not None
        update = hold_update(
            coordinator.summands,
            reply,
            client=client,
            lr=coordinator.lr,
            rules=self._policy,
            old_buffers=coordinator.server.buffers,
            binding=b"",
        )
        if isinstance(update, Refused):
            return update
        self._updates[client] = update
        return update.build_reply(reply.stored, _NoOpenings())

    def get_credential(self, client: int) -> Credential:
        if client not in self._clients:
            name, key = str(client), ec.generate_private_key(ec.SECP256R1())
            certificate = certify_site(self._authority, name, key)
            masking_key = MaskingKey(name, key, self._authority.public_key(), certificate)
            self._clients[client] = MaskingClient(masking_key, self._min_cohort_size, self._kit)
            self._kit[masking_key.credential.key_id] = masking_key.credential
        return self._clients[client].key.credential

    def exchange_sum_messages(self, phase: SumPhase[ResponseT]) -> None:
        while phase.pending:
            request = phase.build_work(client := phase.pending.popleft())
            response = self._clients[client].handle_request(
                request, self._updates[client], _NoOpenings()
            )
            phase.handle_response([client], Frame(response))

    def wait_for_clients(self, clients: Collection[int]) -> None:
        pass
