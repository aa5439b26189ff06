"""Minimal data for a site, so that a round's time is all overhead."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from workloads.source import Data, Description, Source, Survey
from workloads.tensors import TensorExamples

SHAPES = {"cnn": (1, 28, 28), "resnet18": (3, 32, 32)}
SITE_OVERRIDE = "data._target_=benchmarks.deployment.noise.Noise"


def build_overrides(model: str) -> list[str]:
    channels, side, _ = SHAPES.get(model, SHAPES["cnn"])
    data = (SITE_OVERRIDE, f"+data.channels={channels}", f"+data.side={side}")
    return [*data, f"model={model}", "local.epochs=1", "local.lr=0.001", "eval.every=1000000"]


@dataclass(frozen=True, kw_only=True)
class Noise(Source):
    """Two random images, and so one local step. They differ, as Flower stores equal bytes once."""

    channels: int
    side: int
    validation: float = 0.0

    def describe(self, surveys: Mapping[str, Survey]) -> Description:
        shape = (self.channels, self.side, self.side)
        return Description(input_shape=shape, outputs=10, classes=tuple("0123456789"))

    def load(self, description: Description, device: torch.device) -> Data:
        images = torch.randn(
            2, *description.input_shape, generator=torch.Generator().manual_seed(os.getpid())
        )
        examples = TensorExamples(images.to(device), torch.arange(2, device=device))
        return Data(train=examples, test=examples)
