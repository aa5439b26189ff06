"""Small models and partitions with awkward parts, for `_target_=tests.zoo.NAME`."""

import os
import signal
import time
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedcams

STRATEGIES = (
    *("fedams", "fedamsgrad", "fedcams", "fedcm", "fedavg", "fedavgm"),
    *("fedadam", "fedyogi", "fedadagrad", "fedprox", "scaffold", "feddyn", "fednova", "diloco"),
)
CODECS = ("none", "sign", "topk", "twoway")
# A codec meets an algorithm only through a guide or a client's memory, so the other strategies
# need one codec each. FedDyn is refused with top-k.
COMBINATIONS = sorted(
    {*zip(STRATEGIES, cycle(CODECS)), *product(("fedams", "fedcm", "scaffold", "feddyn"), CODECS)}
    - {("feddyn", "topk")}
)


def model(name):
    return ("model=custom", f"model._target_=tests.zoo.{name}")


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        return self.head(images.flatten(1))


class Normed(nn.Module):
    """BatchNorm and dropout beside frozen, tied and unused parameters and odd buffers."""

    def __init__(self, dropout: float = 0.1):
        super().__init__()
        self.frozen = nn.Linear(64, 16).requires_grad_(False)
        self.norm = nn.BatchNorm1d(16)
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.second.weight = self.first.weight
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(16, 10)
        self.unused = nn.Parameter(torch.randn(3))
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("index", torch.tensor([2**60 + 1, -7]))
        self.register_buffer("causal", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, images):
        if self.training:
            self.calls = self.calls + 1
        hidden = self.norm(self.frozen(images.flatten(1)))
        return self.head(self.dropout(self.second(self.first(hidden).relu())))


class Throttled(Normed):
    """It sleeps in each step, so that a run that a test watches for a while uses little CPU."""

    def forward(self, images):
        time.sleep(float(os.environ.get("STEP_DELAY_SECONDS", 0)))
        return super().forward(images)


class Wide(nn.Module):
    """It has BatchNorm, and matrices that are large enough for `twoway` to factorize."""

    def __init__(self, depth: int = 1):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Linear(130 if index else 64, 130), nn.BatchNorm1d(130), nn.ReLU())
            for index in range(depth)
        ]
        self.layers = nn.Sequential(nn.Flatten(), *blocks, nn.Linear(130, 10))

    def forward(self, images):
        return self.layers(images)


class HalfCodec:
    def encode(self, vector, layout, *, seed, round):
        return vector.half().numpy().tobytes()

    def decode(self, payload, layout, *, seed):
        return torch.from_numpy(np.frombuffer(payload, np.float16).astype(np.float32))


def create_half_scheme():
    return fedcams.Scheme(upload=HalfCodec(), error_feedback=True)


class Half(Linear):
    def __init__(self, dtype: str, extreme: float):
        super().__init__()
        self.untouched = nn.Parameter(torch.tensor([extreme, 0.1]))
        self.to(getattr(torch, dtype))


class FailsOnce(Linear):
    """The first process to train it after `marker` is made removes the marker and fails."""

    def __init__(self, marker: str, how: str):
        super().__init__()
        self.marker, self.how = Path(marker), how

    def forward(self, images):
        if self.training and self.marker.exists():
            self.marker.unlink(missing_ok=True)
            if self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            torch.empty(2**60, dtype=torch.uint8)
        return super().forward(images)


class Greedy(Linear):
    def forward(self, images):
        if self.training:
            torch.empty(2**60, dtype=torch.uint8)
        return super().forward(images)


@dataclass(frozen=True)
class Sizes:
    sizes: list[int]

    def split(self, data, clients, rng):
        parts = np.split(np.arange(sum(self.sizes)), np.cumsum(self.sizes)[:-1])
        return {str(number): part for number, part in enumerate(parts)}
