"""What a run will take from an empty store, from a few batches timed on this machine."""

import numpy as np

from potstill.config import TrainingSettings
from potstill.models.devices import using_torch
from potstill.pipeline.results import DryRun, EstimatedStep
from potstill.student.durations import EXPORT_SECONDS, Durations
from potstill.student.heads import enough_for_heads
from potstill.student.trials import judged_images, trial_epochs
from potstill.teachers.durations import teacher_seconds
from potstill.training.augmentation import crop_source_size
from potstill.training.features import Embedder
from potstill.training.plan import Plan, StudentPlan, TeacherPlan

# The student in the store and in the model folder, and its FP32 and FP16 files in both.
_COPIES_OF_A_STUDENT = 4.5
# Its short tuning, and the files that it is timed by.
_COPIES_OF_A_FINALIST = 2.75
_BYTES_PER_FEATURE = 4


@using_torch()
def estimate(plan: Plan) -> DryRun:
    """The plan, with seconds and disk space for each teacher and student."""
    steps, passed_backbones = [], set()
    for teacher in plan.teachers:
        # Untuned teachers on one backbone share its pass.
        is_shared = not teacher.settings.tuned and teacher.embedder.key in passed_backbones
        steps.append(_teacher_step(plan, teacher, is_shared))
        if not teacher.settings.tuned:
            passed_backbones.add(teacher.embedder.key)
    durations = Durations(plan)
    if plan.recipe.student.is_searched:
        steps.append(_search_step(plan, durations))
    # Of a search's candidates, the costliest to train stands for the winner.
    costliest = max(plan.students, key=lambda student: durations.training(student, student.settings.epochs, 1))
    steps.append(_student_step(plan, costliest, durations))
    if plan.recipe.minutes:
        steps = _within(steps, 60 * plan.recipe.minutes)
    return DryRun(
        recipe=plan.recipe.model_dump(mode="json"),
        data=plan.data.summary(),
        device=str(plan.context.device),
        store=str(plan.context.store.root),
        steps=steps,
    )


def _within(steps: list[EstimatedStep], seconds: float) -> list[EstimatedStep]:
    """The teachers are already planned to fit. The search and the student are shortened as the run goes."""
    later = [step for step in steps if step["step"] in ("search", "student")]
    wanted, total = (sum(step["seconds"] for step in part) for part in (later, steps))
    share = float(np.clip((seconds - total + wanted) / wanted, 0, 1))
    return [step | {"seconds": share * step["seconds"]} if step in later else step for step in steps]


def _teacher_step(plan: Plan, teacher: TeacherPlan, is_shared: bool) -> EstimatedStep:
    data, context, settings, embedder = plan.data, plan.context, teacher.settings, teacher.training_embedder
    what = f"{settings.backbone}, {embedder.size} px, {settings.mode}"
    if is_shared:
        return EstimatedStep(step=f"teacher {settings.name}", what=what, seconds=0, bytes=0)
    student, seeds = plan.recipe.student, plan.recipe.seeds
    all_images, labelled = len(data.catalog) + len(data.unlabelled), len(data.train) + len(data.val)
    views = student.epochs if student.online else student.views
    forward_images = all_images + views * (len(data.train) + len(data.unlabelled))
    seconds = teacher_seconds(teacher, forward_images, seeds, data, context)
    if settings.on_demand:
        what += ", at most"
    size = all_images * 3 * embedder.size**2 + forward_images * _BYTES_PER_FEATURE * embedder.width
    size += _activation_bytes(plan, embedder, settings, labelled)
    return EstimatedStep(step=f"teacher {settings.name}", what=what, seconds=seconds, bytes=size)


def _search_step(plan: Plan, durations: Durations) -> EstimatedStep:
    """If no candidate is ruled out early."""
    students, data = plan.students, plan.data
    learned = min(enough_for_heads(plan.student_train.heads), len(data.train) + len(data.unlabelled))
    judged = judged_images(plan)
    largest_by_backbone = {student.source.name: student for student in students if student.settings.epochs}
    finalists = list(largest_by_backbone.values())[-plan.recipe.student.finalists :]
    seconds = sum(durations.trial(student, 0, learned, judged) for student in students)
    seconds += sum(durations.trial(one, trial_epochs(one), learned, judged) + EXPORT_SECONDS for one in finalists)
    size = (learned + judged) * sum(3 * side**2 for side in {student.embedder.size for student in students})
    size += sum(int(_COPIES_OF_A_FINALIST * student.embedder.bytes) for student in finalists)
    return EstimatedStep(step="search", what=f"{len(students)} candidates, at most", seconds=seconds, bytes=size)


def _student_step(plan: Plan, student: StudentPlan, durations: Durations) -> EstimatedStep:
    data, settings, embedder = plan.data, student.settings, student.embedder
    unlabelled, controls = len(data.unlabelled.ids[: settings.max_unlabelled]), len(settings.control_rates)
    all_images, taught_images = len(data.catalog) + unlabelled, len(data.train) + unlabelled
    seconds = (plan.recipe.seeds + settings.refit) * durations.training(student, settings.epochs, taught_images)
    seconds += plan.recipe.seeds * durations.control(student, settings.epochs) + durations.finishing(student)
    size = all_images * sum(3 * side**2 for side in {embedder.size, crop_source_size(embedder.size)})
    size += int((controls + _COPIES_OF_A_STUDENT) * embedder.bytes)
    size += _activation_bytes(plan, embedder, settings, taught_images)
    what = f"{student.title}, {settings.epochs} epochs"
    if controls:
        what += ", a control" if controls == 1 else f", {controls} controls"
    what += " and the export, at most" if plan.recipe.student.is_searched else " and the export"
    return EstimatedStep(step="student", what=what, seconds=seconds, bytes=size)


def _activation_bytes(plan: Plan, embedder: Embedder, settings: TrainingSettings, images: int) -> int:
    if not embedder.frozen_prefix:
        return 0
    of_one_image = embedder.inputs(plan.data.train.photos.take(np.arange(1)), plan.context)[:].nbytes
    return images * (1 + settings.views) * of_one_image
