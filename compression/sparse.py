"""The code of `twoway` for vectors of 16-bit integers that are mostly zero.

A vector becomes four lists of counts, concatenated in one Rice code (`compression.rice`):

1. the gaps between the nonzero values;
2. among those, the gaps between the negative ones;
3. among those too, the gaps between the ones whose magnitude exceeds 1;
4. these magnitudes, minus 2.

The payload is a MessagePack array: the lengths of lists 1 to 3, and the code.
"""

from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from compression.errors import WireError
from compression.payload import Bytes
from compression.rice import pack_counts, unpack_counts
from compression.tensor_ops import find_nonzero

MAX_MAGNITUDE = np.iinfo(np.int16).max
_Length = Annotated[int, msgspec.Meta(ge=0)]
_DECODER = msgspec.msgpack.Decoder(tuple[_Length, _Length, _Length, bytes])


class Sparse(NamedTuple):
    positions: Tensor
    """Increasing."""
    values: Tensor
    """int16, with magnitudes from 1 to `MAX_MAGNITUDE`."""

    @classmethod
    def from_dense(cls, vector: Tensor) -> "Sparse":
        positions = find_nonzero(vector)
        return cls(positions, vector.index_select(0, positions).to(torch.int16))

    def to(self, device: torch.device) -> "Sparse":
        return Sparse(self.positions.to(device), self.values.to(device))

    def to_dense(self, size: int, dtype: torch.dtype) -> Tensor:
        vector = self.values.new_zeros(size, dtype=dtype)
        return vector.scatter_(0, self.positions, self.values.to(dtype))

    def add_to(self, vector: Tensor) -> None:
        vector.index_add_(0, self.positions, self.values)


def pack_sparse(sparse: Sparse) -> bytes:
    positions, values = (tensor.cpu().numpy() for tensor in sparse)
    magnitudes = np.abs(values)
    index_lists = positions, np.flatnonzero(values < 0), np.flatnonzero(magnitudes > 1)
    gaps = [np.diff(indices, prepend=-1) - 1 for indices in index_lists]
    counts = np.concatenate([*gaps, magnitudes[index_lists[2]] - 2], dtype=np.int64)
    return msgspec.msgpack.encode((*map(len, gaps), pack_counts(counts)))


def unpack_sparse(payload: Bytes, size: int) -> Sparse:
    """For any `payload`, time and memory are proportional to its length."""
    try:
        nonzero_count, negative_count, large_count, code = _DECODER.decode(payload)
    except msgspec.DecodeError as error:
        raise WireError(f"the coded integers are malformed: {error}") from error
    if not max(negative_count, large_count) <= nonzero_count <= size:
        raise WireError(
            f"the payload declares {nonzero_count:,} nonzero, {negative_count:,} negative and "
            f"{large_count:,} large values among {size:,} integers"
        )
    bounds = np.cumsum([nonzero_count, negative_count, large_count, large_count])
    *gaps, excesses = np.split(unpack_counts(code, int(bounds[-1])), bounds[:-1])
    positions, negative, large = map(_sum_gaps, gaps, (size, nonzero_count, nonzero_count))
    if excesses.max(initial=0) > MAX_MAGNITUDE - 2:
        raise WireError(f"a magnitude in the payload exceeds {MAX_MAGNITUDE:,}")
    values = np.ones(nonzero_count, np.int16)
    values[large] = excesses + 2
    values[negative] *= -1
    return Sparse(torch.from_numpy(positions), torch.from_numpy(values))


def _sum_gaps(gaps: np.ndarray, size: int) -> np.ndarray:
    """Return the indices that `gaps` separate. They must be below `size`."""
    indices = np.cumsum(gaps + 1) - 1
    if len(indices) and indices[-1] >= size:
        raise WireError(f"the payload has index {indices[-1]:,} in a list of {size:,}")
    return indices
