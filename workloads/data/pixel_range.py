"""The values that become black and white in images of more than 8 bits.

Scanners store 10, 12 or 14 bits, signed numbers or floats in any range, and the file doesn't say
which. Each site reports a rounded range, and the run uses one range for all sites.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from workloads.source import DataError

log = logging.getLogger("fedcams")

ValueKind = Literal["integer", "float"]
Range = tuple[float, float]
FULL_RANGES: dict[ValueKind, Range] = {"integer": (0, 65535), "float": (0, 1)}
# Images that fill less than this fraction of the range have under 32 of 256 grey levels.
MIN_RANGE_FRACTION = 1 / 8
_PIXELS_PER_OUTLIER = 10_000
_Bound = Annotated[float, Meta(ge=-1e39, le=1e39)]


class ImageRange(NamedTuple):
    kind: ValueKind
    low: float
    high: float


class SiteRange(Struct):
    low: _Bound
    high: _Bound
    has_outliers: bool
    """Whether a few images widen the range so that most lose their contrast."""


def get_value_kind(values: np.ndarray) -> ValueKind:
    return "float" if values.dtype.kind == "f" else "integer"


def measure_range(values: np.ndarray) -> ImageRange:
    """Return an image's range without its most extreme pixels, which may be sensor defects."""
    flat = values.reshape(-1)
    channel_count = values.shape[2] if values.ndim == 3 else 1
    outlier_count = max(channel_count, len(flat) // _PIXELS_PER_OUTLIER)
    low, high = flat.min(), flat.max()
    if len(flat) > 2 * outlier_count:
        ranks = [outlier_count, len(flat) - 1 - outlier_count]
        inner_low, inner_high = np.partition(flat, ranks)[ranks]
        if inner_low < inner_high:
            low, high = inner_low, inner_high
    return ImageRange(get_value_kind(values), float(low), float(high))


def summarize_ranges(ranges: Iterable[ImageRange]) -> dict[ValueKind, SiteRange]:
    """Return what a site reports of its images' ranges."""
    bounds_by_kind: dict[ValueKind, list[Range]] = defaultdict(list)
    for kind, low, high in ranges:
        bounds_by_kind[kind].append((low, high))
    summary = {}
    for kind, bounds in bounds_by_kind.items():
        lows, highs = np.array(bounds).T
        low, high = float(lows.min()), float(highs.max())
        typical_width = np.quantile(highs, 0.9) - np.quantile(lows, 0.1)
        has_outliers = bool(typical_width < MIN_RANGE_FRACTION * (high - low))
        summary[kind] = SiteRange(*_round_range(kind, low, high), has_outliers)
    return summary


def _round_range(kind: ValueKind, low: float, high: float) -> Range:
    """Return 0 to the next power of two, or a window if the values fill under a quarter of that."""
    if low >= 0:
        white: float = 2 ** max(1, int(high).bit_length()) - 1
        if kind == "float":
            white = 2.0 ** math.ceil(math.log2(high)) if high else 1.0
        if high == low or high - low >= white / 4:
            return 0, white
    step = 2.0 ** math.ceil(math.log2(high - low or -low)) / 4
    return math.floor(low / step) * step, (math.floor(high / step) + 1) * step


def agree_on_ranges(
    ranges_by_site: Mapping[str, Mapping[ValueKind, SiteRange]],
) -> dict[ValueKind, list[float]]:
    """Return, for each kind of values that occurs, the range that covers all sites."""
    agreed = {}
    for kind in FULL_RANGES:
        ranges = {
            site: by_kind[kind] for site, by_kind in ranges_by_site.items() if kind in by_kind
        }
        if not ranges:
            continue
        low, high = min(r.low for r in ranges.values()), max(r.high for r in ranges.values())
        if not low < high or any(site_range.has_outliers for site_range in ranges.values()):
            raise DataError(
                f"a few images have values from {low:g} to {high:g}, and most fill a small part of "
                "that range: set the values of black and white, as in data.pixel_range=[0,4095]"
            )
        log.info("Images of %s values are scaled from %g (black) to %g (white)", kind, low, high)
        for site, site_range in ranges.items():
            if site_range.high - site_range.low < MIN_RANGE_FRACTION * (high - low):
                log.warning(
                    "The images of %s only have values from %g to %g. If its unit differs from "
                    "the other sites', convert its images",
                    *(site, site_range.low, site_range.high),
                )
        agreed[kind] = [low, high]
    return agreed
