"""The interface that carries frames to nodes, and its implementation within one process."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import count
from typing import Protocol

from strategies.round.wire import Frame, TransportResponse

# The models in one message take at most this much.
BATCH_BYTES = 64 << 20
GPU_WORKER_BATCH_BYTES = 512 << 20


class Transport(Protocol):
    def list_nodes(self) -> Collection[int]:
        """Return the nodes that are connected now."""

    def send_requests(self, requests: Sequence[tuple[int, Frame]]) -> list[str]:
        """Send each (node, request), and return the call ids. A node responds in order."""

    def poll_responses(self, calls: Collection[str]) -> Iterable[tuple[str, TransportResponse]]:
        """Return the responses that have arrived, each once. With none, wait briefly."""


class InProcessTransport:
    """One node in the server's process. Nothing is serialized, so tensors stay on their device."""

    def __init__(self, handle_request: Callable[[Frame], TransportResponse]) -> None:
        self._handle_request = handle_request
        self._requests: dict[str, Frame] = {}
        self._call_ids = map(str, count())

    def list_nodes(self) -> Collection[int]:
        return [0]

    def send_requests(self, requests: Sequence[tuple[int, Frame]]) -> list[str]:
        calls = {next(self._call_ids): request for _, request in requests}
        self._requests |= calls
        return list(calls)

    def poll_responses(self, calls: Collection[str]) -> Iterator[tuple[str, TransportResponse]]:
        for call in list(self._requests):
            yield call, self._handle_request(self._requests.pop(call))
