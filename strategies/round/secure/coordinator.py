"""The server's side of a secure sum: the double masking of Bonawitz et al. (arXiv 1611.04482).

Sites keep state and cohorts are small, so asking again takes the place of its secret sharing:

1. Clients train, keep their updates, and report that they are ready.
2. The server names the cohort, and each member sends its update under its own and pairwise masks.
3. If all have arrived, each member reveals its own mask. Otherwise 2 is repeated without the rest.
"""

from collections.abc import Collection
from dataclasses import replace

from compression.errors import WireError
from strategies.algorithm import add_prefix, strip_prefix
from strategies.round.aggregation import ClientUpdate
from strategies.round.coordinator import (
    RoundCoordinator,
    RoundPolicy,
    SessionBootstrap,
)
from strategies.round.secure.fixed_point import OpenedSum, Quantization, decode_sum
from strategies.round.secure.phase import SumDispatcher, SumPhase
from strategies.round.secure.ranges import RangePredictor
from strategies.round.secure.summands import OpenedMean, Summands
from strategies.round.server import ServerProtocol
from strategies.round.wire import (
    Evaluated,
    Masked,
    MaskRequest,
    Ready,
    Reply,
    Revealed,
    SeedRequest,
)

_DECODER_PREFIX = "decoder"


class _MissingClientsError(Exception):
    def __init__(self, failures: dict[int, str], *, is_opened: bool) -> None:
        """`is_opened` says that members may have revealed their masks to this cohort."""
        self.failures, self.is_opened = failures, is_opened


class SecureCoordinator(RoundCoordinator):
    def __init__(
        self,
        server: ServerProtocol,
        policy: RoundPolicy,
        bootstrap: SessionBootstrap,
        dispatcher: SumDispatcher,
        min_cohort_size: int,
    ) -> None:
        policy = replace(policy, min_update_count=min_cohort_size)
        super().__init__(server, policy, bootstrap, dispatcher.names, dispatcher.traffic)
        self._dispatcher = dispatcher
        self._ready: dict[int, Ready] = {}

    def begin_training(
        self, round: int, cohort: Collection[int], lr: float, size: int, removed: Collection[int]
    ) -> None:
        super().begin_training(round, cohort, lr, size, removed)
        self._ready = {}
        server = self.server
        state = strip_prefix(_DECODER_PREFIX, server.sum_state)
        self.summands = Summands(server.context, server.get_upload_codec(), round, state)

    def _validate_reply(self, client: int, reply: Reply) -> ClientUpdate | Evaluated | Ready:
        if self.lr is None:
            return super()._validate_reply(client, reply)
        if not isinstance(reply, Ready):
            raise WireError("its update is not masked")
        return reply

    def _process_reply(self, client: int, reply: Reply) -> None:
        if self.lr is None:
            super()._process_reply(client, reply)
        elif isinstance(ready := self._validate_reply(client, reply), Ready):
            self._ready[client] = ready
            self.accepted[client] = ready.state_id if ready.stored else 0

    def complete_attempt(self) -> str | None:
        while (problem := super().complete_attempt()) is None:
            cohort = self._get_opened_cohort() or sorted(self.accepted)
            if missing := [self.names[c] for c in cohort if c not in self.accepted]:
                reason = f"the round's sum can't be opened without {', '.join(missing)}"
                self._drop_clients(dict.fromkeys(self.accepted, reason))
                return None
            late_clients = self.accepted.keys() - set(cohort)
            self._drop_clients(dict.fromkeys(late_clients, "the round was opened without it"))
            try:
                return self._sum_updates(cohort)
            except _MissingClientsError as error:
                self._drop_clients(error.failures)
                if error.is_opened:
                    self._dispatcher.wait_for_clients(error.failures)
                    return f"round {self.round} is still masked ({self._describe_dropped()})"
        return problem

    def _get_opened_cohort(self) -> list[int]:
        """Return the cohort to which an earlier attempt has bound one of the clients, if any."""
        cohorts = (self._ready[client].opened_cohort for client in self.accepted)
        return next((c for c in cohorts if c and max(c) < len(self.names)), [])

    def _drop_clients(self, reasons: dict[int, str]) -> None:
        self.dropped |= reasons
        self.accepted = {c: state_id for c, state_id in self.accepted.items() if c not in reasons}

    def _sum_updates(self, cohort: list[int]) -> str | None:
        server, summands = self.server, self.summands
        predictor = RangePredictor(
            server.sum_state, summands.segments, summands.buffer_count, len(cohort)
        )
        quantization = predictor.predict_quantization()
        opened = self._open_sum(cohort, quantization, is_opened=False)
        if opened and not predictor.is_usable(opened, quantization, is_fitted=False):
            quantization = predictor.fit_quantization(opened.bounds)
            del opened
            opened = self._open_sum(cohort, quantization, is_opened=True)
            if opened and not predictor.is_usable(opened, quantization, is_fitted=True):
                return f"the sum of round {self.round} fails its checksum: a site sent bad values"
        if opened is None:
            return f"the masks of round {self.round} don't cancel: a site sent bad values"
        max_weight = len(cohort) * self._policy.max_examples
        if not len(cohort) <= (weight := opened.scalars[0]) <= max_weight:
            return f"round {self.round} claims {weight:,.0f} examples (faults.max_examples)"
        self._mean = mean = OpenedMean(
            summands,
            opened.scalars,
            opened.segments,
            quantization.steps,
            client_count=len(cohort),
            buffers=server.buffers,
            guide=server.get_subtracted_guide(),
        )
        ranges = predictor.compute_next_state(opened, quantization)
        server.sum_state = ranges | add_prefix(_DECODER_PREFIX, mean.decoder_state)
        return None

    def _open_sum(
        self, cohort: list[int], quantization: Quantization, *, is_opened: bool
    ) -> OpenedSum | None:
        """Raises `_MissingClientsError`. Returns None if the masks don't cancel."""
        ready, dispatcher = self._ready, self._dispatcher
        sizes = [segment.size for segment in self.summands.segments]
        total = quantization.create_vector(self.summands.scalar_count, sizes)
        nonces, settings = b"".join(ready[c].nonce for c in cohort), quantization.serialize()
        credentials = list(map(dispatcher.get_credential, cohort))
        key_ids = [credential.key_id for credential in credentials]
        seeds: list[bytes] = []

        def build_mask_request(client: int, lacks_keys: bool) -> MaskRequest:
            sent = credentials if lacks_keys else []
            return MaskRequest(ready[client].state_id, cohort, nonces, key_ids, sent, settings)

        uploads = SumPhase(
            "uploading" if any(quantization.bit_counts) else "calibrating masks",
            cohort,
            Masked,
            build_request=build_mask_request,
            accept_response=lambda masked: total.add_serialized(masked.values.data),
            quorum=self._count_required(),
            traffic=self._traffic,
        )
        dispatcher.exchange_sum_messages(uploads)
        if uploads.failures:
            raise _MissingClientsError(uploads.failures, is_opened=is_opened)
        reveals = SumPhase(
            "unmasking",
            cohort,
            Revealed,
            build_request=lambda client, _: SeedRequest(ready[client].state_id),
            accept_response=lambda revealed: seeds.append(revealed.seed),
            quorum=self._count_required(),
            traffic=self._traffic,
        )
        dispatcher.exchange_sum_messages(reveals)
        if reveals.failures:
            raise _MissingClientsError(reveals.failures, is_opened=True)
        total.add_masks((-1, seed) for seed in seeds)
        is_dithered = [segment.rounding_variance > 0 for segment in self.summands.segments]
        return decode_sum(total, len(cohort), is_dithered)
