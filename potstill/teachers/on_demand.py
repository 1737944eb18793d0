"""Whether the teachers so far leave anything for another one, or for tuning, to add."""

from collections.abc import Sequence

import numpy as np

from potstill.evaluation.calibration import calibrate, predictions_from
from potstill.evaluation.metrics import Outcomes
from potstill.teachers.selection import choose_ensemble
from potstill.teachers.teacher import Teacher, out_of_fold_rows
from potstill.training.plan import Plan, TeacherPlan

# On fewer images, a teacher that is wrong about one in fifty may well be right about nearly all.
_LEAST_IMAGES = 300
# With fewer mistakes than this, more work could add less than a run can measure.
_NEGLIGIBLE_ERROR = 0.01


def is_needless(planned: TeacherPlan, earlier: Sequence[Teacher], plan: Plan) -> bool:
    """Whether an `on_demand` teacher is left out, which a note then says."""
    settings = planned.settings
    if not settings.on_demand or settings.save:
        return False
    return _are_enough(earlier, plan, f"Teacher {settings.name} is skipped", f"teachers.{settings.name}.on_demand")


def needs_no_tuning(untuned: Teacher, plan: Plan) -> bool:
    """Whether a teacher with `tune_on_demand` stays as it is, which a note then says."""
    name = untuned.name
    return _are_enough([untuned], plan, f"The tuning of teacher {name} is skipped", f"teachers.{name}.tune_on_demand")


def _are_enough(teachers: Sequence[Teacher], plan: Plan, skipped: str, key: str) -> bool:
    error = error_of(teachers, plan)
    if plan.context.distributed.broadcast(lambda: error is None or error > _NEGLIGIBLE_ERROR):
        return False
    plan.data.note(
        f"{skipped}: without it, only {error:.1%} of the answers for held-out images are wrong. "
        f"To have it anyway, set {key}=false."
    )
    return True


def error_of(teachers: Sequence[Teacher], plan: Plan) -> float | None:
    """What these teachers' ensemble lacks of a full score on its worst head, or None if that cannot be told.

    It is scored on the validation images, and on the training images for which all have out-of-fold predictions.
    """
    train, val, context = plan.data.train, plan.data.val, plan.context
    ensemble, errors = choose_ensemble(teachers, train, val, context), []
    for head in plan.student_train.heads:
        if head.name not in ensemble.factors:
            return None
        images, logits = val, ensemble.logits(val.photos, context)[head.name]
        if all(teacher.out_of_fold for teacher in ensemble.members):
            rows = out_of_fold_rows(ensemble.members, train, head)
            images = val.followed_by(train.take(rows))
            logits = np.concatenate([logits, ensemble.out_of_fold_logits(train, rows, context)[head.name]])
        heads = calibrate([head], {head.name: logits}, images.targets)
        outcomes = Outcomes.by_head(predictions_from(images.photos.ids, heads, {head.name: logits}), images)
        if len(outcomes.get(head.name, ())) < _LEAST_IMAGES:
            return None
        errors.append(1 - outcomes[head.name].counted(plan.data.headline_metric(head)))
    return max(errors)
