"""The tuned path against the plain one: on a GPU if there is one, and otherwise in emulation."""

import dataclasses
import logging
import random
import threading
from itertools import count

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from client_app.training import cuda_tuning
from client_app.training.local_model import TrainingJob
from client_app.training.trainer import Trainer
from conf.schema import Local
from strategies.algorithm import Correction
from tests.cuda.emulation import emulate_cuda
from workloads.device import choose_device, use_background_stream
from workloads.models.convmixer import convmixer
from workloads.models.resnet import resnet18, resnet18_gn
from workloads.models.small import cnn, mlp
from workloads.module import FlatModel
from workloads.source import Description
from workloads.task import Task
from workloads.tensors import TensorExamples

HAS_GPU = choose_device("auto").type == "cuda"
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")

DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
IMAGES = Description(input_shape=(3, 16, 16), outputs=4, classes=tuple("abcd"))
TASK = Task(description=IMAGES)
LOCAL = Local(epochs=2, batch_size=8, lr=0.01)


class HookedNet(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.conv, self.head, self.hook = nn.Conv2d(3, 4, 3, 2), nn.Linear(196, 4), hook
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("scratch", torch.zeros(()), persistent=False)
        self.call_count = 0

    def forward(self, x):
        return self.head(self.hook(self, self.conv(x)).flatten(1))


class Attention(nn.Module):
    def __init__(self, description):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 32), nn.Linear(32, 4)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, x):
        tokens = x[:, 0].flatten(1).mul(8).long().remainder(64)
        return self.head(self.layer(self.embedding(tokens)).mean(1))


class Recurrent(nn.Module):
    def __init__(self, description):
        super().__init__()
        self.lstm, self.head = nn.LSTM(48, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.lstm(x.transpose(1, 2).flatten(2))[0][:, -1])


def replace_buffer(module, x):
    module.count = module.count + 1
    return x / module.count


def count_calls(module, x):
    module.call_count += 1
    return x


def with_hook(hook):
    return lambda _: HookedNet(hook)


def drop_values(_, x):
    return nn.functional.dropout(x.contiguous())


CAPTURABLE = {
    "mlp": mlp,
    "cnn": cnn,
    "convmixer": lambda description: convmixer(description, width=16, depth=2),
    "view": with_hook(lambda _, x: x.view(len(x), -1)),
    "replaced buffer": with_hook(replace_buffer),
    "16-bit": lambda description: mlp(description).bfloat16(),
    "checkpoint": with_hook(
        lambda _, x: checkpoint(torch.tanh, x, use_reentrant=True, preserve_rng_state=False)
    ),
}
if HAS_GPU:
    CAPTURABLE |= {"resnet18": resnet18, "resnet18_gn": resnet18_gn, "attention": Attention}
    CAPTURABLE |= {"dropout": with_hook(drop_values), "lstm": Recurrent}
UNCAPTURABLE = {
    "branch": (lambda _, x: x * 2 if x.mean() > 0 else x, "needs the CPU"),
    "mask": (lambda _, x: x - x[x > 0].mean(), "needs the CPU"),
    "CPU generator": (lambda _, x: x * 2 if torch.rand(()) < 0.5 else x, "the CPU"),
    "Python generator": (lambda _, x: x * (1 + 0 * random.random()), "draws random numbers"),
    "Python counter": (count_calls, "modifies its Python attributes"),
    "shared tensor": (lambda m, x: x - m.scratch.copy_(x.detach().mean()), "not in the state_dict"),
    "synchronize": (lambda _, x: torch.cuda.current_stream().synchronize() or x, "captur"),
}


@pytest.fixture(autouse=True)
def prepare_device(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "fedcams")
    if HAS_GPU:
        monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    else:
        emulate_cuda(monkeypatch)


def create_jobs(build_model, sizes=(40, 33, 5, 40, 21, 40)):
    torch.manual_seed(0)
    model = FlatModel(build_model(IMAGES), DEVICE)
    inputs, targets = torch.randn(200, 3, 16, 16), torch.randint(4, (200,))
    jobs = [
        TrainingJob(
            model=model.copy_weights(),
            buffers=model.copy_buffers(),
            correction=Correction(),
            examples=TensorExamples(inputs.to(DEVICE), targets.to(DEVICE)),
            indices=torch.randperm(200)[:size],
            epochs=2,
            batch_size=8,
            lr=0.01 / (1 + seed),
            seed=seed,
        )
        for seed, size in enumerate(sizes)
    ]
    return model, jobs


def create_tuned_trainer(model, jobs, local=LOCAL):
    probe = dataclasses.replace(
        jobs[0], indices=torch.arange(32), epochs=1, correction=Correction()
    )
    if HAS_GPU:
        return Trainer(model, TASK, local, probe)
    trainer = Trainer(model, TASK, local)
    trainer.stream_pool = cuda_tuning.tune_for_cuda(model, TASK, local, trainer._eager, probe)
    return trainer


def train_plainly(model, jobs, local=LOCAL):
    return list(Trainer(model, TASK, local).train_clients(jobs))


def assert_identical(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.delta.equal(expected.delta) and actual.loss.equal(expected.loss)
        assert all(map(torch.equal, actual.buffers, expected.buffers))


def assert_close(actual_results, expected_results, tolerance=1e-3):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        error = actual.delta.cpu() - expected.delta.cpu()
        assert float(error.norm()) <= tolerance * float(expected.delta.norm())
        assert float(actual.loss) == pytest.approx(float(expected.loss), rel=tolerance)
        torch.testing.assert_close(actual.buffers, expected.buffers, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_result_is_the_same_on_any_stream_and_without_graphs(name, caplog):
    model, jobs = create_jobs(CAPTURABLE[name])
    trainer = create_tuned_trainer(model, jobs)
    expected = list(trainer.train_clients(jobs))
    assert trainer.stream_pool is not None, caplog.text
    assert len(trainer.stream_pool.streams) == len(jobs)
    trainer.stream_pool.max_stream_count = 2
    assert_identical(list(trainer.train_clients(jobs[::-1]))[::-1], expected)
    trainer.stream_pool = None
    assert_identical(trainer.train_clients(jobs), expected)


@pytest.mark.parametrize("name", CAPTURABLE)
def test_the_tuned_path_gives_the_plain_result(name):
    model, jobs = create_jobs(CAPTURABLE[name], sizes=(24, 24, 17))
    # In a deep model, rounding flips a few ReLUs, and at a high rate that compounds.
    is_deep = name.startswith("resnet")
    jobs = [dataclasses.replace(job, lr=1e-4) for job in jobs] if is_deep else jobs
    actual = list(create_tuned_trainer(model, jobs).train_clients(jobs))
    assert_close(actual, train_plainly(model, jobs), 3e-2 if is_deep else 1e-3)


@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_a_model_that_a_graph_would_freeze_trains_eagerly_and_the_log_says_why(name, caplog):
    hook, reason = UNCAPTURABLE[name]
    model, jobs = create_jobs(with_hook(hook), sizes=(24, 17))
    trainer = create_tuned_trainer(model, jobs)
    assert trainer.stream_pool is None
    assert reason in caplog.text.partition("without CUDA graphs")[2]
    assert_close(trainer.train_clients(jobs), train_plainly(model, jobs))


def test_graphs_follow_a_warm_up_over_a_number_of_steps():
    model, jobs = create_jobs(mlp, sizes=(24, 17))
    jobs = [dataclasses.replace(job, steps=7, round=2) for job in jobs]
    local = dataclasses.replace(LOCAL, steps=7, warmup_steps=12)
    trainer = create_tuned_trainer(model, jobs, local)
    assert_close(list(trainer.train_clients(jobs)), train_plainly(model, jobs, local))
    assert trainer.stream_pool is not None


@pytest.mark.parametrize(("key", "value"), [("optimizer", "adamw"), ("accumulation_steps", 2)])
def test_a_step_that_is_not_one_batch_of_sgd_runs_eagerly_and_the_log_says_why(key, value, caplog):
    model, jobs = create_jobs(cnn, sizes=(24, 17))
    local = dataclasses.replace(LOCAL, **{key: value})
    jobs = [dataclasses.replace(job, accumulation_steps=local.accumulation_steps) for job in jobs]
    trainer = create_tuned_trainer(model, jobs, local)
    assert f"without CUDA graphs: local.{key}={value}" in caplog.text
    assert_identical(trainer.train_clients(jobs), train_plainly(model, jobs, local))


def test_state_that_no_attribute_shows_fails_the_comparison(caplog):
    calls = count()
    model, jobs = create_jobs(with_hook(lambda _, x: x * (1 + next(calls) % 5)))
    assert create_tuned_trainer(model, jobs).stream_pool is None
    assert "the update of a replayed step differs from the plain path's" in caplog.text


def test_a_model_that_depends_on_strides_keeps_the_default_format_and_gets_graphs(caplog):
    model, jobs = create_jobs(with_hook(lambda _, x: x.as_strided((len(x), 196), (196, 1))))
    trainer = create_tuned_trainer(model, jobs)
    assert "default memory format: the update of a channels-last step differs" in caplog.text
    assert trainer.stream_pool is not None
    assert_identical(trainer.train_clients(jobs), train_plainly(model, jobs))


def test_a_step_that_fails_only_later_is_repeated_on_the_plain_path(caplog):
    model, jobs = create_jobs(with_hook(lambda _, x: x.view(5, -1) if len(x) == 5 else x))
    trainer = create_tuned_trainer(model, jobs)
    assert trainer.stream_pool is not None
    assert_close(list(trainer.train_clients(jobs)), train_plainly(model, jobs))
    assert "now train one at a time, without CUDA graphs: view size" in caplog.text


def test_running_out_of_memory_halves_the_streams_and_changes_no_result(caplog):
    failures = []

    def fail_once(_, x):
        if len(x) == 5 and failures:
            raise failures.pop()
        return x

    model, jobs = create_jobs(with_hook(fail_once), sizes=(40, 40, 40, 5, 24, 24, 24))
    expected = list(create_tuned_trainer(model, jobs).train_clients(jobs))
    trainer = create_tuned_trainer(model, jobs)
    failures.append(torch.OutOfMemoryError("CUDA out of memory"))
    assert_identical(list(trainer.train_clients(jobs)), expected)
    assert "ran out of memory: 2 clients now train at once" in caplog.text
    assert len(trainer.stream_pool.streams) == 2


@pytest.mark.parametrize(
    ("free_bytes", "expected"), [(1 << 16, "are free"), (3 << 30, "memory allows no more")]
)
def test_a_large_model_gets_fewer_streams_or_none(monkeypatch, caplog, free_bytes, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, free_bytes))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 200 << 20)
    model, jobs = create_jobs(mlp)
    trainer = create_tuned_trainer(model, jobs)
    assert_close(list(trainer.train_clients(jobs)), train_plainly(model, jobs))
    assert expected in caplog.text
    assert trainer.stream_pool is None or len(trainer.stream_pool.streams) == 3


def test_an_error_from_the_job_iterator_is_raised_and_the_trainer_still_works():
    def iterate_jobs():
        yield jobs[0]
        raise RuntimeError("no more jobs")

    model, jobs = create_jobs(mlp)
    trainer = create_tuned_trainer(model, jobs)
    with pytest.raises(RuntimeError, match="no more jobs"):
        list(trainer.train_clients(iterate_jobs()))
    assert_close(list(trainer.train_clients(jobs)), train_plainly(model, jobs))


def test_graphs_follow_each_job_s_correction_and_agree_with_the_cpu():
    local = dataclasses.replace(LOCAL, momentum=0.9, weight_decay=0.01, clip_norm=0.5)
    model, jobs = create_jobs(cnn, sizes=(40,) * 4)
    x = jobs[0].model
    corrections = [
        Correction(scale=0.1, shift=torch.randn_like(x) / 100),
        Correction(),
        Correction(pull=0.5, anchor=x + torch.randn_like(x) / 100),
        Correction(pull=2.0, anchor=x),
    ]
    jobs = [dataclasses.replace(j, correction=c) for j, c in zip(jobs, corrections, strict=True)]
    trainer = create_tuned_trainer(model, jobs, local)
    actual = [result for job in jobs * 2 for result in trainer.train_clients([job])]

    examples = TensorExamples(jobs[0].examples.inputs.cpu(), jobs[0].examples.targets.cpu())
    jobs = [dataclasses.replace(job, examples=examples, model=x.cpu()) for job in jobs * 2]
    assert_close(actual, train_plainly(FlatModel(model.module, torch.device("cpu")), jobs, local))


@requires_gpu
def test_bfloat16_is_near_float32_but_not_the_same():
    model, jobs = create_jobs(cnn)
    local = dataclasses.replace(LOCAL, precision="bfloat16")
    trainer = create_tuned_trainer(model, jobs, local)
    mixed, full = list(trainer.train_clients(jobs)), train_plainly(model, jobs)
    assert trainer.stream_pool is not None and not mixed[0].delta.equal(full[0].delta)
    assert_close(mixed, full, 0.25)


@requires_gpu
def test_an_operator_without_a_deterministic_kernel_trains_and_is_named(caplog):
    def pool(_, x):
        return x + nn.functional.adaptive_max_pool2d(x, 3).mean()

    model, jobs = create_jobs(with_hook(pool), sizes=(24, 24))
    trainer = create_tuned_trainer(model, jobs)
    assert "runs differ in rounding: adaptive_max_pool2d_backward" in caplog.text
    assert trainer.stream_pool is not None
    assert_close(list(trainer.train_clients(jobs)), train_plainly(model, jobs))


@requires_gpu
def test_another_thread_can_evaluate_during_capture():
    model, jobs = create_jobs(resnet18)
    expected = list(create_tuned_trainer(model, jobs).train_clients(jobs))
    other, done, scores = resnet18(IMAGES).cuda(), threading.Event(), []
    trainer = create_tuned_trainer(model, jobs)
    torch.cuda.synchronize()

    def evaluate():
        use_background_stream(DEVICE)
        while not done.is_set():
            scores.append(TASK.evaluate_model(other, jobs[0].examples, torch.arange(200), DEVICE))

    thread = threading.Thread(target=evaluate)
    thread.start()
    try:
        actual = list(trainer.train_clients(jobs))
        assert thread.is_alive()
    finally:
        done.set()
        thread.join()
    assert trainer.stream_pool is not None
    assert_identical(actual, expected)
    assert len(scores) > 1 and all(score == scores[0] for score in scores)
