"""Data sets that are given by their folder, and tables whose paths lead elsewhere."""

import json
import zipfile

import pytest

from potstill.config import DataSettings
from potstill.data.images import find_images
from potstill.data.labels import label_text, read_labelled
from potstill.data.splits import NEVER_HELD_OUT, NOT_GIVEN, SPLITS, given_splits
from potstill.data.tables import read_table
from potstill.errors import BadInput
from potstill.locations import locate
from potstill.spec import Head
from tests.support import photo

SPLIT_WORDS = {NOT_GIVEN: "", NEVER_HELD_OUT: "unlabelled"} | {number: name for name, number in SPLITS.items()}
TRAIN = {"train/cat/1.jpg": "cat train", "train/dog/2.jpg": "dog train"}


@pytest.fixture
def make(tmp_path):
    def write(*files):
        """Each is the name of an empty file, or a name and a text."""
        for file in files:
            name, text = (file, "") if isinstance(file, str) else file
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.fixture
def read(tmp_path):
    def call(source="", heads=(), **options):
        table, (head,), targets = read_labelled(DataSettings(source=tmp_path / source, **options), heads)
        call.notes = "\n".join(table.notes)
        rows = zip(table.paths, targets[head.name], given_splits(table), strict=True)
        return {
            path.relative_to(tmp_path).as_posix(): f"{label_text(head, row)} {SPLIT_WORDS[split]}".strip()
            for path, row, split in rows
        }

    return call


@pytest.mark.parametrize(
    "folder", ["val", "val/images", "test/unknown", "Testing/Testing", "unlabeled", "val/Unsorted"]
)
def test_unsorted_images_count_as_unlabelled(make, read, folder):
    make(*TRAIN, f"{folder}/3.jpg")
    assert read() == TRAIN | {f"{folder}/3.jpg": "? unlabelled"}
    assert f"1 images have no class, and count as unlabelled: {folder}/3.jpg" in read.notes


def test_a_table_labels_the_unsorted_validation_images(make, read):
    make(
        *TRAIN,
        "val/images/3.jpg",
        "val/images/4.jpg",
        ("val/val_annotations.txt", "3.jpg\tdog\t0\t9\n4.jpg\tcat\t2\t8\n"),
    )
    assert read() == TRAIN | {"val/images/3.jpg": "dog val", "val/images/4.jpg": "cat val"}


def test_what_lies_beside_the_splits_is_counted(make, read):
    wanted = {"seg_train/seg_train/cat/1.jpg": "cat train", "seg_train/seg_train/dog/2.jpg": "dog train"}
    wanted["seg_test/seg_test/cat/3.jpg"] = "cat test"
    make(*wanted, "seg_pred/seg_pred/4.jpg", "cover.png", "notes.pdf")
    assert read() == wanted
    assert "2 images lie outside the split folders" in read.notes
    assert "1 files are not images, and are skipped: notes.pdf" in read.notes


@pytest.mark.parametrize(
    "classes",
    [("bus", "train"), ("train station", "test tube", "cafe"), ("valid", "invalid"), ("0.5", "1.5"), ("0", "1")],
)
def test_classes_keep_names_that_look_like_something_else(make, read, classes):
    make(*(wanted := {f"{name}/{at}.jpg": name for at, name in enumerate(classes)}))
    assert read() == wanted


def test_split_folders_without_any_labels_are_refused(make, read):
    make("train/images/1.jpg", "train/labels/1.txt", "valid/images/2.jpg")
    with pytest.raises(BadInput, match="in no class folder, and no table lists them"):
        read()


def test_with_a_model_at_hand_its_classes_say_which_level_is_meant(make, read):
    make(*(f"{year}/{name}/1.jpg" for year in (2025, 2026) for name in ("cat", "dog")))
    assert read(heads=[Head(name="label", kind="single", classes=("cat", "dog"))])["2026/cat/1.jpg"] == "cat"


def test_a_model_does_not_choose_between_folders_and_a_table_that_both_fit_it(make, read):
    make("cat/1.jpg", "dog/2.jpg", "dog/3.jpg", ("labels.csv", "path,label\n1.jpg,cat\n2.jpg,cat\n3.jpg,dog\n"))
    with pytest.raises(BadInput, match="they differ"):
        read(heads=[Head(name="label", kind="single", classes=("cat", "dog"))])


def test_a_table_that_agrees_with_the_class_folders_adds_its_splits(make, read):
    make("cat/1.jpg", "dog/2.jpg", "dog/3.jpg", ("predictions.csv", "path,label\ncat/1.jpg,dog\n"))
    make(("labels.csv", "file,class id,data set\ncat/1.jpg,7,train\ndog/2.jpg,8,test\n"))
    assert read() == {"cat/1.jpg": "cat train", "dog/2.jpg": "dog test", "dog/3.jpg": "dog"}


def test_a_competition_folder(make, read):
    make(*(f"train/{number}.jpg" for number in range(3)), "test/0.jpg", "extra/9.jpg")
    make(
        ("train.csv", "id,label\n0,1\n1,0\n2,1\n"),
        ("test.csv", "id\n0\n"),
        ("label_names.json", '{"a": "cat", "b": "dog"}'),
    )
    wanted = {
        "train/0.jpg": "1 train",
        "train/1.jpg": "0 train",
        "train/2.jpg": "1 train",
        "test/0.jpg": "? unlabelled",
    }
    assert read() == wanted
    assert "1 images are in no table, and are left out: extra/9.jpg" in read.notes


def test_a_split_may_lack_a_class_and_mark_unlabelled_images(make, read):
    make("train/1.jpg", "train/2.jpg", "train/3.jpg", "valid/4.jpg")
    make(
        (
            "train/_classes.csv",
            "filename, Unlabeled, a, b, c\n1.jpg, 0, 1, 0, 0\n2.jpg, 1, 0, 0, 0\n3.jpg, 0, 0, 0, 1\n",
        )
    )
    make(("valid/_classes.csv", "filename, b, a\n4.jpg, 1, 0\n"))
    assert read() == {
        "train/1.jpg": "a train",
        "train/2.jpg": "? train",
        "train/3.jpg": "c train",
        "valid/4.jpg": "b val",
    }


def test_a_damaged_table_of_one_split_stops_the_run(make, read):
    make("train/1.jpg", "test/2.jpg", ("train/metadata.csv", "file_name,label\n1.jpg,a\n"))
    make(("test/metadata.csv", "file_name,label\n2.jpg,a,b\n"))
    with pytest.raises(BadInput, match=r"test.metadata.csv, line 2"):
        read()


def test_an_export_is_read_inside_its_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for split in ("train", "test"):
            archive.writestr(f"plants/{split}/1.JPG", "")
            archive.writestr(f"plants/{split}/metadata.jsonl", json.dumps({"file_name": "1", "label": split[:2]}))
    table = read_table(locate(tmp_path / "export.zip"))
    assert [path.parts[-2:] for path in table.paths] == [("test", "1.JPG"), ("train", "1.JPG")]
    assert table.columns == {"label": ["te", "tr"], "split": ["test", "train"]}


def test_images_are_known_by_their_content_where_the_name_does_not_say(tmp_path):
    images = {"17": "JPEG", "18.jpg?w=800": "JPEG", "a.jpg_large": "PNG", "get.php": "WEBP", "scan 1.2": "TIFF"}
    for name, kind in (images | {"raw.dng": "TIFF", "1.jpg.part": "JPEG"}).items():
        photo(1).save(tmp_path / name, kind)
    (tmp_path / "LICENSE").write_text("BMW photos")
    assert [path.name for path in find_images(tmp_path)] == list(images)


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("17", "000017.png"),
        ("17.0", "17.jpg"),
        ("a.jpeg", "a.JPG"),
        ("my%20photo.jpg", "my photo.jpg"),
        ("a.jpg", "deep/down/a.jpg"),
        ("../old/data/a.jpg", "new/data/a.jpg"),
        ("\\\\nas\\share\\a.jpg", "a.jpg"),
        ("s3://bucket/photos/a.jpg", "photos/a.jpg"),
    ],
)
def test_a_file_is_found_under_the_root(make, read, tmp_path, cell, file):
    make(f"root/{file}", ("labels.csv", f"path,label\n{cell},x\n"))
    assert read("labels.csv", root=tmp_path / "root") == {f"root/{file}": "x"}


@pytest.mark.parametrize(
    ("cells", "files"),
    [
        (["cat/1.jpg", "cat/2.jpg"], ["cat/2.jpg", "dog/1.jpg"]),
        (["cat/1.jpg", "dog/2.jpg"], ["dog/2.jpg", "1.jpg"]),
        (["/old/cat/1.jpg", "/old/dog/1.jpg", "/old/cow/1.jpg"], ["dog/1.jpg", "cow/1.jpg"]),
        (["/old/cat/1.jpg", "/old/cat/2.jpg"], ["cat/2.jpg", "dog/1.jpg"]),
        (["/old/train/cat/1.jpg"], ["test/cat/1.jpg"]),
        (["photos/1.jpg"], ["masks/1.jpg"]),
        (["1.jpg"], ["1.png"]),
        (["aB.jpg", "Ab.jpg"], ["Ab.jpg"]),
    ],
)
def test_a_missing_file_is_never_replaced_by_a_namesake(make, tmp_path, cells, files):
    make(*files, ("labels.csv", "path,label\n" + "".join(f"{cell},x\n" for cell in cells)))
    first, *others = read_table(tmp_path / "labels.csv").paths
    assert first == tmp_path / cells[0]
    assert all(path.is_file() for path in others)


@pytest.mark.parametrize(
    ("cells", "files", "message"),
    [(["/a/1.jpg", "/b/1.jpg"], ["1.jpg"], "only .* fits either"), (["a1"], ["a1.jpg", "a1.png"], "fits both")],
)
def test_an_ending_that_is_not_unique_is_refused(make, read, cells, files, message):
    make(*files, ("labels.csv", "path,label\n" + "".join(f"{cell},x\n" for cell in cells)))
    with pytest.raises(BadInput, match=message):
        read("labels.csv")
