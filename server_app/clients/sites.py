"""Clients that are sites: each has its own node, which may be slow, restart or disappear."""

import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from compression.errors import WireError
from conf.schema import Settings
from server_app.clients.site_registry import SiteRegistry
from server_app.model_delivery import ModelDelivery
from storage.status_file import SiteActivity
from strategies.flower.strategy import RequestDispatcher
from strategies.round.coordinator import (
    RoundCoordinator,
    RoundPolicy,
    SessionBootstrap,
    count_quorum,
)
from strategies.round.secure.coordinator import SecureCoordinator
from strategies.round.secure.phase import ResponseT, SumActivity, SumPhase
from strategies.round.server import ServerProtocol
from strategies.round.wire import (
    Credential,
    Frame,
    Notice,
    Replies,
    Traffic,
    Trained,
    TransportResponse,
    Undelivered,
    parse_response,
)
from transport.base import BATCH_BYTES, Transport

log = logging.getLogger("fedcams")

_WAIT_LOG_INTERVAL_SECONDS = 10.0
_ROUND_LOG_INTERVAL_SECONDS = 60.0
_NOTICE_TIMEOUT_SECONDS = 5.0
_MIN_TIMEOUT_SECONDS = 30.0
_FIRST_TIMEOUT_SECONDS = 300.0
_TIMEOUT_FACTOR = 4

_Phase = RoundCoordinator | ModelDelivery | SumPhase[Any]
_Activity = Literal["training", "evaluating", "receiving the model"] | SumActivity


@dataclass(frozen=True)
class _Call:
    """A message that awaits its response."""

    node: int
    client: int
    activity: _Activity
    sent_at: float


class SiteDispatcher(RequestDispatcher):
    def __init__(self, transport: Transport, settings: Settings, names: Sequence[str] = ()) -> None:
        """`names` are those of a run that continues. Sites that introduce themselves are added."""
        self._transport, self.traffic = transport, Traffic()
        self.registry = registry = SiteRegistry(transport, settings, self.traffic)
        self.names = list(
            names or (registry.membership.list_members() if registry.membership else ())
        )
        self._clients, self._faults = settings.clients, settings.faults
        self._calls: dict[str, _Call] = {}
        self._late_calls: dict[str, _Call] = {}
        self._durations: dict[_Activity, dict[int, deque[float]]] = defaultdict(dict)
        self._min_cohort_size = 1
        self._has_started = False
        self._logged_at = self._retry_start = time.monotonic()
        self._contact_times: dict[str, float] = {}
        self.quorum_wait: tuple[str, float] | None = None
        """While a round lacks its quorum: the cause, and the `time.monotonic` of its start."""

    def require_masks(self, min_cohort_size: int) -> None:
        self._min_cohort_size, self.registry.requires_credentials = min_cohort_size, True

    def create_coordinator(
        self, server: ServerProtocol, policy: RoundPolicy, bootstrap: SessionBootstrap
    ) -> RoundCoordinator:
        if server.context.is_masked:
            return SecureCoordinator(server, policy, bootstrap, self, self._min_cohort_size)
        return super().create_coordinator(server, policy, bootstrap)

    def get_credential(self, client: int) -> Credential:
        credential = self.registry.credentials[self.names[client]]
        assert credential is not None
        return credential

    def list_activities(self, clock_offset: float) -> dict[str, SiteActivity]:
        """Callable from any thread. `clock_offset` converts `time.monotonic` to Unix time."""
        calls = {call.node: call for call in (self._calls | self._late_calls).values()}
        nodes, problems, sites = self.registry.nodes.copy(), self.registry.problems.copy(), {}
        for site in dict.fromkeys([*self.names, *nodes, *problems]):
            if site not in nodes:
                text = f"can't join: {problems[site]}" if site in problems else "offline"
                sites[site] = SiteActivity(text if self._is_member(site) else "revoked")
            elif call := calls.get(nodes[site]):
                sites[site] = SiteActivity(call.activity, call.sent_at + clock_offset)
            else:
                sites[site] = SiteActivity("idle")
            if site in self._contact_times:
                sites[site].last_contact = self._contact_times[site] + clock_offset
        return sites

    def _is_member(self, site: str) -> bool:
        return self.registry.membership is None or site in self._list_members()

    def wait_for_sites(self) -> None:
        """Wait for all sites, or for a quorum of them and then `faults.grace` seconds more."""
        quorum_at = None

        def is_ready() -> bool:
            nonlocal quorum_at
            connected_count, total = len(self.registry.nodes), self._count_expected()
            if connected_count < max(1, count_quorum(self._faults.quorum, total)):
                return False
            quorum_at = quorum_at or time.monotonic()
            return connected_count >= total or time.monotonic() - quorum_at >= self._faults.grace

        self._wait_until(
            is_ready, lambda: self._describe_missing(self._list_members(), self._count_expected())
        )
        self._has_started = True
        self._register_new_sites()

    def _list_members(self) -> list[str]:
        membership = self.registry.membership
        return membership.list_members() if membership else self.names

    def _count_expected(self) -> int:
        return max(
            len(self._list_members()), 0 if self.registry.membership else self._clients.total
        )

    def wait_for_reconnections(self) -> None:
        """A server that stopped just after its last round may have left sites waiting for it."""
        deadline = time.monotonic() + min(self._faults.grace, _NOTICE_TIMEOUT_SECONDS)
        while len(self.registry.nodes) < self._count_expected() and time.monotonic() < deadline:
            self._poll_nodes()

    def send_notices(self, notices: Mapping[str, Notice]) -> None:
        """Send notices[site] to each site; wait up to 5 s for acknowledgements."""
        nodes = self.registry.nodes
        requests = [
            (nodes[site], Frame(notice)) for site, notice in notices.items() if site in nodes
        ]
        calls = set(self._transport.send_requests(requests) if requests else ())
        deadline = time.monotonic() + _NOTICE_TIMEOUT_SECONDS
        while calls and time.monotonic() < deadline:
            calls -= {call for call, _ in self._transport.poll_responses(calls)}

    def _register_new_sites(self) -> None:
        """Numbers sort as numbers, so that sites named 0 to 11 take those partitions."""
        new = self.registry.nodes.keys() - set(self.names)
        self.names += sorted(new, key=lambda name: name.zfill(64) if name.isdigit() else name)

    def list_evaluators(self) -> list[int]:
        busy_nodes = {call.node for call in self._late_calls.values()}
        idle_sites = {site for site, node in self.registry.nodes.items() if node not in busy_nodes}
        return [client for client, site in enumerate(self.names) if site in idle_sites]

    def select_cohort(self, ranking: Iterable[int]) -> list[int]:
        """With a full quorum the cohort is fixed, so that faults can't change the result."""
        candidates: list[int] = []
        cohort: list[int] = []
        quorum, ranking = 1, list(ranking)

        def has_quorum() -> bool:
            nonlocal candidates, cohort, quorum
            members, idle_clients = set(self._list_members()), set(self.list_evaluators())
            self.removed_clients = [c for c, site in enumerate(self.names) if site not in members]
            candidates = [client for client in ranking if self.names[client] in members]
            size = self.cohort_size = len(candidates[: self._clients.per_round])
            candidates = candidates[:size] if self._faults.quorum == 1 else candidates
            cohort = [client for client in candidates if client in idle_clients][:size]
            quorum = max(self._min_cohort_size, count_quorum(self._faults.quorum, size))
            return len(cohort) >= quorum

        def describe_missing() -> str:
            names = [self.names[client] for client in candidates]
            return f"{self._describe_missing(names, len(names))}; a round needs {quorum}"

        self._wait_until(has_quorum, describe_missing)
        self.absent_clients = sorted(set(candidates[: self.cohort_size]) - set(cohort))
        return cohort

    def wait_for_retry(self, attempt: int, problem: str) -> None:
        now = time.monotonic()
        if attempt == 1:
            self._retry_start = now
        elif now - self._retry_start > self._faults.patience:
            raise RuntimeError(f"{problem}, and still after {attempt} tries")
        self.quorum_wait = problem, self._retry_start
        log.warning("%s. Trying the round again", problem[0].upper() + problem[1:])
        deadline = now + min(0.05 * 2 ** min(attempt, 10), 30, self._faults.patience)
        while time.monotonic() < deadline:
            self._poll_nodes()
        self.quorum_wait = None

    def _wait_until(self, is_ready: Callable[[], bool], describe: Callable[[], str]) -> None:
        start, timeout = time.monotonic(), self._faults.patience
        self._logged_at = start - _WAIT_LOG_INTERVAL_SECONDS + 1
        while not is_ready():
            if time.monotonic() - start > timeout:
                raise RuntimeError(
                    f"too few sites after faults.patience={timeout:g} s: {describe()}"
                )
            self.quorum_wait = describe(), start
            self._log_wait(describe, _WAIT_LOG_INTERVAL_SECONDS)
            self._poll_nodes()
        self.quorum_wait = None

    def _log_wait(self, describe: Callable[[], str], interval_seconds: float) -> None:
        if time.monotonic() - self._logged_at >= interval_seconds:
            self._logged_at = time.monotonic()
            log.info("Waiting: %s", describe())

    def _describe_missing(self, names: Collection[str], expected_count: int) -> str:
        connected = self.registry.nodes.keys()
        count = len(connected & names if self._has_started else connected)
        text = (
            f"{count} of {expected_count} sites connected, {max(0, expected_count - count)} missing"
        )
        if absent := sorted(set(names) - connected):
            text += f" ({', '.join(absent[:20])}{', ...' * (len(absent) > 20)})"
        if self._late_calls:
            text += f"; still busy with an earlier round: {self._join_names(self._late_calls)}"
        return text + "".join(f"; {site}: {why}" for site, why in self.registry.problems.items())

    def _join_names(self, calls: Mapping[str, _Call]) -> str:
        return ", ".join(self.names[call.client] for call in calls.values())

    def wait_for_clients(self, clients: Collection[int]) -> None:
        deadline = time.monotonic() + (self._faults.deadline or self._faults.grace)
        while not set(clients) <= set(self.list_evaluators()) and time.monotonic() < deadline:
            self._poll_nodes()

    def exchange_messages(self, coordinator: RoundCoordinator) -> None:
        self._run_round_phase(coordinator, "evaluating" if coordinator.lr is None else "training")

    def exchange_sum_messages(self, phase: SumPhase[ResponseT]) -> None:
        self._run_round_phase(phase, phase.activity)

    def _run_round_phase(
        self, phase: RoundCoordinator | SumPhase[Any], activity: _Activity
    ) -> None:
        start, deadline = time.monotonic(), self._faults.deadline

        def is_overdue(call: _Call, now: float) -> bool:
            if deadline is not None:
                return now - start > deadline
            # Dropping a site that is still connected helps only if the others suffice.
            return now - call.sent_at > self._get_timeout(call) and phase.has_quorum()

        self._run_phase(phase, activity, is_overdue)

    def list_member_clients(self) -> list[int]:
        return [client for client, site in enumerate(self.names) if self._is_member(site)]

    def wait_for_new_nodes(self, known_nodes: Collection[int]) -> list[int]:
        """Return the clients of the first nodes that connect besides `known_nodes`."""
        nodes = self.registry.nodes
        while not (sites := [site for site, node in nodes.items() if node not in known_nodes]):
            self._poll_nodes()
        self._register_new_sites()
        return list(map(self.names.index, sites))

    def deliver_model(self, delivery: ModelDelivery) -> None:
        """A round's deadline doesn't apply: the exact model may be far larger than its messages."""

        def is_overdue(call: _Call, now: float) -> bool:
            is_busy = any(late.node == call.node for late in self._late_calls.values())
            return now - call.sent_at > (self._faults.grace if is_busy else self._faults.patience)

        self._run_phase(delivery, "receiving the model", is_overdue)

    def _run_phase(
        self, phase: _Phase, activity: _Activity, is_overdue: Callable[[_Call, float], bool]
    ) -> None:
        self._logged_at = time.monotonic()
        while not phase.is_complete:
            if phase.pending:
                self._send_requests(phase, activity)
                continue
            self._poll_nodes(phase)
            now = time.monotonic()
            for call_id, call in list(self._calls.items()):
                if is_overdue(call, now):
                    self._late_calls[call_id] = self._calls.pop(call_id)
                    reason = f"it missed the deadline, after {now - call.sent_at:.1f} s"
                    phase.handle_failure(call.client, reason)
            self._log_wait(
                lambda: f"no reply yet from {self._join_names(self._calls)}",
                _ROUND_LOG_INTERVAL_SECONDS,
            )

    def _send_requests(self, phase: _Phase, activity: _Activity) -> None:
        requests: dict[int, tuple[int, Frame]] = {}
        byte_count = 0
        while phase.pending and byte_count < BATCH_BYTES:
            client = phase.pending.popleft()
            if (node := self.registry.nodes.get(self.names[client])) is None:
                phase.handle_failure(client, "it is offline")
            else:
                requests[client] = node, Frame(phase.build_work(client))
                byte_count += len(requests[client][1])
        call_ids = self._transport.send_requests([*requests.values()]) if requests else []
        for call_id, (client, (node, frame)) in zip(call_ids, requests.items(), strict=True):
            self._calls[call_id] = _Call(node, client, activity, time.monotonic())
            self._get_statistics(client)["bytes_down"] += len(frame)

    def _get_statistics(self, client: int) -> dict[str, float]:
        return self.traffic.site_statistics.setdefault(
            self.names[client], {"bytes_up": 0, "bytes_down": 0}
        )

    def _get_timeout(self, call: _Call) -> float:
        """Each site is measured against its own past, so one that is always slow isn't dropped."""
        durations = self._durations["training" if call.activity == "evaluating" else call.activity]
        if call.client in durations:
            return max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_FACTOR * max(durations[call.client]))
        longest = max(map(max, durations.values()), default=0.0)
        return max(_FIRST_TIMEOUT_SECONDS, 2 * _TIMEOUT_FACTOR * longest)

    def _poll_nodes(self, phase: _Phase | None = None) -> None:
        """Without a `phase`, all calls are late ones."""
        registry = self.registry
        registry.refresh_nodes()
        connected = set(registry.nodes.values())
        for call_id, call in [*self._calls.items(), *self._late_calls.items()]:
            if call.node not in connected:
                self._late_calls.pop(call_id, None)
                if self._calls.pop(call_id, None) and phase:
                    phase.handle_failure(call.client, "it went offline")
        hellos = registry.get_hello_calls()
        call_ids = [*self._calls, *self._late_calls, *hellos]
        for call_id, response in self._transport.poll_responses(call_ids):
            if call_id in hellos:
                registry.handle_introduction(hellos.pop(call_id), response)
            elif call_id in self._late_calls:
                self._record_response(self._late_calls.pop(call_id), response)
                if not isinstance(response, Undelivered):
                    self.traffic.up.add_frame(response)
            elif call_id in self._calls and phase:
                self._record_response(call := self._calls.pop(call_id), response)
                phase.handle_response([call.client], response)
        for site in registry.nodes.keys() - self._contact_times.keys():
            self._contact_times[site] = time.monotonic()
        if self._has_started:
            self._register_new_sites()

    def _record_response(self, call: _Call, response: TransportResponse) -> None:
        """Late replies count too: that is how a site's timeout grows."""
        if isinstance(response, Undelivered):
            return
        now = self._contact_times[self.names[call.client]] = time.monotonic()
        statistics = self._get_statistics(call.client)
        statistics["bytes_up"] += len(response)
        statistics["seconds"] = round(statistics.get("seconds", 0) + now - call.sent_at, 3)
        durations = self._durations[call.activity].setdefault(call.client, deque(maxlen=20))
        durations.append(now - call.sent_at)
        if call.activity == "training":
            with suppress(WireError):  # The coordinator reports it.
                for reply in parse_response(response, Replies).replies:
                    if isinstance(reply, Trained) and math.isfinite(reply.loss):
                        statistics["train_loss"] = reply.loss
