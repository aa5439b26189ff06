"""Local training against `loss.backward()` and `torch.optim.SGD`, on awkward models."""

import copy
import logging
from operator import itemgetter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from client_app.training.local_model import TrainingJob
from client_app.training.trainer import Trainer
from conf.schema import Local
from strategies.algorithm import Correction
from workloads.module import FlatModel
from workloads.source import Description
from workloads.task import Task
from workloads.tensors import map_tensors

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
TASK = Task(description=Description(input_shape=(6,), outputs=3, classes=("a", "b", "c")))


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant, is_stem_frozen=False, has_norm=False):
        super().__init__()
        self.stem = nn.Linear(6, 6).requires_grad_(not is_stem_frozen)
        self.block = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(0.2))
        if has_norm:
            self.block.append(nn.BatchNorm1d(6))
        self.head, self.is_reentrant = nn.Linear(6, 3), is_reentrant

    def forward(self, x):
        # As `enable_input_require_grads` does for LoRA in transformers.
        hidden = self.stem(x).requires_grad_()
        return self.head(checkpoint(self.block, hidden, use_reentrant=self.is_reentrant))


class Branching(nn.Module):
    """Each step trains one expert, and never the third."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(3))

    def forward(self, x):
        return self.experts[int(x.sum() > 0)](x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.second.weight = self.first.weight
        self.head.bias.register_post_accumulate_grad_hook(self.halve_gradient)

    @staticmethod
    def halve_gradient(parameter):
        parameter.grad.div_(2)

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)

    def forward(self, x, extra):
        return self.head(x + extra["values"][0])


class Tagger(nn.Module):
    """The classes are on the last axis."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.embedding(x.abs().mul(2).long().clamp(max=4)))


def create_convolutional(create_norm=lambda: nn.GroupNorm(2, 4)):
    layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2), create_norm(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3))


MODELS = {
    "chain": lambda: nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)),
    "convolutional": create_convolutional,
    "convolutional with norm": lambda: create_convolutional(lambda: nn.BatchNorm2d(4, eps=0.1)),
    "reentrant": lambda: Checkpointed(True),
    "reentrant after frozen": lambda: Checkpointed(True, is_stem_frozen=True),
    "non-reentrant with norm": lambda: Checkpointed(False, has_norm=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
    "branching": Branching,
    "tied": Tied,
    "nested inputs": Nested,
    "tagger": Tagger,
}


class ListedExamples:
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def iterate_batches(self, indices, batch_size, generator):
        for part in indices.split(batch_size):
            yield map_tensors(itemgetter(part), self.inputs), self.targets[part]


def create_job(name, model, example_count, batch_size, seed):
    inputs, targets = torch.randn(example_count, 6), torch.randint(3, (example_count,))
    if name == "nested inputs":
        inputs = {"x": inputs, "extra": {"values": [torch.randn(example_count, 6)]}}
    if name == "tagger":
        targets = torch.randint(3, (example_count, 6))
        targets[:, 1:].masked_fill_(torch.rand(example_count, 5) < 0.3, -100)
    return TrainingJob(
        model=model.copy_weights(),
        buffers=model.copy_buffers(),
        correction=Correction(),
        examples=ListedExamples(inputs, targets),
        indices=torch.arange(example_count),
        epochs=2,
        batch_size=batch_size,
        lr=0.05,
        seed=seed,
    )


def run_plain_loop(module, job, clip_norm, **options):
    torch.manual_seed(job.dropout_seed)
    optimizer = torch.optim.SGD(module.parameters(), job.lr, **options)
    for inputs, targets in job.iterate_batches():
        for layer in module.modules():  # One example has no batch statistics.
            layer.training = len(targets) > 1 or not isinstance(layer, nn.BatchNorm1d)
        optimizer.zero_grad()
        outputs = module(**inputs) if isinstance(inputs, dict) else module(inputs)
        nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten()).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
        optimizer.step()


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**31),
    example_count=st.sampled_from([1, 9, 16, 21]),
    batch_size=st.sampled_from([4, 8, 30]),
    momentum=st.sampled_from([0, 0.9]),
    weight_decay=st.sampled_from([0, 0.1]),
    clip_norm=st.sampled_from([None, 0.2]),
)
def test_local_training_is_the_plain_loop(name, seed, example_count, batch_size, **options):
    def create_model():
        torch.manual_seed(seed)
        return FlatModel(MODELS[name](), torch.device("cpu"))

    expected, model = create_model(), create_model()
    job = create_job(name, model, example_count, batch_size, seed)
    local = Local(epochs=job.epochs, batch_size=batch_size, lr=job.lr, **options)
    (result,) = Trainer(model, copy.deepcopy(TASK), local, job).train_clients([job])
    run_plain_loop(expected.module, job, **options)
    torch.testing.assert_close(result.delta, expected.copy_weights() - job.model)
    torch.testing.assert_close(result.buffers, expected.copy_buffers())


class DetachedByCheckpoint(Checkpointed):
    def forward(self, x):
        return self.head(checkpoint(self.block, self.stem(x), use_reentrant=True))


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (Branching(), ": experts.2.weight, experts.2.bias"),
        (DetachedByCheckpoint(True, is_stem_frozen=True), ": block.0.weight, block.0.bias"),
        (Tied(), None),
    ],
)
def test_parameters_without_a_gradient_are_named_once(module, expected, caplog):
    torch.manual_seed(0)
    model = FlatModel(module, torch.device("cpu"))
    job = create_job("", model, 40, 2, 0)
    list(Trainer(model, TASK, Local(epochs=2, batch_size=2, lr=0.05), job).train_clients([job] * 2))
    warnings = [
        record.getMessage() for record in caplog.records if record.levelno == logging.WARNING
    ]
    assert [text.endswith(expected) for text in warnings] == [True] * (expected is not None)
