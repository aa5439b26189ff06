import math

import pytest
import torch

from compression.codec import Layout
from compression.lowrank import LowRankRotation
from compression.rotation import draw_signs, get_block_shape, rotate_blocks, unrotate_blocks

LAYOUT = Layout(((64, 8, 4, 4), (64,), (0, 3), (), (300, 40), (10, 40)))
CODEC = LowRankRotation(tolerances=10, max_relative_variance=128)


def create_delta():
    """As in a real delta, each large tensor is a few strong directions and a weak remainder."""
    torch.manual_seed(0)
    vector = 0.2 * torch.randn(LAYOUT.size)
    for tensor, shape in zip(vector.split(LAYOUT.sizes), LAYOUT.shapes, strict=True):
        if len(tensor) > 1000:
            tensor += (torch.randn(shape[0], 2) @ torch.randn(2, len(tensor) // shape[0])).ravel()
    return vector


def round_trip(vector, seed=0, codec=CODEC, layout=LAYOUT):
    return codec.decode(codec.encode(vector, layout, seed=seed), layout)


@pytest.mark.parametrize("size", [1, 2, 33, 1025, 4099, 2**17 + 1, 400_003])
def test_the_rotation_is_orthogonal(size):
    blocks = torch.randn(get_block_shape(size))
    assert size <= blocks.numel() <= size * 9 / 8 + 1
    signs = draw_signs(0, blocks.numel(), torch.device("cpu")).view_as(blocks)
    rotated = rotate_blocks(blocks, signs)
    torch.testing.assert_close(rotated.norm(dim=1), blocks.norm(dim=1), rtol=1e-4, atol=0)
    torch.testing.assert_close(unrotate_blocks(rotated, signs), blocks)


def test_blocks_of_different_magnitudes_are_each_unbiased():
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randn(3, 2**17, generator=generator) * torch.tensor([[1.0], [0.01], [0.0]])
    layout = Layout(((blocks.numel(),),))
    decoded = round_trip(blocks.view(-1), layout=layout).view_as(blocks)
    projections = (decoded * blocks).sum(1) / blocks.square().sum(1)
    assert projections[:2].tolist() == pytest.approx([1, 1], rel=0.02)
    assert decoded[2].abs().max() < 1e-20


@pytest.mark.parametrize("kind", ["typical", "spike"])
def test_the_upload_is_unbiased(kind):
    vector, count = create_delta(), 100
    if kind == "spike":
        vector[5] = 3 * vector.norm()
    layout = LAYOUT if kind == "typical" else Layout(((LAYOUT.size,),))
    errors = (
        torch.stack([round_trip(vector, seed, layout=layout) for seed in range(count)]) - vector
    )
    # The variance of a mean of independent, centred errors falls with their count; a bias stays.
    ratio = errors.mean(0).square().sum() / errors.square().sum(1).mean()
    assert float(count * ratio) == pytest.approx(1, abs=0.1)
    assert abs(errors.mean(0) @ vector) < 0.005 * (vector @ vector)


@pytest.mark.parametrize("relative_variance", [0.5, 2, 20])
def test_white_noise_gets_the_variance_of_its_tolerance_near_the_rate_distortion_bound(
    relative_variance,
):
    layout = Layout(((2**16,),))
    vector = torch.randn(layout.size, generator=torch.Generator().manual_seed(0))
    codec = LowRankRotation(relative_variance * (1 + relative_variance), 128)
    data = codec.encode(vector, layout)
    variance = float((codec.decode(data, layout) - vector).square().mean())
    assert variance == pytest.approx(relative_variance, rel=0.15)
    assert 8 * len(data) < 1.55 * layout.size * math.log2(1 + 1 / variance) / 2


def test_each_tensor_follows_its_own_tolerance():
    layout, vector = Layout(((4096,), (4096,))), torch.randn(8192)
    errors = round_trip(vector, 0, LowRankRotation((0.11, 6), 128), layout) - vector
    assert errors.view(2, -1).square().mean(1).tolist() == pytest.approx([0.1, 2], rel=0.2)


def test_factors_reduce_both_bytes_and_error():
    vector, flat_layout = create_delta(), Layout(tuple((size,) for size in LAYOUT.sizes))
    assert len(CODEC.encode(vector, LAYOUT)) < len(CODEC.encode(vector, flat_layout))
    flat_error = (round_trip(vector, layout=flat_layout) - vector).square().sum()
    assert (round_trip(vector) - vector).square().sum() < flat_error / 2


def test_the_bytes_depend_only_on_the_vector_and_the_seed():
    vector = create_delta()
    first = CODEC.encode(vector, LAYOUT, seed=1)
    assert torch.equal(vector, create_delta())
    assert first == CODEC.encode(vector, LAYOUT, seed=1) != CODEC.encode(vector, LAYOUT, seed=2)


def test_zero_tensors_and_zero_rows_get_no_noise():
    assert not round_trip(torch.zeros(LAYOUT.size)).any()
    vector = create_delta()
    _, bias, _, _, table, _ = vector.split(LAYOUT.sizes)
    bias.zero_()
    table.view(300, 40)[::3] = 0
    assert torch.equal(round_trip(vector) == 0, vector == 0)


@pytest.mark.parametrize("scale", [1e-24, 1e-12, 1, 1e12, 1e24])
@pytest.mark.parametrize("kind", ["typical", "constant", "spike"])
def test_a_small_tolerance_gives_a_small_error_at_any_scale(kind, scale):
    vector = {
        "typical": create_delta(),
        "constant": torch.ones(LAYOUT.size),
        "spike": torch.eye(1, LAYOUT.size)[0],
    }[kind]
    actual = round_trip(vector * scale, codec=LowRankRotation(1e-4, 128)) / scale
    assert (actual - vector).norm() <= 0.011 * vector.norm()


def test_a_tensor_with_a_tiny_delta_keeps_its_relative_precision():
    vector, bias = create_delta(), LAYOUT.slices[1]
    vector[bias] *= 1e-4
    assert (round_trip(vector) - vector)[bias].norm() < 0.7 * vector[bias].norm()
