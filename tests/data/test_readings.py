"""What a run says about its data, and the commands that it offers where the data is ambiguous."""

import json
import shlex

import pytest

from tests.support import photo

COUNT = 30


@pytest.fixture
def run(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)

    def call(command):
        result = cli(*shlex.split(command)[1:])
        return result.code, result.err

    return call


def save_photos(tmp_path, folder_of):
    for number in range(COUNT):
        (folder := tmp_path / folder_of(number)).mkdir(parents=True, exist_ok=True)
        photo(number, size=(32, 32)).save(folder / f"{number}.jpg")


def write_rows(path, header, rows):
    path.write_text("\n".join([header, *(f"{number}.jpg,{cell}" for number, cell in rows)]))


def cycle(*cells):
    return [(number, cells[number % len(cells)]) for number in range(COUNT)]


def heads_of_each_command(run, tmp_path, command, question):
    code, message = run(f"{command} --until data --out out")
    assert code == 2
    assert question in message
    heads = []
    for line in message.splitlines():
        if line.startswith("  potstill "):
            code, said = run(line)
            assert code == 0, said
            (head,) = json.loads((tmp_path / "out/summary.json").read_text())["data"]["heads"].values()
            heads.append(f"{head['kind']}: {', '.join(head['classes'])}")
    return heads


TABLES = {
    "one class or several tags": (
        "x",
        cycle("cat", "dog", "cat dog"),
        ["single: cat, cat dog, dog", "multi: cat, dog"],
    ),
    "does not do regression": ("x", cycle("0.5", "1", "2.25"), ["single: 0.5, 1, 2.25"]),
    "in several rows": ("x", cycle("a", "b") + [(at, "c") for at in range(5)], ["multi: a, b, c", "single: a, b, c"]),
    "several columns": ("price,x,y", cycle("1.5,a,p", "2.5,b,q", "2,b,r"), ["single: a, b", "single: p, q, r"]),
}


@pytest.mark.parametrize("question", TABLES)
def test_each_reading_of_a_table_has_a_command_that_works(run, tmp_path, question):
    columns, rows, wanted = TABLES[question]
    save_photos(tmp_path, lambda _: "my pics")
    write_rows(tmp_path / "labels.csv", f"path,{columns}", rows)
    assert heads_of_each_command(run, tmp_path, "potstill run labels.csv --root 'my pics'", question) == wanted


FOLDERS = {
    "the same subfolders": (lambda at: f"set{at % 2}/{'abc'[at % 3]}", [], ["single: set0, set1", "single: a, b, c"]),
    "unsorted images": (lambda at: ["a", "b", "test"][at % 3], [], ["single: a, b", "single: a, b, test"]),
    "class folders and a table": (
        lambda at: f"part{at // 15}",
        ["labels"],
        ["single: part0, part1", "single: a0, b, c"],
    ),
    "several tables": (lambda _: "images", ["new", "old"], ["single: a0, b, c", "single: a1, b, c"]),
}


@pytest.mark.parametrize("question", FOLDERS)
def test_each_reading_of_a_folder_has_a_command_that_works(run, tmp_path, question):
    folder_of, tables, wanted = FOLDERS[question]
    save_photos(tmp_path / "data", folder_of)
    for at, name in enumerate(tables):
        write_rows(tmp_path / f"data/{name}.csv", "path,x", cycle(f"a{at}", "b", "c"))
    assert heads_of_each_command(run, tmp_path, "potstill run data/", question) == wanted


def test_each_folder_with_the_files_has_a_command(run, tmp_path):
    for name in ("masks", "photos"):
        save_photos(tmp_path / name, lambda _: "")
    write_rows(tmp_path / "labels.csv", "path,x", cycle("a", "b"))
    assert heads_of_each_command(run, tmp_path, "potstill run labels.csv", "several folders") == ["single: a, b"] * 2


def test_a_run_opens_with_the_commonest_and_rarest_classes_and_what_it_left_out(run, tmp_path):
    save_photos(tmp_path, lambda _: "")
    names = [*"aaaaaabbbbccceee", *"ddffgghi", "j", "k", "a", "b", "nan", "a"]
    splits = ["train"] * 26 + ["val", "test", "test", ""]
    rows = [(at, f"{name},{split}") for at, (name, split) in enumerate(zip(names, splits, strict=True))]
    write_rows(tmp_path / "labels.csv", "path,x,split", [*rows, (29, "b,")])
    code, said = run("potstill run labels.csv --until data --out out")
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert (code, lines[0]) == (0, "Data: 26 train, 1 val, 1 test, 1 unlabelled. Heads: x (single-label, 11 classes).")
    assert lines[1:4] == ["x train val test", "a 6 1 0", "b 4 0 1"]
    assert (lines[6], lines[10]) == ("(3 more classes)", "k 1 0 0")
    assert "1 photos have conflicting labels for 'x': 29.jpg" in said
    assert "1 validation and test images have no label, and are left out." in lines


def test_a_validation_folder_of_other_classes_is_refused(run, tmp_path):
    save_photos(tmp_path / "data", lambda at: f"train/{'ab'[at % 2]}" if at > 5 else f"val/batch{at % 2}")
    code, said = run("potstill run data --until data --out out")
    assert code == 2
    assert "no class of the validation images (batch0, batch1)" in said
