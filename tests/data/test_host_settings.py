"""Decoding leaves Pillow's process-wide settings as the host program has them."""

import io
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pillow_heif
import pytest
from PIL import Image

from potstill.data.decoding import inspect
from potstill.data.images import decode
from potstill.errors import UnreadableImage
from tests.support import photo

HOST = """
import sys
from concurrent.futures import ThreadPoolExecutor
from PIL import Image

limit = Image.MAX_IMAGE_PIXELS
from potstill.data.images import decode

with ThreadPoolExecutor(2) as pool:
    print(*(round(pixels.mean()) for pixels in pool.map(lambda path: decode(path, 32), sys.argv[1:] * 2)))
assert Image.MAX_IMAGE_PIXELS == limit
assert "HEIF" not in Image.OPEN and ".heic" not in Image.EXTENSION
"""


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def grey_jpeg(width, height):
    """Without the memory that Pillow would need: a mid-grey block is six bits, so four blocks are three bytes."""
    small = saved(Image.new("L", (32, 8), 128), "JPEG")
    size_at = small.index(b"\xff\xc0") + 5
    header, four_blocks, end = small[:-5], small[-5:-2], small[-2:]
    header = header[:size_at] + struct.pack(">HH", height, width) + header[size_at + 4 :]
    return header + four_blocks * (width * height // 256) + end


def test_a_200_megapixel_jpeg_and_a_heic_photo_leave_pillow_as_it_was(tmp_path):
    (large := tmp_path / "large.jpg").write_bytes(grey_jpeg(16_320, 12_240))
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), "white")).save(heic := tmp_path / "photo.heic")
    done = subprocess.run([sys.executable, "-W", "error", "-c", HOST, large, heic], capture_output=True, text=True)
    assert (done.stderr, done.stdout.split()) == ("", ["128", "255"] * 2)


def test_a_jpeg_over_potstills_limit_is_refused():
    with pytest.raises(UnreadableImage, match="256 megapixels"):
        decode(grey_jpeg(16_320, 16_320), 32)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "GIF", "BMP"])
def test_an_image_over_pillows_limit_decodes_alike_on_many_threads(kind, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(photo(1, size=(320, 240)), kind, exif=exif.tobytes(), progressive=True)
    expected = inspect(content, 32, None)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)
    with ThreadPoolExecutor(4) as pool:
        for inspection in pool.map(lambda _: inspect(content, 32, None), range(8)):
            assert (inspection.pixels == expected.pixels).all()
            assert (inspection.encoding, inspection.area) == (expected.encoding, expected.area)
    with pytest.raises(UnreadableImage):
        decode(content[:40], 32)
    assert Image.MAX_IMAGE_PIXELS == 50_000
