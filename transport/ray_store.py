"""Simulated clients' state on a Ray cluster, where only the driver's node has the run directory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ray
import safetensors.torch
from ray.exceptions import RayActorError
from torch import Tensor

from storage.client_state import DiskStateStore
from strategies.round.client import StateStore


def create_state_store(directory: Path) -> StateStore:
    """Call in a Ray worker."""
    from ray._private.state import jobs

    job = ray.get_runtime_context().get_job_id()
    driver_address = next(entry["DriverIPAddress"] for entry in jobs() if entry["JobID"] == job)
    if driver_address == ray.util.get_node_ip_address():
        return DiskStateStore(directory)
    return _RemoteStateStore(directory, driver_address)


class _StateActor:
    def load_state(self, directory: Path, client: int, state_id: int) -> bytes | None:
        state = DiskStateStore(directory).load_state(client, state_id)
        return None if state is None else safetensors.torch.save(state)

    def save_state(
        self, directory: Path, client: int, state_id: int, state: bytes, *pruning: Any
    ) -> None:
        tensors = safetensors.torch.load(state)
        DiskStateStore(directory).save_state(client, state_id, tensors, *pruning)


@cache
def _get_state_actor(driver_address: str) -> Any:
    """One for the whole job. It lives as long as the worker that made it holds this handle."""
    actor_class: Any = ray.remote(_StateActor)
    return actor_class.options(
        name="fedcams-state",
        get_if_exists=True,
        num_cpus=0,
        max_concurrency=8,
        resources={f"node:{driver_address}": 0.001},
    ).remote()


@dataclass(frozen=True)
class _RemoteStateStore:
    directory: Path
    driver_address: str

    def _call_actor(self, method: str, *arguments: object) -> Any:
        def call() -> Any:
            actor = _get_state_actor(self.driver_address)
            return ray.get(getattr(actor, method).remote(self.directory, *arguments))

        try:
            return call()
        except RayActorError:
            _get_state_actor.cache_clear()
            return call()

    def load_state(self, client: int, state_id: int) -> dict[str, Tensor] | None:
        state = self._call_actor("load_state", client, state_id)
        return None if state is None else safetensors.torch.load(state)

    def save_state(
        self,
        client: int,
        state_id: int,
        state: Mapping[str, Tensor],
        retained_ids: Collection[int],
        prune_below: int,
    ) -> None:
        data = safetensors.torch.save({name: t.cpu().contiguous() for name, t in state.items()})
        self._call_actor("save_state", client, state_id, data, retained_ids, prune_below)
