"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), in IDX files."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from workloads.data.published import Downloadable, Split
from workloads.source import DataError

_SETS_WITH_THE_SAME_FILE_NAMES = re.compile(r"fashion|[efkq]mnist")


@dataclass(frozen=True, kw_only=True)
class Mnist(Downloadable):
    key = "mnist"
    torchvision_name: ClassVar[str] = "MNIST"
    shape = (1, 28, 28)
    classes = tuple("0123456789")
    mean, std = (0.1307,), (0.3081,)
    train_size = 60_000
    layouts = (
        (
            "train-images-idx3-ubyte",
            "train-labels-idx1-ubyte",
            "t10k-images-idx3-ubyte",
            "t10k-labels-idx1-ubyte",
        ),
    )

    def rank_directory(self, relative_path: str) -> int:
        return (
            -1
            if _SETS_WITH_THE_SAME_FILE_NAMES.search(relative_path)
            else int("mnist" in relative_path)
        )

    def list_downloads(self) -> list[tuple[list[str], str]]:
        from torchvision import datasets

        dataset_class = getattr(datasets, self.torchvision_name)
        return [
            ([mirror + name for mirror in dataset_class.mirrors], md5)
            for name, md5 in dataset_class.resources
        ]

    def read_splits(self) -> tuple[Split, Split]:
        arrays = [_parse_idx(name, content) for name, content in self.read_files().items()]
        return (arrays[0][:, None], arrays[1]), (arrays[2][:, None], arrays[3])


@dataclass(frozen=True, kw_only=True)
class FashionMnist(Mnist):
    key = "fashion_mnist"
    torchvision_name = "FashionMNIST"
    system_directories = (Path("/usr/share/datasets/fashion-mnist"),)  # Debian's package.
    classes = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
    mean, std = (0.2860,), (0.3530,)

    def rank_directory(self, relative_path: str) -> int:
        return (
            1
            if "fashion" in relative_path or "fmnist" in relative_path
            else -int("mnist" in relative_path)
        )


def _parse_idx(name: str, content: bytes) -> np.ndarray:
    dimensions = 3 if "idx3" in name else 1
    start = 4 + 4 * dimensions
    if len(content) < start or content[:4] != bytes((0, 0, 8, dimensions)):
        raise DataError(f"{name} is not an IDX file of bytes")
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    if len(content) != start + math.prod(shape):
        raise DataError(
            f"{name} has {len(content):,} bytes and declares {start + math.prod(shape):,}: "
            "it is damaged or is truncated"
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
