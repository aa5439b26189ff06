"""The SuperLink's checks and state, over real TLS, with nodes that the test drives RPC by RPC."""

import os
import queue
from contextlib import ExitStack, closing
from types import SimpleNamespace

import grpc
import pytest
from flwr.app import Message
from flwr.common.constant import SIGNATURE_HEADER
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2
from flwr.proto.run_pb2 import GetRunRequest

from fedcams.deploy import federation
from fedcams.deploy.certificates import parse_private_key
from fedcams.deploy.kits import Address, Kit
from strategies.round.wire import Undelivered
from tests.processes import reserve_port, wait_until
from transport.envelope import KEY, wrap_frame
from transport.grpc.authentication import RequestSigner
from transport.grpc.connection import Connection, NodeRejectedError
from transport.grpc.serialization import SerializedMessage
from transport.grpc.superlink import serve_superlink

pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern")


@pytest.fixture
def connected(tmp_path, monkeypatch):
    monkeypatch.setenv("GRPC_VERBOSITY", "none")  # Leaves standard error to pytest.
    address = Address("127.0.0.1", reserve_port())
    federation.create_kits(tmp_path, address, ["a", "b"])
    server_kit = Kit(tmp_path / "server", "server")
    identity = server_kit.read_server_identity()
    superlink = serve_superlink(
        str(address),
        get_key_pair=lambda: (identity.key, identity.certificate),
        settings_frame=b"",
        read_members=lambda: server_kit.read_manifest().members,
        max_survey_bytes=16 << 20,
    )
    with superlink as link, ExitStack() as exits:
        nodes = []
        for kit in (Kit(tmp_path / site, "site") for site in "ab"):
            node = Connection(
                str(address), kit.ca_certificate, kit.read_file("site.key", parse_private_key)
            )
            nodes.append(exits.enter_context(closing(node)))
            node.activate_node()
        yield link, *nodes


def pull_request(node):
    pulled = node.stub.PullMessages(fleet_pb2.PullMessagesRequest(node=node.node))
    return message_from_proto(pulled.messages_list[0])


def wait_for_response(link, call):
    responses = {}
    wait_until(lambda: responses.update(link.poll_responses([call])) or responses, lambda: call)
    return responses[call]


def reverse_one_request(node):
    frames = []
    node.serve_requests(lambda frame: frames.append(frame) or frame[::-1], lambda: bool(frames))


@pytest.mark.parametrize("size", [1, 1 << 20, (1 << 20) + 1, 7_000_000])
@pytest.mark.parametrize("fill", [os.urandom, bytes])
def test_a_frame_is_sent_both_ways_and_leaves_no_state(connected, size, fill):
    link, a, _ = connected
    frame = fill(size)
    (call,) = link.send_requests([(a.node.node_id, frame)])
    reverse_one_request(a)
    assert wait_for_response(link, call) == frame[::-1]
    assert link.state.count_entries() == 0


@pytest.mark.parametrize("claims_the_others_id", [True, False])
def test_one_site_cant_reply_for_another(connected, claims_the_others_id):
    link, a, b = connected
    (call,) = link.send_requests([(a.node.node_id, b"request")])
    request = pull_request(a)
    if not claims_the_others_id:
        request.metadata.dst_node_id = b.node.node_id
    with pytest.raises(NodeRejectedError, match="site b replied as another site"):
        b.upload_reply(
            SerializedMessage(Message(wrap_frame(b"from b"), reply_to=request), inline=True)
        )
    reverse_one_request(a)
    assert wait_for_response(link, call) == b"tseuqer"


def test_one_site_cant_pull_or_activate_as_another(connected):
    link, a, b = connected
    with pytest.raises(grpc.RpcError, match="Invalid node ID"):
        b.stub.PullMessages(fleet_pb2.PullMessagesRequest(node=a.node))
    with pytest.raises(grpc.RpcError, match="differs from the signing key"):
        b.stub.ActivateNode(
            fleet_pb2.ActivateNodeRequest(public_key=a._public_key, heartbeat_interval=10)
        )
    assert {link.get_site_name(node) for node in link.list_nodes()} == {"a", "b"}


def test_a_request_lost_in_transit_is_redelivered(connected):
    link, a, _ = connected
    calls = link.send_requests([(a.node.node_id, b"first"), (a.node.node_id, b"second")])
    pull_request(a)
    reverse_one_request(a)
    reverse_one_request(a)
    assert [wait_for_response(link, call) for call in calls] == [b"tsrif", b"dnoces"]


def test_a_restarted_node_reconnects_at_once_and_its_pending_call_fails(connected):
    link, a, _ = connected
    old_id = a.node.node_id
    (call,) = link.send_requests([(old_id, bytes(3_000_000))])
    a.node, a._last_node_id = None, 0
    a.activate_node()
    assert wait_for_response(link, call) == Undelivered("it went offline or restarted")
    assert old_id not in link.list_nodes() and link.get_site_name(a.node.node_id) == "a"
    assert link.state.count_entries() == 0


@pytest.mark.parametrize("is_signed", [True, False])
def test_a_node_stays_online_while_its_upload_is_arriving(connected, tmp_path, is_signed):
    link, a, _ = connected
    signer = RequestSigner(parse_private_key((tmp_path / "a/site.key").read_bytes()))
    details = SimpleNamespace(metadata=None, _replace=lambda metadata: metadata)
    headers = signer.intercept_unary_unary(lambda headers, _: headers, details, None)
    if not is_signed:
        headers[-1] = (SIGNATURE_HEADER, b"invalid")

    def is_online_without_heartbeats():
        link.state._state.nodes[a.node.node_id].online_until = 0
        return a.node.node_id in link.list_nodes()

    body = queue.SimpleQueue()  # The headers are sent at once, and the body stays pending.
    push = a._channels[0].stream_unary("/flwr.proto.Fleet/PushObject")
    upload = push.future(iter(body.get, None), metadata=headers)
    if is_signed:
        wait_until(is_online_without_heartbeats, link.list_nodes)
    else:
        a.stub.GetRun(GetRunRequest(node=a.node, run_id=link.state._run_id))
        assert not is_online_without_heartbeats()
    upload.cancel()
    body.put(None)
    wait_until(lambda: not is_online_without_heartbeats(), link.list_nodes)


def test_an_oversized_reply_is_rejected_before_any_of_it_is_sent(connected):
    link, a, _ = connected
    (call,) = link.send_requests([(a.node.node_id, b"request")])
    reply = SerializedMessage(
        Message(wrap_frame(os.urandom(25 << 20)), reply_to=pull_request(a)), inline=False
    )
    a.upload_reply(reply)
    assert link.state.count_entries() == 2  # The request, and its one object.
    assert "its reply exceeds this model's limit" in wait_for_response(link, call).reason


def test_a_reply_that_repeats_one_chunk_is_not_unpacked(connected):
    link, a, _ = connected
    (call,) = link.send_requests([(a.node.node_id, b"request")])
    a.upload_reply(
        SerializedMessage(
            Message(wrap_frame(bytes(25 << 20)), reply_to=pull_request(a)), inline=False
        )
    )
    assert "its reply exceeds this model's limit" in wait_for_response(link, call).reason


def test_a_reply_without_a_frame_is_named(connected):
    link, a, _ = connected
    (call,) = link.send_requests([(a.node.node_id, b"request")])
    reply = Message(wrap_frame(b"x"), reply_to=pull_request(a))
    del reply.content[KEY]
    a.upload_reply(SerializedMessage(reply, inline=True))
    assert wait_for_response(link, call) == Undelivered("the message holds no fedcams frame")
