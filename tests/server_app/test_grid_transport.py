from itertools import count

import pytest
from flwr.app import Message
from flwr.supercore.task_identity import TaskIdentity

from strategies.round.wire import Undelivered
from transport import grid as grid_module
from transport.envelope import wrap_frame


class OneNodeGrid:
    def __init__(self):
        self.inbox, self.replies, self._ids = [], {}, map(str, count())

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = next(self._ids)
            self.inbox.append(message)

    def pull_messages(self, ids):
        return [self.replies.pop(id) for id in reversed(list(self.replies)) if id in ids]

    def answer_all(self):
        while self.inbox:
            message = self.inbox.pop(0)
            self.replies[message.metadata.message_id] = Message(
                wrap_frame(b"done"), reply_to=message
            )


@pytest.fixture
def probed(monkeypatch):
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    grid = OneNodeGrid()
    transport = grid_module.GridTransport(grid)
    (call,) = transport.send_requests([(7, b"order")])
    with monkeypatch.context() as patch:
        patch.setattr(grid_module, "PROBE_INTERVAL_SECONDS", 0)
        assert not list(transport.poll_responses([call]))
    assert len(grid.inbox) == 2
    return grid, transport, call


def test_a_request_that_a_probe_overtakes_is_reported_lost(probed):
    grid, transport, call = probed
    del grid.inbox[0]
    grid.answer_all()
    assert list(transport.poll_responses([call])) == [(call, Undelivered("it lost its request"))]


def test_a_slow_request_is_not_lost_and_the_probes_answer_is_cleared_away(probed):
    grid, transport, call = probed
    grid.answer_all()
    assert list(transport.poll_responses([call])) == [(call, b"done")]
    assert not grid.replies
