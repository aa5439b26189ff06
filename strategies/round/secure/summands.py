"""What a round sums: how an update becomes a contribution, and a sum the algorithm's `Cohort`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from compression.codec import (
    Codec,
    DecodedSum,
    LinearCodec,
    LinearPayload,
    Segment,
    decompress_vector,
)
from compression.dense import decompress_buffers
from compression.payload import Payload
from strategies.algorithm import Algorithm, Cohort, State
from strategies.round.aggregation import BufferChanges, WeightedMean, view_as_real
from strategies.round.context import ProtocolContext
from strategies.round.secure.fixed_point import MAX_MAGNITUDE, Contribution, Term
from strategies.round.wire import Trained

# Clients' memories don't include the rounding of the side sum, so its errors would accumulate.
_REMEMBERED_ROUNDING_VARIANCE = 1e-5
_CLIENT_FIELDS = ("weights", "squared_norms", "step_counts", "lr_sums")


class _Scalars(NamedTuple):
    """Sums reveal sizes if there are few sites, so all but two are 0 unless they are needed."""

    weight: float
    weighted_loss: float
    weighted_lr_sum: float = 0.0
    weighted_step_count: float = 0.0
    weighted_squared_norm: float = 0.0
    weighted_guide_share: float = 0.0
    side_guide_share: float = 0.0


def has_side_sum(algorithm: Algorithm) -> bool:
    return type(algorithm).side_weight is not Algorithm.side_weight


class Summands:
    """The segments of one round: the delta's, those of any side sum, and one for each buffer."""

    def __init__(self, context: ProtocolContext, codec: Codec, round: int, state: State) -> None:
        """`codec` is the upload's, with the round's tuning. `state` is for its `decode_sum`."""
        self._state = state
        self.context, self._codec, algorithm = context, codec, context.algorithm
        self.round, self._seed = round, context.derive_upload_seed(round, 0)
        self._delta_segments = [Segment(context.layout.size, 0.0)]
        if isinstance(codec, LinearCodec):
            self._delta_segments = codec.list_segments(context.layout, state)
        limit = _REMEMBERED_ROUNDING_VARIANCE if algorithm.remembers else math.inf
        side_segments = [
            Segment(size, min(variance, limit))
            for size, variance in (self._delta_segments if has_side_sum(algorithm) else ())
        ]
        self.buffer_count = len(context.initial_buffers)
        self.segments = [*self._delta_segments, *side_segments]
        self.segments += [Segment(view_as_real(b).numel(), 0.0) for b in context.initial_buffers]
        self._has_details = algorithm.corrects_clients or algorithm.uses_weighted_means
        self.scalar_count = len(_Scalars._fields) if self._has_details else 2

    @classmethod
    def from_reply(cls, context: ProtocolContext, round: int, reply: Trained) -> Self:
        """For a site, whose `reply` has not been serialized."""
        payload = reply.delta.content
        codec = payload.codec if isinstance(payload, LinearPayload) else context.scheme.upload
        return cls(context, codec, round, {})

    def build_contribution(
        self, reply: Trained, weight: float, lr: float, old_buffers: Sequence[Tensor]
    ) -> Contribution | None:
        """Return None if a value is too large for the sum, as when training diverges."""
        context, codec, algorithm = self.context, self._codec, self.context.algorithm
        content = reply.delta.content
        if isinstance(codec, LinearCodec):
            if not isinstance(content, Payload):
                content = codec.deserialize(content, context.layout, context.device)
            assert isinstance(content, LinearPayload)
            vector = content.coefficients
        else:
            vector = decompress_vector(codec, content, context.layout, context.device)
        coefficients = vector.cpu().numpy()
        lr_sum = context.include_momentum(lr, reply.lr_sum)
        side_weight = algorithm.side_weight(weight, lr_sum)
        terms = []
        for factor in [weight, side_weight] if has_side_sum(algorithm) else [weight]:
            offset = 0
            for size, variance in self._delta_segments:
                magnitude = abs(factor) * _find_max_magnitude(coefficients[offset : offset + size])
                terms.append(Term(offset, size, factor, magnitude, False, variance > 0))
                offset += size
        buffers = decompress_buffers(reply.buffers.content, old_buffers)
        changes = BufferChanges.compute(buffers, old_buffers, context.device)
        values = changes.values.cpu().numpy()
        offsets = dict(zip(changes.indices, np.cumsum([0, *changes.sizes]).tolist(), strict=False))
        for index, (size, _) in enumerate(self.segments[len(terms) :]):
            offset = offsets.get(index, len(values))  # An unchanged buffer has no values.
            magnitude = weight * _find_max_magnitude(values[offset : offset + size])
            terms.append(Term(offset, size, weight, magnitude, True, False))
        scalars = _Scalars(weight, weight * reply.loss)
        if self._has_details:
            share = 0.0 if context.scheme.guide is None else algorithm.guide_share(reply.lr_sum)
            scalars = scalars._replace(
                weighted_lr_sum=weight * lr_sum,
                weighted_guide_share=weight * share,
                side_guide_share=side_weight * share,
            )
        if algorithm.uses_weighted_means:
            scalars = scalars._replace(
                weighted_step_count=weight * round(reply.lr_sum / lr),
                weighted_squared_norm=weight * float(vector @ vector),
            )
        magnitudes = [*map(abs, scalars), *(term.max_magnitude for term in terms)]
        if not all(magnitude < MAX_MAGNITUDE for magnitude in magnitudes):
            return None
        return Contribution(scalars[: self.scalar_count], terms, coefficients, values)

    def decode_vector(self, segments: Sequence[np.ndarray], steps: np.ndarray) -> DecodedSum:
        """Decode the first of `segments`, times their `steps`, on the CPU."""
        context, codec = self.context, self._codec
        sizes = [segment.size for segment in self._delta_segments]
        vector = torch.zeros(sum(sizes))
        for part, integers, step in zip(vector.split(sizes), segments, steps, strict=False):
            if len(integers):
                np.multiply(integers, step, out=part.numpy(), dtype=np.float32, casting="unsafe")
        if isinstance(codec, LinearCodec):
            return codec.decode_sum(
                LinearPayload(codec, self._seed, vector), context.layout, self._state
            )
        return DecodedSum(vector, {}, None)

    @property
    def delta_segment_count(self) -> int:
        return len(self._delta_segments)


def _find_max_magnitude(values: np.ndarray) -> float:
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


class SingleClientError(RuntimeError):
    """An algorithm has read a value that secure aggregation hides."""

    is_permanent = True


class SummedCohort(Cohort):
    """Its fields with an entry for each client can't be read."""

    def __getattribute__(self, name: str) -> Any:
        if name in _CLIENT_FIELDS:
            raise SingleClientError(
                f"the strategy reads cohort.{name}, which has single clients' values. If it uses "
                "only their weighted mean, set its class variable uses_weighted_means"
            )
        return super().__getattribute__(name)


class OpenedMean(WeightedMean):
    """The mean of a cohort whose single updates the server has never seen."""

    def __init__(
        self,
        summands: Summands,
        scalars: Sequence[float],
        segments: Sequence[np.ndarray],
        steps: np.ndarray,
        *,
        client_count: int,
        buffers: Sequence[Tensor],
        guide: Tensor | None,
    ) -> None:
        """`guide` is the exact one if clients have subtracted their compressed copies."""
        context, count = summands.context, summands.delta_segment_count
        super().__init__(context.algorithm, context.initial_weights[:0], buffers)
        self._scalars = totals = _Scalars(*scalars)
        self.update_count, self._total_weight = client_count, totals.weight
        self._loss_sum = totals.weighted_loss
        delta_sum, self.decoder_state, sketch = summands.decode_vector(segments, steps)
        self._delta_sum = delta_sum.to(context.device)
        self.sketch = sketch._replace(norms=sketch.norms / totals.weight) if sketch else None
        if has_side_sum(context.algorithm):
            side_sum = summands.decode_vector(segments[count:], steps[count:]).vector
            self._side_sum = side_sum.to(context.device)
        if guide is not None:
            self._delta_sum.add_(guide, alpha=totals.weighted_guide_share)
            self._side_sum = self._side_sum.add(guide, alpha=totals.side_guide_share)
        first = len(segments) - summands.buffer_count
        for index, (integers, step) in enumerate(zip(segments[first:], steps[first:], strict=True)):
            if integers.any():
                total = torch.from_numpy(integers * float(step))
                self._buffer_sums[index] = total.to(context.device)

    def compute_cohort(self, population: int) -> Cohort:
        totals, size = self._scalars, self.update_count

        def repeat_value(value: float) -> Tensor:
            return self._delta_sum.new_full((size,), value)

        return (Cohort if self._algorithm.uses_weighted_means else SummedCohort)(
            mean=self._delta_sum / totals.weight,
            side_sum=self._side_sum,
            total_weight=totals.weight,
            size=size,
            population=population,
            weights=repeat_value(totals.weight / size),
            squared_norms=repeat_value(totals.weighted_squared_norm / totals.weight),
            step_counts=repeat_value(totals.weighted_step_count / totals.weight),
            lr_sums=repeat_value(self.compute_lr_sum()),
        )

    def compute_effective_size(self) -> float:
        return self.update_count

    def compute_lr_sum(self) -> float:
        return self._scalars.weighted_lr_sum / self._total_weight
