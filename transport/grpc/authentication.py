"""Signing a node's RPCs, and checking their public keys at the SuperLink."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol

import grpc
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.constant import PUBLIC_KEY_HEADER, SIGNATURE_HEADER, TIMESTAMP_HEADER
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message

log = logging.getLogger("fedcams")

REJECTION_PREFIX = "refused: "
_UPLOAD_METHODS = ("/flwr.proto.Fleet/PushMessages", "/flwr.proto.Fleet/PushObject")
_REFRESH_INTERVAL_SECONDS = 0.25
_WARNING_INTERVAL_SECONDS = 10.0


class RequestSigner(grpc.UnaryUnaryClientInterceptor):
    """Adds the headers that Flower's server verifies. flwr 1.42 has no client for them."""

    def __init__(self, private_key: ec.EllipticCurvePrivateKey) -> None:
        self._private_key = private_key
        self.public_key = public_key_to_bytes(private_key.public_key())

    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        timestamp = datetime.now(UTC).isoformat()
        headers = [
            *(details.metadata or ()),
            (PUBLIC_KEY_HEADER, self.public_key),
            (TIMESTAMP_HEADER, timestamp),
            (SIGNATURE_HEADER, sign_message(self._private_key, timestamp.encode())),
        ]
        return continuation(details._replace(metadata=headers), request)


class Member(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def revoked(self) -> bool: ...

    @property
    def certificate(self) -> bytes: ...

    def parse_key(self) -> ec.EllipticCurvePublicKey: ...


class Authenticator(grpc.ServerInterceptor):
    """Rejects a non-member's RPC by its headers, before its body is read.

    Flower's interceptor then verifies the signature. `read_members` is called repeatedly, so that
    a change applies to a running server.
    """

    def __init__(self, read_members: Callable[[], Sequence[Member]]) -> None:
        self._read_members, self._lock = read_members, threading.Lock()
        self._members: Sequence[Member] = ()
        self._members_by_key: dict[bytes, Member] = {}
        self._next_warning_times: dict[str, float] = {}
        self._next_refresh_time = 0.0
        self.uploading_keys: list[bytes] = []
        """The key of each upload RPC that is in progress."""
        self._refresh_members()

    def _refresh_members(self) -> None:
        self._next_refresh_time = time.monotonic() + _REFRESH_INTERVAL_SECONDS
        if (members := self._read_members()) != self._members:
            self._members_by_key = {public_key_to_bytes(m.parse_key()): m for m in members}
            self._members = members

    def get_members(self, *, refresh: bool = False) -> dict[bytes, Member]:
        """Return the members, revoked ones included, by public key."""
        with self._lock:
            if refresh or time.monotonic() >= self._next_refresh_time:
                try:
                    self._refresh_members()
                except (OSError, ValueError) as error:
                    self.log_warning(f"Keeping the previous members: {error}")
            return self._members_by_key

    def log_warning(self, text: str) -> None:
        """Log `text`, at most once in `_WARNING_INTERVAL_SECONDS`."""
        now = time.monotonic()
        if now >= self._next_warning_times.get(text, now):
            self._next_warning_times[text] = now + _WARNING_INTERVAL_SECONDS
            log.warning("%s", text)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        key = get_public_key(details.invocation_metadata)
        # A rejected node exits, and its site may have been added since the last refresh.
        member = self.get_members().get(key) or self.get_members(refresh=True).get(key)
        if member is not None and not member.revoked:
            handler = continuation(details)
            # If the signature is invalid, Flower's handler has no deserializer.
            is_upload = details.method in _UPLOAD_METHODS and handler.request_deserializer
            return self._track_upload(key, handler) if is_upload else handler
        reason = (
            "its key is not registered in this federation. `fedcams add` registers a site"
            if member is None
            else f"site {member.name} has been revoked"
        )
        self.log_warning(f"Rejected a node: {reason}")
        return grpc.stream_unary_rpc_method_handler(lambda _, context: reject_rpc(context, reason))

    def _track_upload(self, key: bytes, handler: Any) -> Any:
        """Use a streaming handler: gRPC calls a unary one only after the whole body has arrived."""

        def handle_upload(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
            self.uploading_keys.append(key)
            try:
                return handler.unary_unary(next(requests), context)
            finally:
                self.uploading_keys.remove(key)

        return grpc.stream_unary_rpc_method_handler(
            handle_upload, handler.request_deserializer, handler.response_serializer
        )


def get_public_key(headers: Any) -> bytes:
    """Return the caller's key, or b"" if it sent several: two checks could read different ones."""
    keys = [value for name, value in headers or () if name == PUBLIC_KEY_HEADER]
    return keys[0] if len(keys) == 1 else b""


def reject_rpc(context: grpc.ServicerContext, reason: str) -> None:
    # A stock SuperNode prints the reason only with this status code.
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, REJECTION_PREFIX + reason)
