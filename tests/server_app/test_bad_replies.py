"""Real handlers behind a transport that corrupts one site's replies in round 2."""

import math
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import MappingProxyType

import pytest
import torch
from msgspec.structs import replace

from client_app.handler import RequestHandler
from compression.dense import compress_buffers, decompress_buffers
from conf.compose import compose
from server_app.deployment import deploy
from strategies.round import wire
from strategies.round.wire import Refused, Replies, Request, Response, Section, Work
from tests import zoo
from workloads.module import FlatModel


@dataclass
class TrustingSite:
    name: str
    state_directory: Path
    overrides, kit_directory, is_resident = MappingProxyType({}), None, True

    def apply_overrides(self, settings):
        return settings


class CorruptingTransport:
    def __init__(self, directory, corrupt_reply):
        self.handlers = [RequestHandler(TrustingSite(name, directory / name)) for name in "abc"]
        self.corrupt_reply, self.responses, self.ids = corrupt_reply, {}, map(str, count())

    def list_nodes(self):
        return range(3)

    def send_requests(self, requests):
        calls = []
        for node, request in requests:
            response, message = (
                bytes(self.handlers[node].handle_request(bytes(request))),
                wire.unpack(request, Request),
            )
            if node == 1 and isinstance(message, Work) and message.requests[0].round == 2:
                response = self.corrupt_reply(wire.unpack(response, Response).replies[0])
                response = (
                    response
                    if isinstance(response, bytes)
                    else bytes(wire.Frame(Replies(response)))
                )
            calls.append(next(self.ids))
            self.responses[calls[-1]] = response
        return calls

    def poll_responses(self, calls):
        return [(call, self.responses.pop(call)) for call in list(calls) if call in self.responses]


def fill_delta(reply, value):
    values = torch.full((len(reply.delta.data) // 4,), value)
    return [replace(reply, delta=Section(values.numpy().tobytes()))]


def corrupt_statistics(reply):
    known = FlatModel(zoo.Normed(), torch.device("cpu")).copy_buffers()
    buffers = decompress_buffers(reply.buffers.data, known)
    corrupted = [b * math.nan if b.shape == (16,) else b for b in buffers]
    return [
        replace(reply, buffers=Section(compress_buffers(corrupted, known, torch.device("cpu"))))
    ]


FAULTS = {
    "garbage": (lambda r: bytes([wire.FORMAT]) + b"garbage", "bytes"),
    "cut short": (lambda r: bytes(wire.Frame(Replies([r])))[:-1], "declares"),
    "oversized": (lambda r: [replace(r, delta=Section(bytes(10**6)))], "bytes"),
    "wrong shape": (lambda r: [replace(r, delta=Section(r.delta.data[:-4]))], "this model needs"),
    "duplicated": (lambda r: [r, r], "do not match request state_ids"),
    "wrong round": (
        lambda r: [replace(r, state_id=r.state_id - 2**32)],
        "do not match request state_ids",
    ),
    "nan": (lambda r: fill_delta(r, math.nan), "not finite"),
    "huge": (lambda r: fill_delta(r, 1e30), "not finite"),
    "nan loss": (lambda r: [replace(r, loss=math.nan)], "not finite"),
    "huge loss": (lambda r: [replace(r, loss=1e308)], "not finite"),
    "nan statistics": (corrupt_statistics, "not finite"),
    "no examples": (lambda r: [replace(r, examples=0)], "claims 0 examples"),
    "absurd count": (lambda r: [replace(r, examples=10**12)], "faults.max_examples"),
    "no steps": (lambda r: [replace(r, lr_sum=0.0)], "0 steps"),
    "control characters": (lambda r: [Refused(r.state_id, "failed", "a\x1b[2J\nb")], "a [2J b"),
}


@pytest.fixture(scope="module")
def run_with_corruption(tmp_path_factory):
    def run(corrupt_reply):
        directory = tmp_path_factory.mktemp("sites")
        common = ("strategy=scaffold", "clients.total=3", "rounds=3", "local.batch_size=200")
        settings = compose([*zoo.model("Normed"), *common, "threads=1", f"output={directory}/run"])
        deploy(settings, lambda: CorruptingTransport(directory, corrupt_reply))
        return directory / "run"

    return run


@pytest.fixture(scope="module")
def run_without_reply(run_with_corruption):
    return run_with_corruption(lambda reply: [Refused(reply.state_id, "failed", "it is absent")])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_reply_is_named_and_never_reaches_the_model(
    run_with_corruption, run_without_reply, read_run, fault, caplog
):
    corrupt_reply, arguments = FAULTS[fault]
    run = read_run(run_with_corruption(corrupt_reply))
    assert [line["answered"] for line in run.metrics] == [list("abc"), list("ac"), list("abc")]
    assert arguments in run.metrics[1]["dropped"]["b"]
    assert "Round 2 leaves out client b" in caplog.text
    assert run.has_same_model(read_run(run_without_reply))
