import tracemalloc

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compression.errors import WireError
from compression.rice import pack_counts, unpack_counts
from compression.sparse import MAX_MAGNITUDE, Sparse, pack_sparse, unpack_sparse


def build_payload(lengths, counts):
    return msgspec.msgpack.encode([*lengths, pack_counts(np.array(counts, np.int64))])


def pack_bits(text):
    return np.packbits([int(bit) for bit in text.replace(" ", "")]).tobytes()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3) | st.integers(0, 2**32 - 1), max_size=100))
def test_counts_round_trip(counts):
    assert unpack_counts(pack_counts(np.array(counts, np.int64)), len(counts)).tolist() == counts


def test_the_rice_code_has_the_documented_layout():
    """If this fails, sites and servers no longer understand each other: raise `wire.FORMAT`."""
    # The mean is about 5, so k = 2, whose zigzag number is 4. The last count pads the block.
    unary = pack_bits("00001" + "001 1 01")
    planes = pack_bits("10" + "1" * 30) + pack_bits("01" + "0" * 30)
    assert pack_counts(np.array([9, 2, 5])) == unary + planes


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    gaps=st.lists(st.sampled_from([0, 0, 1, 7, 255, 70_000]), max_size=20),
    repeat_count=st.sampled_from([1, 100]),
    choices=st.lists(
        st.integers(-MAX_MAGNITUDE, MAX_MAGNITUDE).filter(bool) | st.just(1), min_size=1
    ),
)
def test_integers_round_trip(gaps, repeat_count, choices):
    positions = np.cumsum(np.array(gaps * repeat_count, int) + 1) - 1
    values = np.resize(np.array(choices, np.int16), len(positions))
    payload = pack_sparse(Sparse(*map(torch.from_numpy, (positions, values))))
    actual = unpack_sparse(payload, positions[-1] + 1 if gaps else 0)
    assert np.array_equal(actual.positions, positions)
    assert np.array_equal(actual.values, values)


def test_the_decoder_reads_the_documented_lists():
    payload = build_payload([3, 1, 2], [2, 300, 0, 1, 1, 0, 259, 5])
    positions, values = unpack_sparse(payload, 1000)
    assert positions.tolist() == [2, 303, 304]
    assert values.tolist() == [1, -261, 7]


@pytest.mark.parametrize("density", [0.002, 0.03, 0.2, 0.6])
def test_random_signs_cost_within_6_percent_of_their_entropy(density):
    probabilities = np.array([1 - density, density / 2, density / 2])
    vector = np.random.default_rng(0).choice([0, 1, -1], int(2000 / density), p=probabilities)
    entropy = -probabilities @ np.log2(probabilities) * len(vector)
    assert 8 * len(pack_sparse(Sparse.from_dense(torch.from_numpy(vector)))) < 1.06 * entropy


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"", "malformed"),
        (build_payload([1, 0, 0], [0]) + b"x", "malformed"),
        (build_payload([-1, 0, 0], [0]), "malformed"),
        (build_payload([1, 2, 0], [0, 0, 0]), "declares"),
        (build_payload([1, 0, 0], [1000]), "index 1,000 in a list of 1,000"),
        (build_payload([1, 1, 0], [0, 1]), "index 1 in a list of 1"),
        (build_payload([1, 0, 1], [0, 0, MAX_MAGNITUDE - 1]), "magnitude"),
        (build_payload([900, 0, 0], [0]), "too few"),
        (build_payload([1, 0, 0], [0] * 20), "needs"),
        (msgspec.msgpack.encode([1, 0, 0, pack_bits("01 1")]), "parameter"),
        (msgspec.msgpack.encode([1, 0, 0, pack_bits("0" * 62 + "1 001") + bytes(124)]), "32 bits"),
    ],
)
def test_an_invalid_payload_is_rejected_with_its_cause(payload, cause):
    with pytest.raises(WireError, match=cause):
        unpack_sparse(payload, 1000)


@pytest.mark.parametrize("declared_count", [10**8, 2**63 - 1])
def test_a_huge_declared_length_is_rejected_before_allocation(declared_count):
    payload = build_payload([declared_count, 0, 0], [0])
    tracemalloc.start()
    with pytest.raises(WireError):
        unpack_sparse(payload, 10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
