"""Sends the saved model to each site that doesn't have it, after the last round."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence

from msgspec import structs

from compression.errors import WireError
from server_app.coverage import join_names
from server_app.progress import DELIVERY_FILE, format_bytes
from server_app.run_directory import RunDirectory
from strategies.round.coordinator import SessionBootstrap
from strategies.round.wire import (
    Cause,
    ClientRequest,
    Delivery,
    Frame,
    Refused,
    Replies,
    Section,
    TransportResponse,
    Undelivered,
    parse_response,
    sanitize_text,
)

log = logging.getLogger("fedcams")

_REPAIRABLE_CAUSES = ("mismatch", "no-session", "no-origin")


class ModelDelivery:
    """The first request has only the model's checksum. A site that lacks it reports `mismatch`."""

    def __init__(
        self,
        bootstrap: SessionBootstrap,
        build_request: Callable[[int, Collection[Cause]], ClientRequest],
        checksum: str,
        clients: Collection[int],
        ready_clients: Collection[int],
    ) -> None:
        """`ready_clients` are known to lack only the model, so their first request has it."""
        self._ready_clients = ready_clients
        self._bootstrap, self._build_request, self._checksum = bootstrap, build_request, checksum
        self._clients, self.pending = set(clients), deque(clients)
        self._repairs: dict[int, list[Cause]] = defaultdict(list)
        self._byte_counts: Counter[int] = Counter()
        self._delivered_clients: set[int] = set()
        self._failures: dict[int, str] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._delivered_clients) + len(self._failures) == len(self._clients)

    def build_work(self, client: int) -> Delivery:
        """A site stores each repair, so a request has only the one that it last asked for."""
        bootstrap, cause = self._bootstrap, next(reversed(self._repairs[client]), None)
        request = self._build_request(client, ())
        if cause != "mismatch" and (cause or client not in self._ready_clients):
            request = request.without_payloads()
        if cause == "no-origin":
            weights = Section(bootstrap.load_initial_weights())
            request = structs.replace(request, initial_weights=weights)
        session = bootstrap.session if cause == "no-session" else None
        delivery = Delivery(bootstrap.digest, session, [request], self._checksum)
        self._byte_counts[client] += len(Frame(delivery))
        return delivery

    def handle_response(self, clients: Sequence[int], response: TransportResponse) -> None:
        (client,) = clients
        self._byte_counts[client] += 0 if isinstance(response, Undelivered) else len(response)
        try:
            reply = next(iter(parse_response(response, Replies).replies), None)
        except WireError as error:
            self.handle_failure(client, str(error))
            return
        if not isinstance(reply, Refused):
            self._delivered_clients.add(client)
        elif reply.cause in _REPAIRABLE_CAUSES and reply.cause not in self._repairs[client]:
            self._repairs[client].append(reply.cause)
            self.pending.append(client)
        else:
            self.handle_failure(client, reply.detail or f"it reports {reply.cause}")

    def handle_failure(self, client: int, reason: str) -> None:
        self._failures[client] = sanitize_text(reason)

    def record_results(self, directory: RunDirectory, names: Sequence[str], round: int) -> None:
        """Add to delivery.json, which has each site's bytes and the last round that it received."""
        sites = directory.read_json(DELIVERY_FILE)
        for client in sorted(self._clients):
            entry = sites.setdefault(names[client], {"last_round": None, "bytes": 0})
            entry["bytes"] += self._byte_counts[client]
            if client in self._delivered_clients:
                entry["last_round"] = round
        directory.write_json(DELIVERY_FILE, sites)
        if self._delivered_clients:
            log.info(
                "The model is at %s. Sending it took %s",
                join_names([names[client] for client in sorted(self._delivered_clients)]),
                format_bytes(self._byte_counts.total()),
            )
        for client, reason in sorted(self._failures.items()):
            if sites[names[client]]["last_round"] != round:
                log.warning(
                    "Site %s lacks the model: %s. The same command sends it once the site is back",
                    *(names[client], reason),
                )
