import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from workloads.partitions import Dirichlet, Iid, Natural, Shards
from workloads.source import Data, DataError
from workloads.tensors import TensorExamples

BALANCED = np.arange(6000) % 10


def split(partition, labels, clients, seed=0, groups=None):
    train = TensorExamples(torch.zeros(len(labels), 1), torch.tensor(labels))
    data = Data(train=train, test=None, groups=groups)
    return partition.split(data, clients, np.random.default_rng(seed))


@given(
    partition=st.sampled_from([Iid(), Dirichlet(1e-4), Dirichlet(0.3), Dirichlet(1e6), Shards(2)]),
    labels=st.lists(st.integers(0, 12), min_size=1, max_size=200),
    clients=st.integers(1, 40),
    seed=st.integers(0, 1000),
)
def test_each_example_has_one_owner_and_sizes_differ_by_at_most_one(
    partition, labels, clients, seed
):
    partitions = list(split(partition, labels, clients, seed).values())
    assert len(partitions) == clients
    assert sorted(np.concatenate(partitions)) == list(range(len(labels)))
    assert np.ptp([len(fraction) for fraction in partitions]) <= getattr(partition, "per_client", 1)
    np.testing.assert_equal(list(split(partition, labels, clients, seed).values()), partitions)


@pytest.mark.parametrize("alpha", [0.1, 0.3, 1, 10])
def test_dirichlet_proportions_have_the_variance_of_alpha(alpha):
    # For p ~ Dirichlet(alpha) over K classes, E[sum p^2] = (alpha + 1) / (K alpha + 1).
    labels = np.arange(200_000) % 10
    early = list(split(Dirichlet(alpha), labels, 400).values())[:300]  # Before classes run out.
    squares = [((np.bincount(labels[fraction]) / len(fraction)) ** 2).sum() for fraction in early]
    assert np.mean(squares) == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.08)


def test_two_shards_give_at_most_two_classes():
    partitions = split(Shards(2), BALANCED, 100).values()
    assert max(len(set(BALANCED[fraction])) for fraction in partitions) == 2


@pytest.mark.parametrize("partition", [Iid(), Dirichlet(0.3), Shards(2)])
def test_another_seed_gives_another_partition(partition):
    first, second = (split(partition, BALANCED, 10, seed)["0"] for seed in (0, 1))
    assert set(first) != set(second)


@pytest.mark.parametrize("partition", [Dirichlet(0.3), Shards(2)])
def test_regression_raises_an_error_that_recommends_iid(partition):
    with pytest.raises(DataError, match="use partition=iid"):
        split(partition, [0.5, 1.5], 2)


def test_natural_owners_are_the_clients_whatever_their_number():
    partitions = split(Natural(), [0] * 4, 100, groups=np.array(["b", "a", "b", "c"]))
    assert [(name, fraction.tolist()) for name, fraction in partitions.items()] == [
        ("a", [1]),
        ("b", [0, 2]),
        ("c", [3]),
    ]


def test_natural_without_owners_raises_an_error_that_names_the_setting():
    with pytest.raises(DataError, match=r"partition\.by=site: the data has no such column"):
        split(Natural("site"), [0, 1], 2)
