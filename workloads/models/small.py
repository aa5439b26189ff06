"""The built-in MLP and CNN."""

import math
from itertools import pairwise

from torch import nn

from workloads.source import Description


def get_image_shape(description: Description, model: str) -> tuple[int, int, int]:
    if len(description.input_shape) != 3:
        raise ValueError(
            f"model={model} needs images, and the inputs have shape {description.input_shape}: "
            "use model=mlp or model=custom"
        )
    channels, height, width = description.input_shape
    return channels, height, width


def mlp(description: Description, hidden: tuple[int, ...] = (128, 64)) -> nn.Module:
    if any(width < 1 for width in hidden):
        raise ValueError(f"hidden={list(hidden)} must hold widths of at least 1")
    widths = (math.prod(description.input_shape), *hidden)
    layers: list[nn.Module] = [nn.Flatten()]
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], description.outputs))


def cnn(description: Description) -> nn.Module:
    """Two 5x5 convolutions of 16 and 32 channels, each pooled, then 128 units.

    Pooling before the ReLU gives the same values as after it, with a quarter of the work.
    """
    channels, *sides = get_image_shape(description, "cnn")
    padding = 2 if min(sides) < 16 else 0  # Smaller images would shrink to size 0.
    for _ in range(2):
        sides = [(side + 2 * padding - 4) // 2 for side in sides]
    return nn.Sequential(
        nn.Conv2d(channels, 16, 5, padding=padding),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5, padding=padding),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * math.prod(sides), 128),
        nn.ReLU(),
        nn.Linear(128, description.outputs),
    )
