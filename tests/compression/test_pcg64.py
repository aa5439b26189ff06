import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from compression import pcg64

CPU = torch.device("cpu")


@given(seed=st.integers(0, 2**63), counts=st.lists(st.integers(0, 3000), max_size=3))
def test_computed_words_continue_numpy_s_stream(seed, counts):
    generator, reference = np.random.PCG64(seed), np.random.PCG64(seed)
    for count in counts:
        actual = pcg64.compute_words(generator, count, CPU).numpy().view(np.uint64)
        assert np.array_equal(actual, reference.random_raw(count))


def test_a_draw_longer_than_the_table_is_computed_in_chunks(monkeypatch):
    monkeypatch.setattr(pcg64, "_MAX_TABLE_LENGTH", 64)
    pcg64._build_table.cache_clear()
    actual = pcg64.compute_words(np.random.PCG64(7), 1000, CPU).numpy().view(np.uint64)
    pcg64._build_table.cache_clear()
    assert np.array_equal(actual, np.random.PCG64(7).random_raw(1000))
