"""ConvMixer (Trockman and Kolter, 2022)."""

from torch import Tensor, nn

from workloads.models.small import get_image_shape
from workloads.source import Description


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = super().forward(x) + x
        return total


def convmixer(
    description: Description, width: int = 256, depth: int = 8, kernel: int = 5, patch: int = 2
) -> nn.Module:
    for name, value in {"width": width, "depth": depth, "kernel": kernel, "patch": patch}.items():
        if value < 1:
            raise ValueError(f"{name}={value} must be at least 1")

    def add_activation(convolution: nn.Conv2d) -> list[nn.Module]:
        return [convolution, nn.GELU(), nn.BatchNorm2d(width)]

    layers = add_activation(
        nn.Conv2d(get_image_shape(description, "convmixer")[0], width, patch, patch)
    )
    for _ in range(depth):
        layers += [
            _Residual(
                *add_activation(nn.Conv2d(width, width, kernel, groups=width, padding="same"))
            ),
            *add_activation(nn.Conv2d(width, width, 1)),
        ]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, description.outputs)
    )
