"""The review page, from the first click to a corrected table that reads as it should."""

import json
import shlex
import shutil

import pytest

from potstill.config import TableSettings
from potstill.data.labels import label_text, read_labelled, read_labels
from potstill.data.tables import read_table
from potstill.labelling.editable import read_editable
from potstill.labelling.review import Doubt, write_review
from tests.support import downloaded, photo


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/images").mkdir(parents=True)
    for number in range(4):
        photo(number).save(tmp_path / f"data/images/{number}.jpg")
    return tmp_path / "data"


def review(page, source, rows, suggestion=None, **options):
    """Open a page that asks about the last head's label in these rows."""
    settings = TableSettings(source=source, **options)
    table = read_table(source)
    heads, targets, _ = read_labels(table, settings)
    doubts = [Doubt(row, heads[-1], "Doubtful", targets[heads[-1].name][row], suggestion) for row in rows]
    # No test may fetch a URL, so the pictures are of a file that does not exist.
    photos = [source.parent / "absent.jpg" if "://" in str(path) else path for path in table.paths]
    write_review(
        source.parent / "review.html",
        "Review",
        [],
        doubts,
        read_editable(table, settings),
        photos,
        None,
    )
    page.goto((source.parent / "review.html").as_uri())
    page.click(".suspect")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def labels_for_the_pages_command(page, download):
    """By file name, the last head's labels in the download, as the command that the page shows would read them."""
    _, _, name, *words = shlex.split(page.inner_text("#command"))
    options = list(zip(words[::2], words[1::2], strict=True))
    settings = {option[2:]: value for option, value in options if option != "--label"}
    labels = [value for option, value in options if option == "--label"]
    table, heads, targets = read_labelled(TableSettings(source=download.with_name(name), labels=labels, **settings))
    assert all(path.is_file() for path in table.paths)
    return {
        path.stem: label_text(heads[-1], row) for path, row in zip(table.paths, targets[heads[-1].name], strict=True)
    }


def test_fifty_suspects_take_one_key_each_and_survive_a_reload(page, folder, tmp_path):
    for number in range(4, 60):
        shutil.copy(folder / "images/0.jpg", folder / f"images/{number}.jpg")
    lines = [f'images/{number}.jpg;"Müller; ""{number}""\r\nflat";{"abc"[number % 3]}; x\r\n' for number in range(60)]
    original = "".join(["\ufefffile;note;room;more\r\n", *lines]).encode()
    (folder / "labels.csv").write_bytes(original)
    review(page, folder / "labels.csv", range(50), ["c"], labels=["room"])
    keys = ["a", "k", "d", "2", "1"] * 10
    press(page, *keys[:20], "d", "u")
    page.reload()
    assert page.inner_text("#progress").startswith("20 of 50 reviewed")
    page.click("#start")
    press(page, *keys[20:])
    assert page.is_hidden("dialog")
    for number, key in enumerate(keys):
        old = "abc"[number % 3]
        new = {"a": "c", "1": "a", "2": "b"}.get(key, old)
        lines[number] = "" if key == "d" else lines[number].replace(f";{old};", f";{new};")
    assert downloaded(page, tmp_path).read_bytes() == "".join(["\ufefffile;note;room;more\r\n", *lines]).encode()
    assert (folder / "labels.csv").read_bytes() == original


TAGS = [["a"], ["a", "b"], ["b", "c"], ["a", "c"]]
SPELLINGS = {
    "bars": ("path,tags", ["a", "a|b", "b|c", "a|c"], "a|c"),
    "commas": ("path,tags", ["a", '"a, b"', '"b, c"', '"a, c"'], '"a, c"'),
    "lists": ("path,tags", [f'"{tags}"' for tags in TAGS], "\"['a', 'c']\""),
    "flags": ("path,a,b,c", ["yes,no,no", "yes,yes,no", "no,yes,yes", "yes,no,yes"], "yes,no,yes"),
}


@pytest.mark.parametrize("spelling", [*SPELLINGS, "a row for each tag", "json"])
def test_tags_are_corrected_as_the_table_writes_them(page, folder, tmp_path, spelling):
    source = folder / ("labels.json" if spelling == "json" else "labels.csv")
    if spelling in SPELLINGS:
        header, cells, corrected_cell = SPELLINGS[spelling]
        source.write_text("\n".join([header, *(f"images/{at}.jpg,{cell}" for at, cell in enumerate(cells))]))
    elif spelling == "json":
        source.write_text(json.dumps([{"path": f"images/{at}.jpg", "tags": tags} for at, tags in enumerate(TAGS)]))
    else:
        source.write_text("path,tags\n" + "".join(f"images/{at}.jpg,{tag}\n" for at in range(4) for tag in TAGS[at]))
    review(page, source, [0, 1, -1], labels=[] if spelling == "flags" else ["tags:multi"])
    press(page, "3", "Enter", "1", "2", "Enter", "d")
    download = downloaded(page, tmp_path)
    assert labels_for_the_pages_command(page, download) == {"0": "a|c", "1": "-", "2": "b|c"}
    if spelling in SPELLINGS:
        assert download.read_text().splitlines()[:2] == [header, f"images/0.jpg,{corrected_cell}"]


def test_class_folders_end_in_a_table_and_one_of_100_classes_is_found_by_typing(page, folder, tmp_path):
    for number in range(100):
        (class_folder := tmp_path / f"classes/=kind, {number}").mkdir(parents=True)
        shutil.copy(folder / "images/0.jpg", class_folder / f"{number}.jpg")
    page.set_viewport_size({"width": 390, "height": 660})
    review(page, tmp_path / "classes", [0])
    assert page.evaluate("dialog.scrollWidth <= dialog.clientWidth && dialog.scrollHeight <= dialog.clientHeight")
    press(page, "c")
    page.keyboard.type("kind, 7\n")
    labels = labels_for_the_pages_command(page, downloaded(page, tmp_path))
    assert labels == {str(number): f"=kind, {number or 7}" for number in range(100)}


def test_signed_urls_stay_out_of_the_page_and_in_the_corrected_table(page, folder, tmp_path):
    rows = [f"http://127.0.0.1:9/{at}.jpg?X-Amz-Signature=hush{at},{'ab'[at % 2]}\n" for at in range(4)]
    (source := folder / "labels.csv").write_text("path,room\n" + "".join(rows))
    review(page, source, [0])
    assert "hush" not in page.content()
    assert page.evaluate("review.table.gzip") is None
    press(page, "2")
    page.set_input_files("#original", folder / "images/0.jpg")
    page.wait_for_selector("text=0.jpg is not the table that this page was made from")
    with page.expect_download() as download:
        with page.expect_file_chooser() as chooser:
            page.click("#download")
        chooser.value.set_files(source)
    assert download.value.path().read_text() == source.read_text().replace("hush0,a", "hush0,b")
    assert not page.requests
