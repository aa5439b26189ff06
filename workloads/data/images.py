"""Image files of any size and mode as examples, in memory or streamed."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from workloads.cores import get_core_count
from workloads.data.decoding import ImageFile, inspect_image, read_pixels
from workloads.data.pixel_range import SiteRange, ValueKind, agree_on_ranges, summarize_ranges
from workloads.source import Batch, Description, Examples
from workloads.tensors import (
    PixelTransform,
    TensorExamples,
    create_pixel_transform,
    get_class_labels,
)
from workloads.versions import VERSION_ENTRY

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_THREAD_COUNT = min(8, get_core_count())
_PREFETCH_COUNT = 64

Decode = Callable[[int], np.ndarray]
Locate = Callable[[int], tuple[ImageFile, str]]
"""An image's file, and its name for error messages."""


def convert_to_channels(values: Sequence[float], channel_count: int) -> list[float]:
    """Return a mean or a standard deviation for images of `channel_count` channels."""
    return [sum(values) / len(values)] if channel_count == 1 else list(values)


def decode_batches(decode: Decode, indices: Tensor, batch_size: int) -> Iterator[Tensor]:
    """Yield the images at `indices` in batches. Threads decode the following batches meanwhile."""

    def decode_part(indices: list[int]) -> np.ndarray:
        return np.stack([decode(index) for index in indices])

    def join_parts(parts: list[Future[np.ndarray]]) -> Tensor:
        images = np.concatenate([part.result() for part in parts])
        return torch.from_numpy(np.ascontiguousarray(images))

    pool = ThreadPoolExecutor(_THREAD_COUNT, "images")
    pending: deque[list[Future[np.ndarray]]] = deque()
    try:
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size].tolist()
            step = -(-len(batch) // _THREAD_COUNT)
            pending.append(
                [pool.submit(decode_part, batch[i : i + step]) for i in range(0, len(batch), step)]
            )
            if len(pending) > 2 + _PREFETCH_COUNT // len(batch):
                yield join_parts(pending.popleft())
        while pending:
            yield join_parts(pending.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class StreamedImages:
    decode: Decode
    targets: Tensor
    prepare: PixelTransform
    device: torch.device

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def labels(self) -> np.ndarray | None:
        return get_class_labels(self.targets)

    def iterate_batches(
        self, indices: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        images = decode_batches(self.decode, indices, batch_size)
        for batch, part in zip(images, indices.split(batch_size), strict=False):
            yield self.prepare(batch.to(self.device), generator), self.targets[part].to(self.device)


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """`mean` and `std` are settings, so no statistic of 8-bit images leaves a site."""

    size: int = 64
    channels: Literal[1, 3] = 3
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    pixel_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits."""
    augment: bool = False
    memory: float = 1.0
    """In GB. A larger set is streamed."""

    def check_image_settings(self) -> None:
        if not 4 <= self.size <= 4096:
            raise ValueError(f"size={self.size} must be from 4 to 4,096")
        if len(self.mean) not in (1, 3):
            raise ValueError(f"mean={list(self.mean)} must hold 1 or 3 numbers")
        if len(self.std) not in (1, 3) or not min(self.std) > 0:
            raise ValueError(f"std={list(self.std)} must hold 1 or 3 numbers above 0")
        if self.pixel_range is not None and not 0 < np.diff(self.pixel_range)[0] < np.inf:
            raise ValueError(f"pixel_range={list(self.pixel_range)} must be [low,high], low < high")
        if not self.memory >= 0:
            raise ValueError(f"memory={self.memory} must be at least 0")

    def survey_images(self, locate: Locate, image_count: int) -> dict[ValueKind, SiteRange]:
        """Check each image's header, and return the range of those with more than 8 bits."""
        ranges = (inspect_image(*locate(index)) for index in range(image_count))
        summary = summarize_ranges(filter(None, ranges))
        return summary if self.pixel_range is None else {}

    def describe_images(
        self,
        classes: tuple[str, ...],
        ranges_by_site: Mapping[str, Mapping[ValueKind, SiteRange]],
    ) -> Description:
        mean, std = (convert_to_channels(values, self.channels) for values in (self.mean, self.std))
        preprocessing: dict[str, Any] = {"kind": "image", "mean": mean, "std": std, **VERSION_ENTRY}
        if self.pixel_range is not None:
            preprocessing["pixel_range"] = list(self.pixel_range)
        elif ranges := agree_on_ranges(ranges_by_site):
            preprocessing["measured_ranges"] = ranges
        return Description(
            input_shape=(self.channels, self.size, self.size),
            outputs=len(classes),
            classes=classes,
            preprocessing=preprocessing,
        )

    def create_image_examples(
        self,
        locate: Locate,
        targets: np.ndarray,
        fraction: float,
        description: Description,
        device: torch.device,
    ) -> Examples:
        """`fraction` is the part of `data.memory` that these examples may use."""
        shape, count = description.input_shape, len(targets)

        def decode(index: int) -> np.ndarray:
            return read_pixels(*locate(index), shape, description)

        prepare = create_pixel_transform(description, device, self.augment)
        if count * np.prod(shape, dtype=float) > self.memory * 1e9 * fraction:
            return StreamedImages(decode, torch.from_numpy(targets), prepare, device)
        images = torch.empty(count, *shape, dtype=torch.uint8, device=device)
        batches = decode_batches(decode, torch.arange(count), 256)
        for batch, part in zip(batches, images.split(256), strict=False):
            part.copy_(batch)
        return TensorExamples(images, torch.from_numpy(targets).to(device), prepare)
