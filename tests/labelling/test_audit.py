import csv
import shutil
from pathlib import Path

import pytest
from PIL import Image

import potstill
from potstill.store import file_sha256
from tests.support import downloaded, photo, read_rows, write_photos, write_rows


@pytest.fixture(scope="module")
def audited(tmp_path_factory, backbones):
    folder = tmp_path_factory.mktemp("audit")
    rows = [row | {"split": "train"} for row in read_rows(write_photos(folder, 240))]
    rows[0]["colour"], rows[4]["colour"] = "red", "blue"
    rows[9]["tags"], rows[12]["tags"] = "floor", "sky"
    shutil.copy(rows[20]["path"], folder / "twin.jpg")
    Image.open(rows[21]["path"]).resize((192, 144)).save(folder / "larger.webp")
    (folder / "=broken.jpg").write_bytes(b"not an image")
    rows += [
        rows[20] | {"path": folder / "twin.jpg", "split": "test", "listing": 900},
        rows[21] | {"path": folder / "larger.webp", "colour": "green", "listing": 901},
        rows[22] | {"path": folder / "=broken.jpg"},
        rows[23] | {"path": folder / "gone.jpg"},
    ]
    for row in rows:
        row["colour"] = row["colour"].replace("red", "<script>alert(1)</script>")
    table = write_rows(folder / "faulty.csv", rows)
    before = {path: file_sha256(path) for path in folder.rglob("*.*")}
    teachers = [str(backbones / "whole-siglip"), {"backbone": str(backbones / "vit"), "size": 32}]
    out = tmp_path_factory.mktemp("found")
    result = potstill.audit(table, out, labels=["colour", "tags"], device="cpu", overrides={"teachers": teachers})
    assert {path: file_sha256(path) for path in folder.rglob("*.*")} == before
    return result, out


def names(result, kind):
    return {row["path"].rpartition("/")[2]: row for row in result["suspects"] if row["kind"] == kind}


def test_wrong_labels_and_tags_are_found_with_their_corrections(audited):
    result, _ = audited
    wrong = {name: row["suggestion"] for name, row in names(result, "wrong_label").items()}
    assert wrong == {"0000.jpg": "blue", "0004.jpg": "green", "larger.webp": "blue"}
    assert names(result, "missing_tag")["0009.jpg"]["suggestion"] == "floor|sky"
    assert names(result, "spurious_tag")["0012.jpg"]["suggestion"] == "-"
    assert result["counts"]["missing_tag"] + result["counts"]["spurious_tag"] < 8


def test_copies_leaks_and_unreadable_files_are_found(audited):
    result, _ = audited
    assert names(result, "exact_copy").keys() == {"0020.jpg", "twin.jpg"}
    assert names(result, "near_copy").keys() == names(result, "conflicting_copy").keys() == {"0021.jpg", "larger.webp"}
    assert names(result, "leak")["0020.jpg"]["related"].endswith("twin.jpg")
    assert names(result, "unreadable").keys() == {"=broken.jpg", "gone.jpg"}


def test_each_finding_joins_to_its_row_of_the_table(audited):
    result, out = audited
    found = read_rows(out / "suspects.csv")
    assert [row["kind"] for row in found] == [row["kind"] for row in result["suspects"]]
    lines = (Path(names(result, "exact_copy")["twin.jpg"]["file"]).parent / "faulty.csv").read_text().splitlines()
    with (out / "suspects.csv").open() as file:
        assert all(lines[int(row["row"]) - 1].startswith(f"{row['path']},") for row in csv.DictReader(file))


def test_accepting_the_pages_suggestions_corrects_both_heads(audited, page, tmp_path):
    result, out = audited
    page.goto((out / "audit.html").as_uri())
    assert "colour: <script>alert(1)</script>" in page.inner_text("body")
    page.click(".suspect:has-text('larger.webp')")
    assert "0021.jpg, row 23" in page.locator("#pictures figure").nth(1).inner_text()
    page.keyboard.press("Escape")
    page.click("#start")
    for _ in range(page.locator(".suspect").count()):
        is_unreadable = "cannot be read" in page.inner_text("#section")
        page.keyboard.press("d" if is_unreadable else "a" if page.is_visible("#accept") else "k")
    rows = {Path(row["path"]).name: row for row in read_rows(downloaded(page, tmp_path))}
    assert len(rows) == result["images"] - 2
    assert [rows[name]["colour"] for name in ("0000.jpg", "0004.jpg", "larger.webp")] == ["blue", "green", "blue"]
    assert [rows[name]["tags"] for name in ("0009.jpg", "0012.jpg")] == ["floor|sky", "-"]
    assert not page.requests


def test_photos_of_two_classes_and_of_none_are_told_from_wrong_labels(tmp_path, backbones):
    rows = [row for row in read_rows(write_photos(tmp_path, 240)) if row["tags"] == "-" and row["colour"]]
    for number in range(12):
        both = photo(500 + number, "red")
        both.paste(photo(600 + number, "blue").crop((0, 0, 48, 72)), (48 * (number % 2), 0))
        both.save(tmp_path / f"both-{number}.jpg")
        rows.append({"path": tmp_path / f"both-{number}.jpg", "colour": ("red", "blue")[number // 2 % 2]})
    teachers = {"teachers": [{"backbone": str(backbones / "dinov2")}]}
    table = write_rows(tmp_path / "mixed.csv", rows, ["path", "colour"])
    several = names(potstill.audit(table, tmp_path / "out", device="cpu", overrides=teachers), "several_classes")
    assert len(several) >= 4
    assert all(
        name.startswith("both") and set(row["suggestion"].split("|")) == {"red", "blue"}
        for name, row in several.items()
    )
