"""The experiment's model, data and partition, as a plain PyTorch program would use them."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import perf_counter

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from conf.compose import compose
from conf.typed import create_builder
from workloads.device import choose_device
from workloads.workload import Workload, build_model

EVALUATION_BATCH_SIZE = 500


class PlainWorkload:
    """All data is on the device, and augmented there. Nothing in training waits for a loss."""

    def __init__(self, overrides: Sequence[str], *, channels_last: bool = True) -> None:
        self.settings = settings = compose(overrides)
        self.device = choose_device(settings.device)
        self._build = create_builder(settings)
        description = self._build("data").describe({"server": {}})
        self.workload = Workload(self._build, description, settings.seed, self.device)
        shares = self.workload.create_partitions(settings.clients.total).values()
        self.partitions = list(map(torch.from_numpy, shares))
        self._format = torch.channels_last if channels_last else torch.contiguous_format
        self._generator = torch.Generator().manual_seed(settings.seed)
        test = self.workload.data.test
        self.test_tensors = next(test.iterate_batches(torch.arange(len(test)), len(test)))

    def create_model(self) -> nn.Module:
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
        module = build_model(self._build, self.workload.description)
        return module.to(self.device, memory_format=self._format)

    def iterate_epoch(self, client: int, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        indices = self.partitions[client]
        order = indices[torch.randperm(len(indices), generator=self._generator)]
        return self.workload.data.train.iterate_batches(order, batch_size, self._generator)

    def train_client(self, model: nn.Module, client: int) -> None:
        local = self.settings.local
        optimizer = torch.optim.SGD(model.train().parameters(), local.lr)
        for _ in range(local.epochs):
            for inputs, targets in self.iterate_epoch(client, local.batch_size):
                optimizer.zero_grad()
                cross_entropy(model(inputs), targets).backward()
                optimizer.step()

    @torch.no_grad()
    def evaluate_model(self, model: nn.Module) -> float:
        inputs, targets = self.test_tensors
        outputs = torch.cat([model.eval()(part) for part in inputs.split(EVALUATION_BATCH_SIZE)])
        return float((outputs.argmax(1) == targets).float().mean())


def measure_seconds(action: Callable[[], object]) -> float:
    def synchronize() -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    synchronize()
    start = perf_counter()
    action()
    synchronize()
    return perf_counter() - start


class RoundTimer:
    """Appends a row to `directory`/metrics.jsonl at the end of each round, as fedcams does."""

    def __init__(self, directory: Path) -> None:
        self._path, self._start = directory / "metrics.jsonl", perf_counter()

    def end_round(self) -> None:
        start, self._start = self._start, perf_counter()
        with self._path.open("a") as file:
            print(json.dumps({"seconds": self._start - start}), file=file)
