"""Features that need no statistic of a column, for `privacy.epsilon`: each cell stands alone.

A number sets one hashed feature for each of a few grids on its logarithm, so that close numbers
share most of their features. Any other cell is a hashed category.
"""

import math
from collections.abc import Sequence

import numpy as np

from workloads.data.table.hashing import hash_values

# The width and the offset of each grid's bins, in powers of two. There are PROBE_COUNT grids.
_GRIDS = ((2.0, 0.6), (1.0, 0.25), (0.5, 0.1), (0.125, 0.03))
_MIN_WIDTH, _MAX_WIDTH, _TOTAL_WIDTH = 32, 128, 4096


def choose_column_width(column_count: int) -> int:
    return min(_MAX_WIDTH, max(_MIN_WIDTH, _TOTAL_WIDTH // column_count))


def parse_number(cell: str) -> float:
    """Return NaN unless `cell` is a finite number. A comma is a decimal mark."""
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def hash_bins(values: Sequence[str], width: int) -> np.ndarray:
    """Return what `hash_values` does, with the bins of a nonzero number in place of its text."""
    numbers = np.array(list(map(parse_number, values)))
    indices = hash_values(
        ["0" if n == 0 else v for v, n in zip(values, numbers, strict=True)], width
    )
    is_binned = np.abs(numbers) > 0
    signs, logarithms = np.sign(numbers[is_binned]), np.log2(np.abs(numbers[is_binned]))
    for probe, (bin_width, offset) in enumerate(_GRIDS):
        bins = np.floor((logarithms + offset) / bin_width)
        distinct, codes = np.unique(4 * bins + signs, return_inverse=True)
        indices[probe, is_binned] = hash_values(list(map(str, distinct)), width)[probe, codes]
    return indices
