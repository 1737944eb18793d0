"""Opening image files under potstill's size limits, without leaving Pillow's process-wide settings changed.

`Image.open` warns above 89 megapixels and refuses a 200-megapixel phone photo, although a JPEG is never decoded at that
size here. The common formats are therefore opened through their own classes.
"""

import io
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import IO

from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from potstill.errors import UnreadableImage

MAX_PIXELS = 256_000_000
MAX_DECODED_PIXELS = 128_000_000
MAX_SIDE = 100_000
"""Resizing takes memory by the length of a side, however few pixels there are."""

# Only photo formats: some of Pillow's others start outside programs.
_OTHER_FORMATS = ("GIF", "BMP", "PPM", "TIFF", "AVIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_JPEG_SCAN = re.compile(rb"\xff\xda\0.([\x01-\x04])", re.DOTALL)
_MOST_COMPARED_SIDE = 4096

_Opener = Callable[[IO[bytes]], ImageFile.ImageFile]


@contextmanager
def opened(content: bytes) -> Iterator[ImageFile.ImageFile]:
    """Yield the image in a file's content, with only its header read. Load it within the block."""
    if not content:
        raise UnreadableImage("the file is empty")
    opener = _opener_for(content)
    with nullcontext() if opener else _PILLOW_LIMIT.raised():
        content = _with_end_marker(content, opener) if opener and content.startswith(_JPEG_START) else content
        file = io.BytesIO(content)
        try:
            image = opener(file) if opener else Image.open(file, formats=_OTHER_FORMATS)
        except SyntaxError as error:
            raise UnidentifiedImageError from error
        check_sides(image)
        # One call into the codec instead of one per 64 KB: each call has to take the interpreter lock again.
        image.decodermaxblock = len(content)
        yield image


def check_sides(image: Image.Image) -> None:
    """Raise `UnreadableImage` if the image is wider or higher than `MAX_SIDE`."""
    if max(image.size) > MAX_SIDE:
        raise UnreadableImage(f"{image.width}×{image.height} pixels is over the limit of {MAX_SIDE:,} for each side")


def _opener_for(content: bytes) -> _Opener | None:
    """What opens a file of one of the common formats, or None for any other."""
    if content.startswith(_JPEG_START):
        return _LargeJpeg if _is_large_jpeg(content) else JpegImagePlugin.jpeg_factory
    if content.startswith(b"\x89PNG"):
        return PngImagePlugin.PngImageFile
    if content.startswith(b"RIFF") and content[8:12] == b"WEBP":
        from PIL import WebPImagePlugin

        return WebPImagePlugin.WebPImageFile
    if content[4:12] in _HEIC_BRANDS and b"avif" not in content[:64]:
        if find_spec("pillow_heif") is None:
            raise UnreadableImage('a HEIC photo needs potstill\'s [heic] extra: pip install ".[heic]"')
        from pillow_heif import HeifImageFile

        return HeifImageFile
    return None


def _jpeg_size_offset(content: bytes) -> int | None:
    """Where a JPEG's frame header gives the height and width, as two 16-bit numbers."""
    offset = 2
    while 0 <= (offset := content.find(b"\xff", offset)) <= len(content) - 9:
        marker = content[offset + 1]
        if marker in _JPEG_FRAME_MARKERS:
            return offset + 5
        is_padding = marker in (0x00, 0xFF)
        offset += 1 if is_padding else 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return None


def _with_end_marker(content: bytes, opener: _Opener) -> bytes:
    """A JPEG that lacks only its last two bytes, with those. Any other stays as it is, and fails if it is cut off.

    The marker alone would let libjpeg make up missing pixels. A whole picture ignores what stands before the marker.
    """
    offset = None if content.endswith(_JPEG_END) else _jpeg_size_offset(content)
    if offset is None or content.find(_JPEG_END, offset) >= 0 or not _has_all_scans(content, offset):
        return content
    height, width = struct.unpack_from(">HH", content, offset)
    if width * height > MAX_PIXELS:
        return content
    body, pictures = content.removesuffix(b"\xff"), set()
    for filler in (b"\x00", b"\x5a", b"\xfe"):
        try:
            image = opener(io.BytesIO(body + 32 * filler + _JPEG_END))
            if max(width, height) > _MOST_COMPARED_SIDE:
                image.draft(None, (_MOST_COMPARED_SIDE // 2,) * 2)
            pictures.add(zlib.crc32(image.tobytes()))
        except (OSError, SyntaxError):
            return content
    # Where a restart marker is missing, libjpeg skips the filler and paints the rest grey.
    ends_grey = image.convert("L").getpixel((image.width - 1, image.height - 1)) == 128
    return content if len(pictures) > 1 or ends_grey else body + _JPEG_END


def _has_all_scans(content: bytes, size_offset: int) -> bool:
    """Whether the scans that have begun bring all 64 coefficients of each colour down to their last bit."""
    finished = 0
    for scan in _JPEG_SCAN.finditer(content, size_offset):
        colours = scan[1][0]
        start = scan.end() + 2 * colours
        first, last, bits = content[start : start + 3].ljust(3, b"\xff")
        if not bits & 0x0F:
            finished += colours * (last - first + 1)
    return finished >= 64 * content[size_offset + 4]


def _is_large_jpeg(content: bytes) -> bool:
    offset = _jpeg_size_offset(content)
    if offset is None or Image.MAX_IMAGE_PIXELS is None:
        return False
    height, width = struct.unpack_from(">HH", content, offset)
    return bool(width * height > Image.MAX_IMAGE_PIXELS)


class _LargeJpeg(JpegImagePlugin.JpegImageFile):
    """A JPEG over Pillow's limit, whose header Pillow parses as if the picture had one pixel.

    `_open` and `_size` are Pillow's documented interface for image plugins.
    """

    def _open(self) -> None:
        file = self.fp
        assert file is not None
        content = file.read()
        offset = _jpeg_size_offset(content)
        assert offset is not None
        self.fp = io.BytesIO(content[:offset] + struct.pack(">HH", 1, 1) + content[offset + 4 :])
        super()._open()
        if self.size != (1, 1):
            raise SyntaxError("more than one frame header")
        self.fp = file
        height, width = struct.unpack_from(">HH", content, offset)
        self._size = (width, height)
        # Some versions of Pillow repeat the size in the tile.
        self.tile = [tile._replace(extents=(0, 0, width, height)) if tile.extents else tile for tile in self.tile]


class _PillowLimit:
    """Pillow's TIFF, GIF and AVIF decoders read its process-wide limit themselves, and take no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._decoders = 0
        self._host_limit: int | None = None

    @contextmanager
    def raised(self) -> Iterator[None]:
        """Raise the limit to `MAX_PIXELS`. The last thread to leave puts the host program's limit back."""
        with self._lock:
            self._decoders += 1
            if Image.MAX_IMAGE_PIXELS is not None and Image.MAX_IMAGE_PIXELS < MAX_PIXELS:
                self._host_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        try:
            yield
        finally:
            with self._lock:
                self._decoders -= 1
                if not self._decoders and self._host_limit is not None:
                    if Image.MAX_IMAGE_PIXELS == MAX_PIXELS:  # Otherwise the host has set another meanwhile.
                        Image.MAX_IMAGE_PIXELS = self._host_limit
                    self._host_limit = None


_PILLOW_LIMIT = _PillowLimit()
