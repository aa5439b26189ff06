"""The time of a round's local training with nothing around it, on all cores at once."""

import multiprocessing
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor

import torch

from client_app.training.local_model import TrainingJob
from client_app.training.trainer import Trainer
from conf.compose import compose
from conf.typed import create_builder
from fedcams.engine import get_cohort_size
from strategies.algorithm import Correction
from workloads.cores import get_core_count
from workloads.device import retain_freed_memory
from workloads.workload import Workload

REPEAT_COUNT = 5


def measure_core_seconds(overrides):
    retain_freed_memory()
    torch.set_num_threads(1)
    settings = compose(overrides)
    build = create_builder(settings)
    workload = Workload(build, build("data").describe({"server": {}}), 0, torch.device("cpu"))
    model = workload.model
    job = TrainingJob(
        model=model.copy_weights(),
        buffers=model.copy_buffers(),
        correction=Correction(),
        examples=workload.data.train,
        indices=torch.arange(len(workload.data.train) // settings.clients.total),
        epochs=settings.local.epochs,
        batch_size=settings.local.batch_size,
        lr=settings.local.lr,
        steps=settings.local.steps,
        seed=0,
    )
    trainer = Trainer(model, workload.task, settings.local, job)
    seconds = timeit.repeat(
        lambda: next(trainer.train_clients([job])), number=1, repeat=1 + REPEAT_COUNT
    )
    return get_cohort_size(settings) * statistics.median(seconds[1:])


def measure_bare_seconds(overrides):
    core_count = get_core_count()
    with ProcessPoolExecutor(core_count, multiprocessing.get_context("spawn")) as pool:
        return (
            statistics.mean(pool.map(measure_core_seconds, [overrides] * core_count)) / core_count
        )
