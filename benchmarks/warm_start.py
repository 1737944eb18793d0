"""A run with --start-from against a fresh one, on `places16`. Give the parts in this order.

fresh      The recipe on all 16 classes, from an empty store.
month_one  The same recipe without the last class, and without one in eleven of the other photos. It is not timed,
           and trains for 4 epochs in place of 10, which is to the warm start's disadvantage.
warm       The same recipe with --start-from that model, on all 16 classes and from an empty store. Prints the table.
"""

import csv
import json
import os
import resource
import shutil
import subprocess
import sys

import yaml
from common import DATA, RUNS, publish, run_parts

FOLDER, TABLE = RUNS / "warm-start", DATA / "places16" / "labels.csv"
RECIPE = {
    "preset": "fast",
    "teachers": [{"backbone": "facebook/dinov2-small", "size": 112}],
    "student": {"backbone": "mobilenetv3_large_100.ra_in1k", "size": 96, "control_rates": []},
    "report": {"learning_curve": []},
}


def run(name, table, *options, store=None):
    """`potstill run` in a process of its own. `store` names the run whose store it may use."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    for stale in (name, f"{name}-store"):
        shutil.rmtree(FOLDER / stale, ignore_errors=True)
    recipe = FOLDER / f"{name}.yaml"
    recipe.write_text(yaml.safe_dump(RECIPE | {"data": {"source": str(table)}}))
    command = [sys.executable, "-m", "potstill", "run", str(recipe), "--out", str(FOLDER / name), *options]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, env=os.environ | {"POTSTILL_STORE": str(FOLDER / f"{store or name}-store")})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    (FOLDER / f"{name}.seconds").write_text(str(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime))


def fresh():
    run("fresh", TABLE)


def month_one():
    with TABLE.open() as file:
        rows = [row | {"path": TABLE.parent / row["path"]} for row in csv.DictReader(file)]
    added = max(row["scene"] for row in rows)
    with (table := FOLDER / "month-one.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row for number, row in enumerate(rows) if row["scene"] != added and number % 11)
    run("month-one", table, "--set", "export.precisions=fp32", "--set", "student.epochs=4", store="fresh")


def warm():
    run("warm", TABLE, "--start-from", FOLDER / "month-one" / "model")
    rows = []
    for name in ("fresh", "warm"):
        summary = json.loads((FOLDER / name / "summary.json").read_text())
        score = next(row for row in summary["results"] if row["role"] == "student")["heads"]["scene"]
        accuracy = "{:.1f} ({:.1f}–{:.1f})".format(*(100 * score[key] for key in ("value", "low", "high")))
        rows.append([name, accuracy, f"{float((FOLDER / f'{name}.seconds').read_text()):.0f}"])
    publish("Month two", ["run", "test accuracy, %", "CPU seconds, export included"], rows)


if __name__ == "__main__":
    run_parts(__doc__, fresh, month_one, warm)
