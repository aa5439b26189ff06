"""Flower's SuperLink as a `Transport` in the server's process: Fleet API, state, authentication.

It has no Control API. Each overridden RPC documents how it differs from a stock SuperLink's.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
from flwr.app import Message, MessageType
from flwr.proto.fleet_pb2 import (
    PullMessagesResponse,
    PushMessagesResponse,
    RegisterNodeFleetRequest,
)
from flwr.proto.fleet_pb2_grpc import add_FleetServicer_to_server
from flwr.proto.message_pb2 import ConfirmMessageReceivedResponse, PushObjectResponse
from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer
from flwr.server.superlink.fleet.grpc_rere.node_auth_server_interceptor import (
    NodeAuthServerInterceptor,
)
from flwr.supercore.interceptors import RpcErrorTranslationServerInterceptor

from compression.errors import WireError
from strategies.round.wire import Frame, TransportResponse, Undelivered
from transport.envelope import wrap_frame
from transport.grid import MESSAGE_TTL_SECONDS, read_response
from transport.grpc.authentication import Authenticator, Member, get_public_key, reject_rpc
from transport.grpc.handshakes import report_handshake_failures
from transport.grpc.link_state import LinkState
from transport.grpc.serialization import (
    CHUNK_BYTES,
    FLEET_SERVICE,
    MAX_RPC_BYTES,
    PING_TIMEOUT_OPTION,
    RESIDENT_HEADER,
    SERVER_TIME_HEADER,
    SETTINGS_METHOD,
    ReplyTooLargeError,
    SerializedMessage,
    get_object_ids,
    read_frame,
)

_LONG_POLL_SECONDS = 10.0
_RESPONSE_POLL_SECONDS = 0.05
_MAX_CONCURRENT_RPCS = 4096
_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_RPC_BYTES),
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    PING_TIMEOUT_OPTION,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


@dataclass
class _Upload:
    session_id: str
    root_id: str
    object_ids: set[str]
    missing_ids: set[str]
    byte_count: int = 0


@dataclass
class _Call:
    request: Message
    is_delivered: bool = False
    upload: _Upload | None = None
    is_complete: bool = False
    failure: str | None = None


@dataclass
class _Node:
    public_key: bytes
    is_resident: bool
    changed: threading.Condition
    calls: dict[str, _Call] = field(default_factory=dict)
    poll_count: int = 0


class SuperLink(FleetServicer):
    def __init__(self, authenticator: Authenticator, max_survey_bytes: int) -> None:
        self.state = state = LinkState()
        super().__init__(state.state_factory, state.store_factory, enable_supernode_auth=True)
        self._authenticator = authenticator
        self._lock = threading.RLock()
        self._call_completed = threading.Condition(self._lock)
        self._nodes: dict[int, _Node] = {}
        self._nodes_by_call: dict[str, _Node] = {}
        self._replaced_node_ids: deque[str] = deque(maxlen=1000)
        self._is_closed = False
        self._max_reply_bytes = max_survey_bytes + CHUNK_BYTES

    # The server's interface

    def list_members(self) -> list[str]:
        return [m.name for m in self._authenticator.get_members().values() if not m.revoked]

    def get_site_name(self, node_id: int) -> str | None:
        node = self._nodes.get(node_id)
        member = None if node is None else self._authenticator.get_members().get(node.public_key)
        return None if member is None or member.revoked else member.name

    def get_certificate(self, site: str) -> bytes:
        members = self._authenticator.get_members().values()
        return next((m.certificate for m in members if m.name == site and not m.revoked), b"")

    def limit_reply_bytes(self, max_bytes: int) -> None:
        self._max_reply_bytes = max(self._max_reply_bytes, max_bytes)

    def list_nodes(self) -> Collection[int]:
        with self._lock:
            for node_id, node in self._nodes.items():
                # On a slow link, a node's heartbeats wait in the queue that its upload has filled.
                if node.public_key in self._authenticator.uploading_keys:
                    self.state.record_heartbeat(node_id)
            online_ids = set(filter(self.get_site_name, self.state.list_online_nodes()))
            for node_id in self._nodes.keys() - online_ids:
                self._delete_calls(self._nodes[node_id])
            return online_ids

    def send_requests(self, requests: Sequence[tuple[int, Frame]]) -> list[str]:
        return [self._send_request(node_id, bytes(frame)) for node_id, frame in requests]

    def _send_request(self, node_id: int, frame: bytes) -> str:
        node = self._nodes.get(node_id)
        request = SerializedMessage(
            Message(wrap_frame(frame), node_id, MessageType.TRAIN, ttl=MESSAGE_TTL_SECONDS),
            inline=node is None or (node.is_resident and len(frame) <= CHUNK_BYTES),
        )
        with self._lock:
            if node is not None and node_id in self._nodes:
                self.state.store_objects(request)
                self.state.enqueue_request(request.message)
                node.calls[request.id] = _Call(request.message)
                self._nodes_by_call[request.id] = node
                node.changed.notify_all()
        return request.id

    def poll_responses(self, calls: Collection[str]) -> Iterator[tuple[str, TransportResponse]]:
        def list_completed() -> list[str]:
            nodes = self._nodes_by_call
            return [c for c in calls if c not in nodes or nodes[c].calls[c].is_complete]

        with self._lock:
            call_ids = self._call_completed.wait_for(list_completed, _RESPONSE_POLL_SECONDS)
        for call_id in call_ids:
            yield call_id, self._pop_response(call_id)

    def _pop_response(self, call_id: str) -> TransportResponse:
        with self._lock:
            if (node := self._nodes_by_call.get(call_id)) is None:
                return Undelivered("it went offline or restarted")
            call, reply = node.calls[call_id], self.state.get_reply(call_id)
            upload = call.upload
            contents = self.state.get_contents(upload.object_ids) if upload else {}
            self._delete_call(node, call_id)
        if call.failure or reply is None or upload is None:
            return Undelivered(call.failure or "its reply was lost")
        if not upload.object_ids:
            return read_response(reply)
        try:
            return read_frame(upload.root_id, contents, self._max_reply_bytes)
        except WireError as error:
            return Undelivered(str(error))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for node in self._nodes.values():
                node.changed.notify_all()

    # The nodes' RPCs

    def ActivateNode(self, request: Any, context: Any) -> Any:
        """Replace a previous node with the same key at once, under a new id."""
        headers = context.invocation_metadata()
        if (key := get_public_key(headers)) != request.public_key:  # Flower doesn't compare them.
            reject_rpc(context, "the request's public key differs from the signing key")
        previous_id = dict(headers).get(RESIDENT_HEADER)
        with self._lock:
            # Otherwise two running nodes with one key would replace each other indefinitely.
            if previous_id in self._replaced_node_ids:
                reject_rpc(context, "another node has connected with this site's key")
            for node_id, node in list(self._nodes.items()):
                if node.public_key == key:
                    self._delete_calls(self._nodes.pop(node_id))
                    self._replaced_node_ids.append(str(node_id))
                    node.poll_count += 1
                    node.changed.notify_all()
            node = _Node(key, previous_id is not None, threading.Condition(self._lock))
            self._nodes[self.state.replace_node(key)] = node
            return super().ActivateNode(request, context)

    def PullMessages(self, request: Any, context: Any) -> Any:
        """Long-poll: block until the node has a request."""
        with self._lock:
            node = self._get_node(request, context)
            poll_count = node.poll_count = node.poll_count + 1
            node.changed.notify_all()
            calls = node.calls.values()
            # A node polls only when idle, so a delivered request without a reply was lost.
            if any(call.is_delivered and not call.is_complete for call in calls):
                for call in calls:
                    if not call.is_complete:
                        self._delete_upload(call)
                        self.state.enqueue_request(call.request)
                        call.is_delivered = False

            def is_stale() -> bool:
                return self._is_closed or node.poll_count != poll_count

            node.changed.wait_for(
                lambda: is_stale() or not all(c.is_delivered for c in calls), _LONG_POLL_SECONDS
            )
            if is_stale():
                return PullMessagesResponse()
            response = super().PullMessages(request, context)
            for message in response.messages_list:
                node.calls[message.metadata.message_id].is_delivered = True
            return response

    def ConfirmMessageReceived(self, request: Any, context: Any) -> Any:
        """Keep the request until its reply arrives: it may need redelivery."""
        return ConfirmMessageReceivedResponse()

    def PushMessages(self, request: Any, context: Any) -> Any:
        """Verify the reply's sender and limit its size. Flower does neither."""
        if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
            reject_rpc(context, "PushMessages must carry exactly one reply")
        metadata, node_id = request.messages_list[0].metadata, request.node.node_id
        with self._lock:
            node, call_id = self._get_node(request, context), metadata.reply_to_message_id
            if (
                metadata.src_node_id != node_id
                or self._nodes_by_call.get(call_id, node) is not node
            ):
                reason = f"site {self.get_site_name(node_id)} replied as another site"
                self._authenticator.log_warning(f"Rejected a reply: {reason}")
                reject_rpc(context, reason)
            if (call := node.calls.get(call_id)) is None or call.is_complete:
                return PushMessagesResponse()
            if call.upload is not None:  # A retry: the node didn't receive the first response.
                return PushMessagesResponse(
                    objects_to_push=call.upload.missing_ids, session_id=call.upload.session_id
                )
            try:
                return self._start_upload(call, request, context)
            except (ValueError, TypeError) as error:
                self._complete_call(call, str(error))
                return PushMessagesResponse()

    def _start_upload(self, call: _Call, request: Any, context: Any) -> Any:
        (tree,) = request.message_object_trees
        object_ids = get_object_ids(tree)
        if len(object_ids) > self._max_reply_bytes // CHUNK_BYTES + 5:
            raise ReplyTooLargeError(self._max_reply_bytes)
        if tree.object_id != request.messages_list[0].metadata.message_id:
            raise WireError("its reply's message_id differs from its root object's id")
        if not tree.children:  # An inline message.
            object_ids.clear()
        response = super().PushMessages(request, context)
        missing_ids = set(response.objects_to_push) & object_ids
        call.upload = _Upload(response.session_id, tree.object_id, object_ids, missing_ids)
        if self.state.get_reply(call.request.metadata.message_id) is None:
            call.upload.root_id = ""
            raise WireError("its reply failed Flower's validation")
        if not missing_ids:
            self._complete_call(call)
            del response.objects_to_push[:]
        return response

    def PushObject(self, request: Any, context: Any) -> Any:
        """Limit the upload's size, but not its duration."""
        with self._lock:
            calls = self._get_node(request, context).calls.values()
            matches = (c for c in calls if c.upload and c.upload.session_id == request.session_id)
            call = next(matches, None)
            if call is None or (upload := call.upload) is None or call.failure:
                return PushObjectResponse(stored=False)
            if request.object_id not in upload.missing_ids:
                return PushObjectResponse(stored=request.object_id in upload.object_ids)
        byte_count = len(request.object_content)
        if upload.byte_count + byte_count > self._max_reply_bytes + CHUNK_BYTES:
            with self._lock:
                self._complete_call(call, str(ReplyTooLargeError(self._max_reply_bytes)))
            return PushObjectResponse(stored=False)
        self.state.disable_upload_timeout(upload.session_id)
        response = super().PushObject(request, context)
        with self._lock:
            if response.stored and call.upload is upload:
                upload.byte_count += byte_count
                upload.missing_ids.discard(request.object_id)
                if not upload.missing_ids:
                    self._complete_call(call)
        return response

    def _get_node(self, request: Any, context: Any) -> _Node:
        if request.node.node_id not in self._nodes:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "Invalid node ID")
        return self._nodes[request.node.node_id]

    def _complete_call(self, call: _Call, failure: str | None = None) -> None:
        call.is_complete, call.is_delivered, call.failure = True, True, failure
        self._call_completed.notify_all()

    def _delete_upload(self, call: _Call) -> None:
        if call.upload is not None:
            self.state.close_upload(call.upload.session_id)
            self.state.delete_message(call.upload.root_id)
            call.upload = None

    def _delete_call(self, node: _Node, call_id: str) -> None:
        self._delete_upload(node.calls.pop(call_id))
        self.state.delete_message(call_id)
        del self._nodes_by_call[call_id]

    def _delete_calls(self, node: _Node) -> None:
        for call_id in list(node.calls):
            self._delete_call(node, call_id)
            self._call_completed.notify_all()


def _create_settings_handler(frame: bytes) -> grpc.GenericRpcHandler:
    """Serve `frame` to a member without activating it, which would replace its running node."""

    def get_settings(_: Any, context: Any) -> bytes:
        context.set_trailing_metadata([(SERVER_TIME_HEADER, str(time.time()))])
        return frame

    # Flower's interceptor requires a node id in any other type of request.
    handler = grpc.unary_unary_rpc_method_handler(get_settings, RegisterNodeFleetRequest.FromString)
    return grpc.method_handlers_generic_handler(FLEET_SERVICE, {SETTINGS_METHOD: handler})


@contextmanager
def serve_superlink(
    address: str,
    *,
    get_key_pair: Callable[[], tuple[bytes, bytes]],
    settings_frame: bytes,
    read_members: Callable[[], Sequence[Member]],
    max_survey_bytes: int,
) -> Iterator[SuperLink]:
    """Listen on `address` with TLS. `max_survey_bytes` limits replies until a model is known.

    `get_key_pair` returns the private key and the certificate for each new connection.
    """

    def configure_tls() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([get_key_pair()])

    authenticator = Authenticator(read_members)
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    with report_handshake_failures(authenticator.log_warning):
        link = SuperLink(authenticator, max_survey_bytes)
        server = grpc.server(
            ThreadPoolExecutor(_MAX_CONCURRENT_RPCS, "fleet"),
            interceptors=[
                authenticator,
                RpcErrorTranslationServerInterceptor(),
                NodeAuthServerInterceptor(link.state.state_factory),
            ],
            options=_SERVER_OPTIONS,
            maximum_concurrent_rpcs=_MAX_CONCURRENT_RPCS,
        )
        add_FleetServicer_to_server(link, server)
        server.add_generic_rpc_handlers([_create_settings_handler(settings_frame)])
        credentials = grpc.dynamic_ssl_server_credentials(configure_tls(), configure_tls)
        server.add_secure_port(address, credentials)
        server.start()
        try:
            yield link
        finally:
            stopped = server.stop(grace=1)
            link.close()
            stopped.wait()
