import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compression.dense import compress_buffers, decompress_buffers
from compression.errors import WireError
from strategies.round import wire
from strategies.round.wire import ClientRequest, Replies, Request, Response, Section, Trained, Work


def work(model, clients):
    orders = [
        ClientRequest(c, 1, 5, 0, [], 0.1, Section(model), Section(b"")) for c in range(clients)
    ]
    return Work(b"12345678", None, orders)


def test_a_frame_has_the_length_that_is_counted():
    frame = wire.Frame(work(b"abc", 1))
    assert len(frame) == len(bytes(frame))
    assert wire.unpack(bytes(frame), Request).requests[0].model.data == b"abc"


def test_a_payload_that_several_orders_share_travels_once():
    assert len(wire.Frame(work(bytes(10_000), 5))) < 10_200


def test_a_reply_has_a_small_header():
    reply = Trained(2**40, True, 600, 0.6, 1.5, Section(bytes(125_004)), Section(b""))
    assert len(wire.Frame(Replies([reply]))) - 125_004 <= 64


def test_another_wire_format_is_refused_by_name():
    with pytest.raises(WireError, match="wire format 1, and this release speaks 2"):
        wire.unpack(b"\1" + bytes(wire.Frame(work(b"", 1)))[1:], Request)


@given(st.data())
def test_a_damaged_frame_is_refused_or_is_still_a_message(data):
    frame = bytearray(bytes(wire.Frame(work(b"abcdef", 2))))
    for _ in range(data.draw(st.integers(1, 4))):
        frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(0, 255))
    frame = frame[: data.draw(st.sampled_from([None, None, 3, -1]))]
    for kind in (Request, Response):
        try:
            assert isinstance(wire.unpack(bytes(frame), kind), kind)
        except WireError:
            continue


def test_buffers_keep_shape_and_dtype_and_travel_only_when_changed():
    old = [
        torch.tensor(3),
        torch.tensor([True, False]),
        torch.ones(2, 2).bfloat16(),
        torch.ones(99),
    ]
    new = [torch.tensor(2**62), torch.tensor([False, True]), old[2] * 1e30, old[3].clone()]
    payload = compress_buffers(new, old, torch.device("cpu")).serialize()
    assert len(payload) == 1 + 8 + 2 + 8
    for got, expected in zip(decompress_buffers(payload, old), new, strict=True):
        assert got.dtype == expected.dtype and got.equal(expected)
    with pytest.raises(WireError):
        decompress_buffers(payload[:-1], old)
