"""The order of a round's sum, whatever the order of its replies."""

import random
import tracemalloc

import pytest
import torch

from compression.codec import Layout
from compression.scheme import Scheme
from strategies.fedavg import FedAvg
from strategies.round.context import ProtocolContext
from strategies.round.coordinator import RoundCoordinator, RoundPolicy, SessionBootstrap
from strategies.round.server import ServerProtocol
from strategies.round.wire import Section, Traffic, Trained

SIZE, CLIENT_COUNT = 1 << 16, 30


def create_delta(client):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(client))


@pytest.mark.parametrize("seed", range(3))
def test_early_replies_are_summed_in_client_order_and_take_bounded_memory(seed):
    context = ProtocolContext(
        algorithm=FedAvg(),
        scheme=Scheme(),
        layout=Layout(((SIZE,),)),
        initial_weights=torch.zeros(SIZE),
        initial_buffers=[],
        seed=0,
    )
    policy = RoundPolicy(
        weighting="uniform", quorum=1, max_examples=9, local_epochs=1, max_buffer_bytes=8 * SIZE
    )
    bootstrap = SessionBootstrap(
        digest=b"", session=Section(b""), load_initial_weights=bytes, weight_triggers=()
    )
    server, clients = ServerProtocol(context), range(CLIENT_COUNT)
    coordinator = RoundCoordinator(server, policy, bootstrap, [*map(str, clients)], Traffic())
    coordinator.begin_training(1, clients, 0.1, CLIENT_COUNT, ())
    tracemalloc.start()
    for client in [*random.Random(seed).sample(clients[1:], CLIENT_COUNT - 1), 0]:
        assert not coordinator.is_complete and not coordinator.has_quorum()
        (request,) = coordinator.build_work(client).requests
        sections = Section(create_delta(client).numpy().tobytes()), Section(b"")
        reply = Trained(request.state_id, False, 1, 0.1, 0.0, *sections)
        coordinator.handle_reply(client, reply, 4 * SIZE)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 4 * SIZE
    assert coordinator.is_complete and coordinator.complete_attempt() is None
    coordinator.finish_training()
    assert server.model.equal(sum(map(create_delta, clients)) / CLIENT_COUNT)
