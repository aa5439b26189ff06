"""Under `flwr run`, a thread moves one message for each node to Ray, and then sleeps for 0.1 s.

That is longer than a small model's round, so each message that is sent ends one sleep here.
"""

import sys
from functools import partial
from threading import Event, Semaphore
from typing import Any

_sent_messages = Semaphore(0)


class _WakingEvent:
    def __init__(self, stop_event: Event) -> None:
        self.is_set = stop_event.is_set

    def wait(self, timeout: float) -> bool:
        _sent_messages.acquire(timeout=timeout)
        return self.is_set()


def announce_messages(count: int) -> None:
    for _ in range(count):
        _sent_messages.release()


def shorten_queue_delay() -> None:
    """Call it as the ClientApp loads, which is before Flower starts that thread."""
    engine: Any = sys.modules.get("flwr.server.superlink.fleet.vce.vce_api")
    if (move_messages := getattr(engine, "add_messages_to_queue", None)) is not None:
        engine.add_messages_to_queue = partial(_call_with_waking_event, move_messages)


def _call_with_waking_event(function: Any, *arguments: Any) -> None:
    function(*(_WakingEvent(a) if isinstance(a, Event) else a for a in arguments))
