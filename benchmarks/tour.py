"""Tour error on listings made of houses photos that the model has not seen: python benchmarks/tour.py MODEL

Each room is one photo, and its views are synthetic: parts that overlap little, with their own perspective and exposure.
`--split val` uses the run's validation photos, for choosing settings.
"""

import argparse
import io
import sys
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
from common import RUNS, publish
from PIL import Image, ImageEnhance
from tables import write

import potstill
from potstill.artifact import Artifact
from potstill.data.catalog import split_catalog
from potstill.data.fingerprints import copy_sets
from potstill.export.data_sources import run_data
from potstill.store import Store
from potstill.tours.corrections import corrections

LISTINGS = 40
ROOMS = {"bedroom": (2, 4), "bathroom": (2, 3), "kitchen": (1, 1), "frontal": (1, 1)}
VIEWS = (3, 4)
SIDE = 0.6
"""Of a view, as a share of the photo's. Views lie in different corners, so two share a third of their area at most."""


def view(image, corner, random):
    left, top = (1 - SIDE) * (corner % 2), (1 - SIDE) * (corner // 2)
    square = np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
    inwards = random.uniform(0, 0.18, (4, 2)) * (1 - 2 * square)
    quad = ((square + inwards) * SIDE + [left, top]) * image.size
    size = np.array([512, 384])
    # The homography that takes the view's corners to the quadrilateral's.
    equations = [
        row
        for (x, y), (u, v) in zip(square * size, quad, strict=True)
        for row in ([x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y])
    ]
    seen = image.transform(
        tuple(size), Image.Transform.PERSPECTIVE, np.linalg.solve(equations, quad.ravel()), Image.Resampling.BICUBIC
    )
    for change, most in ((ImageEnhance.Brightness, 0.3), (ImageEnhance.Contrast, 0.2)):
        seen = change(seen).enhance(random.uniform(1 - most, 1 + most))
    return seen


def write_listings(model, split):
    found = run_data(Artifact.open(model), Store())
    if found is None:
        sys.exit(f"The photos that {model} was trained on are not on this machine. Give a model that was made here.")
    catalog = split_catalog(found[0], Store()).split(split)
    catalog = catalog.take(np.unique(copy_sets(catalog.photos.fingerprints), return_index=True)[1])
    head, random, folder, rows = catalog.heads[0], np.random.default_rng(0), RUNS / f"listings-{split}", []
    folder.mkdir(parents=True, exist_ok=True)
    for listing in range(LISTINGS):
        for kind, (least, most) in ROOMS.items():
            pool = np.flatnonzero(catalog.targets[head.name][:, head.classes.index(kind)] == 1)
            for photo in random.choice(pool, random.integers(least, most + 1), replace=False):
                image = Image.open(catalog.photos.paths[photo]).convert("RGB")
                for corner in random.choice(4, random.choice(VIEWS), replace=False):
                    rows.append({"path": f"{len(rows)}.jpg", "listing": listing, head.name: kind, "room_id": photo})
                    view(image, corner, random).save(folder / rows[-1]["path"], quality=90)
    return write("labels", rows, folder=folder), rows


def with_counts(model, table, rows):
    """Each listing is told its true numbers of rooms."""
    moved = 0
    for listing in range(LISTINGS):
        of_listing = [row for row in rows if row["listing"] == listing]
        counts = {kind: len({row["room_id"] for row in of_listing if kind in row.values()}) for kind in ROOMS}
        with redirect_stderr(io.StringIO()):
            photos = potstill.tour(model, write("one", of_listing, folder=table.parent), counts=counts)["listings"][0][
                "photos"
            ]
        names = sorted({photo["room"] for photo in photos} - {"Unassigned"})
        toured = [names.index(photo["room"]) if photo["room"] in names else -1 for photo in photos]
        moved += corrections(np.array(toured), np.array([row["room_id"] for row in of_listing]))
    return moved / len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    arguments = parser.parse_args()
    table, rows = write_listings(arguments.model, arguments.split)
    result = potstill.evaluate(arguments.model, table, group="listing", rooms="room_id")
    tour, (head,) = result["tour"], result["heads"].values()
    errors = {
        "room types alone": f"{100 * tour['by_type_alone']:.1f}",
        "the tour": "{:.1f} ({:.1f}–{:.1f})".format(*(100 * tour[key] for key in ("value", "low", "high"))),
        "the tour with known counts": f"{100 * with_counts(arguments.model, table, rows):.1f}",
    }
    title = f"{tour['listings']} listings, {tour['photos']} views, of which {1 - head['value']:.1%} get a wrong type"
    publish(title, ["grouped by", "photos to move, %"], errors.items())


if __name__ == "__main__":
    main()
