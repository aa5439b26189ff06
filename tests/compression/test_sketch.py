import pytest
import torch

from compression.codec import Layout, LinearPayload
from compression.errors import WireError
from compression.sketch import SharedSketch

LAYOUT = Layout(((40, 300), (0, 3), (1,), (7,), (900,)))


def create_codec(relative_variance):
    tolerance = relative_variance * (1 + relative_variance)
    return SharedSketch(tolerances=tolerance, max_relative_variance=64)


def create_vector(seed):
    """Heavy-tailed, as an embedding's delta is."""
    return torch.randn(LAYOUT.size, generator=torch.Generator().manual_seed(seed)) ** 3


def test_the_sum_of_sketches_decodes_to_the_sketch_of_the_sum():
    codec, vectors = create_codec(8), [create_vector(seed) for seed in range(3)]
    total = sum(codec.compress(v, LAYOUT, seed=5, round=1).coefficients for v in vectors)
    expected = codec.decode(codec.encode(sum(vectors), LAYOUT, seed=5), LAYOUT)
    actual = codec.decompress(LinearPayload(codec, 5, total), LAYOUT)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("relative_variance", [1.2, 12])
def test_a_sketch_is_unbiased_and_has_the_variance_of_a_count_sketch(relative_variance):
    codec, vector, count = create_codec(relative_variance), create_vector(0), 150
    decoded = [codec.decode(codec.encode(vector, LAYOUT, seed=s), LAYOUT) for s in range(count)]
    size = LAYOUT.sizes[0]
    errors = (torch.stack(decoded) - vector)[:, :size].double()
    bucket_count = codec.list_segments(LAYOUT, {})[0].size
    expected = (size / bucket_count - 1) * float(vector[:size].square().sum())
    assert errors.square().sum(1).mean() == pytest.approx(expected, rel=0.15)
    assert errors.mean(0).square().sum() == pytest.approx(expected / count, rel=0.25)


def test_earlier_sums_lower_the_noise_of_a_sum_and_add_no_bias():
    generator, layout, codec = (
        torch.Generator().manual_seed(0),
        Layout(((60, 200),)),
        create_codec(8),
    )

    def draw_normal(*shape):
        return torch.randn(shape, generator=generator)

    def decode_sum(matrix, seed, state):
        payload = codec.compress(matrix.view(-1), layout, seed=seed, round=1)
        return codec.decode_sum(payload, layout, state)

    left, right, state = draw_normal(60, 8), draw_normal(8, 200), {}
    for seed in range(40):
        state = decode_sum(left @ draw_normal(8, 8) @ right, seed, state).state
    remainder = 2 * draw_normal(60, 200)
    matrix = left @ draw_normal(8, 8) @ right + remainder
    estimates = torch.stack([decode_sum(matrix, seed, state).vector for seed in range(50, 100)])
    errors = estimates - matrix.view(-1)
    # The remainder's V of 8, over the four fifths of the buckets that the fit leaves.
    assert errors.square().sum(1).mean() < 1.3 * 9 / 0.8 * remainder.square().sum()
    assert errors.square().sum(1).mean() < 0.2 * 8 * matrix.square().sum()
    for part in (remainder, matrix - remainder):
        assert abs(errors.mean(0) @ part.view(-1)) < 0.03 * part.square().sum()


def test_a_tensor_with_a_low_tolerance_is_sent_whole():
    codec, vector = create_codec(0.5), create_vector(1)
    actual = codec.decode(codec.encode(vector, LAYOUT, seed=2), LAYOUT)
    torch.testing.assert_close(actual, vector, atol=1e-4, rtol=0)


def test_a_truncated_sketch_is_rejected():
    codec = create_codec(4)
    with pytest.raises(WireError, match="the sketch has"):
        codec.decode(codec.encode(create_vector(0), LAYOUT)[:-4], LAYOUT)
