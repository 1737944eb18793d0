"""Images of more than 8 bits get one scale for the whole data set."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from potstill.config import DataSettings, TableSettings
from potstill.data.catalog import split_catalog, unlabelled_photos
from potstill.data.images import decode, reduced_jpeg
from potstill.data.joining import joined_catalog, stage_catalog
from tests.support import photo


def tones(number, exposure=1.0):
    """A grey picture from 0 to `exposure`."""
    grey = np.asarray(photo(number).convert("L"), float)
    return exposure * (grey - grey.min()) / np.ptp(grey)


def write_deep(folder, top, dtype, numbers=range(12)):
    """Every third picture is dim, and must stay so. Gives each file's 8-bit twin."""
    twins = {}
    for number in numbers:
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        picture, path = tones(number, 1 if number % 3 else 0.2), folder / str(number % 2) / f"{number}.tif"
        Image.fromarray((picture * top).astype(dtype)).save(path)
        twins[path] = (picture * 255).round().astype(np.uint8)
    return twins


def worst_difference(photos, twins, store):
    expected = np.stack([decode(twins[path], 32) for path in photos.paths])
    return np.abs(photos.pixels(32, store)[:].astype(int) - expected).mean(axis=(1, 2, 3)).max()


def png_of(values):
    """Pillow writes no 16-bit colour. The rows use the filter that subtracts the pixel to the left."""
    height, width, bands = values.shape
    rows = values.astype(">u2").view(np.uint8).reshape(height, width, -1)
    filtered = np.diff(rows, axis=1, prepend=np.uint8(0)).reshape(height, -1)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0),
        b"IDAT": zlib.compress(np.insert(filtered, 0, 1, axis=1).tobytes()),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def tiff_of(values, order, compressed):
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compressed else data
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: bands, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("top", "dtype", "white"),
    [
        (255, np.uint16, 255),
        (1023, np.uint16, 1023),
        (4095, np.uint16, 4095),
        (16383, np.uint16, 16383),
        (65535, np.uint16, 65535),
        (4095, np.int32, 4095),
        (2**20 - 1, np.int32, 2**20 - 1),
        (1.02, np.float32, 1),
        (255, np.float32, 255),
    ],
)
def test_deep_images_look_like_their_8_bit_twins(top, dtype, white, tmp_path, store):
    twins = write_deep(tmp_path, top, dtype) | write_deep(tmp_path, 255, np.uint8, range(12, 16))
    catalog = split_catalog(DataSettings(source=tmp_path), store)
    assert worst_difference(catalog.photos, twins, store) < 3.5
    assert f"12 images have more than 8 bits. The value {white} counts as white" in catalog.notes[0]


def test_hot_pixels_and_one_odd_file_do_not_move_the_scale(tmp_path, store):
    twins = write_deep(tmp_path, 4095, np.uint16)
    for path in twins:
        values = np.array(Image.open(path))
        values[5, 5] = 65535
        Image.fromarray(values).save(path)
    odd = write_deep(tmp_path, 65535, np.uint16, [13])
    catalog = split_catalog(DataSettings(source=tmp_path), store)
    usual = catalog.photos.take(np.flatnonzero([path not in odd for path in catalog.photos.paths]))
    assert worst_difference(usual, twins, store) < 2
    assert "1 of them go well past it" in catalog.notes[0]


def test_given_test_images_have_no_say_in_the_scale(tmp_path, store):
    twins = write_deep(tmp_path / "train", 1023, np.uint16)
    write_deep(tmp_path / "test", 4095, np.uint16, range(12, 24))
    assert worst_difference(split_catalog(DataSettings(source=tmp_path), store).split("train").photos, twins, store) < 2


def test_floats_to_one_may_lie_beside_16_bit_files(tmp_path, store):
    twins = write_deep(tmp_path, 65535, np.uint16) | write_deep(tmp_path, 1, np.float32, range(12, 24))
    assert worst_difference(split_catalog(DataSettings(source=tmp_path), store).photos, twins, store) < 2


def test_a_pinned_scale_wins_and_reaches_the_stores_keys(tmp_path, store):
    twins = write_deep(tmp_path, 4095, np.uint16)
    automatic, pinned = (split_catalog(DataSettings(source=tmp_path, white=white), store) for white in ("auto", 8190))
    assert worst_difference(automatic.photos, twins, store) < 2
    assert worst_difference(pinned.photos, {path: twin // 2 for path, twin in twins.items()}, store) < 2
    assert automatic.digest() != pinned.digest()


def test_other_sets_stages_and_unlabelled_photos_share_the_scale(tmp_path, store):
    write_deep(tmp_path / "main", 4095, np.uint16)
    twins = {}
    for at, name in enumerate(("other", "stage", "unlabelled"), 1):
        twins |= write_deep(tmp_path / name, 4095, np.uint16, range(60 * at, 60 * at + 30, 3))
    settings = DataSettings(source=tmp_path / "main", others=[{"source": tmp_path / "other"}])
    catalog = joined_catalog(settings, {}, store)
    other = catalog.photos.take(np.flatnonzero([path in twins for path in catalog.photos.paths]))
    stage = stage_catalog(TableSettings(source=tmp_path / "stage"), catalog, store).photos
    for photos in (other, stage, unlabelled_photos([tmp_path / "unlabelled"], catalog, store)):
        assert len(photos) == 10
        assert worst_difference(photos, twins, store) < 2


def test_a_deep_image_and_its_8_bit_twin_are_copies_and_no_others(tmp_path, store):
    for path, twin in write_deep(tmp_path, 1023, np.uint16).items():
        Image.fromarray(twin).save(path.with_suffix(".png"))
    catalog = split_catalog(DataSettings(source=tmp_path), store)
    assert len({(path.stem, group) for path, group in zip(catalog.photos.paths, catalog.groups, strict=True)}) == 12
    assert len(set(catalog.groups)) == 12


@pytest.mark.parametrize(
    "write",
    [
        png_of,
        lambda values: png_of(np.dstack([values, np.full(values.shape[:2], 65535)])),
        *(lambda values, o=order, c=packed: tiff_of(values, o, c) for order in "<>" for packed in (False, True)),
    ],
)
def test_16_bit_colour_keeps_its_low_bits(write, tmp_path, store):
    twins = {}
    for number in range(4):
        (tmp_path / str(number)).mkdir()
        twins[path := tmp_path / str(number) / "photo.png"] = np.asarray(photo(number))
        path.write_bytes(write(twins[path] * (1023 / 255)))
    assert worst_difference(split_catalog(DataSettings(source=tmp_path), store).photos, twins, store) < 1
    assert (decode(Image.open(path), 32, white=1023) == decode(path, 32, white=1023)).all()


def test_16_bit_grey_with_transparency_keeps_both():
    values = np.dstack([np.full((8, 8), 410), np.repeat([[0] * 4 + [65535] * 4], 8, axis=0)])
    assert decode(png_of(values), 8, white=1023)[0, [0, 7], 0].tolist() == [255, 102]


@pytest.mark.parametrize(
    ("top", "dtype"), [(65535, np.uint16), (255, np.int32), (1, np.float32), (1.02, np.float32), (255, np.float32)]
)
def test_without_a_scale_the_number_types_range_applies(top, dtype):
    pixels = decode(Image.fromarray((tones(1) * top).astype(dtype)), 32)
    assert np.abs(pixels.astype(int) - decode((tones(1) * 255).astype(np.uint8), 32)).mean() < 3.5


def test_a_thumbnail_uses_the_scale(tmp_path):
    [(path, twin)] = write_deep(tmp_path, 4095, np.uint16, [1]).items()
    thumbnail = Image.open(io.BytesIO(reduced_jpeg(path, 96, 90, white=4095)))
    assert np.asarray(thumbnail).mean() == pytest.approx(twin.mean(), abs=2)
