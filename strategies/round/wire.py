"""The messages between the server and a node, and the frame around each.

    format version (1 byte) | head's length (4 bytes, little-endian) | head | sections

The head is MessagePack: the sections' lengths, then a typed message in which each `Section` is its
index. Large payloads stay outside the parser, and one that is referenced twice is sent once.
"""

import secrets
import struct
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct, structs

from compression.errors import WireError
from compression.payload import Bytes, Payload, serialize_payload

FORMAT = 2
MAX_HEAD_BYTES = 1 << 20
_PREFIX = struct.Struct("<BI")
_HEAD = msgspec.msgpack.Decoder(tuple[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Raw])

T = TypeVar("T")


class Section:
    """Content that follows the head."""

    __slots__ = ("content",)

    def __init__(self, content: Payload | Bytes) -> None:
        self.content = content

    @property
    def data(self) -> Bytes:
        return serialize_payload(self.content)


def _count_bytes(data: Payload | Bytes) -> int:
    return data.byte_count if isinstance(data, Payload) else len(data)


class Frame:
    """A message as it is sent. `len(frame)` is exact, and only `bytes(frame)` serializes it."""

    def __init__(self, message: object) -> None:
        self.message = message
        self._sections: list[Payload | Bytes] = []
        indices: dict[int, int] = {}

        def assign_index(section: Section) -> int:
            if id(section.content) not in indices:
                indices[id(section.content)] = len(self._sections)
                self._sections.append(section.content)
            return indices[id(section.content)]

        self._body = msgspec.Raw(msgspec.msgpack.encode(message, enc_hook=assign_index))

    @property
    def has_closed_form_size(self) -> bool:
        return all(s.has_closed_form_size for s in self._sections if isinstance(s, Payload))

    @cached_property
    def _header(self) -> bytes:
        head = msgspec.msgpack.encode((list(map(_count_bytes, self._sections)), self._body))
        return _PREFIX.pack(FORMAT, len(head)) + head

    def serialize_parts(self) -> list[Bytes]:
        return [self._header, *map(serialize_payload, self._sections)]

    def __len__(self) -> int:
        return len(self._header) + sum(map(_count_bytes, self._sections))

    def __bytes__(self) -> bytes:
        return b"".join(self.serialize_parts())


def unpack(data: Bytes | Frame, kind: type[T] | Any) -> T:
    """Read a message of type `kind`. Its sections are views of `data`, not copies."""
    if isinstance(data, Frame):
        return cast(T, data.message)
    if len(data) < _PREFIX.size:
        raise WireError(f"a message of {len(data)} bytes is too short")
    version, head_bytes = _PREFIX.unpack_from(data)
    if version != FORMAT:
        raise WireError(
            f"the message has wire format {version}, and this release speaks {FORMAT}: "
            "install the same fedcams on the server and the sites"
        )
    if head_bytes > MAX_HEAD_BYTES:
        raise WireError(f"the message's head has {head_bytes:,} bytes, over {MAX_HEAD_BYTES:,}")
    view, start = memoryview(data), _PREFIX.size + head_bytes
    try:
        lengths, body = _HEAD.decode(view[_PREFIX.size : start])
        bounds = list(accumulate(lengths, initial=start))
        if bounds[-1] != len(data):
            raise WireError(f"the message has {len(data):,} bytes and declares {bounds[-1]:,}")
        sections = [Section(view[begin:end]) for begin, end in pairwise(bounds)]

        def get_section(_: type, index: object) -> Section:
            if not isinstance(index, int) or not 0 <= index < len(sections):
                raise ValueError("no such section")
            return sections[index]

        message: T = msgspec.msgpack.decode(body, type=kind, dec_hook=get_section)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise WireError(f"the message is malformed: {error}") from error
    return message


Count = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(max_length=4000)]
Name = Annotated[str, Meta(max_length=100)]


class _Message(Struct, array_like=True):
    pass


def get_first_state_id(round: int) -> int:
    return round << 32


def create_state_id(round: int) -> int:
    """The random low half distinguishes two attempts at one round."""
    return get_first_state_id(round) | secrets.randbits(32)


class ClientRequest(_Message):
    """One client's work in one round."""

    client: Count
    round: Count
    state_id: Count
    """Identifies this request, its reply, and the state that the client stores after it."""
    base_state_id: Count
    """The state to start from: the last reply that the server used, or 0."""
    retained_state_ids: list[Count]
    """Older states that a checkpoint still refers to."""
    lr: float | None
    """None asks for an evaluation."""
    model: Section
    buffers: Section
    guide: Section | None = None
    initial_weights: Section | None = None
    """For a client that can't build them from the seed."""
    exact: bool = False
    """For the last evaluation: `model` is the server's own float32 vector, not a published one.

    In round 0 it is empty, and stands for the initial weights.
    """

    def without_payloads(self) -> "ClientRequest":
        """Return a copy to keep until the reply, without the large sections."""
        empty = Section(b"")
        return structs.replace(self, model=empty, buffers=empty, guide=None, initial_weights=None)


class Work(_Message, tag=0):
    digest: bytes
    """Of the session, which a node needs only once."""
    session: Section | None
    requests: list[ClientRequest]


class Hello(_Message, tag=1):
    """Asks a node who it is, and what its data looks like."""

    settings: Section
    rounds: Count | None = None
    unmasked_reason: Text = ""
    """Why the run has no secure aggregation, if that is known already."""


class Notice(_Message, tag=2):
    """Text for the site's operator. If empty, it only shows that the node is idle."""

    text: Text = ""
    final: bool = False


class Delivery(Work, tag=3):
    """Asks a site to store the run's model. `requests` has one exact request, perhaps without it.

    The response has no reply if the site has stored the model.
    """

    checksum: Name


NONCE_BYTES = 8
MASK_KEY_BYTES = 16
"""AES-128 is as strong as the X25519 that its keys come from."""


class Credential(Struct, array_like=True, frozen=True):
    """A site's X25519 key, with the proof that it belongs to the federation."""

    certificate: Annotated[bytes, Meta(max_length=200)]
    public_key: Annotated[bytes, Meta(min_length=32, max_length=32)]
    signature: Annotated[bytes, Meta(max_length=200)]

    @property
    def key_id(self) -> bytes:
        return self.public_key[:6]


class MaskRequest(_Message, tag=4):
    """Asks a client that is `Ready` for its masked update."""

    state_id: Count
    cohort: list[Count]
    nonces: bytes
    """Each member's, in the order of `cohort`."""
    key_ids: list[bytes]
    """Likewise."""
    credentials: list[Credential]
    """Empty, unless the client has reported that it lacks a key."""
    quantization: bytes


class SeedRequest(_Message, tag=5):
    """Asks a client to reveal its own mask, because all masked updates have arrived."""

    state_id: Count


Request = Work | Hello | Notice | Delivery | MaskRequest | SeedRequest


class Trained(_Message, tag=0):
    state_id: Count
    stored: bool
    examples: Count
    lr_sum: float
    """The sum of the local steps' rates, `lr * K`."""
    loss: float
    delta: Section
    buffers: Section


class TrainedInGroups(Trained, tag=3):
    """From the mod, if the optimiser's parameter groups had different rates."""

    lr_ratios: list[Annotated[float, Meta(gt=0, le=1)]]
    """Each parameter's fraction of `lr_sum`."""


class Ready(_Message, tag=5):
    """Under secure aggregation, in place of `Trained`: the client keeps its update."""

    state_id: Count
    stored: bool
    nonce: Annotated[bytes, Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]
    opened_cohort: list[Count]
    """If the client has revealed a mask in this round, the only cohort that it still accepts."""


class Evaluated(_Message, tag=1):
    state_id: Count
    stored: bool
    examples: Count
    metrics: Annotated[dict[Name, float], Meta(max_length=100)]


class EvaluatedInDetail(Evaluated, tag=4):
    statistics: Section
    """A serialized `ClassStatistics`."""


VALIDATION_LOSS_KEY, VALIDATION_COUNT_KEY, BASELINE_PREFIX = "#validation", "#validated", "#local_"
TARGET_COUNT_KEY = "#targets"
"""In `Evaluated.metrics`: their weight, such as labelled pixels, if that is not `examples`."""


Cause = Literal[
    "no-session",
    "no-origin",
    "no-keys",
    "lost-state",
    "mismatch",
    "empty",
    "not-finite",
    "too-large",
    "failed",
]


NO_EXAMPLES = "it has no examples"
"""How metrics.jsonl and the log word the cause `empty`."""


class Refused(_Message, tag=2):
    state_id: Count
    cause: Cause
    detail: Text = ""


Reply = Trained | TrainedInGroups | Ready | Evaluated | EvaluatedInDetail | Refused


class Replies(_Message, tag=0):
    """The response to `Work`, in its order; empty after a `Notice`."""

    replies: list[Reply]


class PrivateReplies(Replies, tag=7):
    """From a node under `privacy.epsilon`."""

    epsilon: Annotated[float, Meta(ge=0, le=1e6)]
    """The most that one of its clients has spent in the run."""


class Introduction(_Message, tag=1):
    """The response to `Hello`."""

    site: Name
    device: Name
    survey: Section | None
    problem: Text = ""
    credential: Credential | None = None


class Masked(_Message, tag=2):
    """The response to `MaskRequest`."""

    state_id: Count
    values: Section


class Revealed(_Message, tag=3):
    """The response to `SeedRequest`."""

    state_id: Count
    seed: Annotated[bytes, Meta(min_length=MASK_KEY_BYTES, max_length=MASK_KEY_BYTES)]


Response = Replies | PrivateReplies | Introduction | Masked | Revealed


@dataclass(frozen=True)
class Undelivered:
    """The transport's report that no response will come."""

    reason: str


TransportResponse = Bytes | Frame | Undelivered
"""A response is a `Frame` only if it never left the process."""


def parse_response(response: TransportResponse, kind: type[T]) -> T:
    if isinstance(response, Undelivered):
        raise WireError(response.reason)
    message: Response = unpack(response, Response)
    if not isinstance(message, kind):
        raise WireError(f"it responded with {type(message).__name__}, not {kind.__name__}")
    return message


def sanitize_text(text: str) -> str:
    """Make a node's text safe for one line of a terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:500])


class ByteCounter:
    """The size of an entropy-coded frame is known only after coding it on the host.

    In a GPU's round nothing else needs that code, so up to `max_deferred_count` frames are counted
    later, by the thread that records the round.
    """

    def __init__(self, max_deferred_count: int = 0) -> None:
        self._max_deferred_count = max_deferred_count
        self.counted_bytes = 0
        self.deferred_frames: list[Frame] = []

    def add_frame(self, frame: Frame | Bytes) -> int:
        """Return the frame's size, or 0 if it is deferred."""
        can_defer = len(self.deferred_frames) < self._max_deferred_count
        if can_defer and isinstance(frame, Frame) and not frame.has_closed_form_size:
            self.deferred_frames.append(frame)
            return 0
        self.counted_bytes += len(frame)
        return len(frame)


@dataclass
class Traffic:
    """Exact byte counts, as a client alone on its link would send and receive them."""

    max_deferred_count: int = 0
    up: ByteCounter = field(init=False)
    down: ByteCounter = field(init=False)
    setup_bytes: int = field(init=False)
    """Introductions and the evaluation before round 1, in both directions."""
    site_statistics: dict[str, dict[str, float]] = field(init=False)
    """In a deployment: each site's `seconds`, `bytes_up`, `bytes_down` and `train_loss`."""

    def __post_init__(self) -> None:
        self.reset_counts()

    def reset_counts(self) -> None:
        self.up, self.down = (ByteCounter(self.max_deferred_count) for _ in range(2))
        self.setup_bytes, self.site_statistics = 0, {}

    def move_counts_to_setup(self) -> None:
        total = self.setup_bytes + self.up.counted_bytes + self.down.counted_bytes
        self.reset_counts()
        self.setup_bytes = total
