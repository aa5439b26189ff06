import queue
import threading
from unittest.mock import Mock

from flwr.server.superlink.fleet.vce import vce_api

from transport import flwr_queue


def test_flower_s_queue_thread_waits_for_announced_messages(monkeypatch):
    """It fails if Flower renames that thread's function, or sleeps in another way."""
    monkeypatch.setattr(vce_api, "add_messages_to_queue", vce_api.add_messages_to_queue)
    stop_event, messages = threading.Event(), queue.Queue()
    semaphore = Mock(acquire=Mock(side_effect=lambda timeout: stop_event.set()))
    monkeypatch.setattr(flwr_queue, "_sent_messages", semaphore)
    flwr_queue.shorten_queue_delay()
    state = Mock(get_message_ins=Mock(side_effect=[["message"]]))
    vce_api.add_messages_to_queue(state, messages, {1: 0}, stop_event)
    assert messages.get_nowait() == "message" and semaphore.acquire.called
