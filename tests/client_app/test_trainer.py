import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from client_app.training.local_model import TrainingJob
from client_app.training.trainer import Trainer
from conf.schema import Local
from strategies.algorithm import Correction
from workloads.module import FlatModel
from workloads.source import Description
from workloads.task import Task
from workloads.tensors import TensorExamples

TASK = Task(description=Description(input_shape=(4,), outputs=3, classes=("a", "b", "c")))


def train(module, inputs, targets, correction=None, **local):
    model = FlatModel(copy.deepcopy(module), torch.device("cpu"))
    job = TrainingJob(
        model=model.copy_weights(),
        buffers=model.copy_buffers(),
        correction=correction or Correction(),
        examples=TensorExamples(inputs, targets),
        indices=torch.arange(len(targets)),
        epochs=local["epochs"],
        batch_size=local["batch_size"],
        lr=0.3,
        seed=0,
    )
    (result,) = Trainer(model, TASK, Local(lr=0.3, **local), job).train_clients([job])
    return SimpleNamespace(delta=result.delta, loss=float(result.loss), steps=job.step_count)


@pytest.fixture
def problem():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    return module, torch.randn(8, 4), torch.randint(3, (8,))


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("clip_norm", [None, 0.05])
def test_local_steps_are_those_of_torch_sgd(problem, momentum, weight_decay, clip_norm):
    module, inputs, targets = problem
    options = {"momentum": momentum, "weight_decay": weight_decay}
    result = train(*problem, epochs=4, batch_size=8, clip_norm=clip_norm, **options)
    start = nn.utils.parameters_to_vector(module.parameters()).detach()
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.3, **options), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(module(inputs), targets)).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
        optimizer.step()
        losses.append(loss.item())
    expected = nn.utils.parameters_to_vector(module.parameters()) - start
    torch.testing.assert_close(result.delta, expected.detach())
    assert (result.steps, result.loss) == (4, pytest.approx(sum(losses) / 4, rel=1e-5))


def test_weight_decay_is_inside_fedcms_mix(problem):
    options = {"epochs": 1, "batch_size": 8, "weight_decay": 0.5}
    plain = train(*problem, **options).delta
    shift = torch.ones_like(plain)
    mixed = train(*problem, Correction(scale=0.1, shift=shift), **options).delta
    torch.testing.assert_close(mixed, 0.1 * plain - 0.3 * shift)


def test_a_last_short_batch_is_a_step(problem):
    assert train(*problem, epochs=2, batch_size=3).steps == 6


def test_the_rate_follows_its_schedule():
    assert Local(epochs=1, batch_size=1, lr=2, lr_decay=0.5).get_lr(3) == 0.5
    cosine = Local(epochs=1, batch_size=1, lr=2, cosine_rounds=4)
    assert [cosine.get_lr(1), cosine.get_lr(3)] == pytest.approx([2, 1])
    assert cosine.get_lr(99) == cosine.get_lr(4) > 0
