"""One message to each member of a cohort, and their responses."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Generic, Literal, Protocol, TypeVar

from compression.errors import WireError
from strategies.round.wire import (
    Credential,
    Frame,
    Masked,
    MaskRequest,
    Refused,
    Replies,
    Response,
    Revealed,
    SeedRequest,
    Traffic,
    TransportResponse,
    Undelivered,
    sanitize_text,
    unpack,
)

SumActivity = Literal["calibrating masks", "uploading", "unmasking"]
ResponseT = TypeVar("ResponseT", Masked, Revealed)


class SumPhase(Generic[ResponseT]):
    def __init__(
        self,
        activity: SumActivity,
        cohort: Sequence[int],
        kind: type[ResponseT],
        *,
        build_request: Callable[[int, bool], MaskRequest | SeedRequest],
        accept_response: Callable[[ResponseT], object],
        quorum: int,
        traffic: Traffic,
    ) -> None:
        """`build_request` is told if a client lacks keys. `accept_response` raises `WireError`."""
        self.activity, self.pending, self._size = activity, deque(cohort), len(cohort)
        self._kind: type[ResponseT] = kind
        self._accept_response: Callable[[ResponseT], object] = accept_response
        self._build_request, self._quorum, self._traffic = build_request, quorum, traffic
        self._state_ids: dict[int, int] = {}
        self._repaired_clients: set[int] = set()
        self._accepted_count = 0
        self.failures: dict[int, str] = {}

    @property
    def is_complete(self) -> bool:
        return self._accepted_count + len(self.failures) == self._size

    def has_quorum(self) -> bool:
        return self._accepted_count >= self._quorum

    def build_work(self, client: int) -> MaskRequest | SeedRequest:
        request = self._build_request(client, client in self._repaired_clients)
        self._state_ids[client] = request.state_id
        self._traffic.down.add_frame(Frame(request))
        return request

    def handle_response(self, clients: Sequence[int], response: TransportResponse) -> None:
        (client,) = clients
        if isinstance(response, Undelivered):
            self.handle_failure(client, response.reason)
            return
        self._traffic.up.add_frame(response)
        try:
            message: Response = unpack(response, Response)
            if isinstance(message, self._kind) and message.state_id == self._state_ids[client]:
                self._accept_response(message)
                self._accepted_count += 1
                return
        except WireError as error:
            self.handle_failure(client, str(error))
            return
        reply = next(iter(message.replies), None) if isinstance(message, Replies) else None
        if not isinstance(reply, Refused):
            self.handle_failure(client, f"it sent no valid {self._kind.__name__}")
        elif reply.cause == "no-keys" and client not in self._repaired_clients:
            self._repaired_clients.add(client)
            self.pending.append(client)
        else:
            self.handle_failure(client, reply.detail or f"it reports {reply.cause}")

    def handle_failure(self, client: int, reason: str) -> None:
        self.failures[client] = sanitize_text(reason)


class SumDispatcher(Protocol):
    """What a secure sum needs of a dispatcher."""

    names: list[str]
    traffic: Traffic

    def get_credential(self, client: int) -> Credential: ...

    def exchange_sum_messages(self, phase: SumPhase[ResponseT]) -> None:
        """Send requests and pass on responses until `phase` is complete."""

    def wait_for_clients(self, clients: Collection[int]) -> None:
        """Give `clients` a limited time to come back."""
