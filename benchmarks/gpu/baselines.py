"""The eager loop, and fedcams's bare trainer and scorer, in seconds."""

import copy
import random
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from benchmarks.gpu.workload import PlainWorkload, measure_seconds
from client_app.training.local_model import TrainingJob
from client_app.training.trainer import Trainer
from strategies.algorithm import Correction
from workloads.scorer import Scorer


def time_eager_loop(overrides: Sequence[str], directory: Path) -> dict[str, float]:
    """Time one client and a FedAvg round, in the faster of the two memory formats."""
    candidates = []
    for channels_last in (False, True):
        plain = PlainWorkload(overrides, channels_last=channels_last)
        model = plain.create_model()
        plain.evaluate_model(model)
        train = partial(plain.train_client, model, 0)
        candidates.append((min(measure_seconds(train) for _ in range(3)), plain, model))
    client_seconds, plain, model = min(candidates, key=lambda candidate: candidate[0])

    def run_round() -> None:
        clients = plain.settings.clients
        start = copy.deepcopy(model.state_dict())
        mean = {name: torch.zeros_like(value, dtype=torch.float32) for name, value in start.items()}
        for client in random.sample(range(clients.total), clients.per_round):
            model.load_state_dict(start)
            plain.train_client(model, client)
            for name, value in model.state_dict().items():
                mean[name].add_(value, alpha=1 / clients.per_round)
        model.load_state_dict(mean)
        plain.evaluate_model(model)
        state = {name: value.contiguous() for name, value in mean.items()}
        safetensors.torch.save_file(state, directory / "eager.safetensors")

    return {"client": client_seconds, "round": min(measure_seconds(run_round) for _ in range(2))}


def time_bare_parts(overrides: Sequence[str]) -> dict[str, float]:
    """Time one client, a cohort and an evaluation, with nothing around them."""
    plain = PlainWorkload(overrides)
    workload, settings = plain.workload, plain.settings
    weights, buffers = workload.model.copy_weights(), workload.model.copy_buffers()
    jobs = [
        TrainingJob(
            model=weights,
            buffers=buffers,
            correction=Correction(),
            examples=workload.data.train,
            indices=indices,
            epochs=settings.local.epochs,
            batch_size=settings.local.batch_size,
            lr=settings.local.lr,
            seed=seed,
        )
        for seed, indices in enumerate(plain.partitions[: settings.clients.per_round])
    ]
    trainer = Trainer(workload.model, workload.task, settings.local, jobs[0])
    scorer = Scorer(workload)
    actions = {
        "client": lambda: list(trainer.train_clients(jobs[:1])),
        "cohort": lambda: list(trainer.train_clients(jobs)),
        "evaluation": lambda: scorer(weights, buffers),
    }
    return {
        name: statistics.median([measure_seconds(action) for _ in range(4)][1:])
        for name, action in actions.items()
    }
