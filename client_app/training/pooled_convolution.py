"""A convolution and the max pooling after it, with a sparse backward pass compiled by Numba.

Only each window's maximum gets a gradient, so a dense backward pass mostly multiplies zeros. Images
are flat and channels-last here, so that one row of a filter meets consecutive input values.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor, nn

_VECTOR_WIDTH = 8
_REGISTER_VALUE_COUNT = 12 * _VECTOR_WIDTH
Kernel = Callable[..., None]


class _Geometry(NamedTuple):
    """Each kernel is compiled for one geometry, whose loops then have constant bounds."""

    in_channels: int
    height: int
    width: int
    out_channels: int
    filter_height: int
    filter_width: int
    window: int

    @property
    def pooled_shape(self) -> tuple[int, int]:
        return (
            (self.height - self.filter_height + 1) // self.window,
            (self.width - self.filter_width + 1) // self.window,
        )


def forward_pooled_convolution(
    layer: nn.Conv2d,
    window: int,
    weight: Tensor,
    bias: Tensor,
    needs_input_gradient: bool,
    x: Tensor,
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    """`layer` has stride 1, no dilation and one group. The square windows don't overlap."""
    (top, left), (count, _, height, width) = map(int, layer.padding), x.shape
    padded = nn.functional.pad(x, (left, left, top, top)) if top or left else x
    padded = padded.contiguous(memory_format=torch.channels_last)
    geometry = _Geometry(*padded.shape[1:], len(weight), *weight.shape[2:], window)  # type: ignore[call-arg]
    y = torch.conv2d(padded, weight, bias)
    pooled = torch.empty(count, *geometry.pooled_shape, len(weight)).permute(0, 3, 1, 2)
    offsets = np.empty((count, pooled[0].numel()), np.uint32)
    _compile_pooling(geometry)(_flatten(y), _flatten(pooled), offsets)

    def backward(g: Tensor) -> Sequence[Tensor]:
        flat_g, input_gradient = _flatten(g), g
        weight_gradient = torch.empty_like(weight, memory_format=torch.channels_last)
        _compile_weight_gradient(geometry)(
            _flatten(padded), flat_g, offsets, _flatten(weight_gradient)
        )
        if needs_input_gradient:
            total = torch.zeros_like(padded)
            _compile_input_gradient(geometry)(_flatten(weight), flat_g, offsets, _flatten(total))
            input_gradient = total[:, :, top : top + height, left : left + width]
        return input_gradient, weight_gradient, g.sum((0, 2, 3))

    return pooled, backward


def _flatten(images: Tensor) -> np.ndarray:
    """Return (N, H * W * C), which is a view if `images` are channels-last."""
    return np.ascontiguousarray(images.numpy().transpose(0, 2, 3, 1)).reshape(len(images), -1)


def _compile_kernel(kernel: Kernel, geometry: _Geometry) -> Kernel:
    # The name selects the cache's file, which processes with other geometries must not share.
    kernel.__qualname__ = "_".join([kernel.__name__, *map(str, geometry)])
    compiled = numba.njit(kernel, nogil=True)
    with suppress(RuntimeError):  # No directory is writable.
        compiled.enable_caching()
    return compiled


def _define_add_scaled(
    _: Any, target: Any, start: Any, source: Any, offset: Any, scale: Any, length: Any
) -> Any:
    """target.flat[start:][:length] += scale * source.flat[offset:][:length], for a constant length.

    Numba compiles a short loop to scalar instructions, and a long one with checks for overlap.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def get_pointer(index: int, position: int, vector: Any) -> Any:
            array = context.make_array(signature.args[index])(context, builder, values[index])
            first = builder.gep(array.data, [values[index + 1]])
            return builder.bitcast(builder.gep(first, [int32(position)]), vector.as_pointer())

        int32, flags = ir.IntType(32), ["contract"]
        for position in range(0, length.literal_value, _VECTOR_WIDTH):
            count = min(_VECTOR_WIDTH, length.literal_value - position)
            vector, zeros = ir.VectorType(ir.FloatType(), count), ir.VectorType(int32, count)(None)
            scales = builder.insert_element(vector(None), values[4], int32(0))
            scales = builder.shuffle_vector(scales, scales, zeros)
            total, term = (builder.load(get_pointer(i, position, vector), align=4) for i in (0, 2))
            total = builder.fadd(total, builder.fmul(scales, term, flags=flags), flags=flags)
            builder.store(total, get_pointer(0, position, vector), align=4)

    index_type = numba.int64
    return numba.void(target, index_type, source, index_type, numba.float32, length), generate


_add_scaled: Kernel = intrinsic(prefer_literal=True)(_define_add_scaled)


@cache
def _compile_pooling(geometry: _Geometry) -> Kernel:
    in_channels, _, width, channels, _, filter_width, window = geometry
    (row_count, column_count), y_width = geometry.pooled_shape, width - filter_width + 1

    def pool(y: np.ndarray, pooled: np.ndarray, offsets: np.ndarray) -> None:
        """`offsets` get the start, in the input image, of the patch behind each maximum."""
        for n in range(len(y)):
            for position in range(row_count * column_count):
                top, left = position // column_count * window, position % column_count * window
                for c in range(channels):
                    best, offset = np.float32(-np.inf), np.uint32(0)
                    for i in range(window):
                        for j in range(window):
                            value = y[n, np.uint64(((top + i) * y_width + left + j) * channels + c)]
                            if (value > best) | (value != value):
                                best, offset = value, np.uint32((i * width + j) * in_channels)
                    index = np.uint64(position * channels + c)
                    pooled[n, index] = best
                    offsets[n, index] = offset + (top * width + left) * in_channels

    return _compile_kernel(pool, geometry)


@numba.njit(inline="always")
def _select_nonzero(
    g: np.ndarray, offsets: np.ndarray, n: int, c: int, values: np.ndarray, starts: np.ndarray
) -> int:
    """Copy the non-zero gradients of channel `c` and their offsets. Return their count."""
    count, channels = 0, g.shape[1] // len(values)
    for position in range(len(values)):
        index = np.uint64(position * channels + c)
        values[np.uint64(count)], starts[np.uint64(count)] = g[n, index], offsets[n, index]
        count += g[n, index] != 0
    return count


@cache
def _compile_weight_gradient(geometry: _Geometry) -> Kernel:
    in_channels, height, width, channels, filter_height, filter_width, _ = geometry
    stride, row_length = width * in_channels, filter_width * in_channels
    vector_length = -(-row_length // _VECTOR_WIDTH) * _VECTOR_WIDTH  # The excess is discarded.
    position_count = geometry.pooled_shape[0] * geometry.pooled_shape[1]

    # If the sums of only one filter row fit in registers, each row gets a pass of its own.
    has_row_passes = vector_length <= _REGISTER_VALUE_COUNT < filter_height * vector_length
    group_size = 1 if has_row_passes else filter_height

    def write_weight_gradient(
        x: np.ndarray, g: np.ndarray, offsets: np.ndarray, weight: np.ndarray
    ) -> None:
        sums = np.zeros((channels, filter_height, vector_length), np.float32)
        image = np.zeros(height * stride + _VECTOR_WIDTH, np.float32)
        values, starts = np.empty(position_count, np.float32), np.empty(position_count, np.int64)
        for n in range(len(x)):
            for index in range(height * stride):
                image[index] = x[n, index]
            for c in range(channels):
                count = _select_nonzero(g, offsets, n, c, values, starts)
                for group in range(filter_height // group_size):
                    for k in range(count):
                        for member in range(group_size):
                            i = group * group_size + member
                            row, start = (c * filter_height + i) * vector_length, starts[k]
                            _add_scaled(
                                sums, row, image, start + i * stride, values[k], vector_length
                            )
        for c in range(channels):
            for i in range(filter_height):
                for j in range(row_length):
                    weight[c, i * row_length + j] = sums[c, i, j]

    return _compile_kernel(write_weight_gradient, geometry)


@cache
def _compile_input_gradient(geometry: _Geometry) -> Kernel:
    in_channels, height, width, channels, filter_height, filter_width, _ = geometry
    stride, row_length = width * in_channels, filter_width * in_channels
    position_count = geometry.pooled_shape[0] * geometry.pooled_shape[1]

    def add_input_gradient(
        weight: np.ndarray, g: np.ndarray, offsets: np.ndarray, x: np.ndarray
    ) -> None:
        values, starts = np.empty(position_count, np.float32), np.empty(position_count, np.int64)
        for n in range(len(x)):
            for c in range(channels):
                for k in range(_select_nonzero(g, offsets, n, c, values, starts)):
                    value, start = values[k], n * height * stride + starts[k]
                    for i in range(filter_height):
                        row = (c * filter_height + i) * row_length
                        _add_scaled(x, start + i * stride, weight, row, value, row_length)

    return _compile_kernel(add_input_gradient, geometry)
