"""Flower's in-memory SuperLink state, with one active run."""

import hashlib
from datetime import UTC, datetime
from importlib.metadata import version

from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import (
    HEARTBEAT_MIN_INTERVAL,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
)
from flwr.server.superlink.linkstate import InMemoryLinkState, LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager

from transport.grpc.serialization import SerializedMessage

# The app bundle that a stock SuperNode downloads. It has no code: it names the installed package.
_PYPROJECT = """
[project]
name = "fedcams"
version = "{version}"
description = "Names the installed fedcams"
license = "Apache-2.0"
[tool.flwr.app]
publisher = "fedcams"
[tool.flwr.app.components]
serverapp = "server_app.app:app"
clientapp = "client_app.app:app"
"""


class LinkState:
    def __init__(self) -> None:
        self.store_factory = ObjectStoreFactory(FLWR_IN_MEMORY_DB_NAME)
        self.state_factory = LinkStateFactory(
            FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), self.store_factory
        )
        state, store = self.state_factory.state(), self.store_factory.store()
        assert isinstance(state, InMemoryLinkState) and isinstance(store, InMemoryObjectStore)
        self._state, self._store = state, store
        release = version("fedcams")
        pyproject = _PYPROJECT.format(version=release).encode()
        fab, _ = build_fab_from_files({"pyproject.toml": pyproject})
        fab_hash = state.store_fab(Fab(hashlib.sha256(fab).hexdigest(), fab, {}))
        self._run_id = state.create_run(
            "fedcams/fedcams",
            release,
            fab_hash,
            {},
            NOOP_FEDERATION_ID,
            None,
            NOOP_FLWR_AID,
            TaskType.SERVER_APP,
        )
        (task_id,) = state.task_store
        state.claim_task(task_id)
        state.activate_task(task_id)
        # With a token, the run would fail whenever this process is suspended for a minute.
        state.task_token_store.clear()
        TaskIdentity.run_id, TaskIdentity.task_id = self._run_id, task_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    def list_online_nodes(self) -> set[int]:
        return self._state.get_nodes(self._run_id)

    def record_heartbeat(self, node_id: int) -> None:
        self._state.acknowledge_node_heartbeat(node_id, HEARTBEAT_MIN_INTERVAL)

    def replace_node(self, public_key: bytes) -> int:
        """Return a new node id. Flower would reject the key until the previous node times out."""
        with self._state.lock:
            if (node_id := self._state.node_public_key_to_node_id.pop(public_key, 0)) != 0:
                del self._state.nodes[node_id]
                self._state.owner_to_node_ids[NOOP_FLWR_AID].discard(node_id)
            return self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0)

    def store_objects(self, request: SerializedMessage) -> None:
        """Store the objects without verifying their hashes, which this process has computed."""
        with self._store.lock_store:
            missing_ids = set(self._store.preregister(self._run_id, request.tree))
        for object_id in missing_ids & request.objects.keys():
            entry = self._store.store[object_id]
            entry.content, entry.is_available = request.objects[object_id].deflate(), True

    def enqueue_request(self, request: Message) -> None:
        """Queue `request` for its node, also if it has been delivered before."""
        self._state.delete_messages({request.metadata.message_id})
        request.metadata.delivered_at = ""
        self._state.store_message_ins(request)

    def get_reply(self, request_id: str) -> Message | None:
        reply_id = self._state.message_ins_id_to_message_res_id.get(request_id)
        return None if reply_id is None else self._state.message_res_store.get(reply_id)

    def get_contents(self, object_ids: set[str]) -> dict[str, bytes]:
        return {object_id: self._store.get(object_id) or b"" for object_id in object_ids}

    def disable_upload_timeout(self, session_id: str) -> None:
        if (session := self._state._object_push_sessions.get(session_id)) is not None:
            session.expires_at = datetime.max.replace(tzinfo=UTC)

    def close_upload(self, session_id: str) -> None:
        """Flower closes a session with its last object, so an inline message's would leak."""
        self._state._cleanup_push_session(session_id, cleanup_messages=False)

    def delete_message(self, message_id: str) -> None:
        self._state.delete_messages({message_id})
        self._store.delete(message_id)

    def count_entries(self) -> int:
        """Return the number of stored messages, objects and upload sessions."""
        message_count = self._state.num_message_ins() + self._state.num_message_res()
        return message_count + len(self._store) + len(self._state._object_push_sessions)
