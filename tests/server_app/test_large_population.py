"""A round's work doesn't depend on the number of clients that it doesn't draw."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from strategies.round.coordinator import RoundCoordinator
from workloads.partitions import _draw_class_counts


def rank_clients(population, round):
    server = SimpleNamespace(context=SimpleNamespace(seed=0))
    coordinator = SimpleNamespace(server=server, names=range(population))
    return RoundCoordinator.rank_clients(coordinator, round)


def test_a_large_population_s_ranking_has_each_client_once_and_a_uniform_start():
    assert sorted(rank_clients(100_001, 1)) == list(range(100_001))
    firsts = [next(rank_clients(1_000_000, round)) for round in range(1000)]
    # Each tenth expects 100 draws, with a standard deviation of 9.5.
    assert np.abs(np.bincount(np.array(firsts) // 100_000) - 100).max() < 40


def test_a_checkpoint_has_only_the_clients_that_replied_and_resumes_exactly(simulate):
    overrides = ("strategy=fedcams", "model.hidden=[4]", "clients.total=110000", "partition=iid")
    simulate(*overrides, "rounds=2", name="run")
    actual = simulate(*overrides, name="run", resume=True)
    assert actual.has_same_model(simulate(*overrides))
    assert [row["clients"] for row in actual.metrics] == [3, 3, 3]
    assert max(path.stat().st_size for path in actual.directory.glob("checkpoints/*")) < 20_000
    assert len(json.loads((actual.directory / "clients.json").read_text())["clients"]) == 110_000


@pytest.mark.parametrize("seed", range(20))
def test_dirichlet_counts_equal_those_drawn_one_client_at_a_time(seed):
    rng = np.random.default_rng(seed)
    client_count, class_count = rng.choice([1, 7, 600]), rng.choice([1, 3, 20])
    sizes = np.sort(rng.integers(0, 6, client_count))[::-1]
    class_sizes = rng.multinomial(sizes.sum(), rng.dirichlet(np.ones(class_count)))
    proportions = rng.dirichlet([0.3] * class_count, client_count) + 1e-12
    actual = _draw_class_counts(sizes, proportions, class_sizes, np.random.default_rng(seed))
    expected, rng = np.zeros_like(actual), np.random.default_rng(seed)
    for row, size, weights in zip(expected, sizes, proportions, strict=True):
        while missing_count := size - row.sum():
            remaining = class_sizes - expected.sum(axis=0)
            available = weights * (remaining > 0)
            drawn = rng.multinomial(missing_count, available / available.sum())
            row += np.minimum(drawn, remaining)
    assert np.array_equal(actual, expected)
