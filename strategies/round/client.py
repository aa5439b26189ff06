"""A client's side of a round: it decodes a request, and turns its training into a reply."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from msgspec import structs
from torch import Tensor

from compression.codec import compress_delta, decompress_vector, derive_seed
from compression.dense import (
    BufferPayload,
    Dense,
    DensePayload,
    WholeModel,
    decompress_buffers,
    find_changed_buffers,
)
from compression.errors import ChecksumMismatchError, WireError
from compression.payload import Bytes, Payload
from strategies.algorithm import Correction, add_prefix, strip_prefix
from strategies.round.aggregation import expand_lr_ratios, has_finite_squared_norm
from strategies.round.context import ProtocolContext
from strategies.round.wire import (
    Cause,
    ClientRequest,
    Evaluated,
    Refused,
    Section,
    Trained,
    TrainedInGroups,
    get_first_state_id,
)


class RequestRejectedError(Exception):
    """A request that the client can't run. The server receives the `cause`."""

    def __init__(self, cause: Cause, detail: str = "") -> None:
        super().__init__(cause)
        self.cause, self.detail = cause, detail


class StateStore(Protocol):
    """Where clients keep tensors between rounds."""

    def load_state(self, client: int, state_id: int) -> Mapping[str, Tensor] | None:
        """Return the tensors, on any device, or None if that state is lost."""

    def save_state(
        self,
        client: int,
        state_id: int,
        state: Mapping[str, Tensor],
        retained_ids: Collection[int],
        prune_below: int,
    ) -> None:
        """Store `state`. Delete this client's ids below `prune_below`, except `retained_ids`."""


@dataclass(frozen=True, kw_only=True)
class DecodedRequest:
    request: ClientRequest
    model: Tensor
    buffers: Sequence[Tensor]
    guide: Tensor | None
    state: Mapping[str, Tensor]
    """`residual`, `memory`, `held/...` and the worker's `site/...`, each only if it is needed."""


@dataclass(frozen=True, kw_only=True)
class PendingReply:
    """A compressed update whose loss and validity are still on the device."""

    request: ClientRequest
    example_count: int
    lr_sum: float
    lr_ratios: Sequence[float]
    delta: Payload | Bytes
    buffers: Sequence[Tensor]
    state: Mapping[str, Tensor]
    status: Tensor
    """float64: whether the update is finite, the loss, and whether each buffer changed."""


class ClientProtocol:
    def __init__(self, context: ProtocolContext, store: StateStore) -> None:
        self.context, self._store = context, store
        self._receiver, self._exact_receiver = (
            sync.create_receiver(context.initial_weights, context.layout)
            for sync in (context.scheme.get_sync(), WholeModel())
        )

    def decode_request(self, request: ClientRequest) -> DecodedRequest:
        context, base_id = self.context, request.base_state_id
        state = self._store.load_state(request.client, base_id) if base_id else {}
        if state is None:
            raise RequestRejectedError("lost-state")
        receiver = self._exact_receiver if request.exact else self._receiver
        update = request.model.content if request.round else DensePayload(context.initial_weights)
        try:
            model, sync_state = receiver.apply_update(update, strip_prefix("held", state))
        except (ChecksumMismatchError, WireError) as error:
            raise RequestRejectedError("mismatch") from error
        guide = None
        if request.guide is not None:
            guide = decompress_vector(
                context.scheme.guide or Dense(),
                request.guide.content,
                context.layout,
                context.device,
                seed=derive_seed(context.seed, "guide", request.round, request.client),
            )
        vectors = {k: state[k].to(context.device) for k in ("residual", "memory") if k in state}
        return DecodedRequest(
            request=request,
            model=model,
            buffers=decompress_buffers(request.buffers.content, context.initial_buffers),
            guide=guide,
            state=vectors
            | add_prefix("held", sync_state)
            | add_prefix("site", strip_prefix("site", state)),
        )

    def compute_correction(self, decoded: DecodedRequest) -> Correction:
        memory = decoded.state.get("memory")
        return self.context.algorithm.correction(decoded.model, decoded.guide, memory)

    def compress_update(
        self,
        decoded: DecodedRequest,
        *,
        delta: Tensor,
        buffers: Sequence[Tensor],
        example_count: int,
        lr_sum: float,
        loss: Tensor,
        lr_ratios: Sequence[float] = (),
    ) -> PendingReply:
        """Overwrites `delta`. Only a codec that needs the host makes this wait for the device."""
        context, request, state = self.context, decoded.request, dict(decoded.state)
        algorithm, scheme, layout = context.algorithm, context.scheme, context.layout
        is_finite = has_finite_squared_norm(delta) & (loss.abs() < torch.inf)
        if not (delta.is_cpu and is_finite):
            delta = delta.masked_fill(~is_finite, 0)  # Codecs take only finite vectors.
        explained, ratios = None, expand_lr_ratios(lr_ratios, layout, context.device)
        if decoded.guide is not None and scheme.guide is not None:
            explained = algorithm.guide_share(lr_sum) * decoded.guide
            delta -= explained if ratios is None else explained.mul_(ratios)
        seed = context.derive_upload_seed(request.round, request.client)
        payload, residual = compress_delta(
            scheme.upload,
            delta,
            state.pop("residual", None),
            strip_prefix("held", state),
            layout,
            error_feedback=scheme.error_feedback,
            seed=seed,
            round=request.round,
        )
        if residual is not None:
            state["residual"] = residual
        if algorithm.remembers:
            sent = decompress_vector(scheme.upload, payload, layout, context.device, seed=seed)
            d = sent if explained is None else sent + explained
            d = d if ratios is None else d / ratios
            state["memory"] = algorithm.remember(state.get("memory"), d, decoded.guide, lr_sum)
        is_changed = find_changed_buffers(buffers, decoded.buffers, context.device)
        return PendingReply(
            request=request.without_payloads(),
            example_count=example_count,
            lr_sum=lr_sum,
            lr_ratios=lr_ratios,
            delta=payload,
            buffers=buffers,
            state=state,
            status=torch.cat([is_finite.view(1), loss.double().view(1), is_changed]),
        )

    def build_replies(self, pending_replies: Sequence[PendingReply]) -> list[Trained | Refused]:
        """Store the new states and complete the replies, with a single read from the device."""
        if not pending_replies:
            return []
        statuses = torch.stack([pending.status for pending in pending_replies]).tolist()
        return list(map(self._build_reply, pending_replies, statuses))

    def _build_reply(self, pending: PendingReply, status: list[float]) -> Trained | Refused:
        is_finite, loss, *is_changed = status
        if not is_finite:
            return Refused(pending.request.state_id, "not-finite")
        reply = Trained(
            state_id=pending.request.state_id,
            stored=self._save_state(pending.request, pending.state),
            examples=pending.example_count,
            lr_sum=pending.lr_sum,
            loss=loss,
            delta=Section(pending.delta),
            buffers=Section(BufferPayload.from_flags(pending.buffers, is_changed)),
        )
        if pending.lr_ratios:
            return TrainedInGroups(**structs.asdict(reply), lr_ratios=list(pending.lr_ratios))
        return reply

    def build_evaluation_reply(
        self, decoded: DecodedRequest, example_count: int, metrics: dict[str, float]
    ) -> Evaluated:
        stored = not decoded.request.exact and self._save_state(decoded.request, decoded.state)
        return Evaluated(decoded.request.state_id, stored, example_count, metrics)

    def _save_state(self, request: ClientRequest, state: Mapping[str, Tensor]) -> bool:
        if state:
            retained_ids = (request.base_state_id, *request.retained_state_ids)
            # Later rounds' states stay: a delayed worker must not delete its successor's.
            prune_below = get_first_state_id(request.round)
            self._store.save_state(
                request.client, request.state_id, state, retained_ids, prune_below
            )
        return bool(state)
