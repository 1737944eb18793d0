"""One image that is too large, or for which memory runs out, fails alone."""

import io

import pytest
from PIL import Image

import potstill
from potstill.data.images import decode
from potstill.data.photos import scan
from potstill.errors import UnreadableImage
from tests.support import ROOT, photo


@pytest.fixture(params=["load", "reduce", "resize"])
def files(request, tmp_path, monkeypatch):
    """Three photos. Memory runs out in one step for the second."""
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for number, path in enumerate(paths):
        photo(7000 + number, size=(601, 600) if number == 1 else (96, 96)).save(path)
    step = getattr(Image.Image, request.param)

    def fail_on_the_oblong_one(image, *arguments, **options):
        if image.width != image.height:
            raise MemoryError
        return step(image, *arguments, **options)

    monkeypatch.setattr(Image.Image, request.param, fail_on_the_oblong_one)
    return paths


@pytest.mark.parametrize("size", [(2_000_000, 1), (1, 2_000_000)])
def test_an_absurd_side_is_refused_from_the_header(size):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    for source in (file.getvalue(), file.getvalue()[:60], Image.new("1", size)):
        with pytest.raises(UnreadableImage, match="for each side"):
            decode(source, 32)


def test_lack_of_memory_for_one_image_is_one_error_row(files):
    rows = potstill.load(ROOT / "tests/stored/model-v2").predict(files)
    assert [row["error"] for row in rows] == [None, "there is not enough memory to decode it", None]


def test_lack_of_memory_for_one_image_leaves_only_it_out_of_a_scan(files, store):
    photos, problems = scan(files, store)
    assert (photos.paths, problems) == (files[::2], {1: "there is not enough memory to decode it"})
