"""The one path from an image file to pixels. Training, export checks and serving all call `decode`."""

import base64
import io
import os
import struct
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from potstill.errors import UnreadableImage

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

DECODER_VERSION = 1
"""Part of every store key that depends on pixels. Raise it when `decode` gives other values."""

SUFFIXES = frozenset((".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif"))
SUFFIXES |= {".tif", ".tiff", ".gif", ".bmp", ".ppm", ".pgm"}
MAX_FILE_BYTES = 512 * 2**20
MAX_PIXELS = 256_000_000
MAX_DECODED_PIXELS = 128_000_000

# Only photo formats: some of Pillow's others start outside programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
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

# Pillow's own limit refuses a 200-megapixel phone photo, although a JPEG is never decoded at that size here.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def decode(source: ImageSource, size: int, pad: bool = False) -> np.ndarray:
    """The upright RGB picture, stretched or padded to (size, size, 3) uint8. Raises `UnreadableImage`."""
    if isinstance(source, str | os.PathLike):
        source = read(source)
    return resize(unpack(source, size), size, pad)


def read(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise UnreadableImage(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MB")
            return file.readall()
    except (OSError, ValueError) as error:
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def unpack(source: bytes | Image.Image | np.ndarray, size: int) -> Image.Image:
    """An upright RGB image, reduced by a power of two to not much more than `size`."""
    least = max(1, int(size * _LEAST_SHARE_OF_SIZE))
    try:
        image = _open(source, least) if isinstance(source, bytes) else _wrap(source)
        image.load()
        turn = _UPRIGHT.get(_orientation(image))
        image = _to_rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableImage("not an image, or its header is damaged" if source else "the file is empty") from error
    except Exception as error:  # Each of Pillow's codecs reports damage with errors of its own choosing.
        raise UnreadableImage(str(error) or type(error).__name__) from error
    # The same steps that JPEG's reduced decoding takes, so that a photo gives like pixels in every format.
    factor = next((factor for factor in (8, 4, 2) if min(image.size) // least >= factor), 1)
    if factor > 1:
        image = image.reduce(factor)
    return image if turn is None else image.transpose(turn)


def resize(image: Image.Image, size: int, pad: bool = False) -> np.ndarray:
    if not pad:
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    width, height = (max(1, round(size * side / max(image.size))) for side in image.size)
    square = Image.new("RGB", (size, size), _PADDING)
    square.paste(image.resize((width, height), Image.Resampling.BILINEAR), ((size - width) // 2, (size - height) // 2))
    return np.asarray(square)


def reduced_jpeg(path: str | os.PathLike[str], size: int, quality: int) -> bytes:
    """The upright picture with no side longer than `size`, and without its metadata."""
    # A copy, because some of Pillow's decoders keep their own state in `info`.
    image, file = unpack(read(path), size).copy(), io.BytesIO()
    image.thumbnail((size, size))
    image.info = {}
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def data_address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def find_images(folder: Path) -> Iterator[Path]:
    """Image files at any depth, by name, without hidden files. Links are followed, but never in a circle."""
    return _walk(folder, frozenset())


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan if not is_hidden(entry.name))
    for name, is_folder in entries:
        path = folder / name
        if is_folder:
            yield from _walk(path, above | {real})
        elif path.suffix.lower() in SUFFIXES:
            yield path


def _open(content: bytes, least: int) -> Image.Image:
    formats: tuple[str, ...] = _FORMATS
    if content[4:12] in _HEIC_BRANDS and b"avif" not in content[:64]:
        if find_spec("pillow_heif") is None:
            raise UnreadableImage('a HEIC photo needs potstill\'s [heic] extra: pip install ".[heic]"')
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = ("HEIF",)
    image = Image.open(io.BytesIO(content), formats=formats)
    width, height = image.size
    image.draft("RGB", (least, least))
    if width * height > MAX_PIXELS or image.width * image.height > MAX_DECODED_PIXELS:
        raise UnreadableImage(
            f"{width}×{height} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels for JPEG "
            f"and {MAX_DECODED_PIXELS // 10**6} for other formats"
        )
    # One call into the codec instead of one per 64 KB: each call has to take the interpreter lock again.
    image.decodermaxblock = len(content)
    return image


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
    if image.mode.startswith("I") or image.mode == "F":
        # `convert` would clip these to white or black.
        values = np.nan_to_num(np.asarray(image, np.float32))
        ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        # `convert` would drop the alpha channel and show the colours hidden under it.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
