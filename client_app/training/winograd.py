"""3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

It follows Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016), section 4.3:
Y = A^T [(G g G^T) * (B^T d B)] A. Each step is a matrix product; its transpose gives the gradient.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from client_app.training.local_model import LocalModel
from conf.schema import Local
from workloads.module import FlatModel
from workloads.task import Task

# Beyond these limits, transforming the images or the filters costs more than it saves.
_MIN_CHANNEL_COUNT, _MAX_IMAGE_SIZE, _MIN_BATCH_TILE_COUNT = 128, 32, 32
_TILE, _PATCH = 4, 6
_B_TRANSPOSED = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_G_TIMES_24 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_A_TRANSPOSED = (
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -2, 0),
    (0, 1, 1, 4, 4, 0),
    (0, 1, -1, 8, -8, 1),
)


@cache
def _create_filter_transform() -> Tensor:
    g = torch.tensor(_G_TIMES_24, dtype=torch.float64) / 24
    return torch.kron(g, g).float()


@cache
def _create_axis_transforms(size: int) -> tuple[Tensor, Tensor]:
    """Return B^T and A, each as (tile, point, size). They include the padding and the tiling."""
    tile_count = _count_tiles(size)
    b, a = torch.zeros(2, tile_count, _PATCH, tile_count * _TILE + 2, dtype=torch.float32)
    for tile, start in enumerate(range(0, size, _TILE)):
        b[tile, :, start : start + _PATCH] = torch.tensor(_B_TRANSPOSED)
        a[tile, :, start : start + _TILE] = torch.tensor(_A_TRANSPOSED).T
    return b[:, :, 1 : size + 1], a[:, :, :size]


def _transform_to_points(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return (tile's row, 36 points, tile's column and image, channel)."""
    _, channel_count, height, width = images.shape
    v = rows.flatten(0, 1) @ images.permute(2, 3, 0, 1).reshape(height, -1)
    v = columns.transpose(0, 1).flatten(0, 1).expand(len(v), -1, -1).bmm(v.view(len(v), width, -1))
    return v.view(len(rows), _PATCH**2, -1, channel_count)


def _transform_to_images(points: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The transpose of `_transform_to_points`."""
    m = points.view(len(rows) * _PATCH, len(columns) * _PATCH, -1)
    m = columns.transpose(0, 1).flatten(0, 1).T.expand(len(m), -1, -1).bmm(m)
    images = rows.flatten(0, 1).T @ m.flatten(1)
    images = images.view(rows.shape[2], columns.shape[2], -1, points.shape[3]).permute(2, 3, 0, 1)
    return images.clone(memory_format=torch.channels_last)


def _multiply_points(points: Tensor, filters: Tensor) -> Tensor:
    products = points.new_empty(*points.shape[:3], filters.shape[2])
    for row, product in zip(points, products, strict=True):
        torch.bmm(row, filters, out=product)
    return products


class WinogradConvolution(torch.autograd.Function):
    """`conv2d(x, weight, padding=1)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.b, ctx.a = zip(*map(_create_axis_transforms, x.shape[2:]), strict=True)
        u = _create_filter_transform() @ weight.permute(2, 3, 0, 1).reshape(9, -1)
        u, v = u.view(_PATCH**2, *weight.shape[:2]), _transform_to_points(x, *ctx.b)
        ctx.save_for_backward(u, v)
        return _transform_to_images(_multiply_points(v, u.mT), *ctx.a)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (u, v), m = ctx.saved_tensors, _transform_to_points(g, *ctx.a)
        x_gradient = weight_gradient = None
        if ctx.needs_input_grad[0]:
            x_gradient = _transform_to_images(_multiply_points(m, u), *ctx.b)
        if ctx.needs_input_grad[1]:
            u_gradient = m[0].mT.bmm(v[0])
            for m_row, v_row in zip(m[1:], v[1:], strict=True):
                u_gradient.baddbmm_(m_row.mT, v_row)
            taps = _create_filter_transform().T @ u_gradient.flatten(1)
            weight_gradient = taps.view(3, 3, *u.shape[1:]).permute(2, 3, 0, 1)
        return x_gradient, weight_gradient


def _count_tiles(size: int) -> int:
    return -(-size // _TILE)


def _repays_transforms(x: Tensor) -> bool:
    if x.dim() != 4 or x.dtype != torch.float32 or max(x.shape[2:]) > _MAX_IMAGE_SIZE:
        return False
    count, _, height, width = x.shape
    tile_count = _count_tiles(height) * _count_tiles(width)
    saves_half = 2 * _PATCH**2 * tile_count <= 9 * height * width
    return saves_half and count * tile_count >= _MIN_BATCH_TILE_COUNT


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or not _repays_transforms(x)
    ):
        return torch.conv2d(x, weight, bias, padding=1)
    y: Tensor = WinogradConvolution.apply(x, weight)
    return y if bias is None else y + bias[:, None, None]


def find_winograd_layers(module: nn.Module) -> list[nn.Conv2d]:
    """With AVX-512, oneDNN's direct convolution may have twice the rate of MKL's products."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return []
    return [
        layer
        for layer in module.modules()
        if type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.padding, layer.padding_mode) == ((3, 3), (1, 1), "zeros")
        and {*layer.stride, *layer.dilation, layer.groups} == {1}
        and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNEL_COUNT
    ]


class WinogradModel(LocalModel):
    def __init__(self, model: FlatModel, task: Task, local: Local, layers: list[nn.Conv2d]) -> None:
        super().__init__(model, task, local, channels_last=True)
        self._layers = layers

    @contextmanager
    def bind_module(self) -> Iterator[None]:
        with super().bind_module(), ExitStack() as exits:
            for layer in self._layers:
                vars(layer)["_conv_forward"] = _convolve
                exits.callback(vars(layer).pop, "_conv_forward")
            yield
