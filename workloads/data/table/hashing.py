"""Features for categories whose values must not leave a site.

A value sets a few features that its hash selects, so all sites agree without exchanging anything.
With twice as many features as values, different values stay linearly independent.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from workloads.data.table.cells import MISSING_VALUES

PROBE_COUNT = 4
_MIN_WIDTH, _MAX_WIDTH = 64, 4096


def round_count(value_count: int) -> int:
    """Return the next power of two, which is all that a site reports of such a column."""
    return 1 << (value_count - 1).bit_length()


def choose_width(value_counts: Sequence[int]) -> int:
    """The sites' values may all be the same, or all be different."""
    return min(_MAX_WIDTH, max(_MIN_WIDTH, 2 * max(value_counts), sum(value_counts)))


def hash_values(values: Sequence[str], width: int) -> np.ndarray:
    """Return (PROBE_COUNT, len(values)) feature indices below `width`; -1 for a missing value."""
    folded = [value.casefold() for value in values]
    digests = (hashlib.blake2b(v.encode(), digest_size=4 * PROBE_COUNT).digest() for v in folded)
    indices = np.frombuffer(b"".join(digests), "<u4").reshape(-1, PROBE_COUNT).T % width
    return np.where([value in MISSING_VALUES for value in folded], -1, indices.astype(np.int32))
