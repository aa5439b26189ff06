import dataclasses
import random
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from client_app.training import chain_model, pooled_convolution, winograd
from client_app.training.capture_check import find_capture_obstacle
from client_app.training.chain_model import ChainModel
from client_app.training.local_model import LocalModel, TrainingJob
from client_app.training.trainer import Trainer, run_job
from conf.schema import Local
from strategies.algorithm import Correction
from workloads.chain import get_layer_chain
from workloads.models.convmixer import convmixer
from workloads.models.small import cnn, mlp
from workloads.module import GENERATOR_LOCK, FlatModel, InferenceChain
from workloads.scorer import Scorer
from workloads.source import Description
from workloads.task import Task
from workloads.tensors import TensorExamples

CPU = torch.device("cpu")
IMAGES = Description(input_shape=(3, 18, 18), outputs=4, classes=tuple("abcd"))
TASK = Task(description=IMAGES)
LOCAL = Local(epochs=2, batch_size=16, lr=0.02)
on_x86 = pytest.mark.skipif(
    get_layer_chain(mlp(IMAGES), TASK) is None, reason="chains need an x86 CPU"
)


class Quirky(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.conv, self.head, self.quirk = nn.Conv2d(3, 4, 3, 2), nn.Linear(256, 4), quirk

    def forward(self, x):
        return self.head(self.quirk(self, self.conv(x)).flatten(1))


def odd_chain(_):
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(3, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=3),
        nn.MaxPool2d(3, 2, 1),
        nn.Linear(8, 5),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(150, 4),
    )


CHAINS = {"mlp": mlp, "cnn": cnn, "odd": odd_chain}
MODELS = CHAINS | {
    "convmixer": lambda description: convmixer(description, width=8, depth=1),
    "view": lambda _: Quirky(lambda _, x: x.view(len(x), -1)),
    "view of one size": lambda _: Quirky(lambda _, x: x.view(5, -1) if len(x) == 5 else x),
    "changes its input": lambda description: nn.Sequential(nn.SiLU(True), mlp(description)),
}


def federation(build):
    torch.manual_seed(0)
    model = FlatModel(build(IMAGES), CPU)
    examples = TensorExamples(torch.randn(120, 3, 18, 18), torch.randint(4, (120,)))
    x = model.copy_weights()
    corrections = [
        Correction(scale=0.5, shift=torch.randn_like(x) / 100),
        Correction(),
        Correction(pull=0.5, anchor=x + torch.randn_like(x) / 100),
    ]
    jobs = [
        TrainingJob(
            model=x,
            buffers=model.copy_buffers(),
            correction=correction,
            examples=examples,
            indices=torch.randperm(120)[:size],
            epochs=2,
            batch_size=16,
            lr=0.02,
            seed=size,
        )
        for size, correction in zip((33, 21, 32), corrections, strict=True)
    ]
    return model, jobs


def assert_close(results, others, tolerance=1e-4):
    for result, other in zip(results, others, strict=True):
        assert (result.delta - other.delta).norm() <= tolerance * other.delta.norm()
        assert float(result.loss) == pytest.approx(float(other.loss), rel=tolerance)
        torch.testing.assert_close(result.buffers, other.buffers)


@on_x86
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("extras", [{}, {"momentum": 0.9, "weight_decay": 0.1, "clip_norm": 0.5}])
def test_written_out_backpropagation_gives_what_autograd_gives(name, extras):
    model, jobs = federation(CHAINS[name])
    local = dataclasses.replace(LOCAL, **extras)
    local_model = ChainModel(model, TASK, local, get_layer_chain(model.module, TASK))
    results = [run_job(local_model, job, CPU) for job in jobs]
    assert_close(results, Trainer(model, TASK, local).train_clients(jobs))


@on_x86
@pytest.mark.parametrize("prefers_onednn", [False, True])
def test_either_library_s_products_give_what_autograd_gives(monkeypatch, prefers_onednn):
    monkeypatch.setattr("workloads.module._prefers_onednn", lambda _: prefers_onednn)
    model, jobs = federation(mlp)  # Its first layer is large enough for a fused update.
    actual = Trainer(model, TASK, LOCAL, jobs[0]).train_clients(jobs)
    assert_close(actual, Trainer(model, TASK, LOCAL).train_clients(jobs))


def create_pooled_chain(_):
    """It has padding, oblong filters, a ReLU on either side, and rows that no window covers."""
    return nn.Sequential(
        *(nn.Conv2d(3, 20, (3, 2), padding=(1, 2)), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 5, (4, 3), padding=(2, 1)), nn.MaxPool2d((3, 3)), nn.ReLU()),
        *(nn.Conv2d(5, 4, 1), nn.MaxPool2d(2, 1), nn.Flatten(), nn.Linear(16, 4)),
    )


@on_x86
def test_sparse_convolution_gradients_give_what_autograd_gives(monkeypatch):
    monkeypatch.setattr(chain_model, "_MIN_SPARSE_PIXEL_COUNT", 0)
    spy = Mock(wraps=pooled_convolution.forward_pooled_convolution)
    monkeypatch.setattr(pooled_convolution, "forward_pooled_convolution", spy)
    model, jobs = federation(create_pooled_chain)
    jobs[0].examples.inputs[::2, :, :9] = 1  # Ties, as on an image's background.
    local_model = ChainModel(model, TASK, LOCAL, get_layer_chain(model.module, TASK))
    results = [run_job(local_model, job, CPU) for job in jobs]
    assert_close(results, Trainer(model, TASK, LOCAL).train_clients(jobs))
    assert {call.args[0] for call in spy.call_args_list} == {model.module[0], model.module[3]}
    jobs[0].examples.inputs[:, 0, 1, 1] = torch.nan
    assert run_job(local_model, jobs[0], CPU).loss.isnan()


@on_x86
def test_convolutions_train_without_numba(monkeypatch, caplog):
    caplog.set_level("INFO", "fedcams")
    monkeypatch.setattr(chain_model, "_MIN_SPARSE_PIXEL_COUNT", 0)
    monkeypatch.setitem(sys.modules, pooled_convolution.__name__, None)
    model, jobs = federation(create_pooled_chain)
    actual = Trainer(model, TASK, LOCAL, jobs[0]).train_clients(jobs)
    assert_close(actual, Trainer(model, TASK, LOCAL).train_clients(jobs))
    assert "Convolutions train with dense gradients" in caplog.text


@pytest.mark.parametrize("size", [(1, 1), (4, 4), (7, 10), (13, 3)], ids=str)
def test_winograd_s_convolution_has_the_direct_one_s_values_and_gradients(size):
    torch.manual_seed(0)
    x, weight = torch.randn(3, 5, *size).requires_grad_(), torch.randn(2, 5, 3, 3).requires_grad_()
    actual = winograd.WinogradConvolution.apply(x, weight)
    expected = torch.conv2d(x.double(), weight.double(), padding=1).float()
    g = torch.randn_like(expected)
    sides = ((y, *torch.autograd.grad(y, (x, weight), g)) for y in (actual, expected))
    torch.testing.assert_close(*sides, atol=2e-4, rtol=1e-4)


def test_a_model_with_winograd_s_convolutions_trains_as_the_plain_one(monkeypatch):
    def build_model(_):
        layers = [nn.Conv2d(3, 6, 3), nn.Tanh(), nn.Conv2d(6, 6, 3, padding=1), nn.SiLU(True)]
        layers += [nn.Conv2d(6, 6, 3, 2, 1), nn.Flatten(), nn.Linear(384, 4)]
        return nn.Sequential(*layers)

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(winograd, "_MIN_CHANNEL_COUNT", 6)
    monkeypatch.setattr(winograd, "_multiply_points", spy := Mock(wraps=winograd._multiply_points))
    model, jobs = federation(build_model)
    actual = list(Trainer(model, TASK, LOCAL, jobs[0]).train_clients(jobs))
    # Two products in each of 14 steps, less the two steps on a single example, which are direct.
    assert spy.call_count == 2 * 12
    assert_close(actual, Trainer(model, TASK, LOCAL).train_clients(jobs))
    assert spy.call_count == 2 * 12


def test_channels_last_gives_what_the_plain_layout_gives():
    model, jobs = federation(MODELS["convmixer"])
    local_model = LocalModel(model, TASK, LOCAL, channels_last=True)
    results = [run_job(local_model, job, CPU) for job in jobs]
    assert_close(results, Trainer(model, TASK, LOCAL).train_clients(jobs))


@pytest.mark.parametrize("name", MODELS)
def test_a_result_is_the_plain_one_whatever_its_worker_did_before(name):
    model, jobs = federation(MODELS[name])
    together = list(Trainer(model, TASK, LOCAL, jobs[0]).train_clients(jobs))
    assert_close(together, Trainer(model, TASK, LOCAL).train_clients(jobs))
    for job, result in zip(jobs, together, strict=True):
        assert next(Trainer(model, TASK, LOCAL, jobs[0]).train_clients([job])).delta.equal(
            result.delta
        )


def test_bfloat16_is_near_float32_but_not_the_same():
    model, jobs = federation(mlp)
    mixed = list(
        Trainer(model, TASK, dataclasses.replace(LOCAL, precision="bfloat16")).train_clients(jobs)
    )
    full = list(Trainer(model, TASK, LOCAL).train_clients(jobs))
    assert (mixed[1].delta - full[1].delta).norm() > 1e-4 * full[1].delta.norm()
    assert_close(mixed, full, 0.2)


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    "alter",
    [
        lambda chain: chain.register_forward_hook(lambda *_: None),
        lambda chain: chain[1].register_full_backward_hook(lambda *_: None),
        lambda chain: chain[1].weight.register_hook(lambda g: g),
        lambda chain: chain[1].requires_grad_(False),
        lambda chain: chain.append(chain[-1]),
        lambda chain: chain.append(Doubled()),
        lambda chain: nn.utils.parametrizations.weight_norm(chain[1]),
    ],
)
def test_a_model_that_does_anything_more_is_no_chain(alter):
    chain = mlp(IMAGES)
    alter(chain)
    assert get_layer_chain(chain, TASK) is None


@on_x86
@pytest.mark.parametrize("name", CHAINS)
@torch.no_grad()
def test_a_chain_infers_what_its_module_infers(name):
    model, jobs = federation(CHAINS[name])
    images = jobs[0].examples.inputs
    fast = InferenceChain(get_layer_chain(model.module, TASK))
    torch.testing.assert_close(fast(images), model.module(images))


@pytest.mark.parametrize("name", MODELS)
def test_the_scorer_gives_the_plain_score_of_each_model_in_turn(name):
    model, jobs = federation(MODELS[name])
    plain, _ = federation(MODELS[name])
    test = jobs[0].examples
    scorer = scorer_for(model, jobs, 1)
    for vector in (jobs[0].model, jobs[0].model * 2):
        plain.set_weights(vector, jobs[0].buffers)
        expected = TASK.evaluate_model(plain.module, test, torch.arange(len(test)), CPU)
        assert scorer(vector, jobs[0].buffers).metrics == pytest.approx(expected.metrics)


def scorer_for(model, jobs, threads):
    data = SimpleNamespace(test=jobs[0].examples)
    return Scorer(SimpleNamespace(model=model, task=TASK, data=data, device=CPU), threads)


@pytest.mark.parametrize("name", MODELS)
def test_a_score_is_the_same_for_any_number_of_threads(name):
    alone, shared = (scorer_for(*federation(MODELS[name]), threads) for threads in (1, 3))
    job = federation(MODELS[name])[1][0]
    for vector in (job.model, job.model * 2):
        assert shared(vector, job.buffers) == alone(vector, job.buffers)


class Watched(nn.Linear):
    threads = set()  # noqa: RUF012

    def __init__(self):
        super().__init__(3, 4)
        self.register_buffer("scratch", torch.zeros(()))
        self.notes = {"last": None}

    def forward(self, x):
        Watched.threads.add(threading.current_thread().name)
        self.also(x)
        return super().forward(x.mean((2, 3)))


@pytest.mark.parametrize(
    ("also", "alter", "shared"),
    [
        (lambda *_: None, lambda _: None, True),
        (lambda *_: None, torch.inference_mode(lambda m: setattr(m, "mask", torch.ones(1))), True),
        (lambda self, x: setattr(self, "last", x), lambda _: None, False),
        (lambda self, x: self.notes.update(last=x), lambda _: None, False),
        (lambda self, x: self.scratch.copy_(x.mean()), lambda _: None, False),
        (lambda *_: torch.rand(1), lambda _: None, False),
        (lambda *_: None, lambda module: module.register_forward_hook(lambda *_: None), False),
        (lambda *_: None, lambda module: setattr(module, "cache", SimpleNamespace()), False),
    ],
)
def test_threads_share_only_a_model_that_scoring_leaves_alone(also, alter, shared):
    model, jobs = federation(lambda _: type("Net", (Watched,), {"also": also})())
    alter(model.module)
    Watched.threads.clear()
    scorer_for(model, jobs, 3)(jobs[0].model, jobs[0].buffers)
    assert any(name.startswith("scorer") for name in Watched.threads) == shared


def count_calls(module, x):
    module.calls = getattr(module, "calls", 0) + 1
    return x


@pytest.mark.parametrize(
    ("quirk", "matches"),
    [
        (lambda _, x: x[torch.arange(len(x))], None),
        (lambda _, x: x * 2 if x.mean() > 0 else x, "needs the CPU"),
        (lambda _, x: x - x[x > 0].mean(), "needs the CPU"),
        (lambda _, x: x * random.random(), "random numbers"),
        (count_calls, "Python attributes"),
    ],
)
def test_what_a_cuda_graph_would_freeze_is_found(quirk, matches):
    module, images = Quirky(quirk), torch.randn(2, 3, 18, 18)
    reason = find_capture_obstacle(lambda: module(images).sum().backward(), module, [], CPU)
    assert reason is None if matches is None else matches in reason


@on_x86
def test_a_chain_takes_any_loss():
    task = Task(description=dataclasses.replace(IMAGES, classes=None))
    model, jobs = federation(cnn)
    examples = TensorExamples(jobs[0].examples.inputs, torch.randn(120, 4))
    jobs = [dataclasses.replace(job, examples=examples) for job in jobs]
    local_model = ChainModel(model, task, LOCAL, get_layer_chain(model.module, task))
    results = [run_job(local_model, job, CPU) for job in jobs]
    assert_close(results, Trainer(model, task, LOCAL).train_clients(jobs))


def test_a_model_that_draws_while_it_is_scored_gets_one_score_and_waits_for_training():
    def noisy(_, x):
        held.append(GENERATOR_LOCK._is_owned())
        return nn.functional.dropout(x)

    held = []
    model, jobs = federation(lambda _: Quirky(noisy))
    scorer = scorer_for(model, jobs, 1)
    assert scorer(jobs[0].model, []) == scorer(jobs[0].model, [])
    assert held and all(held)
