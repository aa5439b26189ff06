"""A `Transport` over Flower's `Grid`. Its own `send_and_receive` polls only every three seconds."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from compression.errors import WireError
from strategies.round.wire import Frame, Notice, TransportResponse, Undelivered
from transport.envelope import unwrap_frame, wrap_frame
from transport.flwr_queue import announce_messages

# Flower drops a message after 12 hours by default, and a round may take longer.
MESSAGE_TTL_SECONDS = 30 * 24 * 3600.0
PROBE_INTERVAL_SECONDS = 120.0  # A stock SuperNode starts a process for each one.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.25


@dataclass
class _Queue:
    """A node's outstanding calls, oldest first.

    A stock SuperLink never reports a message that a node took and then lost. So a node that is
    long silent gets an empty notice. It responds in order: what that response overtakes is lost.
    """

    calls: list[str] = field(default_factory=list)
    created_at: float = field(default_factory=time.monotonic)
    probe_interval: float = 0.0


class GridTransport:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._last_event = time.monotonic()
        self._queues: dict[int, _Queue] = {}

    @property
    def is_simulated(self) -> bool:
        """Flower has no public way to tell its simulation engine from a SuperLink."""
        return type(self._grid).__name__ == "InMemoryGrid"

    def list_nodes(self) -> Collection[int]:
        return sorted(self._grid.get_node_ids())

    def send_requests(self, requests: Sequence[tuple[int, Frame]]) -> list[str]:
        self._last_event = time.monotonic()
        messages = [
            Message(wrap_frame(bytes(request)), node, MessageType.TRAIN, ttl=MESSAGE_TTL_SECONDS)
            for node, request in requests
        ]
        self._grid.push_messages(messages)
        # The grid's own list leaves out messages to nodes that have just gone.
        calls = [message.metadata.message_id for message in messages]
        if self.is_simulated:
            announce_messages(len(messages))
        else:
            for call, (node, _) in zip(calls, requests, strict=True):
                self._queues.setdefault(node, _Queue()).calls.append(call)
        return calls

    def poll_responses(self, calls: Collection[str]) -> Iterator[tuple[str, TransportResponse]]:
        self._probe_silent_nodes()
        # Responses that nobody awaits are fetched too, or the SuperLink would keep them.
        polled_calls = {*calls, *(call for queue in self._queues.values() for call in queue.calls)}
        replies = list(self._grid.pull_messages(list(polled_calls))) if polled_calls else []
        if not replies:
            # Polling slows down as a wait goes on, and so adds at most a twentieth to it.
            idle_seconds = time.monotonic() - self._last_event
            time.sleep(min(max(idle_seconds / 20, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))
        # Errors made by the SuperLink don't name the node, so only this id can be matched.
        lost_calls = self._remove_overtaken_calls(
            {reply.metadata.reply_to_message_id for reply in replies}
        )
        while replies:
            reply = replies.pop(0)
            if (call := reply.metadata.reply_to_message_id) in calls:
                yield call, read_response(reply)
        yield from (
            (call, Undelivered("it lost its request")) for call in lost_calls if call in calls
        )

    def _probe_silent_nodes(self) -> None:
        for node, queue in self._queues.items():
            idle_seconds = time.monotonic() - queue.created_at
            if idle_seconds >= max(queue.probe_interval, PROBE_INTERVAL_SECONDS):
                queue.probe_interval = 2 * idle_seconds
                self.send_requests([(node, Frame(Notice()))])

    def _remove_overtaken_calls(self, completed_calls: Collection[str]) -> list[str]:
        lost_calls = []
        for node, queue in list(self._queues.items()):
            if completed_indices := [
                index for index, call in enumerate(queue.calls) if call in completed_calls
            ]:
                lost_calls += [
                    call
                    for call in queue.calls[: completed_indices[-1]]
                    if call not in completed_calls
                ]
                self._queues[node] = _Queue(queue.calls[completed_indices[-1] + 1 :])
                if not self._queues[node].calls:
                    del self._queues[node]
        return lost_calls


def read_response(reply: Message) -> TransportResponse:
    if reply.has_error():
        return Undelivered(str(reply.error.reason))
    try:
        return unwrap_frame(reply.content)
    except WireError as error:
        return Undelivered(str(error))
