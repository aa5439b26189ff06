import random
import tracemalloc

import pytest
import torch

from compression.codec import Layout, compress_delta
from compression.errors import ChecksumMismatchError, WireError
from compression.sync import CohortSummary
from compression.twoway import twoway
from tests.compression.test_dithered import build_update, receive_update

LAYOUT = Layout(((64, 128), (64,), (10, 64)))


def corrupt_payload(payload, count):
    """Noise, cuts, insertions and changed bytes, half of them in the header."""
    rng = random.Random(0)
    for _ in range(count):
        data = bytearray(payload)
        at = rng.randrange(rng.choice([40, len(data)]))
        match rng.randrange(5):
            case 0:
                data[at:] = rng.randbytes(rng.randrange(200))
            case 1:
                del data[at : at + rng.choice([1, len(data)])]
            case 2:
                data[at:at] = rng.randbytes(rng.randrange(1, 5))
            case 3:
                data[at] ^= 1 << rng.randrange(8)
            case 4:
                data[at : at + 2] = rng.choice([b"\0\0", b"\xff\xff", b"\x80\x7f", b"\x80\x71"])
        yield memoryview(bytes(data))


@pytest.fixture
def vectors():
    torch.manual_seed(0)
    delta = torch.randn(LAYOUT.size)
    delta[: 64 * 128] += 3 * torch.outer(torch.randn(64), torch.randn(128)).ravel()
    return torch.randn(LAYOUT.size), delta


@pytest.fixture
def memory_limit():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


@pytest.mark.filterwarnings("error")
def test_any_upload_gives_an_error_or_a_finite_vector(vectors, memory_limit):
    codec, rejected_count = twoway().upload, 0
    for data in corrupt_payload(codec.encode(vectors[1], LAYOUT, seed=0, round=1), 1000):
        try:
            vector = codec.decode(data, LAYOUT, seed=0)
        except WireError:
            rejected_count += 1
        else:
            assert vector.shape == (LAYOUT.size,)
            assert vector.isfinite().all()
    assert 500 < rejected_count < 1000


@pytest.mark.filterwarnings("error")
def test_any_download_gives_an_error_or_the_published_model(vectors, memory_limit):
    sync, (weights, delta) = twoway().sync, vectors
    publisher = sync.create_publisher(weights, LAYOUT, 0)
    publisher.observe_cohort(CohortSummary(delta, 1, 1))
    publisher.publish(weights + 0.1 * delta, 1)
    _, state = receive_update(build_update(publisher, 0, None), {}, weights, LAYOUT)
    publisher.publish(weights + 0.2 * delta, 2)
    update = build_update(publisher, 0, 1)
    published, rejected_count = receive_update(update, state, weights, LAYOUT)[0], 0
    for data in corrupt_payload(update, 1000):
        try:
            assert torch.equal(receive_update(data, state, weights, LAYOUT)[0], published)
        except (WireError, ChecksumMismatchError):
            rejected_count += 1
    assert rejected_count > 900


def test_coarseness_trades_bytes_for_error_in_both_directions(vectors):
    weights, delta = vectors
    lengths, errors = [], []
    for coarseness in (0.01, 0.25, 1, 4):
        scheme = twoway(coarseness=coarseness)
        publisher = scheme.sync.create_publisher(weights, LAYOUT, 0)
        publisher.observe_cohort(CohortSummary(0.1 * delta, 1, 1))
        publisher.publish(model := weights + 0.1 * delta, 1)
        up, down = (
            scheme.upload.encode(delta, LAYOUT, seed=0, round=1),
            build_update(publisher, 0, 0),
        )
        lengths.append([len(up), len(down)])
        actual = scheme.upload.decode(up, LAYOUT, seed=0)
        received, _ = receive_update(down, {}, weights, LAYOUT)
        errors.append([(actual - delta).norm(), (received - model).norm()])
    assert (torch.tensor(lengths).diff(dim=0) < 0).all()
    assert (torch.tensor(errors).diff(dim=0) > 0).all()


@pytest.mark.parametrize("coarseness", [0, -1, 101, float("nan")])
def test_a_coarseness_out_of_range_is_rejected(coarseness):
    with pytest.raises(ValueError, match=r"must be from 0\.01 to 100"):
        twoway(coarseness=coarseness)


@pytest.mark.parametrize("coarseness", [1, 100])
def test_an_error_that_is_fed_back_stays_bounded_for_clients_that_remember(vectors, coarseness):
    codec = twoway(coarseness=coarseness).for_clients_that_remember().upload
    delta, error = vectors[0], 0
    for seed in range(30):
        corrected = delta - error
        error = (
            codec.decode(codec.encode(corrected, LAYOUT, seed=seed, round=1), LAYOUT, seed=0)
            - corrected
        )
    # With a gain of g a round, the error's energy settles at g / (1 - g) of the delta's.
    assert error.square().sum() < 1.1 * 0.5 / (1 - 0.5) * delta.square().sum()


@pytest.mark.parametrize("tolerance", [0.1, 6, 100])
def test_partial_feedback_bounds_the_sum_of_the_errors_without_delay(vectors, tolerance):
    scheme, delta, residual = twoway(), vectors[0], None
    state, errors = {"tolerances": torch.full((3,), tolerance)}, []
    for seed in range(120):
        sign = (-1) ** seed
        payload, residual = compress_delta(
            scheme.upload,
            sign * delta,
            residual,
            state,
            LAYOUT,
            error_feedback=True,
            seed=seed,
            round=1,
        )
        errors.append(scheme.upload.decode(payload.serialize(), LAYOUT) - sign * delta)
    errors = torch.stack(errors)
    # Independent errors would give a ratio of 1, and a delayed delta would leave a projection.
    assert errors.sum(0).square().sum() < 0.15 * errors.square().sum()
    assert abs((errors[0::2] - errors[1::2]).mean(0) @ delta) < 0.05 * (delta @ delta)
    assert (errors.sum(0) + residual).norm() < 0.05 * residual.float().norm()


def test_scaffold_stays_stable_when_every_client_comes_every_round(simulate):
    settings = ("strategy=scaffold", "clients.total=3", "rounds=25", "local.batch_size=100")
    expected, actual = (simulate(*settings, f"compression={name}") for name in ("none", "twoway"))
    assert actual.metrics[-1]["test_loss"] < 1.15 * expected.metrics[-1]["test_loss"]
