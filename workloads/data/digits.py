"""The 8x8 handwritten digits that scikit-learn ships. `digits.json` holds them and their credit."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workloads.data.published import PublishedImages, Split


@dataclass(frozen=True, kw_only=True)
class Digits(PublishedImages):
    """Every fifth image is a test image."""

    shape = (1, 8, 8)
    classes = tuple("0123456789")
    mean, std, max_pixel_value = (0.305,), (0.376,), 16
    train_size = 1437

    def read_splits(self) -> tuple[Split, Split]:
        stored = json.loads(Path(__file__).with_suffix(".json").read_bytes())
        pixels = np.frombuffer("".join(stored["images"]).encode(), np.uint8) - ord("a")
        images = pixels.reshape(-1, *self.shape)
        labels = np.frombuffer(stored["labels"].encode(), np.uint8) - ord("0")
        test = np.arange(len(labels)) % 5 == 0
        return (images[~test], labels[~test]), (images[test], labels[test])
