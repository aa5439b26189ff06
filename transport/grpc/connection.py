"""A resident node's client of the Fleet API. It opens only outbound connections."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Error, Message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, message_pb2
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node

from compression.errors import WireError
from transport.envelope import unwrap_frame, wrap_frame
from transport.grpc.authentication import REJECTION_PREFIX, RequestSigner
from transport.grpc.serialization import (
    CHUNK_BYTES,
    FLEET_SERVICE,
    MAX_RPC_BYTES,
    PING_TIMEOUT_OPTION,
    RESIDENT_HEADER,
    SERVER_TIME_HEADER,
    SETTINGS_METHOD,
    SerializedMessage,
    get_object_ids,
    read_frame,
)

log = logging.getLogger("fedcams")

_HEARTBEAT_INTERVAL_SECONDS = 4.0
_WARNING_INTERVAL_SECONDS = 60.0
# A stock SuperLink accepts a restarted node only after its previous activation has timed out.
_ACTIVATION_TIMEOUT_SECONDS = 2 * HEARTBEAT_MIN_INTERVAL + 5
_SETTINGS_TIMEOUT_SECONDS = 30.0
_CONCURRENT_CHUNK_COUNT = 4
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_RPC_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    PING_TIMEOUT_OPTION,
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
# By a substring of gRPC's details. Fatal before the first activation, and retried after it.
_CLOCK_ERRORS = {
    "certificate is not yet valid": "its certificate is not yet valid by this machine's clock, "
    "which is probably days behind",
    "Invalid timestamp": "this machine's clock is over 5 s ahead of its clock, or 5 minutes behind",
}
_SETUP_ERRORS = _CLOCK_ERRORS | {
    "certificate has expired": "its certificate has expired (see `fedcams renew`), or this "
    "machine's clock is far ahead",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not signed by this kit's authority (ca.crt)",
    "Hostname Verification": "its certificate is for another name (see `fedcams renew --alias`)",
    "WRONG_VERSION_NUMBER": "it doesn't use TLS",
}


class NodeRejectedError(RuntimeError):
    """The server and this node don't accept each other. A retry would fail too."""

    is_permanent = True


class ClockError(NodeRejectedError):
    is_permanent = False  # A machine that has just started may not have set its clock yet.


class _UnknownNodeError(Exception):
    """The server has restarted and doesn't know this node's id, or the connection is closed."""


class _CancelledError(Exception):
    """The server has discarded the message, or denies the RPC."""


class Connection:
    def __init__(
        self,
        address: str,
        ca_certificate: bytes,
        private_key: ec.EllipticCurvePrivateKey,
        on_heartbeat: Callable[[], object] = lambda: None,
        *,
        use_proxy: bool = True,
    ) -> None:
        """`on_heartbeat` is called whenever the server at `address` acknowledges a heartbeat."""
        self._address, self._on_heartbeat = address, on_heartbeat
        signer = RequestSigner(private_key)
        self._public_key = signer.public_key
        credentials = grpc.ssl_channel_credentials(ca_certificate)
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(use_proxy))]
        # Heartbeats have their own channel: on a slow link they would queue behind a model.
        self._channels = [grpc.secure_channel(address, credentials, options) for _ in range(2)]
        self._signed_channels = [grpc.intercept_channel(c, signer) for c in self._channels]
        self.stub, self._heartbeat_stub = map(FleetStub, self._signed_channels)
        self._chunk_pool = ThreadPoolExecutor(_CONCURRENT_CHUNK_COUNT, "chunks")
        self._closed = threading.Event()
        self.node: Node | None = None
        self._last_node_id, self._server_accepts_inline = 0, False
        self._last_warning, self._next_warning_time = "", 0.0

    def serve_requests(
        self, handle_request: Callable[[bytes], bytes], is_done: Callable[[], bool]
    ) -> None:
        """Respond to requests, and reconnect after any outage, until `is_done()`."""
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        last_request_time = time.monotonic()
        while not is_done() and not self._closed.is_set():
            try:
                if self.node is None:
                    self.activate_node()
                poll_time = time.monotonic()
                pulled = self._call("PullMessages", fleet_pb2.PullMessagesRequest(node=self.node))
                if pulled.messages_list:
                    reply = self._create_reply(pulled, handle_request)
                    # The server exits after its final notice, so that reply is not retried.
                    self.upload_reply(reply, retry=not is_done())
                    last_request_time = time.monotonic()
                else:  # A stock SuperLink has no long polling, so back off while idle.
                    delay = min(max((poll_time - last_request_time) / 10, 0.01), 1.0)
                    self._closed.wait(poll_time + delay - time.monotonic())
            except _UnknownNodeError:
                self.node = None
            except _CancelledError:
                log.warning("The server has cancelled the current request")

    def fetch_settings(self) -> tuple[bytes, float]:
        """Return the run's `Hello` and the server's Unix time, without joining or retrying."""
        method = self._signed_channels[0].unary_unary(f"/{FLEET_SERVICE}/{SETTINGS_METHOD}")
        try:
            frame, call = method.with_call(b"", timeout=_SETTINGS_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            reason = self._describe_transient_error(error.code(), error.details() or "")
            raise OSError(
                f"no response from a fedcams server at {self._address}: {reason}"
            ) from None
        return frame, float(dict(call.trailing_metadata())[SERVER_TIME_HEADER])

    def close(self) -> None:
        self._closed.set()
        if self.node is not None:
            with suppress(grpc.RpcError):
                request = fleet_pb2.DeactivateNodeRequest(node_id=self.node.node_id)
                self.stub.DeactivateNode(request, timeout=1)
        for channel in self._channels:
            channel.close()
        self._chunk_pool.shutdown(wait=False, cancel_futures=True)

    def activate_node(self) -> None:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        deadline, headers = None, ((RESIDENT_HEADER, str(self._last_node_id)),)
        while self.node is None:
            try:
                self.node = Node(node_id=self._call("ActivateNode", request, headers).node_id)
            except _CancelledError:
                deadline = deadline or time.monotonic() + _ACTIVATION_TIMEOUT_SECONDS
                if time.monotonic() > deadline:
                    raise NodeRejectedError(
                        f"{self._address} rejected this node: its key is not registered there "
                        "(`flwr supernode register`), or another node is using it"
                    ) from None
                registration = fleet_pb2.RegisterNodeFleetRequest(public_key=self._public_key)
                try:  # A stock SuperLink without authentication lets a node register itself.
                    self._call("RegisterNode", registration)
                except _CancelledError:
                    self._closed.wait(1)
        self._last_node_id, self._server_accepts_inline = self.node.node_id, False
        log.info("Connected to %s", self._address)
        with suppress(OSError):
            self._on_heartbeat()

    def _send_heartbeats(self) -> None:
        interval = HEARTBEAT_MIN_INTERVAL
        while not self._closed.wait(_HEARTBEAT_INTERVAL_SECONDS):
            if (node := self.node) is not None:
                request = SendNodeHeartbeatRequest(node=node, heartbeat_interval=interval)
                # The main thread reports errors. A closed channel raises ValueError.
                with suppress(grpc.RpcError, ValueError, OSError):
                    self._heartbeat_stub.SendNodeHeartbeat(request, timeout=interval)
                    self._on_heartbeat()

    def _create_reply(
        self, pulled: Any, handle_request: Callable[[bytes], bytes]
    ) -> SerializedMessage:
        request, frame = message_from_proto(pulled.messages_list[0]), b""
        try:
            frame = handle_request(self._download_frame(request, pulled.message_object_trees[0]))
            reply = Message(wrap_frame(frame), reply_to=request)
        except WireError as error:
            log.error("Can't parse the server's request: %s", error)
            reply = Message(Error(0, f"it can't parse the request: {error}"), reply_to=request)
        inline = self._server_accepts_inline and len(frame) <= CHUNK_BYTES
        return SerializedMessage(reply, inline=inline)

    def _download_frame(self, request: Message, tree: Any) -> bytes:
        if not tree.children:
            self._server_accepts_inline = True
            return unwrap_frame(request.content)
        scope: dict[str, Any] = {"node": self.node, "run_id": request.metadata.run_id}

        def pull_object(object_id: str) -> bytes:
            start_time = time.monotonic()
            pull = message_pb2.PullObjectRequest(object_id=object_id, **scope)
            while not (response := self._call("PullObject", pull)).object_available:
                if not response.object_found:
                    raise _CancelledError
                time.sleep(min(max((time.monotonic() - start_time) / 4, 0.005), 1.0))
            return bytes(response.object_content)

        object_ids = get_object_ids(tree)
        contents = dict(zip(object_ids, self._chunk_pool.map(pull_object, object_ids), strict=True))
        if not self._server_accepts_inline:
            confirmation = message_pb2.ConfirmMessageReceivedRequest(
                message_object_id=tree.object_id, **scope
            )
            self._call("ConfirmMessageReceived", confirmation)
        return read_frame(tree.object_id, contents)

    def upload_reply(self, reply: SerializedMessage, *, retry: bool = True) -> None:
        request = fleet_pb2.PushMessagesRequest(
            node=self.node,
            messages_list=[message_to_proto(reply.message)],
            message_object_trees=[reply.tree],
        )
        response = self._call("PushMessages", request, retry=retry)
        scope: dict[str, Any] = {"node": self.node, "run_id": reply.message.metadata.run_id}

        def push_object(object_id: str) -> None:
            content = reply.objects[object_id].deflate()
            push = message_pb2.PushObjectRequest(
                session_id=response.session_id, object_id=object_id, object_content=content, **scope
            )
            if not self._call("PushObject", push, retry=retry).stored:
                raise _CancelledError

        list(self._chunk_pool.map(push_object, reply.objects.keys() & response.objects_to_push))

    def _call(self, method: str, request: Any, headers: Any = None, *, retry: bool = True) -> Any:
        """Make an RPC, and retry it for as long as the error is transient."""
        while not self._closed.is_set():
            try:
                response = getattr(self.stub, method)(request, metadata=headers)
            except grpc.RpcError as error:
                reason = self._describe_transient_error(error.code(), error.details() or "")
                if not retry:
                    break
                if reason != self._last_warning or time.monotonic() >= self._next_warning_time:
                    self._last_warning = reason
                    self._next_warning_time = time.monotonic() + _WARNING_INTERVAL_SECONDS
                    log.warning("Waiting for the server at %s: %s", self._address, reason)
                self._closed.wait(0.2)
            else:
                self._last_warning = ""
                return response
        raise _UnknownNodeError

    def _describe_transient_error(self, code: grpc.StatusCode, details: str) -> str:
        """Return the reason to log before a retry. Raise if a retry can't succeed."""
        if details.startswith(REJECTION_PREFIX):
            rejection = details.removeprefix(REJECTION_PREFIX)
            raise NodeRejectedError(f"{self._address} rejected this node: {rejection!r:.300}")
        if details == "Invalid node ID":
            raise _UnknownNodeError
        if code in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.PERMISSION_DENIED):
            raise _CancelledError
        reason = next((text for marker, text in _SETUP_ERRORS.items() if marker in details), None)
        if code == grpc.StatusCode.UNIMPLEMENTED:
            reason = (
                "it is not a SuperLink with the gRPC Fleet API: use `fedcams server`, or flwr 1.39"
            )
        if reason is not None and not self._last_node_id:
            kind = ClockError if reason in _CLOCK_ERRORS.values() else NodeRejectedError
            raise kind(f"can't join the server at {self._address}: {reason}")
        return reason or ascii(details.rpartition(": ")[2])[1:-1][:200]
