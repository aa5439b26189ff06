"""`local.optimizer`, steps, warm-up and accumulation, against a plain loop over `torch.optim`."""

import copy
import dataclasses
import pkgutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save
from torch import nn

from client_app.training.local_model import TrainingJob
from client_app.training.trainer import Trainer
from conf.schema import Local
from strategies.algorithm import Correction
from workloads.models.gpt import GPT
from workloads.module import FlatModel
from workloads.source import Description
from workloads.task import Task
from workloads.tensors import TensorExamples

TASK = Task(description=Description(input_shape=(5,), outputs=3, classes=("a", "b", "c")))
LR = 0.01


class CountingSGD(torch.optim.Optimizer):
    """Its state is Python numbers, in its group and for each parameter."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for weight in group["params"]:
            scale = self.state[weight]["scale"] = self.state[weight].get("scale", 10.0) * 0.7
            weight -= group["lr"] * scale / group["count"] * weight.grad


def create_tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def create_job(model, local, size=11):
    generator = torch.Generator().manual_seed(0)
    inputs, targets = (torch.randint(high, (size, 5), generator=generator) for high in (7, 3))
    targets[:, 1:][torch.rand(size, 4, generator=generator) < 0.5] = -100
    return TrainingJob(
        model=model.copy_weights(),
        buffers=[],
        correction=Correction(),
        examples=TensorExamples(inputs, targets),
        indices=torch.arange(size),
        epochs=local.epochs,
        batch_size=local.batch_size,
        steps=local.steps,
        accumulation_steps=local.accumulation_steps,
        lr=LR,
        seed=0,
    )


def train_rounds(module, round_count=3, mu=0.0, task=TASK, **options):
    """Return each round's job, the last weights, and the last round's loss."""
    local = Local(**{"epochs": 1, "batch_size": 4, "lr": LR, **options})
    model = FlatModel(copy.deepcopy(module), torch.device("cpu"))
    job = create_job(model, local)
    trainer, jobs, weights, state = Trainer(model, task, local, job), [], job.model, {}
    for round in range(1, round_count + 1):
        correction = Correction(pull=mu, anchor=weights) if mu else Correction()
        job = dataclasses.replace(
            job, model=weights, correction=correction, round=round, optimizer_state=state
        )
        first, result = trainer.train_clients([job, job])
        assert first.delta.equal(result.delta)  # So the job's state was not modified.
        jobs.append(job)
        weights, state = weights + result.delta, load(save(result.optimizer_state))
    return jobs, weights, float(result.loss)


def train_plainly(module, optimizer, jobs, warmup_steps=0, clip_norm=None, mu=0.0):
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / max(warmup_steps, 1))
    )
    for job in jobs:
        anchor = nn.utils.parameters_to_vector(module.parameters()).detach()
        for batches in job.iterate_steps():
            inputs, targets = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
            distance = nn.utils.parameters_to_vector(module.parameters()) - anchor
            loss = nn.functional.cross_entropy(module(inputs).transpose(1, 2), targets)
            optimizer.zero_grad()
            (loss + mu / 2 * distance.square().sum()).backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
            optimizer.step()
            schedule.step()
    return nn.utils.parameters_to_vector(module.parameters()).detach()


@pytest.mark.parametrize(
    "name, options, arguments",
    [
        ("sgd", {"weight_decay": 0.1}, {}),
        ("adamw", {"weight_decay": 0}, {}),
        ("adamw", {"weight_decay": 0.3}, {"betas": [0.8, 0.95], "amsgrad": True}),
        ("adamw", {"weight_decay": 0.3}, {"fused": True}),
        ("torch.optim.SGD", {"momentum": 0.9}, {"nesterov": True}),
        ("torch.optim.RMSprop", {"momentum": 0.5}, {}),
        ("torch.optim.NAdam", {}, {}),
        ("torch.optim.Adagrad", {}, {}),
        ("torch.optim.Adafactor", {}, {}),
        (f"{__name__}.CountingSGD", {}, {}),
    ],
)
@pytest.mark.parametrize("schedule", [{"epochs": 2}, {"steps": 3, "accumulation_steps": 2}])
def test_rounds_equal_one_uninterrupted_loop(name, options, arguments, schedule):
    module, common = create_tagger(), {"warmup_steps": 7, "clip_norm": 0.3}
    jobs, actual, _ = train_rounds(
        module, optimizer=name, optimizer_arguments=arguments, **options, **schedule, **common
    )
    target = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}.get(name)
    target = target or pkgutil.resolve_name(name)
    optimizer = target(module.parameters(), lr=LR, **options, **arguments)
    torch.testing.assert_close(actual, train_plainly(module, optimizer, jobs, **common))


def test_a_proximal_term_is_part_of_adamws_objective():
    module = create_tagger()
    jobs, actual, _ = train_rounds(module, optimizer="adamw", mu=2.0)
    optimizer = torch.optim.AdamW(module.parameters(), lr=LR, weight_decay=0)
    torch.testing.assert_close(actual, train_plainly(module, optimizer, jobs, mu=2.0))


def test_accumulation_equals_a_larger_batch():
    small = train_rounds(create_tagger(), batch_size=2, accumulation_steps=3)
    large = train_rounds(create_tagger(), batch_size=6)
    torch.testing.assert_close(small[1], large[1])
    assert small[0][0].step_count == large[0][0].step_count == 2


@settings(max_examples=30)
@given(*(st.integers(1, maximum) for maximum in (12, 5, 3, 7)))
def test_steps_continue_through_whole_epochs(size, batch_size, accumulation_steps, steps):
    local = Local(
        epochs=1, batch_size=batch_size, lr=LR, steps=steps, accumulation_steps=accumulation_steps
    )
    job = create_job(FlatModel(create_tagger(), torch.device("cpu")), local, size)
    job = dataclasses.replace(job, examples=TensorExamples(job.indices, job.indices))
    visited = []
    for round in range(1, 6):
        job = dataclasses.replace(job, round=round, seed=round)
        assert len(list(job.iterate_steps())) == job.step_count == steps
        indices = torch.cat([inputs for inputs, _ in job.iterate_batches()]).tolist()
        assert len(indices) == job.example_count
        visited += indices
    epochs = [visited[start : start + size] for start in range(0, len(visited), size)]
    assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
    assert size < 5 or len(epochs) < 3 or epochs[0] != epochs[1]


def test_adamw_keeps_updates_below_the_resolution_of_bfloat16_weights():
    module = create_tagger().bfloat16()
    jobs, actual, _ = train_rounds(module, 1, optimizer="adamw", steps=1, warmup_steps=1000)
    steps = (actual - jobs[0].model).abs()
    assert float(steps.median()) == pytest.approx(LR / 1000, rel=0.02)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gradient_checkpointing_recomputes_blocks_for_the_same_result(precision):
    torch.manual_seed(0)
    module, calls, results = GPT(width=32, depth=2), [], {}
    module.blocks[0].register_forward_pre_hook(lambda *_: calls.append(None))
    classes = tuple(map(str, range(256)))
    task = Task(description=Description(input_shape=(5,), outputs=256, classes=classes))
    for is_enabled in (False, True):
        calls.clear()
        options = {"precision": precision, "gradient_checkpointing": is_enabled}
        _, weights, _ = train_rounds(module, 1, task=task, optimizer="adamw", **options)
        results[is_enabled] = weights, len(calls)
    assert results[True][0].equal(results[False][0]) and results[True][1] == 2 * results[False][1]
