"""Random data sets, written as each tool writes them, and read back."""

import csv
import json
import random
import unicodedata
from dataclasses import dataclass
from urllib.parse import quote

import openpyxl
import polars
import pytest

from potstill.config import DataSettings
from potstill.data.labels import read_labelled
from potstill.data.splits import SPLITS, given_splits

WORDS = ["fern", "moss", "path", "chêne", "NA", "train", "hot-dog", "image", "苔", "None", "x_ray", "test"]
PHRASES = ["living room", "dining room", "cat's eye"]
SPLIT_SPELLINGS = [
    ("train", "valid", "test"),
    ("Training", "Validation", "Testing"),
    ("seg_train", "val2017", "TestSet"),
]


@dataclass
class Photo:
    name: str
    split: str
    tags: list[str]

    @property
    def label(self):
        return self.tags[0]


def draw_photos(rng, multi, spaces):
    classes = rng.sample(WORDS[:-1] + (PHRASES if spaces else []), rng.randint(3, 6))
    suffix, stem = rng.choice([".jpg", ".JPG", ".png", ".jpeg"]), rng.choice(["", "IMG_", "my photo ", "été-"])
    photos = []
    for number in range(rng.randint(30, 45)):
        # At first, each class stands alone in each split.
        is_early = number < 3 * len(classes)
        tags = [classes[number // 3]] if is_early else rng.sample(classes, rng.randint(2, 3) if multi else 1)
        photos.append(Photo(f"{stem}{number:03}{suffix}", list(SPLITS)[number % 3], tags))
    if multi:
        photos += [Photo(f"{stem}{100 + at}{suffix}", "train", rng.sample(classes, 2)) for at in range(10)]
    return photos, classes


def touch(folder, photos):
    folder.mkdir(parents=True, exist_ok=True)
    for photo in photos:
        (folder / photo.name).touch()


def write_rows(path, rows, rng):
    with path.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(file, delimiter=rng.choice(",;\t"), quoting=quoting).writerows(rows)
    return path


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def by_split(photos, rng):
    for split, name in zip(SPLITS, rng.choice(SPLIT_SPELLINGS), strict=True):
        yield name, [photo for photo in photos if photo.split == split]


def class_folders(folder, photos, classes, rng):
    wrapper, inner = rng.choice(["", "export-v2"]), rng.choice(["", "images"])
    for name, part in by_split(photos, rng):
        for photo in part:
            touch(folder / wrapper / name / inner / photo.label, [photo])
    return folder


def splits_in_class_folders(folder, photos, classes, rng):
    for name, part in by_split(photos, rng):
        for photo in part:
            touch(folder / photo.label / name, [photo])
    return folder


def hugging_face(folder, photos, classes, rng):
    multi = any(len(photo.tags) > 1 for photo in photos)
    for name, part in by_split(photos, rng):
        touch(folder / name, part)
        rows = [{"file_name": photo.name, "label": photo.tags if multi else photo.label} for photo in part]
        (folder / name / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "README.md").write_text("# Plants")
    return folder


def roboflow(folder, photos, classes, rng):
    for name, part in by_split(photos, rng):
        touch(folder / name, part)
        columns = rng.sample(classes, len(classes))
        rows = [[photo.name, *(str(int(column in photo.tags)) for column in columns)] for photo in part]
        (folder / name / "_classes.csv").write_text("\n".join(map(", ".join, [["filename", *columns], *rows])))
    (folder / "README.roboflow.txt").write_text("Plants - v2\n====\n\nIt includes 40 images, in 3 splits.\n")
    return folder


def kaggle(folder, photos, classes, rng):
    for name, part in by_split(photos, rng):
        touch(folder / f"{name}_images", part)
        rows = [[photo.name.rpartition(".")[0], "|".join(photo.tags)] for photo in part]
        write_rows(folder / f"{name}.csv", [["image_id", "kind"], *rows], rng)
    write_rows(folder / "sample_submission.csv", [["image_id", "kind"], [rows[0][0], "fern"]], rng)
    return folder


def lists_without_header(folder, photos, classes, rng):
    touch(folder / "images", photos)
    gap = rng.choice([" ", "   ", "\t", ","])
    for name, part in by_split(photos, rng):
        (folder / f"{name}.txt").write_text("".join(f"images/{photo.name}{gap}{photo.label}\n" for photo in part))
    return folder


def coco(folder, photos, classes, rng):
    ids = dict(zip(classes, rng.sample(range(90), len(classes)), strict=True))
    (folder / "annotations").mkdir()
    for name, part in by_split(photos, rng):
        touch(folder / name, part)
        boxes = [(at, tag) for at, photo in enumerate(part) for tag in photo.tags * rng.randint(1, 2)]
        document = {
            "images": [{"id": at, "file_name": photo.name} for at, photo in enumerate(part)],
            "annotations": [{"image_id": at, "category_id": ids[tag], "bbox": [0, 0, 1, 1]} for at, tag in boxes],
            "categories": [{"id": number, "name": tag} for tag, number in (ids | {"unused": 99}).items()],
        }
        write_json(folder / "annotations" / f"instances_{name}.json", document)
        write_json(folder / "annotations" / f"captions_{name}.json", {"images": document["images"], "annotations": []})
    return folder


def studio_url(photo, rng):
    uploaded = f"/data/upload/3/{rng.getrandbits(32):08x}-{quote(photo.name.replace(' ', '_'))}"
    return rng.choice([uploaded, f"/data/local-files/?d=pics/{quote(photo.name)}"])


def label_studio_json(folder, photos, classes, rng):
    def annotation(tags, **more):
        return {"result": [{"from_name": "plant", "type": "choices", "value": {"choices": tags}}], **more}

    touch(folder / "pics", photos)
    tasks = [
        {
            "id": at,
            "data": {"image": studio_url(photo, rng), "split": photo.split, "camera": rng.randrange(3)},
            "annotations": [annotation(["wrong"], was_cancelled=True), *[annotation(photo.tags)] * rng.randint(1, 2)],
            "predictions": [annotation(["guessed"])],
        }
        for at, photo in enumerate(photos)
    ]
    return write_json(folder / "project-3.json", tasks)


def label_studio_csv(folder, photos, classes, rng):
    touch(folder / "pics", photos)
    rows = [["annotation_id", "annotator", "created_at", "id", "image", "lead_time", "plant", "split", "updated_at"]]
    for at, photo in enumerate(photos, 1):
        cell = json.dumps({"choices": photo.tags}) if len(photo.tags) > 1 else photo.label
        rows.append([at, 1, "2026-01-02", at, studio_url(photo, rng), rng.random(), cell, photo.split, "2026-01-03"])
    return write_rows(folder / "project-3.csv", rows, rng)


def table(join):
    def write(folder, photos, classes, rng):
        touch(folder / "pics", photos)
        spell = rng.choice(
            [
                lambda name: f"pics/{name}",
                lambda name: f"/srv/uploads/{name}",
                lambda name: f"E:\\garden\\pics\\{name}",
                lambda name: unicodedata.normalize("NFD", f"PICS/{name.swapcase()}"),
                lambda name: name.rpartition(".")[0],
            ]
        )
        header = [rng.choice(["path", "File name", "image_id"]), "split", "plant"]
        rows = [[spell(photo.name), photo.split, cell] for photo in photos for cell in join(photo.tags)]
        rng.shuffle(rows)
        order = rng.sample(range(3), 3)
        header, *rows = ([row[at] for at in order] for row in (header, *rows))
        return rng.choice([as_text, as_text, as_workbook, as_parquet, as_json])(folder, header, rows, rng)

    return write


def as_text(folder, header, rows, rng):
    return write_rows(folder / "labels.csv", [*rng.choice([[], [["Plants in March"], []]]), header, *rows], rng)


def as_workbook(folder, header, rows, rng):
    book = openpyxl.Workbook()
    for row in (header, *rows):
        book.active.append(row)
    book.save(folder / "labels.xlsx")
    return folder / "labels.xlsx"


def as_parquet(folder, header, rows, rng):
    polars.DataFrame(rows, schema=header, orient="row").write_parquet(folder / "labels.parquet")
    return folder / "labels.parquet"


def as_json(folder, header, rows, rng):
    objects = [dict(zip(header, row, strict=True)) for row in rows]
    shapes = [
        objects,
        [header, *rows],
        {"version": 2, "items": objects},
        {"columns": header, "data": rows},
        {name: dict(enumerate(row[name] for row in objects)) for name in header},
        dict(enumerate(objects)),
    ]
    return write_json(folder / "labels.json", rng.choice(shapes))


SINGLE = {
    "class folders": class_folders,
    "splits in class folders": splits_in_class_folders,
    "lists without a header": lists_without_header,
    "table": table(lambda tags: tags),
}
MULTI = {
    "coco": coco,
    "bars": table(lambda tags: ["|".join(tags)]),
    "commas": table(lambda tags: [", ".join(tags)]),
    "semicolons": table(lambda tags: [";".join(tags)]),
    "spaces": table(lambda tags: [" ".join(tags)]),
    "python lists": table(lambda tags: [repr(tags)]),
    "json lists": table(lambda tags: [json.dumps(tags)]),
    "numpy arrays": table(lambda tags: [f"[{' '.join(map(repr, tags))}]"]),
    "sql arrays": table(lambda tags: [f"{{{','.join(tags)}}}"]),
    "a row per tag": table(lambda tags: tags),
}
EITHER = {write.__name__: write for write in (hugging_face, roboflow, kaggle, label_studio_json, label_studio_csv)}
FORMATS = [(name, False) for name in SINGLE | EITHER] + [(name, True) for name in MULTI | EITHER]


def check_round_trip(folder, name, multi, seed):
    rng = random.Random(f"{name} {multi} {seed}")
    photos, classes = draw_photos(rng, multi, spaces=name != "spaces")
    folder.mkdir()
    source = (SINGLE | MULTI | EITHER)[name](folder, photos, classes, rng)
    read, (head,), targets = read_labelled(DataSettings(source=source))
    assert (head.multi, sorted(head.classes)) == (multi, sorted(classes))
    assert all(path.is_file() for path in read.paths)
    found = [
        (path.name, split, [row[head.classes.index(tag)] for tag in classes])
        for path, split, row in zip(read.paths, given_splits(read), targets[head.name].tolist(), strict=True)
    ]
    wanted = [(photo.name, SPLITS[photo.split], [int(tag in photo.tags) for tag in classes]) for photo in photos]
    assert sorted(found) == sorted(wanted)


@pytest.mark.parametrize(("name", "multi"), FORMATS)
def test_a_random_data_set_is_read_as_it_was_written(tmp_path, name, multi):
    for seed in range(6):
        check_round_trip(tmp_path / str(seed), name, multi, seed)
