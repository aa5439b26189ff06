import gc
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compression import grid
from compression.codec import Layout
from compression.errors import ChecksumMismatchError
from compression.history import MAX_VERSIONS
from compression.payload import serialize_payload
from compression.sync import CohortSummary
from compression.twoway import twoway
from storage.tensor_file import read_tensors, write_tensors

SYNC = twoway().sync
SMALL = Layout(((30, 20), (30,), (0,), (), (4, 30)))
LARGE = Layout(((250, 400), (250,)))


def receive_update(update, state, initial_weights, layout):
    return SYNC.create_receiver(initial_weights, layout).apply_update(update, state)


def build_update(publisher, client, version):
    return serialize_payload(publisher.build_update(client, version))


class Federation:
    """A model on a random walk, and clients that store what they last received."""

    def __init__(self, layout=SMALL, seed=0):
        self.layout, self.generator = layout, torch.Generator().manual_seed(seed)
        self.initial_weights = 0.05 * torch.randn(layout.size, generator=self.generator)
        self.initial_weights.split(layout.sizes)[1].zero_()
        self.model, self.version, self.clients = self.initial_weights, 0, {}
        self.publisher = SYNC.create_publisher(self.initial_weights, layout, seed)

    def step_model(self, scale=1e-3):
        self.delta = scale * torch.randn(self.layout.size, generator=self.generator)
        self.model = self.model + self.delta
        self.publisher.observe_cohort(CohortSummary(self.delta, 8, 1))
        self.version += 1
        self.publisher.publish(self.model, self.version)

    def build_update(self, client):
        return build_update(self.publisher, client, self.clients.get(client, (None, {}))[0])

    def sync_client(self, client):
        state = self.clients.get(client, (None, {}))[1]
        model, state = receive_update(
            self.build_update(client), state, self.initial_weights, self.layout
        )
        self.clients[client] = self.version, state
        return model

    def get_published_model(self, client):
        update = build_update(self.publisher, client, None)
        return receive_update(update, {}, self.initial_weights, self.layout)[0]

    def get_steps(self):
        return self.publisher.snapshot_state()()["steps"].repeat_interleave(
            torch.tensor(self.layout.sizes)
        )


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    phases=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 1, 2, 5, 30]),
            st.sampled_from([0, 1e-9, 1e-5, 1e-3, 0.1, 1e6]),
            st.sets(st.integers(0, 3)),
        ),
        max_size=10,
    ),
)
def test_after_any_absences_a_client_holds_the_published_model_bit_for_bit(seed, phases):
    federation = Federation(seed=seed)
    for rounds, scale, present in phases:
        for _ in range(rounds):
            federation.step_model(scale)
        for client in present:
            model = federation.sync_client(client)
            assert (
                model.numpy().tobytes() == federation.get_published_model(client).numpy().tobytes()
            )
            if federation.version:
                # Half a step with the probe, and one tick of the server's own rounding.
                limit = (4 + 1) / 8 * federation.get_steps() + 1e-6 * federation.model.abs()
                assert ((model - federation.model).abs() <= limit).all()


def test_the_first_round_trains_on_the_initial_weights():
    federation = Federation()
    assert torch.equal(federation.sync_client(0), federation.initial_weights)


@pytest.mark.parametrize("absence", [MAX_VERSIONS, MAX_VERSIONS + 1])
def test_a_client_at_or_beyond_the_end_of_the_history_catches_up(absence):
    federation = Federation()
    federation.step_model()
    federation.sync_client(0)
    for _ in range(absence):
        federation.step_model()
    is_full_update = federation.build_update(0) == build_update(federation.publisher, 0, None)
    assert is_full_update == (absence > MAX_VERSIONS)
    assert torch.equal(federation.sync_client(0), federation.get_published_model(0))


def test_the_errors_of_clients_average_out_even_for_a_move_far_below_a_step():
    federation = Federation(LARGE)
    federation.step_model()
    step = federation.get_steps()
    federation.publisher.publish(model := federation.initial_weights + step / 50, 2)
    assert torch.equal(federation.get_steps()[:1000], step[:1000])
    errors = torch.stack([(federation.get_published_model(c) - model) / step for c in range(16)])[
        :, :100_000
    ]
    # Uniform over 8 ticks for each client; the probe and the server's rounding are common.
    individual, common = 63 / 12 / 64, (0.16 * 0.84 + 0.25) / 64
    assert errors.square().mean() == pytest.approx(individual + common, rel=0.02)
    assert errors.mean(0).square().mean() == pytest.approx(individual / 16 + common, rel=0.03)
    assert abs(errors.mean()) < 0.001


def test_a_short_absence_costs_less_than_a_long_one_and_both_less_than_joining():
    federation = Federation(LARGE)
    for version in range(1, 41):
        federation.step_model()
        if version in (30, 39):
            federation.sync_client(version)
    short, long, new = (len(federation.build_update(client)) for client in (39, 30, 0))
    assert 2 * short < long < new / 1.5


def test_a_full_update_on_a_coarse_grid_costs_less_than_the_entropy_of_its_levels():
    federation = Federation(LARGE)
    for _ in range(30):
        federation.step_model(6e-3)
    data = federation.build_update(0)
    federation.sync_client(0)
    probabilities = federation.clients[0][1]["levels"].unique(return_counts=True)[1] / LARGE.size
    assert 8 * len(data) < 0.8 * LARGE.size * -(probabilities @ probabilities.log2())


def test_the_order_of_changes_is_inverted_across_chunks(monkeypatch):
    monkeypatch.setattr(grid, "_SORT_CHUNK_SIZE", 64)
    floors, changes = torch.randint(-20, 20, (2, 1000), dtype=torch.int16)
    order = grid.ChangeOrder(floors)
    assert torch.equal(order.unsort_changes(order.sort_changes(changes)), changes)


@pytest.mark.parametrize("fault", ["lost", "flipped", "stale", "other client", "initial_weights"])
def test_a_wrong_base_is_detected_and_an_full_update_repairs_it(fault):
    federation = Federation()
    federation.step_model()
    federation.sync_client(0)
    stale = federation.clients[0][1]
    federation.step_model(0.01)
    federation.sync_client(0)
    federation.sync_client(1)
    federation.step_model()
    state, initial_weights = federation.clients[0][1], federation.initial_weights.clone()
    state = {"lost": {}, "stale": stale, "other client": federation.clients[1][1]}.get(fault, state)
    if fault == "flipped":
        state["levels"][5] += 1
    if fault == "initial_weights":
        initial_weights[5] = initial_weights[5].nextafter(torch.tensor(1.0))
    with pytest.raises(ChecksumMismatchError):
        receive_update(federation.build_update(0), state, initial_weights, SMALL)
    repair = build_update(federation.publisher, 0, None)
    repaired, _ = receive_update(repair, state, federation.initial_weights, SMALL)
    assert torch.equal(repaired, federation.get_published_model(0))


@pytest.mark.parametrize("fault", [None, "levels", "initial weights"])
def test_an_update_that_is_never_serialized_is_checked_too(fault):
    federation = Federation()
    federation.step_model()
    federation.sync_client(0)
    federation.step_model(0.01)
    state, initial_weights = federation.clients[0][1], federation.initial_weights.clone()
    state["levels"][5] += 8 * (fault == "levels")
    initial_weights[5] += fault == "initial weights"
    update = federation.publisher.build_update(0, 1)
    with pytest.raises(ChecksumMismatchError) if fault else nullcontext():
        model, _ = receive_update(update, state, initial_weights, SMALL)
        assert model.equal(federation.get_published_model(0))


def test_receiving_leaves_the_stored_state_as_it_was_so_a_request_can_be_repeated():
    federation = Federation()
    federation.step_model()
    federation.sync_client(0)
    federation.step_model(0.01)
    arguments = (
        federation.build_update(0),
        federation.clients[0][1],
        federation.initial_weights,
        SMALL,
    )
    assert torch.equal(receive_update(*arguments)[0], receive_update(*arguments)[0])


@pytest.mark.parametrize("stop", [0, 1, 2, 9])
def test_a_restored_publisher_sends_the_same_bytes(stop, tmp_path):
    federation, scales = Federation(), [1e-5, 1e-4, 1e-2, 0, 1e-3, 0.3] * 2
    for scale in scales[:stop]:
        federation.step_model(scale)
    write_tensors(tmp_path / "state", federation.publisher.snapshot_state()())
    restored = SYNC.create_publisher(federation.initial_weights, SMALL, 0)
    restored.restore(read_tensors(tmp_path / "state")[0], federation.model, stop)
    for scale in scales[stop:]:
        federation.step_model(scale)
        restored.observe_cohort(CohortSummary(federation.delta, 8, 1))
        restored.publish(federation.model, federation.version)
        for state in (None, *range(federation.version + 1)):
            assert build_update(restored, 7, state) == build_update(federation.publisher, 7, state)


@pytest.mark.parametrize(("layout", "rounds"), [(SMALL, MAX_VERSIONS + 10), (LARGE, 90)])
def test_the_servers_memory_grows_with_neither_rounds_nor_clients(layout, rounds):
    def count_tensor_bytes():
        return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor)

    gc.collect()
    baseline, federation, used = count_tensor_bytes(), Federation(layout), []
    for _ in range(2):
        for _ in range(rounds):
            federation.step_model(4e-3)
            build_update(federation.publisher, federation.version, federation.version - 1)
        used.append(count_tensor_bytes() - baseline)
    assert 0 < used[1] < 1.1 * used[0]
