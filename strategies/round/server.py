"""The server's state: it builds requests, decodes updates, and steps the model."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compression.codec import (
    Codec,
    TunedCodec,
    compress_vector,
    decompress_vector,
    derive_seed,
)
from compression.dense import DensePayload, compress_buffers, decompress_buffers
from compression.errors import WireError
from compression.sync import CohortSummary, StateGetter, TunedPublisher
from strategies.algorithm import State, add_prefix, strip_prefix
from strategies.round.aggregation import BufferChanges, ClientUpdate, WeightedMean, expand_lr_ratios
from strategies.round.context import ProtocolContext
from strategies.round.wire import (
    Cause,
    ClientRequest,
    Section,
    Trained,
    TrainedInGroups,
    create_state_id,
)

RETAINED_CHECKPOINT_COUNT = 2
# The round in progress, the checkpoint that is being written, and those on the disk.
_GENERATION_COUNT = 2 + RETAINED_CHECKPOINT_COUNT
_NO_VERSION = -1


class ClientStateIndex:
    """The stored state that each client must continue from.

    A client stores a new state with every reply, under the request's state id, and keeps the old
    ones. The next request names the one to use. So a reply that was lost, late, or not yet
    checkpointed when the server stopped has no effect.

    Only a client that has replied has a row. Row 0 stands for all others.
    """

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._clients = np.zeros(1, np.int64)
        self._state_ids = np.zeros((1, _GENERATION_COUNT), np.int64)
        self._best_ids = np.zeros((1, _GENERATION_COUNT), np.int64)
        """The states of the best round, if they hold a part of its model."""
        self._versions = np.full(1, _NO_VERSION)
        self.population = 0
        """The number of clients that the algorithm's state is a mean over."""

    def is_new(self, client: int) -> bool:
        return client not in self._rows

    def get_version(self, client: int) -> int:
        """Return the version of the model that the client has."""
        return max(0, int(self._versions[self._rows.get(client, 0)]))

    def get_state_id(self, client: int, *, best: bool = False) -> int:
        return int((self._best_ids if best else self._state_ids)[self._rows.get(client, 0), 0])

    def mark_best(self) -> None:
        self._best_ids[:, 0] = self._state_ids[:, 0]

    def get_older_state_ids(self, client: int) -> list[int]:
        """Return the other states that a resume may return to."""
        row = self._rows.get(client, 0)
        ids = {*self._state_ids[row].tolist(), *self._best_ids[row].tolist()}
        return sorted(ids - {0, self.get_state_id(client)})

    def record_state(self, client: int, state_id: int, version: int) -> None:
        row = self._rows.setdefault(client, len(self._rows) + 1)
        if row == len(self._versions):
            self._clients, self._state_ids, self._best_ids, self._versions = (
                np.concatenate([column, np.zeros_like(column)])
                for column in (self._clients, self._state_ids, self._best_ids, self._versions)
            )
        self._clients[row], self._state_ids[row, 0], self._versions[row] = client, state_id, version

    def discard_states(self) -> None:
        """Make every client start again from no stored state."""
        self._state_ids[:, 0] = 0
        np.minimum(self._versions, 0, out=self._versions)

    def close_round(self) -> dict[str, Tensor]:
        """Shift the generations, and return a copy of the index for the round's checkpoint."""
        rows = slice(1, len(self._rows) + 1)
        state = {"clients": self._clients[rows], "versions": self._versions[rows]}
        for name, ids in (("tickets", self._state_ids[rows]), ("best", self._best_ids[rows])):
            if ids.any():
                ids[:, 1:] = ids[:, :-1].copy()
                state[name] = ids
        tensors = {name: torch.from_numpy(column.copy()) for name, column in state.items()}
        return tensors | {"population": torch.tensor(self.population)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Formats 1 and 2 have a row for every client, and no `clients`."""
        versions = state["versions"].numpy()
        no_ids = torch.zeros(len(versions), _GENERATION_COUNT, dtype=torch.int64)
        columns = (
            (self._clients, state.get("clients", torch.arange(len(versions)))),
            (self._state_ids, state.get("tickets", no_ids)),
            (self._best_ids, state.get("best", no_ids)),
            (self._versions, state["versions"]),
        )
        self._clients, self._state_ids, self._best_ids, self._versions = (
            np.concatenate([old[:1], new.numpy()[versions != _NO_VERSION]]) for old, new in columns
        )
        self._rows = {client: row for row, client in enumerate(self._clients[1:].tolist(), 1)}
        self.population = int(state.get("population", len(versions)))


class Diverged(RuntimeError):
    is_permanent = True

    def __init__(self, round: int, symptom: str) -> None:
        super().__init__(
            f"training diverged in round {round}: {symptom}. The likely cause is a rate that is "
            "too high: lower local.lr or strategy.server_lr, or set local.clip_norm"
        )


class Weights(NamedTuple):
    model: Tensor
    buffers: Sequence[Tensor]

    def to(self, device: torch.device) -> "Weights":
        return Weights(self.model.to(device), [buffer.to(device) for buffer in self.buffers])

    def to_tensors(self) -> dict[str, Tensor]:
        return {"model": self.model} | {f"buffers/{i}": b for i, b in enumerate(self.buffers)}

    @classmethod
    def from_tensors(cls, tensors: State) -> "Weights":
        buffers = strip_prefix("buffers", tensors)
        return cls(tensors["model"], [buffers[str(index)] for index in range(len(buffers))])


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The server after a round: all that a resume needs. Its tensors never change."""

    round: int
    model: Tensor
    buffers: Sequence[Tensor]
    optimizer: State
    get_downlink: StateGetter
    state_index: State
    sum_state: State = field(default_factory=dict)
    best: Weights | None = None
    """Of the earlier round with the lowest validation loss."""

    def to_tensors(self) -> dict[str, Tensor]:
        best = self.best.to_tensors() if self.best else {}
        return {
            "round": torch.tensor(self.round),
            **Weights(self.model, self.buffers).to_tensors(),
            # A file can't hold one tensor twice, and both rounds may have an unchanged one.
            **add_prefix("best", {name: tensor.clone() for name, tensor in best.items()}),
            **add_prefix("optimizer", self.optimizer),
            **add_prefix("downlink", self.get_downlink()),
            **add_prefix("ledger", self.state_index),
            **add_prefix("sum", self.sum_state),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Snapshot":
        (model, buffers), best = Weights.from_tensors(tensors), strip_prefix("best", tensors)
        return cls(
            round=int(tensors["round"]),
            model=model,
            buffers=buffers,
            best=Weights.from_tensors(best) if best else None,
            optimizer=strip_prefix("optimizer", tensors),
            get_downlink=strip_prefix("downlink", tensors).copy,
            state_index=strip_prefix("ledger", tensors),
            sum_state=strip_prefix("sum", tensors),
        )


class ServerProtocol:
    def __init__(self, context: ProtocolContext, snapshot: Snapshot | None = None) -> None:
        """Start from `snapshot`, whose tensors are moved to the context's device, if given."""
        self.context = context
        self.state_index = ClientStateIndex()
        self.sum_state: State = snapshot.sum_state if snapshot else {}
        """Under secure aggregation, what the server has learnt from earlier sums."""
        self._has_lost_memory = False
        weights = context.initial_weights
        self._publisher = context.scheme.get_sync().create_publisher(
            weights, context.layout, derive_seed(context.seed, "download", 0, 0)
        )
        if snapshot is None:
            self._set_version(0, weights, context.initial_buffers, context.algorithm.init(weights))
        else:
            self._set_version(snapshot.round, snapshot.model, snapshot.buffers, snapshot.optimizer)
            self._publisher.restore(snapshot.get_downlink(), self.model, snapshot.round)
            self.state_index.restore(snapshot.state_index)

    def _set_version(
        self, version: int, model: Tensor, buffers: Sequence[Tensor], state: State
    ) -> None:
        context, device = self.context, self.context.device
        self.version, self.model = version, model.to(device)
        self.buffers = [buffer.to(device) for buffer in buffers]
        self.optimizer: State = {name: tensor.to(device) for name, tensor in state.items()}
        self._buffer_payload = compress_buffers(self.buffers, context.initial_buffers, device)
        guide = context.algorithm.guide(self.optimizer)
        self._guide = None if guide is None else DensePayload(guide.float())

    def update_population(self, population: int, removed_clients: Iterable[int] = ()) -> None:
        """Keep a mean of the clients' `memory` right when clients join or are removed."""
        algorithm, index, state = self.context.algorithm, self.state_index, self.optimizer
        if algorithm.remembers and any(map(index.get_state_id, removed_clients)):
            state = self._reset_memories()
        elif 0 < index.population < population:
            state = algorithm.resize_population(state, index.population, population)
        index.population = max(index.population, population)
        if state is not self.optimizer:
            self._set_version(self.version, self.model, self.buffers, state)

    def _reset_memories(self) -> State:
        """Restart every term of the mean: the server doesn't know a single client's term."""
        self.state_index.discard_states()
        self._has_lost_memory = False
        return self.context.algorithm.init(self.model)

    def build_request(
        self, client: int, round: int, lr: float | None, repairs: Collection[Cause] = ()
    ) -> ClientRequest:
        """Request work on the newest model. `repairs` are the causes of earlier rejections."""
        index, has_lost_state = self.state_index, "lost-state" in repairs
        if has_lost_state and self.context.algorithm.remembers and index.get_state_id(client):
            self._has_lost_memory = True
        version = 0 if has_lost_state else index.get_version(client)
        update = self._publisher.build_update(client, None if "mismatch" in repairs else version)
        return ClientRequest(
            client=client,
            round=round,
            state_id=create_state_id(round),
            base_state_id=0 if has_lost_state else index.get_state_id(client),
            retained_state_ids=index.get_older_state_ids(client),
            lr=lr,
            model=Section(update),
            buffers=Section(self._buffer_payload),
            guide=None if lr is None else self._compress_guide(client, round),
        )

    def prepare_exact_evaluation(
        self, round: int, best: Weights | None, *, reads_state: bool
    ) -> Callable[[int, Collection[Cause]], ClientRequest]:
        """Return a builder of requests to score the server's own model, or else the `best` one."""
        context = self.context
        model, buffers = best or (self.model, self.buffers)
        payloads = (
            DensePayload(model.float()) if round else b"",
            compress_buffers(buffers, context.initial_buffers, context.device),
        )

        def build_request(client: int, repairs: Collection[Cause]) -> ClientRequest:
            state_id = self.state_index.get_state_id(client, best=best is not None)
            return ClientRequest(
                client=client,
                round=round,
                state_id=create_state_id(round),
                base_state_id=state_id if reads_state and "lost-state" not in repairs else 0,
                retained_state_ids=[],
                lr=None,
                model=Section(payloads[0]),
                buffers=Section(payloads[1]),
                exact=True,
            )

        return build_request

    def _compress_guide(self, client: int, round: int) -> Section | None:
        context, guide, codec = self.context, self._guide, self.context.scheme.guide
        if guide is None:
            return None
        if codec is None:
            return Section(guide)
        seed = derive_seed(context.seed, "guide", round, client)
        return Section(compress_vector(codec, guide.vector, context.layout, seed=seed, round=round))

    def get_subtracted_guide(self) -> Tensor | None:
        """Return the exact guide, if clients subtract their compressed copies from their deltas."""
        if self._guide is None or self.context.scheme.guide is None:
            return None
        return self._guide.vector

    def get_upload_codec(self) -> Codec:
        """Return it as the clients that have the newest model have tuned it."""
        codec = self.context.scheme.upload
        if isinstance(codec, TunedCodec) and isinstance(self._publisher, TunedPublisher):
            return codec.apply_tuning(self._publisher.get_tuning())
        return codec

    def decode_update(self, request: ClientRequest, reply: Trained, weight: float) -> ClientUpdate:
        """Raises `WireError`. The result must still pass `check_finite`."""
        context = self.context
        seed = context.derive_upload_seed(request.round, request.client)
        delta = decompress_vector(
            context.scheme.upload, reply.delta.content, context.layout, context.device, seed=seed
        )
        ratios = None
        if isinstance(reply, TrainedInGroups):
            ratios = expand_lr_ratios(reply.lr_ratios, context.layout, context.device)
        if (guide := self.get_subtracted_guide()) is not None:
            guide = guide if ratios is None else guide * ratios
            delta = delta.add(guide, alpha=context.algorithm.guide_share(reply.lr_sum))
        lr_sum, step_count = reply.lr_sum, None
        if request.lr is not None and not math.isnan(request.lr):  # NaN: the client's own loop.
            if ratios is not None:
                raise WireError(f"it has lr_ratios, but all parameters train at lr={request.lr}")
            step_count = round(lr_sum / request.lr)
            lr_sum = context.include_momentum(request.lr, lr_sum)
        buffers = decompress_buffers(reply.buffers.content, self.buffers)
        return ClientUpdate(
            delta=delta,
            buffer_changes=BufferChanges.compute(buffers, self.buffers, context.device),
            weight=weight,
            lr_sum=lr_sum,
            loss=reply.loss,
            step_count=step_count,
            lr_ratios=ratios,
            client=request.client,
        )

    def create_mean(self) -> WeightedMean:
        return WeightedMean(self.context.algorithm, self.model, self.buffers)

    def acknowledge_states(self, state_ids: Iterable[tuple[int, int]]) -> None:
        """Let clients continue from these (client, state id) pairs, made on the current version."""
        for client, state_id in state_ids:
            self.state_index.record_state(client, state_id, self.version)

    def step_model(self, mean: WeightedMean) -> None:
        """Compute and publish the next version. With no updates it equals the last."""
        version, model, state = self.version + 1, self.model, self.optimizer
        if mean.update_count:
            cohort = mean.compute_cohort(self.state_index.population)
            if isinstance(self._publisher, TunedPublisher):
                self._publisher.observe_cohort(self._summarize_cohort(cohort.mean, mean))
            model, state = self.context.algorithm.step(model, state, cohort, version)
        if not torch.stack(model.aminmax()).isfinite().all():
            raise Diverged(version, "the server's step is not finite")
        if self._has_lost_memory:
            state = self._reset_memories()
        self._set_version(version, model, mean.compute_buffers(), state)
        self._publisher.publish(self.model, version)

    def _summarize_cohort(self, delta: Tensor, mean: WeightedMean) -> CohortSummary:
        """The summary has the part of the mean `delta` that the clients' gradients caused."""
        if (guide := self.get_subtracted_guide()) is not None:
            fraction = self.context.algorithm.guide_share(mean.compute_lr_sum())
            delta = delta.sub(guide, alpha=fraction)
        participation = mean.update_count / max(self.state_index.population, mean.update_count)
        return CohortSummary(delta, mean.compute_effective_size(), participation, mean.sketch)

    def close_round(self) -> Snapshot:
        return Snapshot(
            round=self.version,
            model=self.model,
            buffers=self.buffers,
            optimizer=self.optimizer,
            get_downlink=self._publisher.snapshot_state(),
            state_index=self.state_index.close_round(),
            sum_state=self.sum_state,
        )
