"""The rules of a round: which replies count, repairs, the quorum, and divergence.

It is the same for every entry point. It names no algorithm, codec or transport.
"""

import logging
import math
import os
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Literal

import numpy as np
from msgspec import structs

from compression.codec import derive_seed
from compression.errors import WireError
from strategies.round.aggregation import ClientUpdate, WeightedMean, check_finite
from strategies.round.server import Diverged, ServerProtocol, Weights
from strategies.round.wire import (
    NO_EXAMPLES,
    Cause,
    ClientRequest,
    Evaluated,
    Frame,
    PrivateReplies,
    Ready,
    Refused,
    Replies,
    Reply,
    Section,
    Traffic,
    Trained,
    TransportResponse,
    Undelivered,
    Work,
    parse_response,
    sanitize_text,
    unpack,
)

log = logging.getLogger("fedcams")

_NOT_FINITE = "its update is not finite"
_MAX_SCORE = float(np.finfo(np.float32).max)
_MAX_ATTEMPT_COUNT = 3
# A larger population is shuffled only if a cohort needs more than the first draws.
_MAX_SHUFFLED_POPULATION, _FIRST_DRAW_COUNT = 100_000, 4096
_DROP_REASONS: dict[Cause, str] = {
    "empty": NO_EXAMPLES,
    "not-finite": _NOT_FINITE,
    "too-large": "it has more examples than faults.max_examples",
}
_REPAIR_WARNINGS: dict[Cause, str | None] = {
    "no-session": None,
    "no-origin": None,
    "lost-state": "has lost its stored state, and starts clean",
    "mismatch": "could not rebuild the published model, and gets it afresh",
}


@dataclass(frozen=True, kw_only=True)
class RoundPolicy:
    weighting: Literal["examples", "uniform"]
    quorum: float
    """The fraction of a cohort whose updates a round needs."""
    max_examples: int
    local_epochs: int | None
    """None if clients run a training loop of their own, which also reports their metrics."""
    local_steps: int | None = None
    """In place of `local_epochs`."""
    retries_failures: bool = False
    """In a simulation, dropping a client whose worker failed would change the experiment."""
    has_site_models: bool = False
    """Whether a client's state holds weights that its last score needs."""
    updates_per_check: int = 1
    """A check for NaN waits for the GPU, so this many updates share one."""
    max_buffer_bytes: float = math.inf
    """Sums have a fixed order, so early replies wait. Beyond this size they wait in a file."""
    open_spill_file: Callable[[], IO[bytes]] = tempfile.TemporaryFile
    create_mean: Callable[[ServerProtocol], WeightedMean] = lambda server: server.create_mean()
    sample_cohort: Callable[[], list[int]] | None = None
    """It replaces the seed's ranking and the dispatcher's choice."""
    min_update_count: int = 0
    """A training phase needs this many updates, whatever `quorum` is."""


@dataclass(frozen=True, kw_only=True)
class SessionBootstrap:
    """What a client gets with its first request, or when it reports that it lacks it."""

    digest: bytes
    session: Section
    load_initial_weights: Callable[[], bytes]
    weight_triggers: Collection[Cause | Literal["new"]]
    """A request carries the initial weights if its client is new or reports one of these."""


@dataclass(frozen=True)
class _BufferedReply:
    load_reply: Callable[[], Reply]
    byte_count: int


class RoundCoordinator:
    """A round has a training phase and perhaps an evaluation phase.

    In each, a dispatcher sends `build_work` for every client in `pending`, and passes on the
    responses, until `is_complete`.
    """

    def __init__(
        self,
        server: ServerProtocol,
        policy: RoundPolicy,
        bootstrap: SessionBootstrap,
        names: Sequence[str],
        traffic: Traffic,
    ) -> None:
        """A client's id is its index in `names`, to which the caller may append."""
        self.server, self.bootstrap, self.names = server, bootstrap, names
        self._policy, self._traffic = policy, traffic
        self._logged_empty_clients: set[int] = set()
        self._evaluated_clients: set[int] = set()
        """These have the initial weights, even if they have not trained yet."""
        self._repairs: dict[int, set[Cause]] = defaultdict(set)
        """If a request with a repair fails, the client's next one has that repair again."""
        self.example_counts: dict[str, int] = {}
        """The size that each client last reported."""
        self.epsilon = 0.0
        """The highest that a client has reported."""
        self.begin_evaluation(0, [])

    def rank_clients(self, round: int) -> Iterator[int]:
        """Yield all clients in the order in which the round's cohort draws them."""
        rng = np.random.default_rng(derive_seed(self.server.context.seed, "cohort", round, 0))
        population, first = len(self.names), np.arange(0)
        if population > _MAX_SHUFFLED_POPULATION:
            first = rng.choice(population, _FIRST_DRAW_COUNT, replace=False)
        yield from first.tolist()
        yield from map(int, rng.permutation(np.delete(np.arange(population), first)))

    def begin_training(
        self, round: int, cohort: Collection[int], lr: float, size: int, removed: Collection[int]
    ) -> None:
        """`size` is the cohort's if no client is absent. `removed` clients have left for good."""
        self.server.update_population(len(self.names), removed)
        self._begin_phase(round, cohort, lr, size, exact=False)
        self._mean = self._policy.create_mean(self.server)

    def begin_evaluation(
        self, round: int, clients: Collection[int], exact: bool = False, best: Weights | None = None
    ) -> None:
        """With `exact`, clients score the server's model, or `best`, in place of their copies."""
        self._begin_phase(round, clients, None, len(clients), exact=exact)
        if exact:
            reads_state = self._policy.has_site_models
            self._build_exact_request = self.server.prepare_exact_evaluation(
                round, best, reads_state=reads_state
            )

    def _begin_phase(
        self, round: int, clients: Collection[int], lr: float | None, size: int, *, exact: bool
    ) -> None:
        self.round, self.lr, self._size, self._is_exact = round, lr, size, exact
        self.cohort = sorted(clients)
        self.pending = deque(self.cohort)
        self.accepted: dict[int, int] = {}
        """The state id that each client continues from."""
        self.dropped: dict[int, str] = {}
        self.evaluations: dict[int, Evaluated] = {}
        self._requests: dict[int, ClientRequest] = {}
        self._failure_counts: Counter[int] = Counter()
        self._unprocessed = deque(self.cohort)
        self._buffer: dict[int, _BufferedReply] = {}
        self._buffer_bytes = 0
        self._spill_file: IO[bytes] | None = None
        self._validated_clients: set[int] = set()
        self._unchecked: list[tuple[int, int, int, ClientUpdate]] = []

    @property
    def is_complete(self) -> bool:
        return not self._unprocessed

    def build_work(self, client: int) -> Work:
        """Return a client's request as it is sent to a site, and count its bytes."""
        server, bootstrap, repairs = self.server, self.bootstrap, self._repairs[client]
        triggers = {*repairs, "new"} if server.state_index.is_new(client) else {*repairs}
        if self._is_exact:
            request = self._build_exact_request(client, repairs)
        else:
            request = server.build_request(client, self.round, self.lr, repairs)
        self._requests[client] = request.without_payloads()
        weight_triggers = repairs if client in self._evaluated_clients else triggers
        if not weight_triggers.isdisjoint(bootstrap.weight_triggers):
            weights = Section(bootstrap.load_initial_weights())
            request = structs.replace(request, initial_weights=weights)
        session = bootstrap.session if triggers & {"new", "no-session"} else None
        work = Work(bootstrap.digest, session, [request])
        self._traffic.down.add_frame(Frame(work))
        return work

    def handle_response(self, clients: Sequence[int], response: TransportResponse) -> None:
        """Take the response to one message, which had requests for `clients`."""
        try:
            message = parse_response(response, Replies)
            self._check_state_ids(clients, message.replies)
        except WireError as error:
            if not isinstance(response, Undelivered):
                self._traffic.up.add_frame(response)
            for client in clients:
                self.handle_failure(client, str(error))
            return
        if isinstance(message, PrivateReplies):
            self.epsilon = max(self.epsilon, message.epsilon)
        for client, reply in zip(clients, message.replies, strict=True):
            frame = Frame(structs.replace(message, replies=[reply]))
            self.handle_reply(client, reply, self._traffic.up.add_frame(frame))

    def _check_state_ids(self, clients: Sequence[int], replies: Sequence[Reply]) -> None:
        actual = [reply.state_id for reply in replies]
        if actual != (expected := [self._requests[client].state_id for client in clients]):
            raise WireError(
                f"reply state_ids={actual[:4]} do not match request state_ids={expected[:4]}"
            )

    def handle_reply(self, client: int, reply: Reply, byte_count: int = 0) -> None:
        if isinstance(reply, Refused):
            self._handle_rejection(client, reply)
            return
        self._repairs.pop(client, None)
        is_early = client != self._unprocessed[0]
        if is_early and self._buffer_bytes + byte_count > self._policy.max_buffer_bytes:
            self._buffer[client] = self._spill_reply(reply)
        else:
            self._buffer[client] = _BufferedReply(lambda: reply, byte_count)
            self._buffer_bytes += byte_count
        self._process_in_order()

    def _spill_reply(self, reply: Reply) -> _BufferedReply:
        file = self._spill_file = self._spill_file or self._policy.open_spill_file()
        offset, length = file.seek(0, os.SEEK_END), len(frame := Frame(reply))
        file.writelines(frame.serialize_parts())

        def load_reply() -> Reply:
            file.seek(offset)
            return unpack(file.read(length), Reply)

        return _BufferedReply(load_reply, 0)

    def _handle_rejection(self, client: int, rejection: Refused) -> None:
        cause = rejection.cause
        if cause in _DROP_REASONS:
            self._repairs.pop(client, None)
            self._drop_client(client, _DROP_REASONS[cause])
        elif cause in _REPAIR_WARNINGS and cause not in self._repairs[client]:
            if warning := _REPAIR_WARNINGS[cause]:
                log.warning("Client %s %s", self.names[client], warning)
            self._repairs[client].add(cause)
            self.pending.appendleft(client)
        else:
            reason = rejection.detail or f"it still reports {cause} after a repair"
            self.handle_failure(client, reason)

    def handle_failure(self, client: int, reason: str) -> None:
        if not self._policy.retries_failures:
            self._drop_client(client, sanitize_text(reason))
            return
        self._failure_counts[client] += 1
        if self._failure_counts[client] == _MAX_ATTEMPT_COUNT:
            name = self.names[client]
            raise RuntimeError(f"client {name} failed {_MAX_ATTEMPT_COUNT} times:\n{reason}")
        if self._failure_counts.total() == 1:
            log.warning("A worker failed, and its clients run again: %s", reason.splitlines()[-1])
        self.pending.appendleft(client)

    def _drop_client(self, client: int, reason: str) -> None:
        self.dropped[client] = reason
        self._process_in_order()

    def _process_in_order(self) -> None:
        queue = self._unprocessed
        while queue and (queue[0] in self._buffer or queue[0] in self.dropped):
            if (buffered := self._buffer.pop(client := queue.popleft(), None)) is not None:
                self._buffer_bytes -= buffered.byte_count
                try:
                    self._process_reply(client, buffered.load_reply())
                except WireError as error:
                    self.dropped[client] = str(error)
            if len(self._unchecked) >= self._policy.updates_per_check or not queue:
                self._add_finite_updates()
        if self._spill_file and not queue:
            self._spill_file.close()

    def _process_reply(self, client: int, reply: Reply) -> None:
        checked = self._validate_reply(client, reply)
        assert isinstance(reply, Trained | Evaluated) and not isinstance(checked, Ready)
        state_id = reply.state_id if reply.stored else 0
        if isinstance(checked, ClientUpdate):
            self._unchecked.append((client, state_id, reply.examples, checked))
            return
        self.accepted[client], self.evaluations[client] = state_id, checked
        self._evaluated_clients.add(client)
        if not self._is_exact:
            self.server.acknowledge_states([(client, state_id)])

    def _validate_reply(self, client: int, reply: Reply) -> ClientUpdate | Evaluated | Ready:
        """Raises `WireError`. An update must still pass `check_finite`."""
        self._check_state_ids([client], [reply])
        policy, lr = self._policy, self.lr
        epochs, steps = policy.local_epochs, policy.local_steps
        if not isinstance(reply, Evaluated if lr is None else Trained):
            raise WireError(f"it sent no {'score' if lr is None else 'update'}")
        assert isinstance(reply, Trained | Evaluated)
        if isinstance(reply, Evaluated) and epochs is not None:
            _check_metrics(reply.metrics)
        if not 0 < reply.examples <= policy.max_examples:
            raise WireError(
                f"it claims {reply.examples:,} examples, outside 1 to {policy.max_examples:,} "
                "(faults.max_examples)"
            )
        if isinstance(reply, Evaluated):
            return reply
        if lr is None or epochs is None:
            if not 0 < reply.lr_sum < math.inf:
                raise WireError(f"it claims lr_sum={reply.lr_sum}")
        elif not 1 <= reply.lr_sum / lr <= (steps or epochs * reply.examples) * (1 + 1e-9):
            raise WireError(f"it claims {reply.lr_sum / lr:g} steps on {reply.examples:,} examples")
        weight = reply.examples if policy.weighting == "examples" else 1
        return self.server.decode_update(self._requests[client], reply, weight)

    def _add_finite_updates(self) -> None:
        entries, self._unchecked = self._unchecked, []
        flags = check_finite([update for *_, update in entries])
        for (client, state_id, count, update), is_finite in zip(entries, flags, strict=True):
            if is_finite:
                self._mean.add_update(update)
                self.accepted[client], self.example_counts[self.names[client]] = state_id, count
            else:
                self.dropped[client] = _NOT_FINITE

    def _count_eligible(self) -> int:
        return self._size - list(self.dropped.values()).count(NO_EXAMPLES)

    def _count_required(self) -> int:
        quorum = count_quorum(self._policy.quorum, self._count_eligible())
        return quorum if self.lr is None else max(quorum, self._policy.min_update_count)

    def has_quorum(self) -> bool:
        """Return whether the phase can do without the clients that have not replied yet."""
        self._add_finite_updates()
        for client in sorted(self._buffer.keys() - self._validated_clients):
            self._validated_clients.add(client)
            try:
                checked = self._validate_reply(client, self._buffer[client].load_reply())
                if isinstance(checked, ClientUpdate) and not check_finite([checked])[0]:
                    raise WireError(_NOT_FINITE)
            except WireError as error:
                self._buffer_bytes -= self._buffer.pop(client).byte_count
                self.dropped[client] = str(error)
        return len(self.accepted) + len(self._buffer) >= self._count_required()

    def complete_attempt(self) -> str | None:
        """After a complete training phase, return why it must be retried, or raise `Diverged`."""
        eligible_count, quorum = self._count_eligible(), self._count_required()
        non_finite_count = list(self.dropped.values()).count(_NOT_FINITE)
        if non_finite_count > max(0, eligible_count - max(1, quorum)):
            symptom = f"{non_finite_count} of {len(self.cohort)} updates are not finite"
            raise Diverged(self.round, symptom)
        if len(self.accepted) >= quorum:
            return None
        details = self._describe_dropped()
        return f"round {self.round} has {len(self.accepted)} replies and needs {quorum} ({details})"

    def _describe_dropped(self) -> str:
        return "; ".join(f"{self.names[c]}: {why}" for c, why in sorted(self.dropped.items()))

    def finish_training(self) -> float | None:
        """Step the model, and return the accepted clients' mean loss."""
        for client, reason in sorted(self.dropped.items()):
            if reason != NO_EXAMPLES or client not in self._logged_empty_clients:
                name = self.names[client]
                log.warning("Round %d leaves out client %s: %s", self.round, name, reason)
            if reason == NO_EXAMPLES:
                self._logged_empty_clients.add(client)
        self.server.acknowledge_states(self.accepted.items())
        self.server.step_model(self._mean)
        loss = self._mean.compute_loss() if self.accepted else None
        del self._mean
        return loss

    def finish_evaluation(self) -> None:
        for client, reason in sorted(self.dropped.items()):
            if reason != NO_EXAMPLES:
                name = self.names[client]
                log.warning("Round %d has no score from %s: %s", self.round, name, reason)


def count_quorum(fraction: float, cohort_size: int) -> int:
    return math.ceil(fraction * cohort_size - 1e-9)


def _check_metrics(metrics: dict[str, float]) -> None:
    if not metrics:
        raise WireError(NO_EXAMPLES)
    if not math.isfinite(metrics.get("loss", math.nan)):
        raise WireError("its loss is not finite")
    if any(_MAX_SCORE < abs(value) < math.inf for value in metrics.values()):
        raise WireError(f"it claims a score beyond {_MAX_SCORE:.2g}")
