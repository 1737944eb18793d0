"""Absurd input, given to a process that may use no more than 1 GB."""

import io
import os
import resource
import struct
import subprocess
import sys
import zipfile
import zlib

import openpyxl
import polars
import pytest
from PIL import Image

from potstill.data.readers.grid import MAX_ROWS, MAX_TABLE_BYTES
from tests.support import ROOT, photo

MODEL = ROOT / "tests/stored/model-v2"


def capped(folder, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    # Each thread's stack counts towards the cap, so it must not depend on the machine's cores.
    threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    command = [sys.executable, "-m", "potstill", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | threads, preexec_fn=cap, capture_output=True, text=True)


def sparse(size):
    def write(path):
        path.touch()
        os.truncate(path, size)

    return write


def text(make):
    return lambda path: path.write_text(make())


def workbook(*cells):
    def write(path):
        book = openpyxl.Workbook()
        for cell in cells:
            book.active[cell] = "path"
        book.save(path)

    return write


def packed_zeros(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive, archive.open("a", "w") as part:
        for _ in range(1 + (MAX_TABLE_BYTES >> 20)):
            part.write(bytes(2**20))


def aliases():
    lines = [f"k{at}: &k{at} [*k{at - 1}, *k{at - 1}, *k{at - 1}]" for at in range(1, 7)]
    return "\n".join([f"k0: &k0 [{'a,' * 20_000}]", *lines])


FILES = {
    "large.csv": (sparse(2**33), "limit of 512 MB"),
    "long.csv": (text(lambda: "path,room\n" + "a.jpg,b\n" * (MAX_ROWS + 99)), "5,000,000 rows"),
    "long.jsonl": (text(lambda: '{"path":"a.jpg"}\n' * (MAX_ROWS + 99)), "5,000,000 rows"),
    "long.parquet": (lambda path: polars.select(path=polars.repeat(1, MAX_ROWS + 1)).write_parquet(path), "000 rows"),
    "wide.csv": (text(lambda: "path" + "," * 16_000 + "\n" + "a.jpg,b\n" * 50_000), "16,001 columns"),
    "wide.jsonl": (text(lambda: "".join(f'{{"path":"a.jpg","{at}":1}}\n' for at in range(30_000))), "30,001 columns"),
    "packed.xlsx": (packed_zeros, "limit of 512 MB"),
    "stray.xlsx": (workbook("A1", "XFD1048576"), "stray cells"),
    "far.xlsx": (workbook("XFD1048576"), "stray cells"),
    "ids.csv": (text(lambda: "path,id\n" + "".join(f"a.jpg,{at}\n" for at in range(30_000))), "30,000 classes"),
    "cells.csv": (text(lambda: "path,id\n" + "".join(f"a.jpg,{at % 20_000}\n" for at in range(200_001))), "product"),
    "large.yaml": (sparse(2**33), "limit of 1 MB"),
    "aliases.yaml": (text(aliases), "aliases"),
    "circle.yaml": (text(lambda: "teachers: &all [*all]"), "aliases"),
    "deep.yaml": (text(lambda: "teachers: " + "[" * 5000), "Correct the YAML"),
}


@pytest.mark.parametrize("name", FILES)
def test_an_oversized_table_or_recipe_is_refused_by_name(name, tmp_path):
    write, cause = FILES[name]
    write(tmp_path / name)
    result = capped(tmp_path, "audit", name)
    (tmp_path / name).unlink()
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert name in result.stderr
    assert cause in result.stderr


def claiming(kind, side):
    """A small picture whose header claims this many pixels each way."""
    photo(1).save(file := io.BytesIO(), kind)
    content = bytearray(file.getvalue())
    places = {"PNG": (16, ">II"), "BMP": (18, "<II"), "GIF": (6, "<HH"), "JPEG": (content.find(b"\xff\xc0") + 5, ">HH")}
    struct.pack_into(places[kind][1], content, places[kind][0], side, side)
    if kind == "PNG":
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    return content


def test_absurd_images_get_an_error_row_and_the_others_their_label(tmp_path):
    for kind in ("PNG", "BMP", "GIF", "JPEG"):
        for side in (17_000, 65_000):
            (tmp_path / f"{side}.{kind}").write_bytes(claiming(kind, side))
    Image.new("1", (20_000, 20_000)).save(tmp_path / "real.tiff", compression="group4")
    sparse(2**33)(tmp_path / "large.jpg")
    photo(1).save(tmp_path / "usual.jpg")
    result = capped(tmp_path, "predict", MODEL, ".", "--threads", "2")
    *absurd, usual = result.stdout.splitlines()[1:]
    assert (result.returncode, len(absurd), usual.split(",")[:2]) == (0, 10, ["usual.jpg", "red"])
    assert all("limit of" in row for row in absurd), absurd


def test_a_table_that_does_not_fit_into_memory_gives_a_message(tmp_path):
    (tmp_path / "labels.csv").write_text("path,id\n" + "".join(f"a.jpg,{at % 20_000}\n" for at in range(100_000)))
    result = capped(tmp_path, "audit", "labels.csv")
    assert (result.returncode, result.stderr.count("\n")) == (3, 1)
    assert "ran out of memory" in result.stderr
