"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), in their Python or their binary form."""

import pickletools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from workloads.data.published import Downloadable, Split
from workloads.source import DataError

_IMAGE_BYTES = 3 * 32 * 32
_CIFAR10_FILES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")


@dataclass(frozen=True, kw_only=True)
class Cifar10(Downloadable):
    key = "cifar10"
    label_key: ClassVar[str] = "labels"
    label_bytes: ClassVar[int] = 1
    shape = (3, 32, 32)
    classes: ClassVar[tuple[str, ...]] = (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    )
    mean, std = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    train_size = 50_000
    layouts = (_CIFAR10_FILES, tuple(f"{name}.bin" for name in _CIFAR10_FILES))

    def list_downloads(self) -> list[tuple[list[str], str]]:
        from torchvision import datasets

        dataset_class = getattr(datasets, self.key.upper())
        return [([dataset_class.url], dataset_class.tgz_md5)]

    def read_splits(self) -> tuple[Split, Split]:
        *train, test = (
            self._parse_binary(name, content)
            if name.endswith(".bin")
            else self._parse_pickle(name, content)
            for name, content in self.read_files().items()
        )
        images, labels = zip(*train, strict=True)
        return (np.concatenate(images), np.concatenate(labels)), test

    def _parse_binary(self, name: str, content: bytes) -> Split:
        if len(content) % (width := self.label_bytes + _IMAGE_BYTES):
            raise DataError(f"{name} is damaged: its size is no multiple of {width:,} bytes")
        rows = np.frombuffer(content, np.uint8).reshape(-1, width)
        return rows[:, -_IMAGE_BYTES:].reshape(-1, *self.shape), rows[:, self.label_bytes - 1]

    def _parse_pickle(self, name: str, content: bytes) -> Split:
        """The file is a pickle. Its opcodes are only listed, never run, so it can't run code."""
        pixels, key = b"", ""
        labels: list[int] = []
        try:
            for opcode, value, _ in pickletools.genops(content):
                if isinstance(value, str | bytes | bytearray):
                    raw = value.encode("latin-1") if isinstance(value, str) else bytes(value)
                    if len(raw) >= _IMAGE_BYTES:
                        pixels = raw
                    if raw != b"latin1" and opcode.name != "GLOBAL":
                        key = raw[:20].decode("latin-1")
                elif key == self.label_key and opcode.name.startswith("BININT"):
                    assert isinstance(value, int)
                    labels.append(value)
        except ValueError as error:
            raise DataError(f"{name} is not a CIFAR batch, or is truncated: {error}") from error
        if not labels or len(pixels) != len(labels) * _IMAGE_BYTES:
            raise DataError(
                f"{name} is not a CIFAR batch: it has {len(labels):,} {self.label_key} "
                f"and {len(pixels):,} bytes of pixels"
            )
        return np.frombuffer(pixels, np.uint8).reshape(-1, *self.shape), np.array(labels)


@dataclass(frozen=True, kw_only=True)
class Cifar100(Cifar10):
    key = "cifar100"
    label_key = "fine_labels"
    label_bytes = 2
    classes = tuple(map(str, range(100)))
    mean, std = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
    layouts = (("train", "test"), ("train.bin", "test.bin"))
