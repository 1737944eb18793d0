"""A run with --start-from against a fresh one: python benchmarks/warm_start.py [DATA]

The fresh side is the default run of defaults.py. Last month's model is that run's recipe on the same data without its
last class, and without one in eleven of the other photos. It is not timed, and its teachers are frozen. The warm start
then gets all of the data, and an empty store.
"""

import argparse
import json

from common import RUNS, command_seconds, publish
from defaults import ARGUMENTS, HOME, default_run, main_rows
from tables import write

import potstill
from potstill.data.labels import label_text
from potstill.data.splits import SPLITS
from potstill.report.tables import export_name, with_interval


def last_months_table(recipe, folder):
    """The fresh run's splits are kept, so that both sides are tested on the same photos."""
    catalog = potstill.prepare(recipe, overrides={"augment.flip": False}).data.catalog
    (head,), split_names = catalog.heads, {number: name for name, number in SPLITS.items()}
    rows = [
        {"path": path.resolve(), "split": split_names[split], head.name: label_text(head, targets)}
        for path, split, targets in zip(catalog.photos.paths, catalog.splits, catalog.targets[head.name], strict=True)
    ]
    kept = [row for number, row in enumerate(rows) if row[head.name] != head.classes[-1] and number % 11]
    return write("last-month", kept, folder=folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", choices=["houses", "clothing", "places16"], default="clothing")
    name = parser.parse_args().data
    folder, recipe = RUNS / "warm-start" / name, HOME / name / "recipe.yaml"
    fresh, fresh_seconds = default_run(name)
    if not (folder / "last-month/model").exists():
        untimed = {"student.control_rates": [], "export.precisions": "fp32", "report.learning_curve": []}
        untimed |= {"teachers.dinov2.mode": "frozen"}
        data = {"data.source": last_months_table(recipe, folder), "data.group": None}
        potstill.run(recipe, folder / "last-month", overrides=untimed | data)
    seconds = command_seconds(folder / "warm", [*ARGUMENTS[name], "--start-from", folder / "last-month/model"])
    warm = json.loads((folder / "warm/summary.json").read_text())
    served = next(row for row in warm["results"] if row["name"] == export_name(warm["serving"]["precision"]))
    rows = [
        [side, row["images"], *map(with_interval, row["heads"].values()), f"{cpu / 60:.1f}"]
        for side, row, cpu in (("fresh", main_rows(fresh)[0], fresh_seconds), ("warm", served, seconds))
    ]
    publish(f"Month two on {name}", ["run", "test images", "accuracy, %", "CPU minutes"], rows)


if __name__ == "__main__":
    main()
