"""The arithmetic and the keys of a secure sum, without a round around them."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from compression.codec import Segment
from compression.errors import WireError
from strategies.round.secure.fixed_point import (
    Contribution,
    Quantization,
    Term,
    decode_sum,
    encode_contribution,
)
from strategies.round.secure.keys import MaskingKey, certify_site
from strategies.round.secure.ranges import RangePredictor
from strategies.round.secure.ring import RingVector


def open_sum(vectors, quantization, is_dithered=True):
    size = len(vectors[0])
    total = quantization.create_vector(0, [size])
    for rank, values in enumerate(vectors):
        term = Term(0, size, 1.0, float(np.abs(values).max()), False, is_dithered)
        contribution = Contribution([], [term], values, values[:0])
        encoded = encode_contribution(contribution, quantization, 7, rank / len(vectors))
        total.add_serialized(encoded.serialize())
    return decode_sum(total, len(vectors), [is_dithered])


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 64)), max_size=4), st.randoms())
def test_masks_cancel_and_leave_the_sum_of_python_s_integers(shapes, random):
    sizes, bit_counts = [size for size, _ in shapes], [bits for _, bits in shapes]
    first, second, total = (RingVector(1, sizes, bit_counts) for _ in range(3))
    expected = []
    for left, right, bits in zip(first.segments, second.segments, bit_counts, strict=True):
        sums = [random.randrange(-(2**bits) // 2, 2**bits // 2) for _ in left]
        left[:] = parts = [random.randrange(2**bits) for _ in left]
        right[:] = [(value - part) % 2**bits for value, part in zip(sums, parts, strict=True)]
        expected.append(sums)
    first.header, second.header, key = [-(2**100)], [3], random.randbytes(32)
    total.add_serialized(first.add_masks([(1, key)]).serialize())
    total.add_serialized(second.add_masks([(-1, key)]).serialize())
    assert total.get_signed_header() == [3 - 2**100]
    assert [total.get_signed_segment(i).tolist() for i in range(len(sizes))] == expected


def test_an_upload_of_the_wrong_length_changes_nothing():
    total = RingVector(1, [9], [5])
    with pytest.raises(WireError, match="has 23 bytes"):
        total.add_serialized(b"\xff" * 23)
    assert total.serialize() == bytes(16 + 6)


@pytest.mark.parametrize("client_count", [2, 10])
def test_rounding_is_unbiased_and_adds_a_twelfth_for_each_client(client_count):
    vectors = np.random.default_rng(0).normal(0.3, 1, (client_count, 50_000))
    opened = open_sum(vectors, Quantization([8], np.ones(1, np.float32)))
    errors = opened.segments[0] - vectors.sum(0)
    assert opened.has_valid_checksum
    assert abs(errors.mean()) < 0.02
    assert errors.var() == pytest.approx((client_count + 1) / 12, rel=0.05)


@pytest.mark.parametrize("excess", [[32.0], [32.0, -32.0], [2.0**45], [1e22]])
def test_a_sum_that_wraps_is_unusable_and_the_fitted_range_holds_it(excess):
    vectors = np.random.default_rng(0).normal(size=(3, 70_000))
    vectors[0, 100 : 100 + len(excess)] += excess
    predictor = RangePredictor({}, [Segment(70_000, 0.15)], 0, 3)
    narrow = Quantization([5], np.ones(1, np.float32))
    opened = open_sum(vectors, narrow)
    assert not predictor.is_usable(opened, narrow, is_fitted=True)
    fitted = predictor.fit_quantization(opened.bounds)
    opened, step = open_sum(vectors, fitted), float(fitted.steps[0])
    assert predictor.is_usable(opened, fitted, is_fitted=True)
    assert np.abs(opened.segments[0] * step - vectors.sum(0)).max() <= 3 * step


def test_an_exact_sum_is_requested_again_if_its_step_was_too_coarse():
    vectors, segments = np.random.default_rng(0).normal(size=(3, 100)), [Segment(100, 0.0)]
    first = RangePredictor({}, segments, 0, 3)
    fitted = first.fit_quantization(np.array([12.0]))
    state = first.compute_next_state(open_sum(vectors, fitted, False), fitted)
    second = RangePredictor(state, segments, 0, 3)
    predicted = second.predict_quantization()
    is_usable = [
        second.is_usable(open_sum(scale * vectors, predicted, False), predicted, is_fitted=False)
        for scale in (1e-3, 0.5, 2, 1e3)
    ]
    assert is_usable == [False, True, True, False]


def create_key(authority, name, curve=None, signer=None):
    """With a `curve`, the site has generated its own key."""
    key = ec.generate_private_key(curve or ec.SECP256R1())
    certificate = certify_site(signer or authority, name, key.public_key() if curve else key)
    return MaskingKey(name, key, authority.public_key(), certificate)


@pytest.mark.parametrize("curve", [ec.SECP256R1(), ec.SECP384R1(), ec.SECP521R1()])
def test_sites_with_any_of_ssh_keygen_s_curves_agree_on_a_secret(curve):
    authority = ec.generate_private_key(ec.SECP256R1())
    first, second = create_key(authority, "a"), create_key(authority, "b", curve)
    (peer, secret), (_, other_secret) = (
        first.verify_peer(second.credential),
        second.verify_peer(first.credential),
    )
    assert (peer, secret) == (second.peer, other_secret)


@pytest.mark.parametrize("curve", [None, ec.SECP256R1()])
def test_a_credential_with_any_changed_byte_or_another_signer_is_rejected(curve):
    authority, server = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    site, credential = create_key(authority, "a"), create_key(authority, "b", curve).credential
    forgeries = [create_key(authority, "b", curve, server).credential]
    for name, value in structs.asdict(credential).items():
        changed = [value[:i] + bytes([value[i] ^ 1]) + value[i + 1 :] for i in range(len(value))]
        forgeries += [structs.replace(credential, **{name: data}) for data in changed]
        forgeries += [structs.replace(credential, **{name: b""})] * bool(value)
    for forgery in forgeries:
        with pytest.raises(ValueError, match="has not certified"):
            site.verify_peer(forgery)
