"""Writes the tables that some recipes and benchmarks derive from the real data: python benchmarks/tables.py"""

import csv
from pathlib import Path

import numpy as np
from common import DATA, RUNS

TABLES = RUNS / "tables"
OUTSIDE = {"chalet", "courtyard", "driveway", "shed", "swimming_pool", "yard", "frontal"}


def read(name):
    with (DATA / name / "labels.csv").open() as file:
        return [row | {"path": str((DATA / name / row["path"]).resolve())} for row in csv.DictReader(file)]


def write(name, rows, columns=None, folder=TABLES):
    path = Path(folder) / f"{name}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def swapped(rows, share, seed=0):
    """With this share of the training labels changed to another class at random."""
    random, classes = np.random.default_rng(seed), sorted({row["scene"] for row in rows})
    training = [at for at, row in enumerate(rows) if row["split"] == "train"]
    changed = set(random.choice(training, round(share * len(training)), replace=False).tolist())
    return [
        row | {"scene": random.choice([name for name in classes if name != row["scene"]])} if at in changed else row
        for at, row in enumerate(rows)
    ]


def by_place(rows, column):
    """A parent column that follows from the class, and a room only for photos taken inside."""
    return [
        row
        | ({"place": "outside", "room": "n/a"} if row[column] in OUTSIDE else {"place": "inside", "room": row[column]})
        for row in rows
    ]


def write_all():
    places = read("places16")
    classes = {row["scene"] for row in places}
    shared = [row for row in read("objects") if row["scene"] in classes and row["split"] == "train"]
    write("noisy-stage", swapped(shared, 0.2), ["path", "scene"])
    write("places16-swapped", swapped(places, 0.2))
    write("places16-by-place", by_place(places, "scene"), ["path", "split", "place", "room"])
    write("houses-by-place", by_place(read("houses")[:400], "room"))


if __name__ == "__main__":
    write_all()
