"""`attack=`: the bad clients of a simulation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from compression.codec import derive_seed
from strategies.algorithm import Cohort
from strategies.round.aggregation import ClientUpdate, WeightedMean


def select_attackers(fraction: float, population: int, seed: int) -> frozenset[int]:
    """Return the bad clients, which are the same in each round and for each attack."""
    ranking = np.random.default_rng(derive_seed(seed, "attack", 0, 0)).permutation(population)
    return frozenset(ranking[: round(fraction * population)].tolist())


@dataclass(frozen=True, kw_only=True)
class Attack:
    fraction: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.fraction <= 1:
            raise ValueError(f"fraction={self.fraction} must be from 0 to 1")


@dataclass(frozen=True, kw_only=True)
class LabelFlip(Attack):
    """A bad client trains on class C-1-y in place of y. Its worker changes the labels."""


@dataclass(frozen=True, kw_only=True)
class UpdateAttack(Attack, ABC):
    """Replaces updates after the server has decoded them, so no codec limits it."""

    scale: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not abs(self.scale) <= 1e9:
            raise ValueError(f"scale={self.scale} must be from -1e9 to 1e9")

    @abstractmethod
    def wrap_mean(self, mean: WeightedMean, attackers: Collection[int]) -> Any:
        """Return an object with the interface of `mean`, which forges the attackers' updates."""


@dataclass(frozen=True, kw_only=True)
class SignFlip(UpdateAttack):
    """A bad client sends `-scale * d`."""

    def wrap_mean(self, mean: WeightedMean, attackers: Collection[int]) -> Any:
        return _SignFlipMean(mean, attackers, self.scale)


@dataclass(frozen=True, kw_only=True)
class ALittleIsEnough(UpdateAttack):
    """All bad clients send `mean + scale * std` of the cohort's honest updates, by coordinate.

    Baruch, Baruch and Goldberg, 2019, arXiv 1902.06156.
    """

    def wrap_mean(self, mean: WeightedMean, attackers: Collection[int]) -> Any:
        return _ALittleIsEnoughMean(mean, attackers, self.scale)


class _AttackedMean:
    def __init__(self, mean: WeightedMean, attackers: Collection[int], scale: float) -> None:
        self._mean, self._attackers, self._scale = mean, attackers, scale

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mean, name)


class _SignFlipMean(_AttackedMean):
    def add_update(self, update: ClientUpdate) -> None:
        if update.client in self._attackers:
            update = replace(update, delta=-self._scale * update.delta)
        self._mean.add_update(update)


class _ALittleIsEnoughMean(_AttackedMean):
    """Defers the bad updates until Welford's algorithm has seen all of the honest ones."""

    def __init__(self, mean: WeightedMean, attackers: Collection[int], scale: float) -> None:
        super().__init__(mean, attackers, scale)
        self._deferred: list[ClientUpdate] = []
        self.update_count = 0

    def add_update(self, update: ClientUpdate) -> None:
        delta = update.delta
        if not self.update_count:
            self._center, self._squared_deviations = torch.zeros_like(delta), 0 * delta
        self.update_count += 1
        if update.client in self._attackers:
            self._deferred.append(replace(update, delta=self._center))
            return
        self._mean.add_update(update)
        deviation = delta - self._center
        self._center += deviation / self._mean.update_count
        self._squared_deviations.addcmul_(deviation, delta - self._center)

    def compute_cohort(self, population: int) -> Cohort:
        factor = self._scale / math.sqrt(max(1, self._mean.update_count - 1))
        forged = self._center + factor * self._squared_deviations.clamp(min=0).sqrt()
        for update in self._deferred:
            self._mean.add_update(replace(update, delta=forged))
        return self._mean.compute_cohort(population)
