"""A `RoundStrategy` that Flower's own `start`, or a wrapper, drives in a user's app."""

import dataclasses
import inspect
import logging
import math
import secrets
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from compression.dense import WholeModel
from strategies.aggregator import Aggregator
from strategies.flower.app_dispatcher import AppDispatcher
from strategies.flower.arrays import Structure
from strategies.flower.config import (
    ALGORITHMS,
    SCHEMES,
    StrategyConfig,
    pack_initial_weights,
    unpack_initial_weights,
)
from strategies.flower.strategy import RoundStrategy
from strategies.robust_rules import RULES
from strategies.round.coordinator import RoundPolicy, SessionBootstrap
from strategies.round.robust_mean import RobustAggregation
from strategies.round.server import ClientStateIndex, ServerProtocol, Snapshot
from strategies.round.wire import Section

_MAX_EXAMPLE_COUNT = 10**9


class AppStrategy(RoundStrategy):
    """Flower's FedAvg sets the cohort's size and averages the nodes' metrics.

    `strategies.flower.named` documents the arguments.
    """

    algorithm: ClassVar[str]
    default_compression: ClassVar[str] = "none"

    def __init__(
        self,
        *,
        compression: str | None = None,
        weighting: Literal["examples", "uniform"] = "examples",
        aggregation: str | Aggregator = "mean",
        buffers: Collection[str] = (),
        frozen: Collection[str] = (),
        quorum: float = 0.0,
        seed: int = 0,
        **arguments: Any,
    ) -> None:
        self._compression = compression or self.default_compression
        if self._compression not in SCHEMES:
            raise ValueError(f"compression={compression!r} must be one of {', '.join(SCHEMES)}")
        if weighting not in ("examples", "uniform"):
            raise ValueError(f"weighting={weighting!r} must be 'examples' or 'uniform'")
        if not 0 <= quorum <= 1:
            raise ValueError(f"quorum={quorum} must be from 0 to 1")
        self._policy = RoundPolicy(
            weighting=weighting, quorum=quorum, max_examples=_MAX_EXAMPLE_COUNT, local_epochs=None
        )
        self._buffers, self._frozen, self._seed, self._timeout = buffers, frozen, seed, 3600.0
        algorithm, scheme = ALGORITHMS[self.algorithm], SCHEMES[self._compression]
        self._algorithm_arguments = _pop_arguments(arguments, algorithm)
        self._compression_arguments = _pop_arguments(arguments, scheme)
        aggregator_arguments = (
            {} if aggregation == "mean" else _pop_arguments(arguments, Aggregator)
        )
        flower_arguments = _pop_arguments(arguments, RoundStrategy)
        if arguments:
            names = [
                *inspect.signature(algorithm).parameters,
                *inspect.signature(scheme).parameters,
            ]
            raise TypeError(
                f"{type(self).__name__} has no argument {', '.join(arguments)}. Beside those of "
                f"Flower's FedAvg, it takes {', '.join(names)}, compression, weighting, buffers, "
                "aggregation, frozen, quorum and seed"
            )
        self._algorithm = algorithm(**self._algorithm_arguments)
        self._scheme = scheme(**self._compression_arguments)
        self._algorithm.check_scheme(self._scheme)
        self._arrays: ArrayRecord | None = None
        super().__init__(**flower_arguments)
        self._aggregation: RobustAggregation | None = None
        if aggregation != "mean":
            aggregator = _create_aggregator(aggregation, aggregator_arguments)
            aggregator.check_combination(self._algorithm, self._scheme)
            self._aggregation = RobustAggregation(aggregator)
            self._policy = self._aggregation.adapt_policy(self._policy)
            self.min_train_nodes: int = max(self.min_train_nodes, aggregator.min_cohort_size)

    def summary(self) -> None:
        logging.getLogger("flwr").info(
            "\t├──> %s, compression=%s", self._algorithm, self._compression
        )
        super().summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Flower's `Strategy.start`. `timeout` also applies to repeated requests."""
        self._timeout, self._arrays = timeout, None
        return super().start(grid, initial_arrays, num_rounds, timeout, *args, **kwargs)

    def _check_arrays(self, arrays: ArrayRecord) -> None:
        if self._arrays is None:
            self._begin_app_run(arrays)
        elif arrays is not self._arrays and _list_data(arrays) != _list_data(self._arrays):
            raise ValueError(
                f"{type(self).__name__} needs the arrays that it last returned, because its state "
                "belongs to them. A wrapper that changes them, as by adding noise, can't be used"
            )

    def _begin_app_run(self, arrays: ArrayRecord) -> None:
        structure = self._structure = Structure.from_record(arrays, self._buffers, self._frozen)
        config = StrategyConfig(
            algorithm=self.algorithm,
            algorithm_arguments=dataclasses.asdict(self._algorithm),
            compression=self._compression,
            compression_arguments=self._compression_arguments,
            structure=structure,
            seed=self._seed,
            arrayrecord_key=self.arrayrecord_key,
        )
        uses_mod = self._compression != "none" or self._algorithm.corrects_clients
        model, buffers = structure.split_record(arrays)
        packed, initial_weights = b"", None
        if not isinstance(self._scheme.sync, WholeModel):
            packed = pack_initial_weights(model, structure.layout)
            initial_weights = unpack_initial_weights(packed, structure.layout)
        packed = structure.pack_frozen(arrays) + packed if uses_mod else b""
        bootstrap = SessionBootstrap(
            digest=secrets.token_bytes(8),
            session=Section(msgspec.json.encode(config)),
            load_initial_weights=lambda: packed,
            weight_triggers=("new", "no-session") if packed else (),
        )
        snapshot = Snapshot(
            round=0,
            model=model,
            buffers=buffers,
            optimizer=self._algorithm.init(model),
            get_downlink=dict,
            state_index=ClientStateIndex().close_round(),
        )
        server = ServerProtocol(config.create_context(initial_weights), snapshot)
        self._app = AppDispatcher(config, self.weighted_by_key, self._timeout, uses_mod=uses_mod)
        self.begin_run(server, self._policy, bootstrap, self._app)
        self._arrays = arrays

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._arrays = None if server_round == 1 else self._arrays
        self._check_arrays(arrays)
        self._app.begin_phase(grid, [*super().configure_train(server_round, arrays, config, grid)])
        self.begin_training(server_round, math.nan)  # The app's clients choose their own rate.
        return self._app.build_messages(self.coordinator)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        server, traffic = self.coordinator.server, self._app.traffic
        previous_model = server.model
        self._app.handle_messages(self.coordinator, replies)
        self.complete_training()
        server.close_round()
        if not (contents := self._take_accepted_contents()):
            return None, None
        self._arrays = self._build_arrays(previous_model)
        metrics = self.train_metrics_aggr_fn(contents, self.weighted_by_key)
        metrics.update(server.context.algorithm.diagnostics(server.optimizer))
        if self._aggregation is not None:
            clients = self._aggregation.discounted_clients
            metrics["discounted"] = [int(self._app.names[client]) for client in clients]
        if self._app.uses_mod:
            metrics["total_bytes_up"] = traffic.up.counted_bytes
            metrics["total_bytes_down"] = traffic.down.counted_bytes
        return self._arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._check_arrays(arrays)
        messages = super().configure_evaluate(server_round, arrays, config, grid)
        self._app.begin_phase(grid, list(messages))
        self.begin_evaluation(server_round, exact=False)
        return self._app.build_messages(self.coordinator)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        self._app.handle_messages(self.coordinator, replies)
        self.complete_evaluation()
        contents = self._take_accepted_contents()
        return self.evaluate_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def _take_accepted_contents(self) -> list[RecordDict]:
        contents, self._app.contents = self._app.contents, {}
        return [contents[client] for client in self.coordinator.accepted]

    def _build_arrays(self, previous_model: torch.Tensor) -> ArrayRecord:
        """Return the new model. A float64 weight that didn't move keeps all its digits."""
        assert self._arrays is not None
        structure, model = self._structure, self.coordinator.server.model
        arrays = structure.build_record(model, self.coordinator.server.buffers, self._arrays)
        if float64_names := [
            entry.name for entry in structure.parameters if entry.dtype == "float64"
        ]:
            is_unchanged = structure.split_vector(model == previous_model)
            for name in float64_names:
                old, new = self._arrays[name].numpy(), arrays[name].numpy()
                arrays[name] = Array(np.where(is_unchanged[name].numpy(), old, new))
        return arrays


def _create_aggregator(aggregation: str | Aggregator, arguments: dict[str, Any]) -> Aggregator:
    if isinstance(aggregation, Aggregator):
        return dataclasses.replace(aggregation, **arguments) if arguments else aggregation
    if aggregation not in RULES:
        raise ValueError(
            f"aggregation={aggregation!r} must be a fedcams.Aggregator, or one of mean, "
            f"{', '.join(RULES)}"
        )
    return RULES[aggregation](**arguments)


def _list_data(arrays: ArrayRecord) -> list[tuple[str, bytes]]:
    return [(name, array.data) for name, array in arrays.items()]


def _pop_arguments(arguments: dict[str, Any], target: Callable[..., Any]) -> dict[str, Any]:
    names = arguments.keys() & inspect.signature(target).parameters.keys()
    return {name: arguments.pop(name) for name in names}
