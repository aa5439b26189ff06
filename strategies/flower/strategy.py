"""The Flower `Strategy` behind every entry point. It drives a `RoundCoordinator`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from itertools import count
from typing import Any

from flwr.serverapp.strategy import FedAvg

from strategies.round.coordinator import RoundCoordinator, RoundPolicy, SessionBootstrap
from strategies.round.server import ServerProtocol, Snapshot, Weights
from strategies.round.wire import Traffic


class RequestDispatcher(ABC):
    """Knows which clients are present, and carries a coordinator's requests to them."""

    names: list[str]
    """A client's id is its index here."""
    traffic: Traffic
    cohort_size: int
    """The number of clients that the last cohort should have had."""
    absent_clients: Collection[int] = ()
    """Those that the last cohort would have held, had they been available."""
    removed_clients: Collection[int] = ()
    """Those that keep their id, but no longer belong to the federation."""

    def create_coordinator(
        self, server: ServerProtocol, policy: RoundPolicy, bootstrap: SessionBootstrap
    ) -> RoundCoordinator:
        return RoundCoordinator(server, policy, bootstrap, self.names, self.traffic)

    @abstractmethod
    def select_cohort(self, ranking: Iterable[int]) -> list[int]:
        """Return the first clients of `ranking` that can take part."""

    @abstractmethod
    def list_evaluators(self) -> list[int]: ...

    @abstractmethod
    def exchange_messages(self, coordinator: RoundCoordinator) -> None:
        """Send requests and pass on responses until the coordinator's phase is complete."""

    @abstractmethod
    def wait_for_retry(self, attempt: int, problem: str) -> None:
        """A round missed its quorum. Return when it should be retried, or raise."""


class RoundStrategy(FedAvg):
    """Flower's `start` can't stream replies or resume, so our commands call these methods directly.

    `AppStrategy` calls the same ones from Flower's `configure_*` and `aggregate_*`.
    """

    def begin_run(
        self,
        server: ServerProtocol,
        policy: RoundPolicy,
        bootstrap: SessionBootstrap,
        dispatcher: RequestDispatcher,
    ) -> None:
        self.coordinator = dispatcher.create_coordinator(server, policy, bootstrap)
        self._dispatcher, self._round_start = dispatcher, time.perf_counter()
        self._sample_cohort = policy.sample_cohort

    def begin_training(self, round: int, lr: float) -> None:
        dispatcher = self._dispatcher
        if self._sample_cohort is None:
            cohort = dispatcher.select_cohort(self.coordinator.rank_clients(round))
        else:
            cohort = self._sample_cohort()
        size, removed = dispatcher.cohort_size, dispatcher.removed_clients
        self.coordinator.begin_training(round, cohort, lr, size, removed)

    def complete_training(self) -> dict[str, Any]:
        """Collect updates until an attempt has a quorum, and step. Returns the round's metrics."""
        coordinator, dispatcher, names = self.coordinator, self._dispatcher, self._dispatcher.names
        for attempt in count(1):
            dispatcher.exchange_messages(coordinator)
            if (problem := coordinator.complete_attempt()) is None:
                break
            dispatcher.wait_for_retry(attempt, problem)
            assert coordinator.lr is not None
            self.begin_training(coordinator.round, coordinator.lr)
        loss, server = coordinator.finish_training(), coordinator.server
        optional = {
            "dropped": {names[c]: reason for c, reason in sorted(coordinator.dropped.items())},
            "absent": [names[client] for client in dispatcher.absent_clients],
            "attempts": attempt if attempt > 1 else None,
        }
        return {
            "round": coordinator.round,
            "clients": len(coordinator.accepted),
            "secure_aggregation": server.context.is_masked,
            **({} if loss is None else {"train_loss": loss}),
            **server.context.algorithm.diagnostics(server.optimizer),
            "drawn": [names[client] for client in coordinator.cohort],
            "answered": [names[client] for client in coordinator.accepted],
            **{key: value for key, value in optional.items() if value},
        }

    def begin_evaluation(self, round: int, *, exact: bool, best: Weights | None = None) -> None:
        self.coordinator.begin_evaluation(round, self._dispatcher.list_evaluators(), exact, best)

    def complete_evaluation(self) -> None:
        self._dispatcher.exchange_messages(self.coordinator)
        self.coordinator.finish_evaluation()

    def evaluate_model(self, round: int, *, exact: bool, best: Weights | None = None) -> None:
        self.begin_evaluation(round, exact=exact, best=best)
        self.complete_evaluation()

    def count_traffic_as_setup(self) -> None:
        self._dispatcher.traffic.move_counts_to_setup()

    def close_round(self) -> tuple[Snapshot, dict[str, Any]]:
        """Return the checkpoint's content and the round's cost, whose bytes are `ByteCounter`s."""
        traffic, start = self._dispatcher.traffic, self._round_start
        self._round_start = time.perf_counter()
        cost = {"bytes_up": traffic.up, "bytes_down": traffic.down}
        optional = {"bytes_setup": traffic.setup_bytes, "site_statistics": traffic.site_statistics}
        optional = {key: value for key, value in optional.items() if value}
        traffic.reset_counts()
        snapshot = self.coordinator.server.close_round()
        return snapshot, {**cost, **optional, "seconds": self._round_start - start}
