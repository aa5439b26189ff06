"""Simulated clients: any node can host any of them, several to a message."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from conf.session import Session
from strategies.flower.strategy import RequestDispatcher
from strategies.round.coordinator import RoundCoordinator
from strategies.round.wire import (
    Frame,
    Hello,
    Introduction,
    Section,
    Traffic,
    TransportResponse,
    Work,
    parse_response,
)
from transport.base import InProcessTransport, Transport

log = logging.getLogger("fedcams")

_MAX_BATCH_SIZE = 256
_FIRST_BATCH_FRACTION = 0.8
_NODE_START_TIMEOUT_SECONDS = 60


class SimulatedClients(RequestDispatcher):
    def __init__(
        self,
        transport: Transport,
        names: list[str],
        example_counts: np.ndarray,
        session: Session,
        *,
        model_bytes: int,
        batch_bytes: int,
        on_gpu: bool,
    ) -> None:
        """The models in one message take at most `batch_bytes`. A GPU trains them concurrently."""
        self._transport, self._on_gpu = transport, on_gpu
        self.cohort_size = session.settings.clients.max_cohort_size
        self.names, self._has_examples = names, example_counts > 0
        if empty_count := np.count_nonzero(~self._has_examples):
            log.warning(
                "%d of %d clients have no examples. The others are drawn first",
                *(empty_count, len(self.names)),
            )
        self._session = Section(session.serialize())
        self._log_devices(Section(msgspec.json.encode(session.settings)))
        self._max_batch_size = max(1, min(batch_bytes // model_bytes, _MAX_BATCH_SIZE))
        self._is_remote = not isinstance(transport, InProcessTransport)
        self.traffic = Traffic(self._max_batch_size if on_gpu and not self._is_remote else 0)
        self._calls: dict[str, tuple[int, list[int]]] = {}
        """The node and the clients of each message that awaits its response."""

    def _log_devices(self, settings: Section) -> None:
        deadline = time.monotonic() + _NODE_START_TIMEOUT_SECONDS
        while not (nodes := list(self._transport.list_nodes())):
            if time.monotonic() > deadline:
                raise RuntimeError("Flower's simulation engine started no node")
            time.sleep(0.01)
        hello = Frame(Hello(settings))
        calls = set(self._transport.send_requests([(n, hello) for n in nodes[:_MAX_BATCH_SIZE]]))
        devices: Counter[str] = Counter()
        while calls:
            for call, response in self._transport.poll_responses(calls):
                calls.discard(call)
                introduction = parse_response(response, Introduction)
                if introduction.problem:
                    raise RuntimeError(f"a worker can't start:\n{introduction.problem}")
                devices[introduction.device] += 1
        log.info("Nodes: %s", ", ".join(f"{count} on {name}" for name, count in devices.items()))

    def select_cohort(self, ranking: Iterable[int]) -> list[int]:
        cohort: list[int] = []
        empty_clients: list[int] = []
        for client in ranking:
            (cohort if self._has_examples[client] else empty_clients).append(client)
            if len(cohort) == self.cohort_size:
                break
        return (cohort + empty_clients)[: self.cohort_size]

    def list_evaluators(self) -> list[int]:
        return list(range(len(self.names)))

    def wait_for_retry(self, attempt: int, problem: str) -> None:
        raise RuntimeError(problem)

    def exchange_messages(self, coordinator: RoundCoordinator) -> None:
        while not coordinator.is_complete:
            if coordinator.pending:
                self._send_batches(coordinator)
            for call, response in self._transport.poll_responses(self._calls.keys()):
                if call in self._calls:
                    self._pass_response(coordinator, self._calls.pop(call)[1], response)
                del response  # Or it would stay in memory while the next one is computed.

    def _pass_response(
        self, coordinator: RoundCoordinator, clients: Sequence[int], response: TransportResponse
    ) -> None:
        coordinator.handle_response(clients, response)

    def _send_batches(self, coordinator: RoundCoordinator) -> None:
        """A second message is queued for each remote node, so none idles while the server is busy.

        Clients and nodes differ in speed, so the first messages leave a fraction of the clients to
        whichever node finishes first.
        """
        nodes, pending = self._transport.list_nodes(), coordinator.pending
        first_fraction = 1 if len(nodes) == 1 or self._on_gpu else _FIRST_BATCH_FRACTION
        queue_lengths = Counter(node for node, _ in self._calls.values())
        for depth, fraction in enumerate([first_fraction, 1] if self._is_remote else [1], 1):
            size = min(math.ceil(fraction * len(pending) / len(nodes)), self._max_batch_size)
            for node in nodes:
                if queue_lengths[node] < depth and pending:
                    queue_lengths[node] += 1
                    clients = [pending.popleft() for _ in range(min(size, len(pending)))]
                    requests = [coordinator.build_work(client).requests[0] for client in clients]
                    # Any worker may get the message, so each carries the session.
                    work = Work(coordinator.bootstrap.digest, self._session, requests)
                    (call,) = self._transport.send_requests([(node, Frame(work))])
                    self._calls[call] = node, clients
