"""A cohort's vectors as the rows of a matrix, which is read in blocks of columns."""

import math
import os
from collections.abc import Callable, Sequence
from typing import IO

import torch
from torch import Tensor

MAX_MEMORY_BYTES = 2**28
BLOCK_VALUE_COUNT = 2**20


class UpdateMatrix(Sequence[Tensor]):
    """Rows beyond `MAX_MEMORY_BYTES` go to a file. The blocks don't depend on where rows are."""

    def __init__(self, open_file: Callable[[], IO[bytes]]) -> None:
        self._open_file = open_file
        self._file: IO[bytes] | None = None
        self._memory_rows: list[Tensor] = []
        self.row_count = 0

    def append_row(self, row: Tensor) -> None:
        if not self.row_count or (self.row_count + 1) * row.nbytes <= MAX_MEMORY_BYTES:
            self._memory_rows.append(row)
        else:
            self._file = self._file or self._open_file()
            self._file.seek(0, os.SEEK_END)
            self._file.write(row.cpu().contiguous().numpy().data)
        self.row_count += 1

    @property
    def block_width(self) -> int:
        return math.ceil(BLOCK_VALUE_COUNT / self.row_count)

    def __len__(self) -> int:
        return math.ceil(len(self._memory_rows[0]) / self.block_width)

    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        start = range(len(self))[index] * self.block_width
        block = torch.stack([row[start : start + self.block_width] for row in self._memory_rows])
        if self._file is None:
            return block
        stored = torch.empty(self.row_count - len(block), block.shape[1], dtype=block.dtype)
        for row_index, row in enumerate(stored.numpy()):
            self._file.seek(row_index * self._memory_rows[0].nbytes + start * row.itemsize)
            self._file.readinto(row)  # type: ignore[attr-defined]
        return torch.cat([block, stored.to(block.device)])

    def close(self) -> None:
        self._memory_rows.clear()
        if self._file is not None:
            self._file.close()
