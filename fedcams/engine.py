"""Where a simulation's clients run: in this process, in its forks, or on Ray's workers."""

import time
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import psutil
import torch

from client_app.handler import RequestHandler
from client_app.handler_cache import load_client_app
from compression.payload import Bytes
from conf.schema import DEFAULT_COHORT_SIZE, Settings, SettingsError
from server_app.simulation import trains_in_process
from storage.client_state import CachedStateStore
from strategies.round.wire import Frame, Work
from transport.base import InProcessTransport, Transport
from transport.fork import CAN_FORK
from transport.fork_pool import ForkTransport, Handler
from transport.ray_local import uses_ray_cluster
from transport.ray_pool import Placement, RayTransport
from workloads.cores import get_core_count
from workloads.device import choose_device
from workloads.workload import has_fork_safe_data

_BYTES_PER_WORKER = 1 << 30
# Starting Ray and a worker costs about five core-seconds, which a short run can't recover.
_MIN_REMAINING_SECONDS = 10.0
_MIN_MEASURED_SECONDS = 0.5


def get_placement_key(settings: Settings) -> Hashable:
    return settings.device, settings.workers, settings.threads, settings.clients.per_round


def get_cohort_size(settings: Settings) -> int:
    return settings.clients.per_round or min(DEFAULT_COHORT_SIZE, settings.clients.total)


def choose_gpu_placement(settings: Settings) -> Placement:
    """Place one worker on each GPU, or distribute `settings.workers` evenly over the GPUs."""
    cohort_size = get_cohort_size(settings)
    if uses_ray_cluster():
        return Placement(worker_count=settings.workers or cohort_size, gpus=1.0, on_gpu=True)
    gpu_count = torch.cuda.device_count()
    worker_count = settings.workers or min(gpu_count, cohort_size)
    workers_per_gpu = -(-worker_count // gpu_count)
    fraction = int(1e4 / workers_per_gpu) / 1e4  # Ray counts in ten-thousandths.
    return Placement(worker_count=worker_count, gpus=fraction, gpu_count=gpu_count, on_gpu=True)


def count_cpu_workers(thread_count: int) -> int:
    """Return how many processes of `thread_count` threads this machine has room for."""
    memory_limit = psutil.virtual_memory().available // _BYTES_PER_WORKER
    return int(max(1, min(get_core_count() // thread_count, memory_limit)))


def can_fork(settings: Settings) -> bool:
    """Return whether a run may train in forked processes, if its data allows that."""
    is_default = settings.engine == "flower" and settings.workers is None
    is_cpu = choose_device(settings.device).type == "cpu"
    return CAN_FORK and is_default and is_cpu


def connect_in_process(settings: Settings, store: CachedStateStore) -> Transport:
    return InProcessTransport(RequestHandler(None, lambda _: store).handle_request)


def _handle_in_fork(handle: Handler, store: CachedStateStore, request: Bytes | Frame) -> Frame:
    torch.get_num_threads()  # It initializes a new thread with the process's intra-op thread count.
    # It raises if autograd had started its threads for a GPU before the fork.
    torch.ones((), requires_grad=True).backward()
    response = handle(request)
    store.flush()  # Another worker may get the client next.
    return response


class Engine:
    def __init__(
        self, all_settings: Sequence[Settings], targets: Mapping[str, object] | None = None
    ) -> None:
        """`all_settings` are the runs that it will serve. Workers get a copy of `targets`."""
        self._targets = dict(targets or {})
        self._remaining_request_count = sum(s.rounds * get_cohort_size(s) for s in all_settings)
        self._ray: tuple[Hashable, RayTransport] | None = None
        self._forks: ForkTransport | None = None

    def connect(self, settings: Settings, store: CachedStateStore) -> Transport:
        uses_cluster = uses_ray_cluster() and settings.engine == "flower"
        if uses_cluster and settings.local.personalized_parameters:
            raise SettingsError("local.personalized_parameters can't be used on a Ray cluster")
        if not uses_cluster and trains_in_process(settings):
            return connect_in_process(settings, store)
        if not uses_cluster and can_fork(settings) and has_fork_safe_data():
            self.close()
            worker_count = min(count_cpu_workers(settings.threads or 1), get_cohort_size(settings))
            if worker_count == 1:
                return connect_in_process(settings, store)
            handle = RequestHandler(None, lambda _: store).handle_request
            self._forks = ForkTransport(
                worker_count, handle, partial(_handle_in_fork, handle, store)
            )
            return self._forks
        key = get_placement_key(settings)
        if self._ray is None or self._ray[0] != key or self._ray[1].has_start_failed:
            self.close()
            self._handler, self._served_count = RequestHandler(None), 0
            self._start_time: float | None = None
            placement = self._choose_placement(settings)
            self._ray = key, RayTransport(placement, load_client_app, self._targets)
        return self._ray[1]

    def close(self) -> None:
        if self._forks is not None:
            self._forks.close()
        if self._ray is not None:
            (_, transport), self._ray = self._ray, None
            transport.close()

    def _handle_request(self, request: Frame) -> Frame:
        count = len(request.message.requests) if isinstance(request.message, Work) else 0
        if count and self._start_time is None:
            self._start_time = time.monotonic()
        response = self._handler.handle_request(request)
        self._served_count += count
        self._remaining_request_count -= count
        return response

    def _needs_workers(self) -> bool:
        if self._start_time is None:
            return False
        seconds = time.monotonic() - self._start_time
        remaining_seconds = seconds / max(1, self._served_count) * self._remaining_request_count
        return seconds > _MIN_MEASURED_SECONDS and remaining_seconds > _MIN_REMAINING_SECONDS

    def _choose_placement(self, settings: Settings) -> Placement:
        device, cohort_size = choose_device(settings.device), settings.clients.per_round or 1
        thread_count, requested_count = settings.threads or 1, settings.workers
        if device.type == "cuda" and device.index is None:
            return choose_gpu_placement(settings)
        if device.type != "cpu":
            return Placement(worker_count=requested_count or 1, on_gpu=device.type == "cuda")
        if uses_ray_cluster():
            return Placement(worker_count=requested_count or cohort_size, cpus=thread_count)
        if requested_count:
            return Placement(worker_count=requested_count)
        capacity = count_cpu_workers(thread_count)
        # With no core to spare, this process trains too: that saves a process and its messages.
        keeps_local_node = capacity <= cohort_size or cohort_size == 1
        return Placement(
            worker_count=min(capacity, cohort_size) - keeps_local_node,
            keeps_local_node=keeps_local_node,
            handle_locally=self._handle_request,
            needs_workers=self._needs_workers,
        )
