import shutil

import pytest
from PIL import Image

from potstill.config import DataSettings
from potstill.data.catalog import check_trainable, split_catalog, unlabelled_photos
from potstill.data.splits import TEST, TRAIN, VAL
from potstill.errors import BadInput
from tests.support import COLOURS, photo, write_photos, write_table


def catalog_of(source, store, **options):
    catalog = split_catalog(DataSettings(source=source, **options), store)
    check_trainable(catalog, source)
    return catalog


def splits_by_name(catalog):
    return {path.name: split for path, split in zip(catalog.photos.paths, catalog.splits, strict=True)}


def test_splits_stay_put_when_rows_arrive_and_listings_stay_whole(tmp_path, store):
    before, after = (
        splits_by_name(catalog_of(write_photos(tmp_path, count), store, labels="colour", group="listing"))
        for count in (60, 90)
    )
    assert set(before.values()) == {TRAIN, VAL, TEST}
    assert before.items() <= after.items()
    assert all(after[f"{number:04}.jpg"] == after[f"{number + 1:04}.jpg"] for number in range(0, 90, 2))


def test_resized_copies_stay_on_one_side(tmp_path, store):
    for number in range(45):
        colour = list(COLOURS)[number % 3]
        (tmp_path / colour).mkdir(exist_ok=True)
        (image := photo(number, colour, size=(400, 300))).save(tmp_path / colour / f"{number}.png")
        image.resize((200, 150)).save(tmp_path / colour / f"{number}.jpg", quality=80)
    splits = splits_by_name(catalog_of(tmp_path, store))
    assert set(splits.values()) == {TRAIN, VAL, TEST}
    assert all(splits[f"{number}.png"] == splits[f"{number}.jpg"] for number in range(45))


def test_a_leak_in_the_given_split_is_counted_and_not_trained_on(tmp_path, store):
    write_photos(tmp_path, 30)
    shutil.copy(tmp_path / "images/0029.jpg", tmp_path / "images/copy.jpg")
    rows = [[f"images/{n:04}.jpg", "Train" if n < 24 else "test", n, n % 3] for n in range(30)]
    rows[0][2] = 28
    table = write_table(
        tmp_path / "given.csv", [["path", "split", "listing", "room"], *rows, ["images/copy.jpg", "train", 99, 2]]
    )
    catalog = catalog_of(table, store, group="listing")
    splits = splits_by_name(catalog)
    assert "2 images copy" in catalog.notes[0]
    assert not {"0000.jpg", "copy.jpg"} & splits.keys()
    assert sorted(name for name, split in splits.items() if split == TEST) == [f"{n:04}.jpg" for n in range(24, 30)]
    assert VAL in splits.values()


def test_unlabelled_copies_of_held_out_photos_are_dropped(table, tmp_path, store):
    catalog = catalog_of(table, store, labels="colour")
    Image.open(catalog.split("test").photos.paths[0]).resize((192, 144)).save(tmp_path / "copy.png")
    photo(9999).save(tmp_path / "new.png")
    assert unlabelled_photos([tmp_path], catalog, store).paths == [tmp_path / "new.png"]


def test_a_class_missing_from_the_validation_folder_shifts_nothing(tmp_path, store):
    for number, (split, colour) in enumerate(
        [*(("train", colour) for colour in COLOURS), ("val", "green"), ("val", "red")]
    ):
        (tmp_path / split / colour).mkdir(parents=True)
        photo(number, colour).save(tmp_path / split / colour / "0.jpg")
    val = catalog_of(tmp_path, store).split("val")
    assert [val.heads[0].classes[at] for at in val.targets["label"].argmax(axis=1)] == [
        p.parent.name for p in val.photos.paths
    ]


def test_an_unreadable_image_is_named_counted_and_left_out(tmp_path, store):
    table = write_photos(tmp_path, 30)
    (cut := tmp_path / "images/0004.jpg").write_bytes(cut.read_bytes()[:900])
    for _ in ("fresh", "from the store"):
        catalog = catalog_of(table, store, labels="colour")
        assert len(catalog) == 29
        assert "1 of 30" in catalog.notes[0]
        assert "0004.jpg (image file is truncated" in catalog.notes[0]


def test_two_classes_must_reach_the_training_split(tmp_path, store):
    for number, colour in enumerate(("red", "blue")):
        (tmp_path / colour).mkdir()
        photo(number, colour).save(tmp_path / colour / "0.png")
    with pytest.raises(BadInput, match="too few classes"):
        catalog_of(tmp_path, store)


def test_a_missing_image_stops_the_run_unless_skipped(tmp_path, store):
    table = write_photos(tmp_path, 30)
    (tmp_path / "images/0003.jpg").unlink()
    with pytest.raises(BadInput, match=r"0003.jpg \(.*line 5\)"):
        catalog_of(table, store, labels="colour")
    assert len(catalog_of(table, store, labels="colour", skip_missing=True)) == 29


def test_a_photo_edited_during_a_run_does_not_poison_the_store(tmp_path, store):
    photos = catalog_of(write_photos(tmp_path, 30, first=5000), store, labels="colour").photos
    photo(1).save(photos.paths[0])
    with pytest.raises(BadInput, match="changed while"):
        photos.pixels(24, store)
