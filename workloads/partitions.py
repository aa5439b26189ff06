"""Partitions of a training set. Each example belongs to exactly one client."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from workloads.data.agreement import format_list
from workloads.source import Data, DataError

log = logging.getLogger("fedcams")

_DRAW_BLOCK_SIZE = 256


class Partitions(Mapping[str, np.ndarray]):
    """Each client's name and the indices of its examples, which lie in one array."""

    def __init__(
        self, indices: np.ndarray, sizes: np.ndarray, names: list[str] | None = None
    ) -> None:
        """`indices` has `sizes[0]` for the first client, and so on. Names default to numbers."""
        self.names = list(map(str, range(len(sizes)))) if names is None else names
        self.sizes, self._indices, self._ends = sizes, indices, sizes.cumsum()

    @classmethod
    def from_parts(
        cls, parts: Sequence[np.ndarray], names: list[str] | None = None
    ) -> "Partitions":
        return cls(np.concatenate(parts), np.array(list(map(len, parts))), names)

    def get_indices(self, client: int) -> np.ndarray:
        return self._indices[self._ends[client] - self.sizes[client] : self._ends[client]]

    def drop_examples(self, is_dropped: np.ndarray) -> "Partitions":
        is_kept = ~is_dropped[self._indices]
        ends = np.append(0, is_kept.cumsum())[self._ends]
        return Partitions(self._indices[is_kept], np.diff(ends, prepend=0), self.names)

    @cached_property
    def _clients_by_name(self) -> dict[str, int]:
        return {name: client for client, name in enumerate(self.names)}

    def __getitem__(self, name: str) -> np.ndarray:
        return self.get_indices(self._clients_by_name[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class Partition(Protocol):
    def split(
        self, data: Data, client_count: int, rng: np.random.Generator
    ) -> Mapping[str, np.ndarray]: ...


def _split_evenly(total: int, part_count: int) -> np.ndarray:
    return total // part_count + (np.arange(part_count) < total % part_count)


def _require_labels(data: Data, partition: str) -> np.ndarray:
    if data.train.labels is None:
        raise DataError(f"partition={partition} needs class labels: use partition=iid")
    return data.train.labels


@dataclass(frozen=True)
class Iid:
    def split(self, data: Data, client_count: int, rng: np.random.Generator) -> Partitions:
        count = len(data.train)
        return Partitions(rng.permutation(count), _split_evenly(count, client_count))


@dataclass(frozen=True)
class Dirichlet:
    """Equal sizes. Each client draws its class proportions from Dirichlet(alpha, ..., alpha).

    When a class is exhausted, a client's remaining examples come from the other classes.
    """

    alpha: float

    def __post_init__(self) -> None:
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"alpha={self.alpha} must be above 0")

    def split(self, data: Data, client_count: int, rng: np.random.Generator) -> Partitions:
        labels = _require_labels(data, "dirichlet")
        _, remaining_counts = np.unique(labels, return_counts=True)
        sizes = _split_evenly(len(labels), client_count)
        proportions = rng.dirichlet([self.alpha] * len(remaining_counts), client_count) + 1e-12
        counts = _draw_class_counts(sizes, proportions, remaining_counts, rng)
        shuffled = rng.permutation(len(labels))
        by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        owners = np.repeat(
            np.tile(np.arange(client_count), len(remaining_counts)), counts.T.ravel()
        )
        by_owner = by_class[np.argsort(owners, kind="stable")]
        return Partitions(by_owner, sizes)


def _draw_class_counts(
    sizes: np.ndarray, proportions: np.ndarray, class_sizes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each client's examples in each class, as if clients drew them one after another."""
    counts, remaining, missing = np.zeros(proportions.shape, np.int64), class_sizes, sizes.copy()

    def draw_counts(clients: slice) -> np.ndarray:
        weights = proportions[clients] * (remaining > 0)
        return rng.multinomial(missing[clients], weights / weights.sum(axis=1, keepdims=True))

    start, end = 0, int(np.count_nonzero(sizes))
    while start < end:
        block, state = slice(start, min(start + _DRAW_BLOCK_SIZE, end)), rng.bit_generator.state
        drawn = draw_counts(block)
        # A client that exhausts a class changes the weights of those after it.
        exhausts = ((drawn.cumsum(axis=0) >= remaining) & (drawn > 0)).any(axis=1)
        if exhausts.any():
            block, rng.bit_generator.state = slice(start, start + int(exhausts.argmax()) + 1), state
            drawn = draw_counts(block)
            drawn[-1] = np.minimum(drawn[-1], remaining - drawn[:-1].sum(axis=0))
        counts[block] += drawn
        missing[block] -= drawn.sum(axis=1)
        remaining = remaining - drawn.sum(axis=0)
        start = block.stop - bool(missing[block.stop - 1])
    return counts


@dataclass(frozen=True)
class Shards:
    """Sort by class, split into equal shards, assign them at random (McMahan et al., 2017)."""

    per_client: int

    def __post_init__(self) -> None:
        if not 1 <= self.per_client <= 1000:
            raise ValueError(f"per_client={self.per_client} must be from 1 to 1,000")

    def split(self, data: Data, client_count: int, rng: np.random.Generator) -> Partitions:
        by_class = np.argsort(_require_labels(data, "shards"), kind="stable")
        shards = np.array_split(by_class, client_count * self.per_client)
        assignments = rng.permutation(len(shards)).reshape(client_count, self.per_client)
        return Partitions.from_parts(
            [np.concatenate([shards[shard] for shard in assignment]) for assignment in assignments]
        )


@dataclass(frozen=True)
class Natural:
    """One client for each owner that the data names: a column's value, a directory or a file."""

    by: str | None = None

    def split(self, data: Data, client_count: int, rng: np.random.Generator) -> Partitions:
        if data.groups is None and self.by is not None:
            raise DataError(f"partition.by={self.by}: the data has no such column")
        if data.groups is None:
            raise DataError(
                "partition=natural needs each example's owner: name a column with partition.by, "
                "or give each owner a directory of class directories, or a separate table"
            )
        return _group_indices(data.groups)


def keep_people_whole(partitions: Partitions, person_ids: np.ndarray) -> Partitions:
    """Move each person's examples to the client that has the first of them."""
    owners = np.full(len(person_ids), -1)
    for client, indices in enumerate(partitions.values()):
        owners[indices] = client
    _, first_indices, codes = np.unique(person_ids, return_index=True, return_inverse=True)
    by_owner = _group_indices(np.where(owners < 0, -1, owners[first_indices][codes]))
    empty = np.arange(0)
    parts = [by_owner.get(str(client), empty) for client in range(len(partitions))]
    return Partitions.from_parts(parts, partitions.names)


def create_validation_mask(data: Data, fraction: float) -> np.ndarray:
    """Return which training examples are held out. No seed or partition affects it."""
    ids = np.arange(len(data.train)) if data.person_ids is None else data.person_ids
    if not fraction:
        return np.zeros(len(ids), bool)
    people, codes = np.unique(ids, return_inverse=True)
    ranks = np.random.default_rng(0).permutation(len(people))
    return np.asarray(ranks[codes] < round(fraction * len(people)))


def split_test_examples(
    data: Data, client_names: Sequence[str], *, is_natural: bool
) -> list[np.ndarray]:
    """Return the indices of the test examples that each client scores.

    With a natural partition each scores the ones it owns. Others are assigned round-robin.
    """
    indices = np.arange(0 if data.test is None else len(data.test))
    if not is_natural or data.test_groups is None:
        return [indices[client :: len(client_names)] for client in range(len(client_names))]
    by_owner = _group_indices(data.test_groups)
    if unscored := by_owner.keys() - set(client_names):
        log.warning(
            "No client scores the test examples of %s, which have no training example",
            format_list(sorted(unscored)),
        )
    return [by_owner.get(name, indices[:0]) for name in client_names]


def _group_indices(groups: np.ndarray) -> Partitions:
    owners = groups.tolist()
    indices = {owner: index for index, owner in enumerate(sorted(set(owners)))}
    codes = np.fromiter(map(indices.__getitem__, owners), np.int64)
    return Partitions(np.argsort(codes, kind="stable"), np.bincount(codes), list(map(str, indices)))
