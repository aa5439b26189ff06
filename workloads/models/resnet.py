"""ResNet-18 (He et al., 2016) for small images: a 3x3 stem, and no pooling before the blocks."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from workloads.models.small import get_image_shape
from workloads.source import Description

Norm = Callable[[int], nn.Module]


def _create_convolution(
    in_channels: int, out_channels: int, kernel: int, stride: int, norm: Norm
) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False),
        norm(out_channels),
    ]


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, norm: Norm) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.body = nn.Sequential(
            *_create_convolution(in_channels, out_channels, 3, stride, norm),
            nn.ReLU(inplace=True),
            *_create_convolution(out_channels, out_channels, 3, 1, norm),
        )
        self.shortcut = nn.Sequential(
            *(_create_convolution(in_channels, out_channels, 1, stride, norm) if stride > 1 else ())
        )

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total.relu_()


def _create_resnet18(description: Description, norm: Norm) -> nn.Module:
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    return nn.Sequential(
        *_create_convolution(get_image_shape(description, "resnet18")[0], 64, 3, 1, norm),
        nn.ReLU(inplace=True),
        *(
            _Block(in_channels, out_channels, norm)
            for in_channels, out_channels in pairwise(widths)
        ),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, description.outputs),
    )


def resnet18(description: Description) -> nn.Module:
    return _create_resnet18(description, nn.BatchNorm2d)


def resnet18_gn(description: Description, groups: int = 2) -> nn.Module:
    if groups < 1 or 64 % groups:
        raise ValueError(f"groups={groups} must divide 64")
    return _create_resnet18(description, partial(nn.GroupNorm, groups))
