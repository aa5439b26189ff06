"""An adaptive Rice code for non-negative integers, vectorized in both directions.

Each block of `BLOCK_SIZE` counts has its own parameter k. A count's quotient `count >> k` is coded
in unary, and its low k bits are stored as they are.

    unary: each block's change of k (zigzag), then each quotient | bit planes of the low bits

A unary number is that many 0 bits and a 1 bit. Plane j holds bit j of each block whose k exceeds j.
"""

import numpy as np

from compression.errors import WireError
from compression.payload import Bytes

BLOCK_SIZE = 32
_MAX_PARAMETER = 31


def pack_counts(counts: np.ndarray) -> bytes:
    """`counts` are int64 values from 0 to 2**32 - 1."""
    if not len(counts):
        return b""
    blocks = np.resize(counts, (-(-len(counts) // BLOCK_SIZE), BLOCK_SIZE))
    blocks.reshape(-1)[len(counts) :] = counts[-1]
    # The best k for a geometric distribution is floor(log2(0.96 * (mean + 0.5))).
    parameters = np.maximum(np.frexp(0.96 * (blocks.sum(1) / BLOCK_SIZE + 0.5))[1] - 1, 0)
    changes = np.diff(parameters, prepend=0)
    quotients = (blocks >> parameters[:, None]).reshape(-1)[: len(counts)]
    ends = np.cumsum(np.concatenate([2 * np.abs(changes) - (changes < 0), quotients]) + 1)
    unary = np.zeros(ends[-1], np.bool_)
    unary[ends - 1] = True
    planes = (blocks[parameters > bit] & (1 << bit) != 0 for bit in range(parameters.max()))
    return b"".join(np.packbits(bits).tobytes() for bits in (unary, *planes))


def unpack_counts(data: Bytes, length: int) -> np.ndarray:
    """Return `length` int64 counts. Time and memory are proportional to `len(data)`."""
    block_count = -(-length // BLOCK_SIZE)
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    ends = np.flatnonzero(bits.view(np.bool_))[: block_count + length]
    if len(ends) < block_count + length:
        raise WireError(f"{len(data):,} bytes are too few for {length:,} Rice-coded counts")
    numbers = np.diff(ends, prepend=-1) - 1
    zigzag = numbers[:block_count]
    parameters = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    if ((parameters < 0) | (parameters > _MAX_PARAMETER)).any():
        raise WireError(f"a Rice parameter is outside 0 to {_MAX_PARAMETER}")
    start = 8 * (int(ends[-1]) // 8 + 1) if length else 0
    expected_length = (start + BLOCK_SIZE * int(parameters.sum())) // 8
    if len(data) != expected_length:
        raise WireError(f"the Rice code has {len(data):,} bytes, and needs {expected_length:,}")
    blocks = np.resize(numbers[block_count:], (block_count, BLOCK_SIZE))
    blocks.reshape(-1)[length:] = 0
    if (blocks.max(1, initial=0) >> (32 - parameters)).any():
        raise WireError("a Rice-coded count exceeds 32 bits")
    blocks <<= parameters[:, None]
    for bit in range(parameters.max(initial=0)):
        rows = np.flatnonzero(parameters > bit)
        plane = bits[start : start + BLOCK_SIZE * len(rows)].reshape(-1, BLOCK_SIZE)
        blocks[rows] |= plane.astype(np.int64) << bit
        start += plane.size
    return blocks.reshape(-1)[:length]
