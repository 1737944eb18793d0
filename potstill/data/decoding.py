"""From an image's content to pixels. It needs only Pillow, NumPy and pydantic, since it also runs inside Triton."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from potstill.data.depth import bright_level, deep_colour_values, has_deep_colour, to_eight_bits
from potstill.data.formats import MAX_DECODED_PIXELS, MAX_PIXELS, check_sides, opened
from potstill.data.resizing import resize_and_crop, unpacked_size
from potstill.errors import PotstillError, UnreadableImage
from potstill.spec import Resizing

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A reduced picture may fall an eighth short of the model's size, which lets typical photos skip a whole scale.
_LEAST_SHARE_OF_SIZE = 7 / 8
_PADDING = (128, 128, 128)


@dataclass(frozen=True)
class Inspection:
    """An image's pixels, and what its file says beside the picture."""

    pixels: np.ndarray
    """As `decode` gives them."""
    aligned: np.ndarray
    """Without the shift of up to a pixel that reducing causes, so that they agree between all sizes of a photo."""
    area: int
    """The number of pixels in the file."""
    encoding: str
    """The size, format and encoder settings."""
    checksum: int
    """Of the decoded picture, which files share if only their metadata differs."""
    level: float | None
    """The `bright_level` of an image of more than 8 bits."""


def decode_content(
    content: bytes | Image.Image | np.ndarray, size: int, pad: bool, white: float | None, resizing: Resizing | None
) -> np.ndarray:
    """As `decode`, for an image that is in memory."""
    return resize(unpack(content, unpacked_size(size, resizing), white), size, pad, resizing)


def unpack(source: bytes | Image.Image | np.ndarray, size: int, white: float | None = None) -> Image.Image:
    """An upright RGB image, reduced by a power of two to not much more than `size`."""
    with as_unreadable():
        if white is not None and isinstance(source, ImageFile.ImageFile):
            source = _file_of_deep_colour(source) or source
        if not isinstance(source, bytes):
            image = _wrap(source)
            check_sides(image)
            return _upright(_reduced(image, _deep_values(image, None), size, white)[0], image)
        with opened(source) as image:
            _draft(image, size)
            values = _deep_values(image, None if white is None else source)
            return _upright(_reduced(image, values, size, white)[0], image)


def inspect(content: bytes, size: int, white: float | None) -> Inspection:
    """Decode a file, and describe it. Raises `UnreadableImage`."""
    with as_unreadable(), opened(content) as image:
        area = image.width * image.height
        settings = [getattr(image, name, None) for name in ("quantization", "layer")]  # JPEG's quality and subsampling
        encoding = repr((image.format, image.size, image.mode, settings))
        extent = _draft(image, size)
        values = _deep_values(image, content)
        level = None if values is None else bright_level(values)
        reduced, factor = _reduced(image, _deep_values(image, None) if white is None else values, size, white)
        width, height = (side / factor for side in extent or image.size)
        aligned = reduced.resize((size, size), Image.Resampling.BILINEAR, (0, 0, width, height))
        pixels = resize(_upright(reduced, image), size)
        checksum = zlib.crc32(reduced.tobytes())
        return Inspection(pixels, np.asarray(_upright(aligned, image)), area, encoding, checksum, level)


def resize(image: Image.Image, size: int, pad: bool = False, resizing: Resizing | None = None) -> np.ndarray:
    """An unpacked image, stretched, padded or cropped to (size, size, 3) uint8."""
    with as_unreadable():
        if resizing:
            return resize_and_crop(image, size, resizing)
        if not pad:
            return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
        width, height = (max(1, round(size * side / max(image.size))) for side in image.size)
        square = Image.new("RGB", (size, size), _PADDING)
        corner = ((size - width) // 2, (size - height) // 2)
        square.paste(image.resize((width, height), Image.Resampling.BILINEAR), corner)
        return np.asarray(square)


@contextmanager
def as_unreadable() -> Iterator[None]:
    """Whatever goes wrong with one image must not end the work on the others."""
    try:
        yield
    except PotstillError:
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImage("not an image, or its header is damaged") from error
    except MemoryError as error:
        raise UnreadableImage("there is not enough memory to decode it") from error
    except Exception as error:  # Each of Pillow's codecs reports damage with errors of its own choosing.
        raise UnreadableImage(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error


def _least_side(size: int) -> int:
    return max(1, int(size * _LEAST_SHARE_OF_SIZE))


def _draft(image: Image.Image, size: int) -> tuple[float, float] | None:
    """Let a JPEG decode at a reduced size, and refuse what would still be too large. Gives the exact new extent."""
    width, height = image.size
    drafted = image.draft("RGB", (_least_side(size),) * 2)
    if width * height > MAX_PIXELS or image.width * image.height > MAX_DECODED_PIXELS:
        raise UnreadableImage(
            f"{width}×{height} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels for JPEG "
            f"and {MAX_DECODED_PIXELS // 10**6} for other formats"
        )
    return drafted[1][2:] if drafted else None


def _file_of_deep_colour(image: ImageFile.ImageFile) -> bytes | None:
    """The file behind a 16-bit colour image that is not loaded yet. Loading would drop its low bytes."""
    if image.fp is None or image.tell() or not has_deep_colour(image):
        return None
    image.fp.seek(0)
    return image.fp.read()


def _deep_values(image: Image.Image, content: bytes | None) -> np.ndarray | None:
    """The values of an image of more than 8 bits. Those of a colour image need the file's `content`."""
    if content is not None and has_deep_colour(image):
        return deep_colour_values(image, content)
    return np.asarray(image) if image.mode.startswith("I") or image.mode == "F" else None


def _reduced(
    image: Image.Image, deep_values: np.ndarray | None, size: int, white: float | None
) -> tuple[Image.Image, int]:
    """The picture in 8-bit RGB, and the factor by which it was reduced."""
    image.load()
    if deep_values is not None:
        # `convert` would clip these to white or black.
        scaled = Image.fromarray(to_eight_bits(deep_values, white))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    image = _to_rgb(image)
    # The same steps that JPEG's reduced decoding takes, so that a photo gives like pixels in every format.
    factor = next((factor for factor in (8, 4, 2) if min(image.size) // _least_side(size) >= factor), 1)
    return image.reduce(factor) if factor > 1 else image, factor


def _upright(image: Image.Image, original: Image.Image) -> Image.Image:
    turn = _UPRIGHT.get(_orientation(original))
    return image if turn is None else image.transpose(turn)


def _wrap(source: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, np.ndarray):
        raise UnreadableImage(f"expected a path, bytes, a PIL image or an array, not {type(source).__name__}")
    if source.dtype != np.uint8 or not source.size or source.ndim < 2 or source.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UnreadableImage(f"an array must be uint8 and (height, width, 3), not {source.dtype} {source.shape}")
    return Image.fromarray(source[:, :, 0] if source.shape[2:] == (1,) else source)


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Viewers show a photo with damaged EXIF as it is stored.


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # `convert` would drop the alpha channel and show the colours hidden under it.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
