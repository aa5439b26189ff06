"""Clients' state between rounds, in DIRECTORY/CLIENT/STATE_ID.safetensors."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from storage.tensor_file import DamagedFileError, read_tensors, write_tensors

_WRITER_THREAD_COUNT = 8


@dataclass(frozen=True)
class DiskStateStore:
    """A state is on the disk when `save_state` returns."""

    directory: Path

    def _get_path(self, client: int, state_id: int) -> Path:
        return self.directory / str(client) / f"{state_id:016x}.safetensors"

    def load_state(self, client: int, state_id: int) -> dict[str, Tensor] | None:
        try:
            return read_tensors(self._get_path(client, state_id))[0]
        except (FileNotFoundError, DamagedFileError):
            return None

    def save_state(
        self,
        client: int,
        state_id: int,
        state: Mapping[str, Tensor],
        retained_ids: Collection[int],
        prune_below: int,
    ) -> None:
        path = self._get_path(client, state_id)
        path.parent.mkdir(parents=True, exist_ok=True)
        for old_path in path.parent.glob("[0-9a-f]" * 16 + ".*"):
            old_id = int(old_path.name[:16], 16)
            if old_id < prune_below and old_id not in retained_ids:
                old_path.unlink(missing_ok=True)
        write_tensors(path, state, mode=0o600)  # It derives from one client's data alone.


@dataclass(frozen=True)
class _CacheEntry:
    state_id: int
    state: Mapping[str, Tensor]
    write: Future[None]

    @property
    def byte_count(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.values())


class CachedStateStore:
    """Keeps each recent client's newest state on its device, and writes it in the background.

    It is for clients in the server's process, whose checkpoint waits for `take_pending_writes()`.
    """

    def __init__(
        self, directory: Path, max_bytes: int, initialize_thread: Callable[[], None] | None = None
    ) -> None:
        self._disk, self._max_bytes = DiskStateStore(directory), max_bytes
        self._writers = ThreadPoolExecutor(_WRITER_THREAD_COUNT, "client-state", initialize_thread)
        self._entries: OrderedDict[int, _CacheEntry] = OrderedDict()
        self._pending_writes: list[Future[None]] = []
        self.cached_bytes = 0

    def load_state(self, client: int, state_id: int) -> Mapping[str, Tensor] | None:
        entry = self._entries.get(client)
        if entry is not None and entry.state_id == state_id:
            self._entries.move_to_end(client)
            return entry.state
        return self._disk.load_state(client, state_id)

    def save_state(
        self,
        client: int,
        state_id: int,
        state: Mapping[str, Tensor],
        retained_ids: Collection[int],
        prune_below: int,
    ) -> None:
        """Other threads read `state`, so the device must have finished computing it."""
        if client in self._entries:
            self._evict_client(client)
        arguments = client, state_id, state, retained_ids, prune_below
        write = self._writers.submit(self._disk.save_state, *arguments)
        self._pending_writes.append(write)
        self._entries[client] = _CacheEntry(state_id, state, write)
        self.cached_bytes += self._entries[client].byte_count
        while self.cached_bytes > self._max_bytes:
            self._evict_client(next(iter(self._entries)))

    def _evict_client(self, client: int) -> None:
        entry = self._entries.pop(client)
        wait([entry.write])  # A failed write is raised by the checkpoint.
        self.cached_bytes -= entry.byte_count

    def take_pending_writes(self) -> list[Future[None]]:
        """Return the writes that were started since the last call."""
        writes, self._pending_writes = self._pending_writes, []
        return writes

    def flush(self) -> None:
        """Wait for the writes, raise their errors, and empty the cache."""
        for client in list(self._entries):
            self._evict_client(client)
        for write in self.take_pending_writes():
            write.result()

    def close(self) -> None:
        self._writers.shutdown(cancel_futures=True)
        self._entries.clear()
