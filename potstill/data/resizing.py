"""Making a photo square in the way of an imported model's own library."""

import numpy as np
from PIL import Image

from potstill.errors import UnreadableImage
from potstill.spec import Resizing

# A photo that is reduced to this many times the wanted side first gives all but the same pixels as the whole one.
_REDUCING_GAP = 4
_MOST_RESIZED_PIXELS = 2**26


def unpacked_size(size: int, resizing: Resizing | None) -> int:
    """The size to unpack a photo at. Other libraries resize the whole photo, and a model's answers follow suit."""
    return _REDUCING_GAP * resizing.side if resizing else size


def resize_and_crop(image: Image.Image, size: int, resizing: Resizing) -> np.ndarray:
    """The centre of the resized image, as (size, size, 3) uint8."""
    width = height = resizing.side
    if resizing.keep_aspect:
        width, height = (resizing.side * side // min(image.size) for side in image.size)
    if width * height > _MOST_RESIZED_PIXELS:
        raise UnreadableImage(f"{image.width}×{image.height} pixels is too long and thin to resize and crop")
    resized = image.resize((width, height), Image.Resampling[resizing.filter.upper()])
    rounded = round if resizing.rounding == "even" else int
    left, top = (rounded((side - size) / 2) for side in resized.size)
    return np.asarray(resized.crop((left, top, left + size, top + size)))
