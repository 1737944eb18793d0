"""The model that ships with `student.max_drop=0.01` on `places16`: python benchmarks/max_drop.py

The teachers' work is taken from the store where it is there.
"""

from dataclasses import replace

import numpy as np
from common import DATA, RUNS, publish, taught

import potstill
from potstill.evaluation.metrics import Outcomes
from potstill.report.tables import with_interval

PLACES = DATA / "places16"


def shipped(plan, student):
    """The runtime, speed and test accuracy of the file that serves. The other files are spared the test images."""
    test = plan.data.test
    without_test = replace(plan, data=replace(plan.data, test=test.take(np.arange(0))))
    exported = potstill.export_student(without_test, student.model, RUNS / "max_drop")
    predictor = potstill.load(exported.folder)
    speed = max(row["images_per_second"] or 0 for row in exported.results)
    accuracy = Outcomes.by_head(predictor.score(test.photos), test)["scene"].estimate("accuracy")
    return [predictor.runner.setup, f"{speed:.1f}", with_interval(vars(accuracy))]


def main():
    plan = potstill.prepare(
        PLACES / "labels.csv", unlabelled=[PLACES / "unlabelled"], overrides={"student.max_drop": 0.01}
    )
    ensemble = taught(plan)
    student = potstill.distill(plan, ensemble)
    rows = [
        [row["name"], row["note"], f"{row['images_per_second']:.1f}", with_interval(row["heads"]["scene"])]
        for row in potstill.score_models(plan, ensemble)
    ]
    rows.append([student.model.plan.title, *shipped(plan, student)])
    publish("With student.max_drop=0.01", ["model", "runs as", "images/s", "test accuracy, %"], rows)


if __name__ == "__main__":
    main()
