"""Model synchronisation: how the server's model reaches a client.

Version `v` is the model after round `v`. Version 0 is the initial model, which both sides have.
All tensors are on the device of `initial_weights`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from compression.codec import Layout, SketchStatistics
from compression.payload import Bytes, Payload

StateGetter = Callable[[], Mapping[str, Tensor]]


class CohortSummary(NamedTuple):
    """What a publisher may tune itself from. It holds no single client's update."""

    mean_delta: Tensor
    effective_size: float
    participation: float
    """The cohort's fraction of the population."""
    sketch: SketchStatistics | None = None


class Publisher(Protocol):
    """The server's side. It starts at version 0."""

    def publish(self, model: Tensor, version: int) -> None:
        """Take the next version. Neither party modifies `model` afterwards."""

    def build_update(self, client: int, client_version: int | None) -> Payload | Bytes:
        """Return the update from `client_version` to the newest; None assumes only version 0.

        An object that is returned for several clients is sent once to a node that hosts them all.
        """

    def snapshot_state(self) -> StateGetter:
        """Return a function that gives the present state. Another thread calls it later."""

    def restore(self, state: Mapping[str, Tensor], model: Tensor, version: int) -> None:
        """Continue from the CPU tensors of a snapshot taken after `publish(model, version)`."""


@runtime_checkable
class TunedPublisher(Protocol):
    """A `Publisher` that tunes itself."""

    def observe_cohort(self, cohort: CohortSummary) -> None:
        """Take the result of training on the newest version."""

    def get_tuning(self) -> Mapping[str, Tensor]:
        """Return what `TunedCodec.apply_tuning` reads at a client with the newest version."""


class Receiver(Protocol):
    """A client's side. One object serves any number of clients."""

    def apply_update(
        self, update: Payload | Bytes, state: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the published model, and the `state` for this client's next call.

        `state` starts empty. Raises `ChecksumMismatchError` if the result is not the published one.
        """


@runtime_checkable
class Sync(Protocol):
    def create_publisher(self, initial_weights: Tensor, layout: Layout, seed: int) -> Publisher: ...

    def create_receiver(self, initial_weights: Tensor, layout: Layout) -> Receiver: ...
