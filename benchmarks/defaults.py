"""The default run on each data set, from an empty store: python benchmarks/defaults.py [DATA...]

Each run goes to runs/defaults/DATA. One that is already there is kept: delete its folder to repeat it. The run on
`clothing` also draws the README's picture.
"""

import argparse
import inspect
import json

from common import DATA, ROOT, RUNS, command_seconds, publish
from matplotlib.figure import Figure

from potstill.report.plots import frontier
from potstill.report.tables import export_name, metric_name, with_interval

HOME, PICTURE = RUNS / "defaults", ROOT / "docs/accuracy-and-speed.png"
ARGUMENTS: dict[str, list] = {
    "houses": [DATA / "houses/labels.csv", "--group", "listing"],
    "clothing": [DATA / "clothing"],
    "places16": [DATA / "places16/labels.csv", "--unlabelled", DATA / "places16/unlabelled"],
    "objects": [DATA / "objects/labels.csv", "--label", "objects", "--empty", "unknown"],
}


def default_run(name):
    """The summary of the data set's run, and its CPU seconds."""
    seconds = command_seconds(HOME / name, ARGUMENTS[name])
    return json.loads((HOME / name / "summary.json").read_text()), seconds


def result(summary, name):
    return next(row for row in summary["results"] if row["name"] == name)


def served_row(summary):
    return result(summary, export_name(summary["serving"]["precision"]))


def draw(summary):
    served, ensemble = served_row(summary), result(summary, "ensemble")
    rows = [row for row in summary["results"] if row["role"] == "teacher"]
    rows += [ensemble, served | {"name": f"shipped model, {served['name']}"}]
    figure = Figure((7, 3), layout="constrained")
    axes = figure.add_subplot()
    inspect.unwrap(frontier)(axes, rows, *served["heads"])
    axes.margins(x=0.08)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes.set_xlabel("images a second on one CPU core")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, dpi=130, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", choices=ARGUMENTS)
    table = []
    for name in parser.parse_args().data or ARGUMENTS:
        summary, seconds = default_run(name)
        served, _, ensemble = rows = served_row(summary), result(summary, "control"), result(summary, "ensemble")
        (head,) = served["heads"]
        student = next(row["name"] for row in summary["search"]["candidates"] if row["chosen"])
        scores = [with_interval(row["heads"][head]) for row in rows]
        speed_up = served["images_per_second"] / ensemble["images_per_second"]
        metric = metric_name(served["heads"][head]["metric"])
        table.append([name, f"{student}, {served['name']}", metric, *scores, f"{speed_up:.1f}", f"{seconds / 60:.0f}"])
        if name == "clothing":
            draw(summary)
    header = ["data", "student", "metric", "shipped, %", "control", "ensemble", "times its speed", "CPU minutes"]
    publish("The default run, on test images", header, table)


if __name__ == "__main__":
    main()
