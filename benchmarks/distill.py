"""What each part of distillation buys on places16, judged on validation data alone.

python benchmarks/distill.py [VARIANT...]

The teachers are the `fast` preset's, both frozen.
"""

import argparse

from common import DATA, publish

from potstill.config.resolve import resolve_recipe
from potstill.evaluation.calibration import predictions_from
from potstill.evaluation.metrics import Outcomes
from potstill.pipeline.plan import make_plan, read_data
from potstill.store import Store
from potstill.student.training import plan_student, train_student
from potstill.teachers.selection import choose_ensemble
from potstill.teachers.tuning import train_teacher

CONTROL = "labels alone"
DINOV2 = {"backbone": "facebook/dinov2-small"}
VARIANTS = {
    CONTROL: {},
    "soft labels": {"embedding_weight": 0},
    "and embeddings": {},
    "and one stored view": {"views": 1},
    "DINOv2-S, 84 px": DINOV2 | {"size": 84},
    "DINOv2-S, 140 px": DINOV2 | {"size": 140},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=f"any of: {'; '.join(VARIANTS)}")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    overrides = {
        "data.unlabelled": DATA / "places16/unlabelled",
        "teachers.dinov2.mode": "frozen",
        "student.epochs": arguments.epochs,
    }
    recipe, store = resolve_recipe(DATA / "places16/labels.csv", "fast", "fast", {}, overrides), Store()
    data = read_data(recipe, store)
    plan = make_plan(recipe, data, store)
    teachers = [train_teacher(teacher, data.train, data.val, plan.bench) for teacher in plan.teachers]
    ensemble, _ = choose_ensemble(teachers, data.train, data.val, plan.bench)
    answers = predictions_from(data.val.photos.ids, data.val.heads, ensemble.logits(data.val.photos, plan.bench))
    rows = [["the ensemble", f"{100 * Outcomes.by_head(answers, data.val)['scene'].counted('accuracy'):.1f}", ""]]
    for name in arguments.variants or VARIANTS:
        taught = name != CONTROL
        planned = plan_student(recipe.student.model_copy(update=VARIANTS[name]))
        student = train_student(
            planned, ensemble if taught else None, data.train, data.extra if taught else None, data.val, 0, plan.bench
        )
        rows.append([name, f"{100 * student.val_score:.1f}", f"{student.val_loss:.3f}"])
    publish(
        f"places16, {arguments.epochs} epochs, one seed", ["student", "validation accuracy %", "validation loss"], rows
    )


if __name__ == "__main__":
    main()
