"""A scale is a step or another positive factor, sent as bfloat16: the upper half of a float32."""

import numpy as np
from numpy.typing import ArrayLike

from compression.errors import WireError
from compression.payload import Bytes

# Within these, no product of a step and an integer overflows float32 or is subnormal.
MIN_SCALE, MAX_SCALE = 2.0**-100, 2.0**100


def truncate_to_scales(values: ArrayLike) -> np.ndarray:
    """Return float32 values that bfloat16 holds exactly, at most 1% below `values`."""
    clipped = np.array(np.clip(values, MIN_SCALE, MAX_SCALE), np.float32, ndmin=1)
    return (clipped.view(np.uint32) & 0xFFFF0000).view(np.float32)


def round_to_scales(values: np.ndarray) -> np.ndarray:
    """Return the scales nearest to `values`."""
    mantissas, exponents = np.frexp(values)
    return truncate_to_scales(np.ldexp(np.round(256 * mantissas) / 256, exponents))


def pack_scales(scales: np.ndarray) -> bytes:
    return (scales.view(np.uint32) >> 16).astype("<u2").tobytes()


def unpack_scales(payload: Bytes, count: int) -> tuple[np.ndarray, Bytes]:
    """Return the first `count` scales, and the bytes after them."""
    if len(payload) < 2 * count:
        raise WireError(f"{len(payload):,} bytes are too few for {count:,} scales")
    scales = (np.frombuffer(payload, "<u2", count).astype(np.uint32) << 16).view(np.float32)
    if not ((scales >= MIN_SCALE) & (scales <= MAX_SCALE)).all():
        raise WireError("a scale is outside 2**-100 to 2**100")
    return scales, payload[2 * count :]
