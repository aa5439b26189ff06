import itertools

import torch

from workloads import tensors
from workloads.tensors import PixelTransform, TensorExamples, crop_and_flip


def test_every_crop_and_flip_occurs_and_nothing_else():
    image = torch.arange(1, 3 * 8 * 10 + 1, dtype=torch.uint8).view(3, 8, 10)
    padded = torch.nn.functional.pad(image, (4, 4, 4, 4))
    crops = [padded[:, y : y + 8, x : x + 10] for y, x in itertools.product(range(9), repeat=2)]
    possible = {view.numpy().tobytes() for crop in crops for view in (crop, crop.flip(-1))}
    drawn = crop_and_flip(image.expand(3000, -1, -1, -1), torch.Generator().manual_seed(0))
    assert {view.numpy().tobytes() for view in drawn} == possible


def test_only_training_is_augmented_and_only_by_its_generator():
    pixels = torch.arange(4 * 64, dtype=torch.uint8).view(4, 1, 8, 8)
    prepare = PixelTransform(torch.tensor(1.0), torch.tensor(2.0), augment=True)
    examples = TensorExamples(pixels, torch.arange(4), prepare)

    def inputs(seed):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return next(examples.iterate_batches(torch.arange(4), 4, generator))[0]

    assert inputs(None).equal((pixels.float() - 1) / 2)
    assert inputs(1).equal(inputs(1))
    assert not inputs(1).equal(inputs(2))


def test_batches_keep_the_requested_order_across_chunks(monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_VALUE_COUNT", 7)
    examples = TensorExamples(torch.arange(20.0)[:, None], torch.arange(20))
    order = torch.arange(19, 8, -1)
    batches = list(examples.iterate_batches(order, 3))
    assert [targets.tolist() for _, targets in batches] == [b.tolist() for b in order.split(3)]
    assert all(inputs[:, 0].equal(targets.float()) for inputs, targets in batches)
    assert not list(examples.iterate_batches(order[:0], 3))
