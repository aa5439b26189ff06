"""The controller on a quadratic loss, where local training removes a known fraction of an error."""

import pytest
import torch

from compression.codec import Layout
from compression.controller import Estimates
from compression.sync import CohortSummary
from compression.twoway import twoway

LAYOUT = Layout(((16384,), (16384,), (64,)))
SPREAD = 1e-3


def expand_values(values):
    return torch.tensor(values).repeat_interleave(torch.tensor(LAYOUT.sizes))


def train_quadratic(sensitivities, round_count=40, spread_decay=1.0):
    """Return the publisher's state and the client's. The last tensor is never trained."""
    generator = torch.Generator().manual_seed(0)
    model = optimum = 10 * torch.randn(LAYOUT.size, generator=generator)
    sync, state = twoway().get_sync(), {}
    publisher = sync.create_publisher(model, LAYOUT, 0)
    receiver = sync.create_receiver(model, LAYOUT)
    for version in range(round_count):
        weights, state = receiver.apply_update(publisher.build_update(0, version - 1), state)
        noise = SPREAD * spread_decay**version * torch.randn(LAYOUT.size, generator=generator)
        delta = expand_values([*sensitivities, 0]) * (optimum - weights)
        delta += expand_values([1, 1, 0]) * noise
        publisher.observe_cohort(CohortSummary(delta, 8, 1))
        publisher.publish(model := model + delta, version + 1)
    assert torch.equal(weights[-64:], optimum[-64:])
    return publisher.snapshot_state()(), state


def test_the_estimates_are_the_sensitivities_and_set_both_directions():
    server_state, client_state = train_quadratic([0.5, 0.02])
    estimates = Estimates(*(server_state[name].numpy() for name in Estimates._fields))
    assert estimates.compute_sensitivities().tolist() == pytest.approx([0.5, 0.02, 1], rel=0.35)
    steps, tolerances = client_state["steps"], client_state["tolerances"]
    assert 3 < steps[1] / steps[0] < 8
    assert float(tolerances[1] / tolerances[0]) == pytest.approx(25, rel=0.4)


def test_steps_shrink_with_the_deltas():
    steady, settling = (train_quadratic([0.5, 0.5], 40, decay)[0]["steps"] for decay in (1, 0.9))
    assert (settling[:2] < steady[:2] / 10).all()


def test_a_tensor_without_measurements_has_the_prior_sensitivity():
    assert Estimates.create_empty(LAYOUT).compute_sensitivities().tolist() == [8 / 128, 8 / 128, 1]
