"""Images of more than 8 bits: their values, and the white level that turns those into 8 bits."""

import math
import re
import sys
from typing import Any

import numpy as np
from PIL import Image

from potstill.data.formats import opened

# The usual bit depths, and steps of four around them. Coarse steps keep the choice the same as data grows.
_WHITE_LEVELS = [4.0**power - 1 if power >= 4 else 4.0**power for power in range(-16, 17)]
# Sharpening, resampling and a sensor's offset all push some values past the nominal white.
_OVERSHOOT = 1.25
_HOT_PIXELS = 3
_HOT_SHARE = 0.0002
_ODD_IMAGE_SHARE = 0.05
_NEARLY_BLACK = 1 / 12
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")


def has_deep_colour(image: Image.Image) -> bool:
    """Whether an image that is not loaded yet has 16 bits per colour, of which Pillow keeps the high byte."""
    tiles = getattr(image, "tile", ()) if image.format in ("PNG", "TIFF") else ()
    return bool(tiles and _DEEP_COLOUR.fullmatch(_raw_mode(tiles[0])))


def deep_colour_values(high: Image.Image, content: bytes) -> np.ndarray:
    """All 16 bits of the colours. Decoding `content` again, in the other byte order, gives the low bytes."""
    with opened(content) as low:
        bands, _, order = _raw_mode(low.tile[0]).partition(";16")
        is_little_endian = order == "L" or (order == "N" and sys.byteorder == "little")
        swapped = f"{bands};16{'B' if is_little_endian else 'L'}"
        colours = [0, 1, 2]
        if bands == "LA":  # Pillow has no other byte order for it, but read as RGBA, the second band is the low byte.
            swapped = "RGBA"
            colours = [1, 1, 1]
        low.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in low.tile
        ]
        return np.asarray(high)[:, :, :3].astype(np.uint16) << 8 | np.asarray(low)[:, :, colours]


def bright_level(values: np.ndarray) -> float:
    """The highest value of an image, apart from a few hot pixels."""
    finite = np.nan_to_num(values.ravel(), posinf=0)
    bands = values.size // (values.shape[0] * values.shape[1])
    rank = max(finite.size - 1 - max(_HOT_PIXELS * bands, int(_HOT_SHARE * finite.size)), finite.size // 2)
    finite.partition(rank)
    return max(float(finite[rank]), 0.0)


def to_eight_bits(values: np.ndarray, white: float | None) -> np.ndarray:
    """`values` as uint8, with `white` and all above it as 255."""
    scaled = np.nan_to_num(values.astype(np.float32), copy=False)
    top = _white_for(values, white)
    scaled.clip(0, top, out=scaled)
    scaled *= 255 / top
    return scaled.round(out=scaled).astype(np.uint8)


def choose_white(levels: np.ndarray) -> float | None:
    """One white level for images with these bright levels, which a few odd images cannot move."""
    levels = np.sort(levels[levels > 0])
    if not len(levels):
        return None
    odd = min(math.ceil(_ODD_IMAGE_SHARE * len(levels)), (len(levels) - 1) // 3)
    level = float(levels[-1 - odd])
    return next((white for white in _WHITE_LEVELS if level <= _OVERSHOOT * white), 2.0 ** math.ceil(math.log2(level)))


def white_notes(levels: np.ndarray, white: float | None) -> list[str]:
    """What the user should know about how deep images with these bright levels are scaled."""
    if not len(levels):
        return []
    if white is None:
        return [
            f"{len(levels):,} images have more than 8 bits, and no white level is set for them, so each is read over "
            "its number type's whole range. If they use only a part of it, train with `data.white` set."
        ]
    note = f"{len(levels):,} images have more than 8 bits. The value {white:.10g} counts as white (`data.white`)."
    if dark := (levels < _NEARLY_BLACK * white).sum():
        note += f" {dark:,} of them stay far below it."
    if bright := (levels > _OVERSHOOT * white).sum():
        note += f" {bright:,} of them go well past it, and lose their highlights."
    return [note]


def _white_for(values: np.ndarray, white: float | None) -> float:
    """`white`, unless there is none, or it was evidently chosen for another type of number."""
    is_float = values.dtype.kind == "f"
    if white is not None and is_float:
        return 1 if white > 255 and bright_level(values) <= _OVERSHOOT else white
    if white is not None and white > 1:
        return white
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return 65535
    level = bright_level(values)
    return next((top for top in (1, 255, 65535) if level <= _OVERSHOOT * top), level)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)
