"""Translates between a `RoundCoordinator` and the messages of a user's own Flower app."""

import logging
import time
from collections.abc import Iterable, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from msgspec import structs

from compression.dense import BufferPayload, DensePayload
from compression.errors import WireError
from strategies.flower.arrays import get_only_arrays
from strategies.flower.config import MOD_ERROR_PREFIX, StrategyConfig
from strategies.flower.strategy import RequestDispatcher
from strategies.round.coordinator import RoundCoordinator
from strategies.round.wire import (
    ClientRequest,
    Evaluated,
    Frame,
    Refused,
    Reply,
    Section,
    Traffic,
    Trained,
    unpack,
)
from transport.envelope import KEY, is_app_exception, unwrap_frame, wrap_as_record

log = logging.getLogger("fedcams")

_MAX_ATTEMPT_COUNT = 3


class AppDispatcher(RequestDispatcher):
    """Clients with `fedcams.mod` exchange frames. Others get and send whole arrays."""

    def __init__(
        self, config: StrategyConfig, count_key: str, timeout: float, *, uses_mod: bool
    ) -> None:
        self._config, self._count_key, self._timeout = config, count_key, timeout
        self.uses_mod, self.traffic, self.names = uses_mod, Traffic(), []
        self._clients: dict[int, int] = {}
        self._requests: dict[int, ClientRequest] = {}
        self.contents: dict[int, RecordDict] = {}
        """The app's own records in each client's latest reply."""

    def begin_phase(self, grid: Grid, messages: Sequence[Message]) -> None:
        """Flower's `messages` give the content and the cohort's size. The seed gives its nodes."""
        self._grid, self.cohort_size = grid, len(messages)
        self._templates = {message.metadata.dst_node_id: message for message in messages}
        self._default_template = messages[0] if messages else None
        self._requests.clear()
        self._sampled_nodes = [message.metadata.dst_node_id for message in messages]
        for node in sorted({*grid.get_node_ids(), *self._sampled_nodes} - self._clients.keys()):
            self._clients[node] = len(self.names)
            self.names.append(str(node))

    def select_cohort(self, ranking: Iterable[int]) -> list[int]:
        connected = set(map(str, self._grid.get_node_ids()))
        return [client for client in ranking if self.names[client] in connected][: self.cohort_size]

    def list_evaluators(self) -> list[int]:
        return [self._clients[node] for node in self._sampled_nodes]

    def build_messages(self, coordinator: RoundCoordinator) -> list[Message]:
        """A repeated request keeps what a subclass has added to the node's first message."""
        messages = []
        while coordinator.pending:
            work = coordinator.build_work(client := coordinator.pending.popleft())
            node = int(self.names[client])
            template = self._templates.get(node) or self._default_template
            assert template is not None
            content = RecordDict(dict(template.content.items()))
            if self.uses_mod:
                content.pop(self._config.arrayrecord_key, None)
                content[KEY] = wrap_as_record(bytes(Frame(work)))
            messages.append(Message(content, node, template.metadata.message_type))
            self._templates[node] = messages[-1]
            self._requests[node] = work.requests[0].without_payloads()
        return messages

    def handle_messages(self, coordinator: RoundCoordinator, messages: Iterable[Message]) -> None:
        """Replies are read in the order of the sum, so that no decoded update has to wait."""
        replies = {message.metadata.src_node_id: message for message in messages}
        nodes = replies.keys() & self._clients.keys()
        if not self.uses_mod and not nodes <= self._requests.keys():
            self._replace_cohort(coordinator, [self._clients[node] for node in nodes])
        requests, self._requests = self._requests, {}
        for node, request in requests.items():
            try:
                if node not in replies:
                    raise WireError("it sent no reply")
                reply = self._read_reply(coordinator, request, replies[node])
            except WireError as error:
                coordinator.handle_failure(request.client, str(error))
            else:
                self.contents[request.client] = replies[node].content
                coordinator.handle_reply(request.client, reply)

    def _replace_cohort(self, coordinator: RoundCoordinator, clients: Sequence[int]) -> None:
        """A subclass has sent the arrays to nodes of its own choice."""
        if coordinator.lr is None:
            coordinator.begin_evaluation(coordinator.round, clients)
        else:
            coordinator.begin_training(coordinator.round, clients, coordinator.lr, len(clients), ())
        self._requests.clear()
        self.build_messages(coordinator)

    def exchange_messages(self, coordinator: RoundCoordinator) -> None:
        while not coordinator.is_complete:
            messages = self.build_messages(coordinator)
            replies = self._grid.send_and_receive(messages=messages, timeout=self._timeout)
            self.handle_messages(coordinator, replies)

    def wait_for_retry(self, attempt: int, problem: str) -> None:
        if attempt == _MAX_ATTEMPT_COUNT:
            raise RuntimeError(f"{problem}, in each of {attempt} attempts")
        log.warning("%s. Trying the round again", problem[0].upper() + problem[1:])
        time.sleep(attempt - 1)

    def _read_reply(
        self, coordinator: RoundCoordinator, request: ClientRequest, message: Message
    ) -> Reply:
        node = message.metadata.src_node_id
        reply: Reply
        if self.uses_mod and _lacks_mod(message):
            raise RuntimeError(f"node {node} lacks the mod: `app = ClientApp(mods=[fedcams.mod])`")
        if message.has_error():
            raise WireError(message.error.reason)
        if self.uses_mod:
            self.traffic.up.add_frame(frame := unwrap_frame(message.content))
            reply = unpack(frame, Reply)
            if isinstance(reply, Refused) and reply.cause == "failed":
                raise RuntimeError(f"node {node} can't take part: {reply.detail}")
            if isinstance(reply, Refused):
                return reply
        elif request.lr is None:
            reply = Evaluated(request.state_id, False, 0, {})
        else:
            structure = self._config.structure
            vector, buffers = structure.split_record(get_only_arrays(message.content))
            delta = DensePayload(vector - structure.round_vector(coordinator.server.model))
            sections = Section(delta), Section(BufferPayload(buffers))
            reply = Trained(request.state_id, False, 0, 1, 0, *sections)
        records = list(message.content.metric_records.values())
        example_count = records[0].get(self._count_key) if len(records) == 1 else None
        if not isinstance(example_count, int | float):
            raise ValueError(f"a reply needs one MetricRecord, with {self._count_key!r} in it")
        return structs.replace(reply, examples=example_count)


def _lacks_mod(message: Message) -> bool:
    if not message.has_error():
        return KEY not in message.content
    return is_app_exception(message.error) and MOD_ERROR_PREFIX not in (message.error.reason or "")
