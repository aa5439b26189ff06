"""A message as the Fleet API carries it: inline, or as objects that are named by their hashes."""

import hashlib
import json
import math
from collections.abc import Mapping

from flwr.app import Message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.app.message.message import remove_content_from_message
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    HEAD_BODY_DIVIDER,
    get_all_nested_objects,
    get_object_head_values_from_object_content,
    get_object_tree,
    is_valid_sha256_hash,
    iterate_object_tree,
    no_object_id_recompute,
)

from compression.errors import WireError
from transport.envelope import KEY

# A stock SuperLink aborts an upload that completes no chunk in 180 s, and its own chunks are 5 MiB.
CHUNK_BYTES = 1 << 20
MAX_RPC_BYTES = 6 << 20
"""A stock node's chunk, and the request around it."""
PING_TIMEOUT_OPTION = ("grpc.http2.ping_timeout_ms", 3_600_000)
"""On a slow link a ping waits behind an upload. The keepalive timeout still detects silence."""
FLEET_SERVICE, SETTINGS_METHOD = "flwr.proto.Fleet", "GetFedcamsSettings"
"""Our own RPC. Flower's interceptor verifies its signature and clock only under this service."""
SERVER_TIME_HEADER = "fedcams-time"
RESIDENT_HEADER = "fedcams-node"
"""A resident node's previous id, or 0. It accepts a small frame inline: one RPC, not seven."""


class SerializedMessage:
    def __init__(self, message: Message, *, inline: bool) -> None:
        self.objects = {}
        if inline:
            object_id = hashlib.sha256(repr(message.metadata).encode()).hexdigest()
            self.tree = ObjectTree(object_id=object_id)
        else:
            with no_object_id_recompute():
                if message.has_content():
                    _split_into_chunks(message)
                self.tree, self.objects = get_object_tree(message), get_all_nested_objects(message)
        message.metadata.__dict__["_message_id"] = self.id = self.tree.object_id
        self.message = message if inline else remove_content_from_message(message)


class ReplyTooLargeError(WireError):
    def __init__(self, max_bytes: float) -> None:
        super().__init__(f"its reply exceeds this model's limit of {max_bytes:,.0f} bytes")


def _split_into_chunks(message: Message) -> None:
    array = message.content.array_records[KEY][KEY]
    view = memoryview(array.data)
    chunks = [ArrayChunk(view[i : i + CHUNK_BYTES]) for i in range(0, len(view), CHUNK_BYTES)]
    array.__dict__["_chunks"] = [(chunk.object_id, chunk) for chunk in chunks]


def get_object_ids(tree: ObjectTree) -> set[str]:
    object_ids = {subtree.object_id for subtree in iterate_object_tree(tree)}
    if not all(map(is_valid_sha256_hash, object_ids)):
        raise WireError("its message has an object id that is not a SHA-256 hash")
    return object_ids


def read_frame(root_id: str, contents: Mapping[str, bytes], max_bytes: float = math.inf) -> bytes:
    """Join the frame's chunks. Flower's reader copies them three times, and has no size limit."""

    def get_body(object_id: str) -> memoryview:
        content = contents[object_id]
        return memoryview(content)[content.index(HEAD_BODY_DIVIDER) + 1 :]

    try:
        children = [root_id]
        for expected_type in ("Message", "RecordDict", "ArrayRecord", "Array"):
            (object_id,) = children
            type_name, children, _ = get_object_head_values_from_object_content(contents[object_id])
            if type_name != expected_type:
                raise ValueError(type_name)
        indices = json.loads(bytes(get_body(object_id)))["arraychunk_ids"]
        chunks = [get_body(children[index]) for index in indices]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise WireError("the message holds no fedcams frame") from error
    if sum(map(len, chunks)) > max_bytes:
        raise ReplyTooLargeError(max_bytes)
    return b"".join(chunks)
