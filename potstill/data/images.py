"""The one path from an image file to pixels. Training, export checks and serving all call `decode`."""

import base64
import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from potstill.data.decoding import as_unreadable, decode_content, unpack
from potstill.data.image_names import is_image_file
from potstill.locations import Location, VirtualPath, files_under
from potstill.locations.virtual import MAX_FILE_BYTES, TooLarge
from potstill.spec import Resizing

ImageSource = str | os.PathLike[str] | VirtualPath | bytes | Image.Image | np.ndarray

DECODER_VERSION = 1
"""Part of every store key that depends on pixels. Raise it when `decode` gives other values."""


def decode(
    source: ImageSource, size: int, pad: bool = False, white: float | None = None, resizing: Resizing | None = None
) -> np.ndarray:
    """The upright RGB picture, stretched or padded to (size, size, 3) uint8. Raises `UnreadableImage`.

    `white` is the value that becomes 255 in an image of more than 8 bits. Without it, the number type's range applies.
    An imported model's `resizing` takes the place of stretching.
    """
    if isinstance(source, str | os.PathLike | VirtualPath):
        source = read(source)
    return decode_content(source, size, pad, white, resizing)


def read(path: str | os.PathLike[str] | VirtualPath, keep: bool = True) -> bytes:
    """The content of an image file. Raises `UnreadableImage`. `keep` is as for `VirtualPath.content`.

    A text is always a path on this machine: only what `locate` has made into a URL is fetched.
    """
    with as_unreadable():
        if isinstance(path, VirtualPath):
            return path.content(MAX_FILE_BYTES, keep)
        with Path(path).open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise TooLarge(MAX_FILE_BYTES)
            return file.readall()


def reduced_jpeg(
    path: str | os.PathLike[str] | VirtualPath, size: int, quality: int, white: float | None = None
) -> bytes:
    """A JPEG of the upright picture, with no side longer than `size` and without its metadata."""
    with as_unreadable():
        # A copy, because some of Pillow's decoders keep their own state in `info`.
        image = unpack(read(path), size, white).copy()
        image.thumbnail((size, size))
        image.info = {}
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return file.getvalue()


def data_address(kind: str, content: bytes) -> str:
    """A `data:` URL that holds `content`, whose media type is `kind`."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def find_images(folder: Location) -> Iterator[Location]:
    """The image files among `files_under`."""
    return filter(is_image_file, files_under(folder))
