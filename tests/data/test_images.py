import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, strategies
from PIL import Image

from potstill.data.images import decode, find_images, reduced_jpeg
from potstill.errors import UnreadableImage
from tests.support import photo, real_data


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def distance(left, right):
    return np.abs(left.astype(int) - right).mean()


STORED_AS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_exif_orientation_is_applied_once_from_bytes_and_from_pil(kind, orientation):
    pillow_heif.register_heif_opener()
    upright = photo(1, tags=["sky"], size=(320, 240))
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(upright.transpose(Image.Transpose[STORED_AS[orientation]]), kind, exif=exif.tobytes())
    assert distance(decode(content, 32), decode(upright, 32)) < 4
    assert distance(decode(Image.open(io.BytesIO(content)), 32), decode(upright, 32)) < 4


def test_real_photos_in_every_orientation_decode_upright():
    pictures = [decode(path, 64) for path in find_images(real_data("orientation"))]
    assert len(pictures) == 9
    assert max(distance(picture, pictures[1]) for picture in pictures) < distance(pictures[1][:, ::-1], pictures[1]) / 6


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("RGB", "AVIF"), ("RGB", "BMP")],
)
def test_colour_modes_give_their_rgb_twin(mode, kind):
    image = photo(2)
    assert distance(decode(saved(image.convert(mode), kind), 32), decode(image, 32)) < 4


@pytest.mark.parametrize(
    ("dtype", "white", "kind"), [(np.uint8, 255, "JPEG"), (np.uint16, 65535, "PNG"), (np.float32, 1, "TIFF")]
)
def test_grey_of_any_depth_keeps_its_tones(dtype, white, kind):
    grey = photo(3).convert("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert distance(decode(saved(deep, kind), 32), decode(grey.convert("RGB"), 32)) < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"])
def test_the_content_decides_the_format_whatever_the_extension_says(kind, tmp_path):
    (path := tmp_path / ("photo.png" if kind == "JPEG" else "photo.JPG")).write_bytes(saved(photo(2), kind))
    assert distance(decode(path, 32), decode(photo(2), 32)) < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"])
@pytest.mark.parametrize("size", [40, 400])
def test_a_thumbnail_shows_the_photo_without_its_metadata(kind, size, tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "12 Private Road"
    (path := tmp_path / "photo").write_bytes(saved(photo(2), kind, exif=exif, comment=b"12 Private Road"))
    thumbnail = reduced_jpeg(path, size, quality=95)
    assert b"Private" not in thumbnail
    assert distance(decode(thumbnail, 16), decode(photo(2), 16)) < 6


def test_colours_hidden_under_transparency_do_not_show():
    assert (decode(saved(Image.new("RGBA", (8, 8), (255, 0, 0, 0)), "PNG"), 16) == 255).all()


@given(strategies.sampled_from(["JPEG", "PNG", "WEBP", "BMP"]), strategies.floats(0, 0.9))
def test_a_cut_off_file_is_never_a_picture(kind, share):
    content = saved(photo(4), kind)
    with pytest.raises(UnreadableImage):
        decode(content[: int(share * len(content))], 32)


@given(
    strategies.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP", "AVIF"]), strategies.integers(0, 2**32 - 1)
)
@pytest.mark.filterwarnings("ignore")
def test_damaged_bytes_give_a_picture_or_a_named_error(kind, seed):
    content, random = np.frombuffer(saved(photo(5), kind), np.uint8).copy(), np.random.default_rng(seed)
    content[random.integers(0, 200, 3)] = random.integers(0, 256, 3)
    try:
        assert decode(content.tobytes(), 32).shape == (32, 32, 3)
    except UnreadableImage as error:
        assert str(error)


def test_an_absurd_pixel_count_is_refused_before_decoding():
    content = bytearray(saved(photo(6), "PNG"))
    content[16:24] = struct.pack(">II", 15_000, 15_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadableImage, match="megapixels"):
        decode(bytes(content), 32)


def test_folders_are_walked_by_name_without_clutter_or_circles(tmp_path):
    for name in ("b/2.JPG", "a é/1.png", "a é/._1.png", "__MACOSX/3.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert [path.name for path in find_images(tmp_path)] == ["1.png", "2.JPG"]


def test_heic_is_read_with_its_extra_and_named_without(monkeypatch):
    image, file = photo(2), io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=95)
    assert distance(decode(file.getvalue(), 32), decode(image, 32)) < 4
    monkeypatch.setattr("potstill.data.formats.find_spec", lambda _: None)
    with pytest.raises(UnreadableImage, match=r"\[heic\] extra"):
        decode(file.getvalue(), 32)
