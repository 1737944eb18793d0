"""The label audit, and labels from class names: python benchmarks/labels.py PART...

swaps    finds training labels that were swapped at random, beside cleanlab (pip install cleanlab)
pairs    finds the labels of two classes that were exchanged in a share of the listings or photos
kinds    finds photos of no class and of two, and copies
zero     labels places16 from its class names, with and without self-training
student  labels the houses photos, trains on that, and scores the student on the true labels
"""

import hashlib
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from common import DATA, RUNS, planned, publish, run_parts, timed
from PIL import Image
from tables import read, swapped, write

import potstill
from potstill.labelling.findings import NO_CLASS, SEVERAL, WRONG
from potstill.labelling.judges import FOLDS, make_judges
from potstill.labelling.noise import judge_labels
from potstill.training.probes import folds_of

FAR_FROM_HOME = {"highway", "coast", "mountain", "desert", "skyscraper", "supermarket", "river", "bakery"}


def found(result, *kinds):
    return {row["path"] for row in result["suspects"] if row["kind"] in kinds}


def shares(flagged, planted):
    return [f"{100 * len(flagged & planted) / max(1, len(whole)):.1f}" for whole in (planted, flagged)]


def swaps():
    from cleanlab.filter import find_label_issues

    clean, rows = read("places16"), []
    training = {row["path"] for row in clean if row["split"] == "train"}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in (10, 11, 12):
            noisy = swapped(clean, 0.1, seed)
            planted = {row["path"] for row, changed in zip(clean, noisy, strict=True) if row != changed}
            table = write("labels", noisy, folder=scratch)
            result = potstill.audit(table, Path(scratch) / "audit")
            plan = planned(table, {})
            catalog, head = plan.data.catalog, plan.data.catalog.heads[0]
            judges, targets = make_judges(plan.teachers, head, catalog.photos, plan.context), catalog.targets[head.name]
            scores = judge_labels(head, judges, targets, folds_of(catalog.groups, FOLDS)).scores
            issues = find_label_issues(targets.argmax(axis=1), scores, n_jobs=1)
            by_cleanlab = {str(catalog.photos.paths[row]) for row in np.flatnonzero(issues).tolist()}
            sides = (found(result, WRONG), found(result, WRONG, NO_CLASS), by_cleanlab)
            rows.append([seed, *(share for flagged in sides for share in shares(flagged & training, planted))])
        command = [sys.executable, "-m", "potstill", "audit", table, "--out", RUNS / "places16-audit"]
        seconds = timed(lambda: subprocess.run(command, check=True, capture_output=True))[1]
    header = [f"{side}: {what}" for side in (WRONG, f"with {NO_CLASS}", "cleanlab") for what in ("recall", "precision")]
    publish(f"10% of training labels swapped, in %; the command takes {seconds:.0f} s", ["seed", *header], rows)


def exchanged(rows, column, pair, share, seed):
    """With the labels of two classes exchanged in this share of the listings, or without listings of the photos."""
    units = sorted({row.get("listing", row["path"]) for row in rows})
    chosen = set(np.random.default_rng(seed).choice(units, round(share * len(units)), replace=False))
    other = dict(zip(pair, reversed(pair), strict=True))
    return [
        row | {column: other.get(row[column], row[column])} if row.get("listing", row["path"]) in chosen else row
        for row in rows
    ]


def pairs():
    cases = [
        *(("houses", "room", ("bedroom", "kitchen"), 0.4, seed) for seed in (10, 11, 12)),
        ("houses", "room", ("bedroom", "kitchen"), 0.15, 13),
        ("places16", "scene", ("bedroom", "kitchen"), 0.4, 14),
        ("places16", "scene", ("lobby", "staircase"), 0.4, 15),
        ("places16", "scene", ("chalet", "shed"), 0.4, 16),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, column, pair, share, seed in cases:
            clean = read(name)
            noisy = exchanged(clean, column, pair, share, seed)
            planted = {row["path"] for row, changed in zip(clean, noisy, strict=True) if row != changed}
            options = {"group": "listing"} if name == "houses" else {}
            result = potstill.audit(write("labels", noisy, folder=scratch), Path(scratch) / "audit", **options)
            named = [note for note in result["notes"] if note.startswith("The labels of")]
            is_named = any(all(repr(label) in note for label in pair) for note in named)
            found_shares = shares(found(result, WRONG), planted)
            counts = ["yes" if is_named else "no", len(named) - is_named]
            rows.append([name, " and ".join(pair), f"{share:.0%}", seed, len(planted), *found_shares, *counts])
    header = ["data", "classes", "share", "seed", "labels", "recall %", "precision %", "named", "other pairs named"]
    publish(f"Two classes exchanged; all {WRONG} findings count", header, rows)


def two_rooms(houses, random, folder, count=40):
    """Each is half of one photo beside half of another room's, under the first one's label."""
    rows = []
    for at, row in enumerate(random.choice(houses, count, False)):
        other = random.choice([photo for photo in houses if photo["room"] != row["room"]])
        image, beside = (Image.open(photo["path"]).resize((640, 480)) for photo in (row, other))
        image.paste(beside.crop((160, 0, 480, 480)), (320 * (at % 2), 0))
        rows.append(row | {"path": str(folder / f"two-{at}.jpg")})
        image.save(rows[-1]["path"])
    return rows


def kinds():
    random, places, houses = np.random.default_rng(1), read("places16"), read("houses")
    with tempfile.TemporaryDirectory() as scratch:
        far = [row for row in read("objects") if row["scene"] in FAR_FROM_HOME]
        strangers = [
            row | {"split": "train", "scene": random.choice(places)["scene"]} for row in random.choice(far, 20, False)
        ]
        result = potstill.audit(write("places", places + strangers, folder=scratch), Path(scratch) / "places")
        rows = [["photos of no class", 20, *shares(found(result, NO_CLASS), {row["path"] for row in strangers})]]
        digests = {row["path"]: hashlib.sha256(Path(row["path"]).read_bytes()).digest() for row in houses}
        counts, copies = Counter(digests.values()), []
        for at, row in enumerate(random.choice(houses, 40, False)):
            image, scale = Image.open(row["path"]), random.uniform(0.3, 1.5)
            copies.append(row | {"path": str(Path(scratch).resolve() / f"{at}.{('jpg', 'webp')[at % 2]}")})
            resized = image.resize([round(scale * side) for side in image.size])
            resized.save(copies[-1]["path"], quality=int(random.integers(50, 95)))
        joined = two_rooms(houses, random, Path(scratch).resolve())
        result = potstill.audit(
            write("houses", houses + copies + joined, folder=scratch), Path(scratch) / "houses", group="listing"
        )
    twins = {path for path, digest in digests.items() if counts[digest] > 1}
    rows.append(["byte-identical files", len(twins), *shares(found(result, "exact_copy"), twins)])
    rows.append(
        ["resized, re-saved copies", 40, shares(found(result, "near_copy"), {row["path"] for row in copies})[0], ""]
    )
    rows.append(
        ["two rooms side by side", len(joined), *shares(found(result, SEVERAL), {row["path"] for row in joined})]
    )
    print("Of those, taken for wrong:", len(found(result, WRONG, NO_CLASS) & {row["path"] for row in joined}))
    publish("Other findings, in %", ["kind", "images", "recall", "precision"], rows)


def agreement(result, truth, column):
    labels = {Path(row["path"]).name: row["label"] for row in result["rows"]}
    return f"{100 * np.mean([labels[Path(row['path']).name] == row[column] for row in truth]):.1f}"


def zero():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, column in (("places16", "scene"), ("houses", "room")):
            truth = read(name)
            classes, scored = (
                sorted({row[column] for row in truth}),
                [row for row in truth if row.get("split", "test") == "test"],
            )
            labelled = [
                potstill.label(DATA / name / "images", classes, f"{scratch}/{refine}.csv", refine=refine)
                for refine in (False, True)
            ]
            rows.append([name, len(scored), *(agreement(result, scored, column) for result in labelled)])
    publish("Labels from bare class names: accuracy in %", ["data", "images scored", "zero-shot", "self-trained"], rows)


def student():
    table, classes = RUNS / "tables/houses-model-labelled.csv", sorted({row["room"] for row in read("houses")})
    potstill.label(DATA / "houses/images", classes, table)
    potstill.run(table, RUNS / "houses-model-labelled")
    result = potstill.evaluate(RUNS / "houses-model-labelled", DATA / "houses/labels.csv", labels="room")
    score = result["heads"]["label"]
    row = [result["images"], *(f"{100 * score[key]:.1f}" for key in ("value", "low", "high"))]
    publish("A student that saw no true label, on unseen photos", ["images", "accuracy %", "from", "to"], [row])


if __name__ == "__main__":
    run_parts(__doc__, swaps, pairs, kinds, zero, student)
