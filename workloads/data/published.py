"""Base classes of the built-in image data sets."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from workloads.data.files import download_files, find_files, get_cache_directory
from workloads.source import Data, DataError, Description, Source, Survey
from workloads.tensors import TensorExamples, create_pixel_transform

Split = tuple[np.ndarray, np.ndarray]
"""uint8 images (N, C, H, W) and their labels."""


@dataclass(frozen=True, kw_only=True)
class PublishedImages(Source):
    augment: bool = False
    validation: float = 0.0
    """The fraction of the training set that replaces the test set, for tuning."""

    shape: ClassVar[tuple[int, int, int]]
    classes: ClassVar[tuple[str, ...]]
    mean: ClassVar[tuple[float, ...]]
    std: ClassVar[tuple[float, ...]]
    max_pixel_value: ClassVar[int] = 255
    train_size: ClassVar[int]

    def __post_init__(self) -> None:
        if not 0 <= self.validation < 1:
            raise ValueError(f"validation={self.validation} must be at least 0 and below 1")

    @abstractmethod
    def read_splits(self) -> tuple[Split, Split]:
        """Return the training set and the test set."""

    def describe(self, surveys: Mapping[str, Survey]) -> Description:
        return Description(
            input_shape=self.shape,
            outputs=len(self.classes),
            classes=self.classes,
            preprocessing={"kind": "image", "mean": list(self.mean), "std": list(self.std)},
        )

    def load(self, description: Description, device: torch.device) -> Data:
        train, test = self.read_splits()
        self._validate_split(*train)
        self._validate_split(*test)
        public = len(train[1]) == self.train_size
        if self.validation:
            order = np.random.default_rng(0).permutation(len(train[1]))
            validation_rows, train_rows = np.split(
                order, [max(1, round(self.validation * len(order)))]
            )
            train, test = ((train[0][r], train[1][r]) for r in (train_rows, validation_rows))
        prepare = create_pixel_transform(description, device, self.augment, self.max_pixel_value)

        def create_examples(images: np.ndarray, labels: np.ndarray) -> TensorExamples:
            pixels = torch.from_numpy(np.require(images, requirements=("C", "W")))
            return TensorExamples(
                pixels.to(device), torch.tensor(labels).long().to(device), prepare
            )

        return Data(train=create_examples(*train), test=create_examples(*test), public=public)

    def _validate_split(self, images: np.ndarray, labels: np.ndarray) -> None:
        name = type(self).__name__
        if images.shape != (len(labels), *self.shape) or not len(labels):
            raise DataError(
                f"{name} needs one image of shape {self.shape} for each label, and the files "
                f"hold {images.shape} for {len(labels):,} labels"
            )
        if labels.min() < 0 or labels.max() >= len(self.classes):
            raise DataError(f"{name}'s labels must lie between 0 and {len(self.classes) - 1}")


@dataclass(frozen=True, kw_only=True)
class Downloadable(PublishedImages):
    """A data set that is read from `path`, a system directory, or the download cache."""

    path: str | None = None

    key: ClassVar[str]
    layouts: ClassVar[tuple[tuple[str, ...], ...]]
    system_directories: ClassVar[tuple[Path, ...]] = ()

    @abstractmethod
    def list_downloads(self) -> list[tuple[list[str], str]]:
        """Return each file's URLs, one for each mirror, and its MD5."""

    def rank_directory(self, relative_path: str) -> int:
        return 0

    def read_files(self) -> dict[str, bytes]:
        if self.path is not None:
            if not Path(self.path).exists():
                raise DataError(f"data.path={self.path} does not exist")
            return self._require_files(Path(self.path))
        cache = get_cache_directory(self.key)
        for directory in (*self.system_directories, cache):
            if found := find_files(directory, self.layouts, self.rank_directory):
                return found
        download_files(self.list_downloads(), cache)
        return self._require_files(cache)

    def _require_files(self, directory: Path) -> dict[str, bytes]:
        if found := find_files(directory, self.layouts, self.rank_directory):
            return found
        raise DataError(
            f"{directory} holds no complete {self.key}: it needs {', '.join(self.layouts[0])} "
            "in one directory or archive. Leave data.path out to download them"
        )
