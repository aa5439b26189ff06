import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from compression import scheme
from compression.codec import Layout, compress_delta
from compression.dense import Dense
from compression.errors import WireError
from compression.sign import ScaledSign
from compression.topk import TopK

values = st.floats(-1024, 1024, width=32, allow_subnormal=False)
vectors = arrays(np.float32, st.integers(1, 300), elements=values).map(torch.from_numpy)
ratios = st.floats(0.001, 1)
CODECS = [Dense(), ScaledSign(), TopK(0.25)]


def create_flat_layout(size):
    return Layout(((size,),))


def round_trip(codec, vector):
    layout = create_flat_layout(len(vector))
    return codec.decode(codec.encode(vector, layout), layout)


def compute_squared_norm(vector):
    return float(vector.double().square().sum())


@given(vectors)
def test_dense_is_exact(vector):
    assert round_trip(Dense(), vector).equal(vector)


def test_scaled_sign_is_the_mean_magnitude_times_the_sign():
    assert round_trip(ScaledSign(), torch.tensor([3.0, -1.0, 0.0, -4.0])).tolist() == [2, -2, 2, -2]


@given(vectors)
def test_scaled_sign_loses_what_the_paper_says(vector):
    explained = float(vector.double().abs().sum()) ** 2 / len(vector)
    error = compute_squared_norm(round_trip(ScaledSign(), vector) - vector)
    assert error == pytest.approx(
        compute_squared_norm(vector) - explained, abs=1e-5 * compute_squared_norm(vector) + 1e-30
    )


def test_scaled_sign_of_a_million_parameters_takes_125_004_bytes():
    assert len(ScaledSign().encode(torch.randn(10**6), create_flat_layout(10**6))) == 125_004


@given(vectors, ratios)
def test_top_k_keeps_the_largest_exactly_and_meets_its_bound(vector, ratio):
    decoded = round_trip(TopK(ratio), vector)
    is_selected = decoded != 0
    assert decoded[is_selected].equal(vector[is_selected])
    assert is_selected.sum() <= np.ceil(ratio * len(vector))
    if is_selected.any() and not is_selected.all():
        assert vector[is_selected].abs().min() >= vector[~is_selected].abs().max()
    assert compute_squared_norm(decoded - vector) <= (1 - ratio + 1e-9) * compute_squared_norm(
        vector
    )


def test_top_k_takes_40_bits_an_entry_at_one_in_64():
    assert (
        len(TopK(1 / 64).encode(torch.randn(64_000), create_flat_layout(64_000))) == 1000 * 40 // 8
    )


@pytest.mark.parametrize(
    "compression", [scheme.sign(), scheme.topk(ratio=0.1)], ids=["sign", "topk"]
)
@given(deltas=arrays(np.float32, st.tuples(st.integers(1, 8), st.integers(1, 40)), elements=values))
def test_what_was_sent_plus_the_residual_is_the_sum_of_the_deltas(compression, deltas):
    layout, residual = create_flat_layout(deltas.shape[1]), None
    decoded = torch.zeros(layout.size)
    for delta in torch.from_numpy(deltas):
        payload, residual = compress_delta(
            compression.upload,
            delta.clone(),
            residual,
            {},
            layout,
            error_feedback=True,
            seed=0,
            round=1,
        )
        decoded += compression.upload.decode(payload.serialize(), layout, seed=0)
    np.testing.assert_allclose(decoded + residual, deltas.sum(0), atol=1e-5 * np.abs(deltas).sum())


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("change", [lambda p: b"", lambda p: p[:-1], lambda p: p + b"\0"])
def test_a_short_or_oversized_payload_is_rejected(codec, change):
    with pytest.raises(WireError, match="bytes"):
        codec.decode(
            change(codec.encode(torch.randn(20), create_flat_layout(20))), create_flat_layout(20)
        )


@pytest.mark.parametrize("codec", CODECS)
def test_a_payload_is_rejected_before_anything_is_allocated_for_it(codec):
    with pytest.raises(WireError):
        codec.decode(bytes(64), create_flat_layout(2**50))


@pytest.mark.parametrize("codec", CODECS[1:])
@given(data=st.data(), size=st.integers(1, 40))
def test_any_bytes_of_the_right_length_are_rejected_or_give_a_finite_vector(codec, data, size):
    length = len(codec.encode(torch.ones(size), create_flat_layout(size)))
    try:
        vector = codec.decode(
            data.draw(st.binary(min_size=length, max_size=length)), create_flat_layout(size)
        )
    except WireError:
        return
    assert vector.shape == (size,) and vector.isfinite().all()
