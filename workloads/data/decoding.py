"""One image file of any size and mode as 8-bit pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from workloads.data.pixel_range import (
    FULL_RANGES,
    MIN_RANGE_FRACTION,
    ImageRange,
    Range,
    get_value_kind,
    measure_range,
)
from workloads.source import DataError, Description
from workloads.versions import is_version_1

ImageFile = str | IO[bytes]

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm".split()  # noqa: SIM905
)
# Pillow keeps only the high byte of a 16-bit colour sample. The opposite byte order gives the low.
_LOW_BYTE_MODES = {
    f"{bands};16{order}": f"{bands};16{opposite_order}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, opposite_order in ("BL", "LB", "NB" if np.little_endian else "NL")
}
_MAX_CLIPPED_FRACTION = 0.05


class _UnusableImageError(Exception):
    """An intact image that would be misread. The message continues a sentence after its name."""


@contextmanager
def open_image(file: ImageFile, name: str) -> Iterator[Image.Image]:
    """Read the header. An error in the block becomes a `DataError` that names the image."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except _UnusableImageError as error:
        raise DataError(f"{name} {error}") from error
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise DataError(
            f"{name} is damaged or is not an image ({error}): replace or remove it"
        ) from error


def inspect_image(file: ImageFile, name: str) -> ImageRange | None:
    """Check the header. Return the range of an image of more than 8 bits, which is decoded."""
    with open_image(file, name) as image:
        values = _read_high_depth_values(image, file)
        return None if values is None else measure_range(values)


def read_pixels(
    file: ImageFile, name: str, shape: tuple[int, ...], description: Description | None = None
) -> np.ndarray:
    """Return uint8 (C, H, W): upright, on white where it was transparent, stretched to `shape`.

    `description` is the run's, and holds the scale of images of more than 8 bits. Without it, or
    in version 1, white is 65,535 for integers and 1 for floats.
    """
    channels, height, width = shape
    with open_image(file, name) as image:
        image.draft(None, (max(height, width),) * 2)  # A large JPEG is decoded at a smaller scale.
        if description is None or is_version_1(description):
            converted = _convert_at_full_range(ImageOps.exif_transpose(image))
        else:
            converted = _convert_at_run_range(image, file, description.preprocessing)
        converted = converted.convert("RGB" if channels == 3 else "L")
        converted = converted.resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(converted).reshape(height, width, channels).transpose(2, 0, 1)


def _is_high_depth_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _convert_at_full_range(image: Image.Image) -> Image.Image:
    if not _is_high_depth_grey(image):
        return _composite_on_white(image)
    values = np.asarray(image)
    _, white = full_range = FULL_RANGES[get_value_kind(values)]
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values must lie between 0 and {white:,}")
    return Image.fromarray(_quantize(values, full_range))


def _convert_at_run_range(
    image: Image.Image, file: ImageFile, preprocessing: dict[str, Any]
) -> Image.Image:
    is_white_zero = False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _require_single_page(image)
        # Pillow inverts such a file only up to 8 bits.
        is_white_zero = image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    values = _read_high_depth_values(image, file)
    image = ImageOps.exif_transpose(image)
    if values is not None:
        levels = _quantize(values, _select_range(values, preprocessing))
        scaled = Image.fromarray(255 - levels if is_white_zero else levels)
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    opaque = _composite_on_white(image)
    if opaque is not image and _is_blank(opaque) and not _is_blank(image.convert("RGBA")):
        raise _UnusableImageError(
            "is blank on a white background, which replaces its transparency: save it with an "
            "opaque background"
        )
    return opaque


def _require_single_page(image: TiffImagePlugin.TiffImageFile) -> None:
    """Further pages of another size are previews."""
    if image.is_animated:
        size = image.size
        image.seek(1)
        if image.size == size:
            raise _UnusableImageError(
                f"is a stack of {image.n_frames} images: save one image in each file"
            )
        image.seek(0)


def _read_high_depth_values(image: Image.Image, file: ImageFile) -> np.ndarray | None:
    """Return the upright samples without alpha, or None if they have at most 8 bits."""
    if _is_high_depth_grey(image):
        values = np.asarray(ImageOps.exif_transpose(image))
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise _UnusableImageError("holds NaN or infinity: replace those values")
        return values
    tiles = getattr(image, "tile", None)
    if not tiles or _get_raw_mode(tiles[0].args) not in _LOW_BYTE_MODES:
        return None
    high_bytes = np.asarray(ImageOps.exif_transpose(image), np.uint16)
    with Image.open(file, formats=_FORMATS) as second_pass:
        second_pass.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in tiles]
        low_bytes = np.asarray(ImageOps.exif_transpose(second_pass))
    return (high_bytes << 8 | low_bytes)[..., :3]


def _get_raw_mode(decoder_arguments: Any) -> Any:
    return decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments


def _swap_byte_order(decoder_arguments: Any) -> Any:
    raw_mode = _LOW_BYTE_MODES[_get_raw_mode(decoder_arguments)]
    return (raw_mode, *decoder_arguments[1:]) if isinstance(decoder_arguments, tuple) else raw_mode


def _select_range(values: np.ndarray, preprocessing: dict[str, Any]) -> Range:
    """Return the run's range, unless it would make these `values` black or white throughout."""
    if (window := preprocessing.get("pixel_range")) is not None:
        return window[0], window[1]
    kind = get_value_kind(values)
    ranges = preprocessing.get("measured_ranges", {})
    low, high = ranges.get(kind, FULL_RANGES[kind])
    # The margin admits a new image that is a little brighter than any in training.
    margin = (high - low) / 4
    clipped_count = np.count_nonzero((values < low - margin) | (values > high + margin))
    is_clipped = clipped_count > max(6, _MAX_CLIPPED_FRACTION * values.size)
    is_too_dark = kind not in ranges and 0 < values.max() < MIN_RANGE_FRACTION * high
    if is_clipped or is_too_dark:
        raise _UnusableImageError(
            f"has values from {values.min():g} to {values.max():g}, and the run scales such "
            f"images from {low:g} to {high:g}: convert it to that range, or to 8 bits"
        )
    return low, high


def _quantize(values: np.ndarray, value_range: Range) -> np.ndarray:
    low, high = value_range
    levels = (values.astype(np.float32) - low) * (255 / (high - low))
    return levels.clip(0, 255).round().astype(np.uint8)


def _composite_on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _is_blank(image: Image.Image) -> bool:
    return image.getcolors(1) is not None
