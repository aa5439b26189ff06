"""Forked workers on this machine, as a `Transport`.

A request and then its response lie in a slot, which is a file in memory. Pipes carry only the
slot's index and the length, and whichever worker is free reads the next request.
"""

import logging
import os
import struct
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from multiprocessing.connection import wait

import numpy as np
from msgspec import structs

from compression.payload import Bytes
from strategies.round.wire import Frame, TransportResponse, Work
from transport.fork import ForkedProcess

log = logging.getLogger("fedcams")

Handler = Callable[[Bytes | Frame], Frame]

_ADDRESS = struct.Struct("<IQ")
_SLOTS_PER_WORKER = 2


class ForkTransport:
    def __init__(
        self, worker_count: int, handle_locally: Handler, handle_in_worker: Handler
    ) -> None:
        """`handle_locally` loads the model before the fork, and takes over if a worker fails."""
        self._worker_count = worker_count
        self._handle_locally, self._handle_in_worker = handle_locally, handle_in_worker
        self._call_ids = map(str, count())
        self._queue: deque[tuple[str, Frame]] = deque()
        self._calls_by_slot: dict[int, tuple[str, Frame]] = {}
        self._workers: list[ForkedProcess] = []
        self._has_forked, self._exits = False, ExitStack()
        self._logged_lines: set[tuple[int, str]] = set()

    def list_nodes(self) -> Collection[int]:
        return range(self._worker_count)

    def send_requests(self, requests: Sequence[tuple[int, Frame]]) -> list[str]:
        calls = [(next(self._call_ids), request) for _, request in requests]
        self._queue += calls
        if not self._has_forked and isinstance(work := calls[0][1].message, Work):
            self._has_forked = True
            self._handle_locally(Frame(structs.replace(work, requests=[])))
            try:
                self._start_workers()
            except OSError as error:
                self._fall_back(f"workers can't start: {error}")
        self._fill_slots()
        return [call_id for call_id, _ in calls]

    def poll_responses(self, calls: Collection[str]) -> Iterator[tuple[str, TransportResponse]]:
        if not self._workers:
            call_id, request = self._queue.popleft()
            yield call_id, self._handle_locally(request)
            return
        ready = wait([self._responses[0], *(worker.pipe for worker in self._workers)])
        logging_workers = [worker for worker in self._workers if worker.pipe in ready]
        for worker in logging_workers:
            if (line := worker.read_log_line()) is None:
                self._fall_back("a worker has died, perhaps for lack of memory")
                return
            if line not in self._logged_lines:  # Each worker has the same to say about the model.
                self._logged_lines.add(line)
                log.log(line[0], "%s", line[1])
        if not logging_workers:
            slot, response = _receive_frame(self._responses[0])
            call_id, _ = self._calls_by_slot.pop(slot)
            self._fill_slots()
            yield call_id, response

    def close(self) -> None:
        self._workers = []
        self._exits.close()

    def _start_workers(self) -> None:
        def close_on_exit(*descriptors: int) -> tuple[int, ...]:
            for descriptor in descriptors:
                self._exits.callback(os.close, descriptor)
            return descriptors

        self._requests, self._responses = close_on_exit(*os.pipe()), close_on_exit(*os.pipe())
        self._slots = [
            close_on_exit(os.memfd_create("fedcams"))[0]
            for _ in range(_SLOTS_PER_WORKER * self._worker_count)
        ]
        serve = partial(_serve, self._handle_in_worker, self._requests[0], self._responses[1])
        for _ in range(self._worker_count):
            self._workers.append(worker := ForkedProcess(serve))
            self._exits.callback(worker.close)

    def _fill_slots(self) -> None:
        for slot in self._slots if self._workers else ():
            if self._queue and slot not in self._calls_by_slot:
                self._calls_by_slot[slot] = self._queue.popleft()
                _send_frame(self._requests[1], slot, self._calls_by_slot[slot][1])

    def _fall_back(self, reason: str) -> None:
        log.warning("All clients train in this process, as %s", reason)
        self.close()
        self._queue.extendleft(self._calls_by_slot.values())
        self._worker_count, self._calls_by_slot = 1, {}


def _serve(handle: Handler, requests: int, responses: int) -> None:
    try:
        while True:
            slot, request = _receive_frame(requests)
            _send_frame(responses, slot, handle(request))
    except Exception as error:
        log.warning("A forked worker failed: %s", str(error).partition("\n")[0])


def _send_frame(pipe: int, slot: int, frame: Frame) -> None:
    with open(slot, "r+b", closefd=False) as file:
        file.seek(0)
        file.writelines(frame.serialize_parts())
    os.write(pipe, _ADDRESS.pack(slot, len(frame)))


def _receive_frame(pipe: int) -> tuple[int, Bytes]:
    slot, length = _ADDRESS.unpack(os.read(pipe, _ADDRESS.size))
    data = np.empty(length, np.uint8).data
    with open(slot, "rb", closefd=False) as file:
        file.seek(0)
        file.readinto(data)
    return slot, data
