import pytest
import torch

from workloads.models.gpt import GPT, _compute_rotations, _rotate_pairs, gpt
from workloads.source import Description


def test_a_position_s_logits_depend_only_on_the_bytes_up_to_it():
    torch.manual_seed(0)
    model, tokens = GPT(width=64, depth=2), torch.randint(256, (3, 9))
    logits = model(tokens)
    assert logits.shape == (3, 9, 256)
    torch.testing.assert_close(model(tokens[:, :4]), logits[:, :4])
    swapped = model(tokens[:, [1, 0, *range(2, 9)]])
    assert not torch.allclose(swapped[:, -1], logits[:, -1])


def test_rotary_positions_multiply_pairs_by_the_paper_s_complex_factors():
    x = torch.randn(7, 32, generator=torch.Generator().manual_seed(0))
    angles = torch.tensor([[m * 10_000 ** (-i / 16) for i in range(16)] for m in range(7)])
    expected = torch.complex(*x.chunk(2, 1)) * torch.exp(1j * angles)
    actual = _rotate_pairs(x, *_compute_rotations(7, x.device))
    torch.testing.assert_close(actual, torch.cat([expected.real, expected.imag], 1))


@pytest.mark.parametrize(
    ("arguments", "outputs", "message"),
    [
        ({"width": 50}, 256, "width=50 must be a positive multiple of 32"),
        ({"depth": 0}, 256, "depth=0 must be at least 1"),
        ({}, 257, "model=gpt needs sequences of bytes"),
    ],
)
def test_a_bad_size_is_named(arguments, outputs, message):
    with pytest.raises(ValueError, match=message):
        gpt(Description(input_shape=(8,), outputs=outputs, classes=None), **arguments)


def test_images_are_refused_before_the_run(simulate):
    with pytest.raises(ValueError, match="model=gpt needs sequences of bytes"):
        simulate("model=gpt")
