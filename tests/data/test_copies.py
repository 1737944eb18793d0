"""Copies of one photo stay on one side of every split, and photos that only look alike do not count as copies."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image, ImageDraw

from potstill.config import DataSettings
from potstill.data.catalog import split_catalog, unlabelled_photos
from potstill.data.fingerprints import copies_any, fingerprint
from potstill.data.photos import scan
from potstill.data.splits import NOT_GIVEN, TEST, TRAIN, VAL, assign_splits, tie_together
from tests.support import COLOURS, photo, write_table

THREE_SIZES = [(1, 90), (0.7, 85), (1.5, 80)]
TEN_SAVES = [(1, quality) for quality in range(77, 97, 2)]
FIFTY_SAVES = [(0.5 + step / 50, 50 + 7 * step % 45) for step in range(50)]


def save_copies(folder, images, saves=((1, 90),), first=0):
    """Files named after their photo's number, one for each scale and JPEG quality."""
    folder.mkdir(exist_ok=True)
    paths = []
    for number, image in enumerate(images, first):
        for scale, quality in saves:
            paths.append(folder / f"{number}-{scale:.2f}-{quality}.jpg")
            image.resize((round(scale * image.width), round(scale * image.height))).save(paths[-1], quality=quality)
    return paths


def number_of(path):
    return int(path.name.partition("-")[0])


def splits_by_photo(paths, store, columns=None, **options):
    columns = {"label": lambda path: number_of(path) % 2} | (columns or {})
    rows = [[path, *(cell(path) for cell in columns.values())] for path in paths]
    table = write_table(paths[0].with_name("labels.csv"), [["path", *columns], *rows])
    catalog, photo_splits = split_catalog(DataSettings(source=table, labels="label", **options), store), {}
    for path, split in zip(catalog.photos.paths, catalog.splits, strict=True):
        photo_splits.setdefault(number_of(path), set()).add(int(split))
    return photo_splits


def shares(photo_splits):
    assert all(len(splits) == 1 for splits in photo_splits.values()), "copies of one photo lie on two sides"
    return np.bincount([min(splits) for splits in photo_splits.values()], minlength=3) / len(photo_splits)


def part(seed, wobble):
    """A shot from an inspection line: the same part every time, with sensor noise, and not quite in one place."""
    random, image = np.random.default_rng(seed), Image.new("L", (256, 256), 60)
    x, y = random.normal(0, wobble, 2)
    ImageDraw.Draw(image).ellipse((50 + x, 60 + y, 200 + x, 200 + y), fill=180)
    ImageDraw.Draw(image).rectangle((100 + x, 110 + y, 130 + x, 165 + y), fill=30)
    return Image.fromarray((np.asarray(image.reduce(4)) + random.normal(0, 3, (64, 64))).astype(np.uint8))


def form(seed):
    """The same printed form, filled in otherwise."""
    random, image = np.random.default_rng(seed), Image.new("L", (96, 96), 250)
    ImageDraw.Draw(image).rectangle((6, 6, 90, 20), fill=40)
    ImageDraw.Draw(image).ellipse((6, 55, 40, 90), fill=90)
    for x, y in random.integers((45, 25), 90, (4, 2)):
        ImageDraw.Draw(image).rectangle((x, y, x + 2, y + 2), fill=60)
    return image


@pytest.mark.parametrize(("count", "saves"), [(200, THREE_SIZES), (100, TEN_SAVES), (30, FIFTY_SAVES)])
def test_photos_split_evenly_and_whole_however_many_copies_they_have(count, saves, tmp_path, store):
    photo_splits = splits_by_photo(save_copies(tmp_path, map(photo, range(count)), saves), store)
    assert shares(photo_splits) == pytest.approx([0.7, 0.15, 0.15], abs=1.4 / count**0.5)


def test_copies_under_other_group_names_split_evenly_and_whole(tmp_path, store):
    paths = save_copies(tmp_path, map(photo, range(200)), THREE_SIZES)
    photo_splits = splits_by_photo(paths, store, {"listing": lambda path: path.name}, group="listing")
    assert shares(photo_splits) == pytest.approx([0.7, 0.15, 0.15], abs=0.1)


def test_validation_is_carved_evenly_out_of_given_training_copies(tmp_path, store):
    paths = save_copies(tmp_path, map(photo, range(200)), THREE_SIZES)
    photo_splits = splits_by_photo(paths, store, {"split": lambda path: "test" if number_of(path) < 20 else "train"})
    assert shares(photo_splits) == pytest.approx([0.765, 0.135, 0.1], abs=0.07)


def test_one_photo_saved_more_often_than_all_others_stays_whole_and_in_training(tmp_path, store):
    paths = save_copies(tmp_path, [photo(0)], FIFTY_SAVES) + save_copies(tmp_path, map(photo, range(1, 30)), first=1)
    assert splits_by_photo(paths, store)[0] == {TRAIN}


def test_copies_that_were_brought_to_one_size_and_quality_stay_whole(tmp_path, store):
    paths = save_copies(tmp_path, map(photo, range(30)), TEN_SAVES)
    for path in paths:
        Image.open(path).resize((80, 80)).save(path, quality=95)
    assert shares(splits_by_photo(paths, store)).all()


def test_a_smaller_copy_that_arrives_later_moves_no_photo(tmp_path, store):
    paths = save_copies(tmp_path, map(photo, range(60)))
    before = splits_by_photo(paths, store)
    assert splits_by_photo(paths + save_copies(tmp_path, map(photo, range(60)), [(0.8, 90), (1, 75)]), store) == before


@given(strategies.lists(strategies.integers(0, 150), min_size=60, max_size=200), strategies.floats(0.1, 0.3))
def test_without_copies_a_split_follows_from_the_hash_of_its_group(listings, share):
    names = [f"listing {number}" for number in [*listings, *range(60)]]
    draws = np.array([int(hashlib.sha256(name.encode()).hexdigest()[:12], 16) / 2**48 for name in names])
    ties, none_given = tie_together(names, np.arange(len(names))), np.full(len(names), NOT_GIVEN)
    expected = np.where(draws < share, TEST, np.where(draws < share + 0.15, VAL, TRAIN))
    assert (assign_splits(names, ties, none_given, 0.15, share) == expected).all()


@given(strategies.lists(strategies.tuples(strategies.integers(0, 99), strategies.integers(0, 99)), max_size=15))
def test_a_newly_found_copy_moves_only_the_groups_that_it_links(links):
    names, copies = [f"listing {number}" for number in range(100)], np.arange(100)

    def splits():
        return assign_splits(names, tie_together(names, copies), np.full(100, NOT_GIVEN), 0.15, 0.15)

    before = splits()
    for left, right in links:
        copies[copies == copies[left]] = copies[right]
    after = splits()
    assert set(np.flatnonzero(after != before)) <= set(np.ravel(links))
    assert all(after[left] == after[right] for left, right in links)


@pytest.mark.parametrize("wobble", [0, 1, 4])
def test_shots_from_an_inspection_line_are_no_copies(wobble, tmp_path, store):
    paths = save_copies(tmp_path, (part(seed, wobble) for seed in range(140)))
    assert shares(splits_by_photo(paths, store)) == pytest.approx([0.7, 0.15, 0.15], abs=0.12)
    seen, new = (scan(part, store)[0].fingerprints for part in (paths[:100], paths[100:]))
    assert copies_any(new, seen).mean() < 0.25
    assert copies_any(scan(paths[:40], store)[0].fingerprints, seen).all()


def test_shots_that_differ_less_than_a_thumbnail_shows_are_no_copies(tmp_path, store):
    paths = [tmp_path / f"{number}-shot.bmp" for number in range(30)]
    for number, path in enumerate(paths):
        image = Image.new("L", (640, 480), 200)
        image.paste(60, (0, 0, 250, 130))
        image.putpixel((300 + 9 * number, 300), 150)
        image.save(path)
    assert shares(splits_by_photo(paths, store)).all()


def test_many_products_with_a_few_shots_each_all_reach_training(tmp_path, store):
    noise = np.random.default_rng(0).normal(0, 2, (300, 72, 96, 3))
    shots = (Image.fromarray((photo(at // 12) + noise[at]).clip(0, 255).astype(np.uint8)) for at in range(300))
    photo_splits = splits_by_photo(
        save_copies(tmp_path, shots), store, {"label": lambda path: f"p{number_of(path) // 12}"}
    )
    assert {number // 12 for number, splits in photo_splits.items() if TRAIN in splits} == set(range(25))


def test_copies_are_found_among_look_alikes(tmp_path, store):
    photo_splits = splits_by_photo(save_copies(tmp_path, map(form, range(60)), TEN_SAVES), store)
    assert shares(photo_splits) == pytest.approx([0.7, 0.15, 0.15], abs=0.18)


def test_recoloured_photos_are_no_copies(tmp_path, store):
    paths = [save_copies(tmp_path, [photo(0, name)], [(1, 90 + at)])[0] for at, name in enumerate(COLOURS)]
    assert len(set(scan(paths, store)[0].copy_sets())) == len(COLOURS)


@pytest.mark.parametrize(("seen_as", "met_as"), [(FIFTY_SAVES, [(1.2, 83)]), ([(1.2, 83)], TEN_SAVES)])
def test_a_seen_photo_is_recognised_however_many_copies_either_side_has(seen_as, met_as, tmp_path, store):
    paths = save_copies(tmp_path / "seen", map(photo, range(5)), seen_as)
    holdout = scan(save_copies(tmp_path / "holdout", map(photo, range(10)), met_as), store)[0]
    # Fingerprints taken one by one are what the first releases stored.
    for seen in (scan(paths, store)[0].fingerprints, np.stack([fingerprint(path, path.name) for path in paths])):
        assert copies_any(holdout.fingerprints, seen).tolist() == [number_of(path) < 5 for path in holdout.paths]


def test_many_unlabelled_copies_of_a_held_out_photo_are_all_dropped(table, tmp_path, store):
    catalog = split_catalog(DataSettings(source=table, labels="colour"), store)
    save_copies(tmp_path, [Image.open(catalog.split("test").photos.paths[0])], TEN_SAVES)
    new = save_copies(tmp_path, [photo(9999)], first=1)
    assert unlabelled_photos([tmp_path], catalog, store).paths == new
