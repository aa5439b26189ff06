"""Logs each request that a node serves, and keeps the content of its status.json."""

import logging
import math
import statistics
import time
from collections import deque
from typing import TYPE_CHECKING

from msgspec import structs

from server_app.progress import RECENT_ROUND_COUNT, format_bytes, format_duration, format_scores
from storage.status_file import NodeStatus
from strategies.round import wire
from strategies.round.wire import (
    Delivery,
    Evaluated,
    Hello,
    Masked,
    MaskRequest,
    Ready,
    Replies,
    Reply,
    Request,
    Revealed,
    Trained,
    Work,
)

if TYPE_CHECKING:
    from client_app.handler import RequestHandler

log = logging.getLogger("fedcams")


class NodeMonitor:
    def __init__(self, handler: "RequestHandler", site: str) -> None:
        self._handler = handler
        self.status = NodeStatus(start_time=time.time(), site=site)
        """It is replaced and never modified, because another thread reads it."""
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_ROUND_COUNT)

    def _update_status(self, **values: object) -> None:
        self.status = structs.replace(self.status, **values)

    def handle_request(self, frame: bytes) -> bytes:
        request: Request = wire.unpack(frame, Request)
        start_time, handler = time.time(), self._handler
        self._update_status(activity=_name_activity(request), busy_since=start_time)
        response = handler.handle_request(frame)
        response_bytes = bytes(response)
        costs = {"seconds": time.time() - start_time, "bytes_up": len(response_bytes)}
        costs["bytes_down"] = len(frame)
        if isinstance(request, Hello):
            self._update_status(rounds=request.rounds)
        elif isinstance(request, Work) and isinstance(response.message, Replies):
            if response.message.replies:
                self._update_status(epsilon=getattr(response.message, "epsilon", None))
            for entry, reply in zip(request.requests, response.message.replies, strict=False):
                self._record_reply(entry.round, reply, costs)
        elif isinstance(response.message, Masked | Revealed):
            self._add_costs(costs)
        if isinstance(response.message, Masked):
            size = format_bytes(len(response_bytes))
            log.info("Round %d: masked its update, %s up", self.status.round, size)
        self._update_status(
            activity="idle",
            busy_since=None,
            is_finished=handler.is_run_finished,
            model_directory=handler.model_directory and handler.model_directory.name,
        )
        return response_bytes

    def _add_costs(self, costs: dict[str, float]) -> None:
        totals = self.status.statistics
        sums = {key: totals.get(key, 0) + value for key, value in costs.items()}
        self._update_status(statistics=totals | sums)

    def _record_reply(self, round: int, reply: Reply, costs: dict[str, float]) -> None:
        if isinstance(reply, Trained | Ready):
            assert self._handler.masking is not None
            loss = (
                reply.loss if isinstance(reply, Trained) else self._handler.masking.get_held_loss()
            )
            status, now = self.status, time.time()
            if status.round_end_time is not None and round > status.round:
                self._recent_seconds.append((now - status.round_end_time) / (round - status.round))
            self._update_status(
                round=round,
                round_end_time=now,
                seconds_per_round=statistics.median(self._recent_seconds or [costs["seconds"]]),
                statistics=costs if status.epsilon else costs | {"train_loss": loss},
            )
            verb = "trained"
            result = f"epsilon {status.epsilon:.3g}" if status.epsilon else f"loss {loss:.4g}"
        elif isinstance(reply, Evaluated):
            scores = {
                f"test_{name}": value
                for name, value in reply.metrics.items()
                if name[:1] != "#" and math.isfinite(value)
            }
            if round == self.status.round:  # As at the server, a round's costs include this.
                self._add_costs(costs)
            self._update_status(scores=scores)
            verb, result = "evaluated", format_scores(scores)
        else:
            return
        log.info(
            "Round %d: %s in %s, %s, %s up, %s down",
            *(round, verb, format_duration(costs["seconds"]), result),
            *map(format_bytes, (costs["bytes_up"], costs["bytes_down"])),
        )


def _name_activity(request: Request) -> str:
    if isinstance(request, Delivery):
        return "storing the model"
    if isinstance(request, MaskRequest):
        return "masking its update"
    if isinstance(request, Work):
        return "training" if any(entry.lr for entry in request.requests) else "evaluating"
    return "reading its data" if isinstance(request, Hello) else "idle"
