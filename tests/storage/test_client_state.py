import threading
from concurrent.futures import wait
from contextlib import closing

import pytest
import torch

from server_app.run_directory import RunDirectory
from storage.client_state import CachedStateStore, DiskStateStore


def create_state(value):
    return {"residual": torch.full((25,), float(value))}


def test_the_cache_is_bounded_and_an_evicted_state_comes_from_the_disk(tmp_path):
    with closing(CachedStateStore(tmp_path, max_bytes=250)) as store:
        states = [create_state(client) for client in range(6)]
        for client, state in enumerate(states):
            store.save_state(client, 7, state, (), 0)
            assert store.cached_bytes <= 250
        loaded = [store.load_state(client, 7) for client in range(6)]
    assert [new is old for new, old in zip(loaded, states, strict=True)] == [False] * 4 + [True] * 2
    assert [state["residual"][0] for state in loaded] == list(range(6))


def test_a_state_whose_reply_was_not_used_leaves_the_previous_one_readable(tmp_path):
    with closing(CachedStateStore(tmp_path, max_bytes=1000)) as store:
        store.save_state(0, 1, create_state(1), (), 0)
        store.save_state(0, 2, create_state(2), (1,), 2)
        assert store.load_state(0, 1)["residual"][0] == 1
        assert store.load_state(0, 3) is None
        wait(store.take_pending_writes())
    assert DiskStateStore(tmp_path).load_state(0, 2)["residual"][0] == 2


def test_a_checkpoint_waits_for_its_clients_states(simulate, tmp_path, monkeypatch):
    def save_late(self, client, state_id, *arguments):
        threading.Event().wait(0.1)
        newest = RunDirectory(tmp_path / "run").checkpoints._list_files()[0]
        round_pairs.append((int(newest.stem.removeprefix("round-")), state_id >> 32))
        save_state(self, client, state_id, *arguments)

    round_pairs, save_state = [], DiskStateStore.save_state
    monkeypatch.setattr(DiskStateStore, "save_state", save_late)
    simulate("strategy=fedcams", name="run")
    assert len(round_pairs) == 9
    assert all(checkpoint_round < state_round for checkpoint_round, state_round in round_pairs)


def test_a_failed_write_stops_the_run_before_its_checkpoint(simulate, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("can't write a state")

    monkeypatch.setattr(DiskStateStore, "save_state", fail)
    with pytest.raises(OSError, match="can't write a state"):
        simulate("strategy=fedcams", name="run")
    assert RunDirectory(tmp_path / "run").checkpoints.load_newest().snapshot.round == 0
