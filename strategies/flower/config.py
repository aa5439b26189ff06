"""What a strategy tells its clients' mod, once: plain values, and no code."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import zstandard
from torch import Tensor

from compression.codec import Layout
from compression.payload import Bytes
from compression.scheme import Scheme, none, sign, topk
from compression.twoway import twoway
from strategies.algorithm import Algorithm
from strategies.diloco import DiLoCo
from strategies.fedadagrad import FedAdagrad
from strategies.fedadam import FedAdam
from strategies.fedams import FedAMS
from strategies.fedamsgrad import FedAMSGrad
from strategies.fedavg import FedAvg
from strategies.fedavgm import FedAvgM
from strategies.fedcm import FedCM
from strategies.feddyn import FedDyn
from strategies.fednova import FedNova
from strategies.fedprox import FedProx
from strategies.fedyogi import FedYogi
from strategies.flower.arrays import Structure
from strategies.round.context import ProtocolContext
from strategies.scaffold import Scaffold

ALGORITHMS: dict[str, type[Algorithm]] = {
    algorithm.__name__: algorithm
    for algorithm in (
        *(FedAMS, FedAMSGrad, FedCM, FedAvg, FedAvgM, FedAdam),
        *(FedYogi, FedAdagrad, FedProx, Scaffold, FedDyn, FedNova, DiLoCo),
    )
}
SCHEMES: dict[str, Any] = {
    "none": none,
    "sign": sign,
    "topk": topk,
    "twoway": twoway,
}
MOD_ERROR_PREFIX = "[inside fedcams.mod]"
"""In a client's error, it tells the strategy that the mod is not what is missing."""


@dataclass(frozen=True, kw_only=True)
class StrategyConfig:
    algorithm: str
    algorithm_arguments: dict[str, Any]
    compression: str
    compression_arguments: dict[str, Any]
    structure: Structure
    seed: int
    arrayrecord_key: str

    def create_context(self, initial_weights: Tensor | None) -> ProtocolContext:
        layout = self.structure.layout
        scheme: Scheme = SCHEMES[self.compression](**self.compression_arguments)
        return ProtocolContext(
            algorithm=ALGORITHMS[self.algorithm](**self.algorithm_arguments),
            scheme=scheme,
            layout=layout,
            initial_weights=torch.zeros(layout.size)
            if initial_weights is None
            else initial_weights,
            initial_buffers=self.structure.create_zero_buffers(),
            seed=self.seed,
        )


def pack_initial_weights(vector: Tensor, layout: Layout) -> bytes:
    """The initial model at about four bits a weight: one float32 step a tensor, then int8 levels.

    An app's clients can't build it from a seed, and whole it would outweigh thirty rounds. Only
    round 1 trains on it; the next download makes up the difference from the server's exact model.
    """
    steps, levels = [], []
    for tensor, shape in zip(vector.double().split(layout.sizes), layout.shapes, strict=True):
        step = float(tensor.abs().max()) / 127 if tensor.numel() else 0.0
        if len(shape) > 1:
            step = max(step, float(tensor.square().mean().sqrt()) / 4)
        steps.append(step)
        levels.append((tensor / (step or 1)).round().to(torch.int8))
    return zstandard.compress(
        np.array(steps, "<f4").tobytes() + torch.cat(levels).numpy().tobytes(), 1
    )


def unpack_initial_weights(payload: Bytes, layout: Layout) -> Tensor:
    count = len(layout.sizes)
    raw = zstandard.ZstdDecompressor().stream_reader(payload).read(4 * count + layout.size)
    steps = np.repeat(np.frombuffer(raw, "<f4", count), layout.sizes)
    return torch.from_numpy(steps * np.frombuffer(raw, np.int8, layout.size, 4 * count))
