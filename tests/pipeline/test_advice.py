"""The next step that a run suggests."""

import pytest

from potstill.pipeline.advice import next_step


def summary(behind, unlabelled=0, ensemble=0.85, errors=(0.2, 0.2)):
    return {
        "lost_to_ensemble": {"room": {"value": behind}},
        "data": {"images": {"train": 1000, "unlabelled": unlabelled}},
        "results": [{"role": "ensemble", "heads": {"room": {"value": ensemble}}}],
        "learning_curve": {"room": [{"images": 500, "error": errors[0]}, {"images": 1000, "error": errors[1]}]},
    }


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (summary(0.04), "add some, with --unlabelled FOLDER"),
        (summary(0.04, unlabelled=2000), "add some to the 2,000 that it has"),
        (summary(0.04, unlabelled=4000), "--set student.max_drop=0.01"),
        (summary(0, errors=(0.2, 0.15)), "going from 500 to 1,000 gained them 5.0 points"),
        (summary(0), "potstill audit"),
        (summary(0, ensemble=0.99), "potstill gate"),
    ],
)
def test_the_advice_follows_where_accuracy_is_lost(plan, found, advice):
    student = plan.recipe.student.model_copy(update={"backbone": "auto"})
    assert advice in next_step(found, plan.recipe.model_copy(update={"student": student}))


def test_a_run_that_was_held_back_is_first_told_to_lift_that(plan):
    assert "student.backbone=auto" in next_step(summary(0.04), plan.recipe)
    assert "more --minutes" in next_step(summary(0.04), plan.recipe.model_copy(update={"minutes": 5}))
