"""Flower's simulation backend, the pool of Ray actors that run the ClientApp, as a `Transport`.

`flwr run` puts a queue in front of this pool and polls it every 0.1 s, which is several rounds of
a small model. It also keeps a dead actor in the pool. So messages go to the pool directly here.
"""

import logging
import pickle
import queue
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from threading import Event, Thread
from typing import Any

import psutil
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from strategies.round.wire import Frame, Notice, TransportResponse, Undelivered
from transport.base import BATCH_BYTES, GPU_WORKER_BATCH_BYTES
from transport.envelope import wrap_frame
from transport.grid import read_response
from transport.ray_local import keep_ray_local, uses_ray_cluster

log = logging.getLogger("fedcams")

# Replies pass through it one batch at a time, and all of it that is ever touched stays in memory.
_OBJECT_STORE_BATCHES_PER_WORKER = 3
# Ray refuses more on macOS, and elsewhere unless /dev/shm is as large.
_MAX_OBJECT_STORE_BYTES = 2 << 30 if sys.platform == "darwin" else 10**10
_KILL_TIMEOUT_SECONDS = 30

AppLoader = Callable[[Mapping[str, Any]], ClientApp]


@dataclass(frozen=True, kw_only=True)
class Placement:
    worker_count: int
    """A cluster may have room for fewer."""
    cpus: int = 1
    gpus: float = 0.0
    """To reserve for each worker."""
    gpu_count: int = 0
    """This machine's GPUs, for a local Ray, whose own count is 0 if NVML fails."""
    on_gpu: bool = False
    handle_locally: Callable[[Frame], Frame] | None = None
    """A node in this process. With it, a run neither waits for workers nor needs them."""
    keeps_local_node: bool = False
    """Whether that node goes on training when the workers have joined."""
    needs_workers: Callable[[], bool] = lambda: True
    """Polled from another thread. Ray starts when it returns True."""


@cache
def _load_in_worker(load_app: AppLoader, objects_reference: Any) -> ClientApp:
    import ray

    return load_app({} if objects_reference is None else pickle.loads(ray.get(objects_reference)))


class RayTransport:
    def __init__(
        self, placement: Placement, load_app: AppLoader, objects: Mapping[str, Any]
    ) -> None:
        """Each worker calls `load_app` once, with a copy of `objects`."""
        self._placement = placement
        self._call_ids = map(str, count())
        self._requests: queue.SimpleQueue[tuple[str, Frame] | None] = queue.SimpleQueue()
        self._responses: queue.SimpleQueue[tuple[str, TransportResponse]] = queue.SimpleQueue()
        self._threads: list[Thread] = []
        self._is_closing, self._has_workers, self._exits = Event(), False, ExitStack()
        self.has_start_failed = False
        # Ray's processes die with the thread that started them, so this one lives until `close`.
        self._starter = ThreadPoolExecutor(1, "ray-start")
        self._started = self._starter.submit(self._start_when_needed, load_app, objects)

    def _start_when_needed(self, load_app: AppLoader, objects: Mapping[str, Any]) -> None:
        while not (self._placement.worker_count and self._placement.needs_workers()):
            if self._is_closing.wait(0.05):
                return
        try:
            self._start_ray(objects)
            self._start_workers(load_app, objects)
        except Exception as error:
            self.has_start_failed = True
            if self._placement.handle_locally is None:
                raise RuntimeError(f"the workers can't start: {error}") from error
            if not self._is_closing.is_set():
                log.warning("All clients train in this process, as workers can't start: %s", error)

    def _start_ray(self, objects: Mapping[str, Any]) -> None:
        self._exits.callback(keep_ray_local())
        import ray
        from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
        from flwr.supercore.task_identity import TaskIdentity

        if ray.is_initialized():
            raise RuntimeError("this process already uses Ray")
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        arguments: dict[str, Any] = {"logging_level": logging.ERROR}
        if not uses_ray_cluster():
            worker_count = self._placement.worker_count
            batch_bytes = GPU_WORKER_BATCH_BYTES if self._placement.on_gpu else BATCH_BYTES
            store_bytes = worker_count * _OBJECT_STORE_BATCHES_PER_WORKER * batch_bytes
            store_bytes = min(store_bytes, _MAX_OBJECT_STORE_BYTES)
            arguments |= {"num_cpus": worker_count, "object_store_memory": store_bytes}
            arguments["num_gpus"] = self._placement.gpu_count
        if not self._is_closing.is_set():
            self._exits.callback(_stop_ray, set(psutil.Process().children()))
            RayBackend({"init_args": arguments})

    def _start_workers(self, load_app: AppLoader, objects: Mapping[str, Any]) -> None:
        """Flower's own `build` would take a whole cluster, however small the cohort."""
        import ray
        from flwr.simulation.ray_transport.ray_actor import BasicActorPool, ClientAppActor
        from ray import cloudpickle

        if self._is_closing.is_set():
            return
        # Ray's own pickling makes NumPy arrays read-only, and replaces sys.stdout if it fails.
        reference = ray.put(cloudpickle.dumps(objects)) if objects else None
        self._load_app = partial(_load_in_worker, load_app, reference)
        resources = {"num_cpus": self._placement.cpus, "num_gpus": self._placement.gpus}
        self._pool = BasicActorPool(ClientAppActor, resources, {})
        worker_count = min(self._placement.worker_count, self._pool.actors_capacity)
        self._pool.add_actors_to_pool(worker_count)
        # A worker gets no request until it has done its imports.
        with ThreadPoolExecutor(worker_count) as executor:
            for response in executor.map(self._call_worker, [Frame(Notice())] * worker_count):
                if isinstance(response, Undelivered):
                    raise RuntimeError(response.reason)
        self._has_workers = True
        self._threads = [Thread(target=self._serve_queue, name="ray") for _ in range(worker_count)]
        for thread in self._threads:
            thread.start()
        log.info("Workers on Flower's engine have joined: %d", worker_count)

    def _serve_queue(self) -> None:
        while not self._is_closing.is_set() and (call := self._requests.get()):
            self._responses.put((call[0], self._call_worker(call[1])))

    def list_nodes(self) -> Collection[int]:
        """Nodes are only a count: a request goes to whichever worker is free first."""
        if self._placement.handle_locally is not None:
            return range(self._placement.worker_count + self._placement.keeps_local_node)
        self._started.result()
        return range(len(self._threads))

    def send_requests(self, requests: Sequence[tuple[int, Frame]]) -> list[str]:
        calls = {next(self._call_ids): request for _, request in requests}
        for call in calls.items():
            self._requests.put(call)
        return list(calls)

    def poll_responses(self, calls: Collection[str]) -> Iterator[tuple[str, TransportResponse]]:
        """Calls that aren't in `calls` belong to an earlier run of a sweep that failed."""
        handle = self._placement.handle_locally
        is_local = self._placement.keeps_local_node or not self._has_workers
        if handle and is_local and self._responses.empty():
            call = None
            with suppress(queue.Empty):
                call = self._requests.get_nowait()
            if call is not None:
                if call[0] in calls:
                    # Bytes are smaller, and a reply may have to wait for those of slower workers.
                    yield call[0], bytes(handle(call[1])) if self._has_workers else handle(call[1])
                return
        with suppress(queue.Empty):
            call_id, response = self._responses.get(timeout=0.5)
            if call_id in calls:
                yield call_id, response

    def _call_worker(self, request: Frame) -> TransportResponse:
        import ray
        from ray.exceptions import RayActorError, RayTaskError

        pool = self._pool
        try:
            message = Message(wrap_frame(bytes(request)), 0, MessageType.TRAIN)
            future = pool.submit(
                lambda actor, *job: actor.run.remote(*job),
                (self._load_app, message, "0", Context(1, 0, {}, RecordDict(), {})),
            )
            # A thread that is left in `ray.get` never returns, and Python waits for it at exit.
            while not ray.wait([future], timeout=0.05)[0]:
                if self._is_closing.is_set():
                    return Undelivered("the engine has closed")
            try:
                return read_response(pool.fetch_result_and_return_actor_to_pool(future)[0])
            except RayTaskError:
                pool.add_actor_back_to_pool(future)
                raise
            except Exception as error:
                del pool._future_to_actor[future]
                pool.pool.append(pool.create_actor_fn())
                if isinstance(error, RayActorError):
                    raise RuntimeError("its process died, perhaps for lack of memory") from error
                raise
        except Exception as error:
            return Undelivered(str(error) or repr(error))

    def close(self) -> None:
        self._is_closing.set()
        try:
            self._starter.submit(lambda: None).result()
        finally:
            self._join_threads()
            self._exits.close()
            self._starter.shutdown()

    def _join_threads(self) -> None:
        for _ in self._threads:
            self._requests.put(None)
        for thread in self._threads:
            thread.join()


def _stop_ray(earlier_children: set[psutil.Process]) -> None:
    """Ray's own shutdown takes a second, and misses the processes of a start that failed."""
    import ray

    if (node := ray._private.worker._global_node) is not None:
        node.kill_all_processes = lambda **_: None
    processes, ray_directory = [], ray.__path__[0]
    children = set(psutil.Process().children()) - earlier_children
    for child in children:
        with suppress(psutil.Error):
            if any(argument.startswith(ray_directory) for argument in child.cmdline()[:3]):
                processes += [child, *child.children(recursive=True)]
    ray.shutdown()
    for process in processes:  # The list grows. A suspended process can't start another.
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            processes += [child for child in process.children() if child not in processes]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)
    psutil.wait_procs(children & set(processes), _KILL_TIMEOUT_SECONDS)  # This reaps them.


def _is_alive(process: psutil.Process) -> bool:
    """An orphan stays a zombie until the system reaps it."""
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
