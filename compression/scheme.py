"""A choice of `compression=`: what happens to each vector that travels."""

from dataclasses import dataclass, field

from compression.codec import Codec
from compression.codec_sync import CodecSync
from compression.dense import Dense, WholeModel
from compression.sign import ScaledSign
from compression.sync import Sync
from compression.topk import TopK


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How a run compresses its uploads and downloads.

    Args:
        upload: The `Codec` for each client's delta. The default is float32.
        error_feedback: Whether a client adds each upload's error to its next delta.
        sync: The `Codec` for the download, which codes the model's difference from one that the
            client has. The default sends the whole model in float32.

    Example:
        scheme = fedcams.Scheme(upload=Half(), error_feedback=True, sync=Half())
        fedcams.run_simulation(compression=scheme)
    """

    upload: Codec = field(default_factory=Dense)
    error_feedback: bool = False
    sync: Sync | Codec = field(default_factory=WholeModel)
    guide: Codec | None = None
    """A lossy codec for a strategy's extra vector, with a separate seed for each client.

    With one, a client uploads its delta minus the part that its copy of the guide explains, and
    the server adds that part back from the exact guide.
    """

    def get_sync(self) -> Sync:
        return self.sync if isinstance(self.sync, Sync) else CodecSync(self.sync)

    def for_masked_uploads(self) -> "Scheme | None":
        """Return the scheme for secure aggregation, or None if uploads can't be summed masked."""
        return self if isinstance(self.upload, Dense) else None

    def for_clients_that_remember(self) -> "Scheme":
        """Return the scheme for SCAFFOLD and FedDyn, whose memory feeds an upload's error back."""
        return self


def none() -> Scheme:
    return Scheme()


def sign(*, error_feedback: bool = True) -> Scheme:
    return Scheme(upload=ScaledSign(), error_feedback=error_feedback)


def topk(*, ratio: float = 1 / 64, error_feedback: bool = True) -> Scheme:
    return Scheme(upload=TopK(ratio), error_feedback=error_feedback)
