"""A private step against its definition: each example alone, clipped, summed, plus noise."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.privacy.audit import remove_noise
from client_app.training.private_model import PrivacyUnits, PrivateJob, PrivateModel
from conf.schema import Local
from storage.privacy_ledger import RunBudget
from strategies.algorithm import Correction
from workloads.models.gpt import GPT
from workloads.module import FlatModel
from workloads.source import Description
from workloads.task import Task
from workloads.tensors import TensorExamples

EXAMPLE_COUNT, NOISY_COUNT, CLIP_NORM = 7, 10, 0.5


class Centering(nn.Linear):
    """It mixes the examples of a batch."""

    def forward(self, x):
        return super().forward(x - x.mean(0) / 2)


class Remembering(nn.Linear):
    """It carries each example to the next one, and branches on values."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("previous", torch.zeros(4))

    def forward(self, x):
        outputs = super().forward(x + self.previous if x.sum() > -100 else x)
        self.previous = x[0].clone()
        return outputs


def create_tied_mlp():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.ReLU(inplace=True), layer, nn.Tanh(), nn.Linear(4, 3))


def create_cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(64, 3)
    )


def train_step(module, inputs, targets, *, rate=1.0):
    """Return the model and the result of one step at a learning rate of 1."""
    kind, class_count = ("tokens", 256) if targets.dim() > 1 else ("table", 3)
    description = Description(
        input_shape=(),
        outputs=class_count,
        classes=None if kind == "tokens" else ("a", "b", "c"),
        preprocessing={"kind": kind},
    )
    flat, indices = FlatModel(module, torch.device("cpu")), torch.arange(len(inputs))
    local = Local(epochs=1, batch_size=3, lr=1.0)
    model = PrivateModel(flat, Task(description=description), local, CLIP_NORM)
    budget = RunBudget(
        epsilon=3,
        delta=1e-5,
        count_epsilon=0,
        unit_count=NOISY_COUNT,
        sampling_rate=rate,
        noise_multiplier=4,
        max_step_count=1,
        step_count=1,
    )
    job = PrivateJob(
        model=flat.copy_weights(),
        buffers=flat.copy_buffers(),
        correction=Correction(),
        examples=TensorExamples(inputs, targets),
        indices=indices,
        epochs=1,
        batch_size=3,
        lr=1.0,
        seed=0,
        units=PrivacyUnits(indices, None),
        budget=budget,
        charged_step_count=1,
    )
    return model, model.train_privately(job)


def compute_expected_delta(module, inputs, targets):
    total = 0
    for example, target in zip(inputs, targets, strict=True):
        fresh = copy.deepcopy(module)
        logits = fresh(example[None]).flatten(0, -2)
        nn.functional.cross_entropy(logits, target.view(-1)).backward()
        gradient = torch.cat([p.grad.flatten() for p in fresh.parameters() if p.requires_grad])
        total += gradient * min(1, CLIP_NORM / gradient.norm())
    return -total / NOISY_COUNT


MODELS = {
    "tied": (create_tied_mlp, (4,), "sum_by_layer"),
    "cnn": (create_cnn, (2, 4, 4), "sum_by_layer"),
    "frozen base": (
        lambda: nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3, bias=False)),
        (4,),
        "sum_by_layer",
    ),
    "gpt": (lambda: GPT(32, 1), None, "sum_by_layer"),
    "softmax over the batch": (
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmax(0), nn.Linear(4, 3)),
        (4,),
        "sum_with_vmap",
    ),
    "centering": (lambda: Centering(4, 3), (4,), "sum_with_vmap"),
    "remembering": (Remembering, (4,), "clip_single_example"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_sums_each_examples_own_clipped_gradient(name):
    torch.manual_seed(0)
    create_module, shape, method = MODELS[name]
    if shape is None:
        inputs, targets = torch.randint(256, (2, EXAMPLE_COUNT, 5))
    else:
        inputs, targets = torch.randn(EXAMPLE_COUNT, *shape), torch.randint(3, (EXAMPLE_COUNT,))
    expected = compute_expected_delta(module := create_module(), inputs, targets)
    with remove_noise():
        model, result = train_step(module, inputs, targets)
    torch.testing.assert_close(result.delta, expected, atol=1e-6, rtol=1e-4)
    assert model._method.__name__ == method
    assert result.loss == 0
    assert not any(buffer.any() for buffer in result.buffers)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["tied", "cnn", "centering", "remembering"])
def test_an_example_that_is_not_finite_contributes_nothing(name, value):
    torch.manual_seed(0)
    create_module, shape, _ = MODELS[name]
    inputs, targets = torch.randn(EXAMPLE_COUNT, *shape), torch.randint(3, (EXAMPLE_COUNT,))
    expected = compute_expected_delta(module := create_module(), inputs[1:], targets[1:])
    inputs[0] = value
    with remove_noise():
        _, result = train_step(module, inputs, targets)
    torch.testing.assert_close(result.delta, expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("example_count", [0, 5])
def test_an_empty_sample_is_a_step_with_the_full_noise(example_count):
    inputs, targets = torch.ones(example_count, 20_000), torch.zeros(example_count).long()
    _, result = train_step(nn.Linear(20_000, 3), inputs, targets, rate=1e-12)
    assert result.delta.std() * 1e-12 == pytest.approx(4 * CLIP_NORM / NOISY_COUNT, rel=0.03)


def test_a_sample_has_one_random_row_of_each_person():
    person_ids = np.array([9, 5, 7, 5, 5, 7, 1])
    units = PrivacyUnits(torch.arange(1, 7), person_ids)
    samples = torch.stack([units.sample_examples(1.0) for _ in range(100)])
    assert len(units) == 3
    assert (person_ids[samples] == [1, 5, 7]).all()
    assert samples.unique().tolist() == [1, 2, 3, 4, 5, 6]
