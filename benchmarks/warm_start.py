"""A run with --start-from against a fresh one: python benchmarks/warm_start.py [DATA]

The fresh side is the default run of defaults.py. Last month's model is that run's recipe on the same data without its
rarest class, and without one in eleven of the other photos. It is not timed. To keep it short, its teachers are frozen
and its student trains for two epochs. The warm start then gets all of the data, and an empty store.
"""

import argparse
import json

from common import RUNS, command_seconds, publish
from defaults import ARGUMENTS, HOME, default_run, served_row
from tables import write

import potstill
from potstill.data.labels import label_text
from potstill.data.splits import SPLITS
from potstill.report.tables import with_interval


def last_months_table(recipe, folder):
    """The fresh run's splits are kept, so that both sides are tested on the same photos."""
    catalog = potstill.prepare(recipe, overrides={"augment.flip": False}).data.catalog
    (head,), split_names = catalog.heads, {number: name for name, number in SPLITS.items()}
    rows = [
        {"path": path.resolve(), "split": split_names[split], head.name: label_text(head, targets)}
        for path, split, targets in zip(catalog.photos.paths, catalog.splits, catalog.targets[head.name], strict=True)
    ]
    rarest = head.classes[(catalog.targets[head.name] == 1).sum(axis=0).argmin()]
    kept = [row for number, row in enumerate(rows) if row[head.name] != rarest and number % 11]
    return write("last-month", kept, folder=folder)


def warm_run(name, recipe):
    """The summary of the warm start, and its CPU seconds."""
    folder = RUNS / "warm-start" / name
    if not (folder / "last-month/model").exists():
        short = {"teachers.dinov2.mode": "frozen", "student.epochs": 2, "student.control_rates": []}
        short |= {"export.precisions": "fp32", "report.learning_curve": []}
        data = {"data.source": last_months_table(recipe, folder), "data.group": None}
        potstill.run(recipe, folder / "last-month", overrides=short | data)
    seconds = command_seconds(folder / "warm", [*ARGUMENTS[name], "--start-from", folder / "last-month/model"])
    return json.loads((folder / "warm/summary.json").read_text()), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", choices=["houses", "clothing", "places16"], default="clothing")
    name = parser.parse_args().data
    runs = {"fresh": default_run(name), "warm": warm_run(name, HOME / name / "recipe.yaml")}
    rows = []
    for side, (summary, seconds) in runs.items():
        served = served_row(summary)
        rows.append([side, served["images"], *map(with_interval, served["heads"].values()), f"{seconds / 60:.1f}"])
    publish(f"Month two on {name}", ["run", "test images", "accuracy, %", "CPU minutes"], rows)


if __name__ == "__main__":
    main()
