"""What a run will take from an empty store, from a few batches timed on this machine."""

import numpy as np

from potstill.config import TrainingSettings
from potstill.models.devices import using_torch
from potstill.pipeline.results import DryRun, EstimatedStep
from potstill.teachers.planning import make_trainable
from potstill.training.augmentation import crop_source_size
from potstill.training.features import Embedder
from potstill.training.partial import freeze_untuned_blocks
from potstill.training.plan import Plan, StudentPlan, TeacherPlan
from potstill.training.throughput import forward_throughput, training_throughput

# The student in the store and in the model folder, and its FP32 and FP16 files in both.
_COPIES_OF_A_STUDENT = 4.5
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
    for index, student in enumerate(plan.students):
        steps.append(_student_step(plan, student, controls=0 if index else len(student.settings.control_rates)))
    return DryRun(
        recipe=plan.recipe.model_dump(mode="json"),
        data=plan.data.summary(),
        device=str(plan.context.device),
        store=str(plan.context.store.root),
        steps=steps,
    )


def _teacher_step(plan: Plan, teacher: TeacherPlan, is_shared: bool) -> EstimatedStep:
    data, context, settings, embedder = plan.data, plan.context, teacher.settings, teacher.training_embedder
    what = f"{settings.backbone}, {embedder.size} px, {settings.mode}"
    if is_shared:
        return EstimatedStep(step=f"teacher {settings.name}", what=what, seconds=0, bytes=0)
    student, seeds = plan.recipe.student, plan.recipe.seeds
    all_images, labelled = len(data.catalog) + len(data.unlabelled), len(data.train) + len(data.val)
    views = student.epochs if student.online else student.views
    forward_images = all_images + views * (len(data.train) + len(data.unlabelled))
    seconds = 0.0
    if settings.tuned:
        forward_images = seeds * (forward_images + (settings.epochs + 1) * len(data.val)) + labelled
        staged = sum(stage.epochs * len(images) for stage, images in zip(settings.stages, teacher.stages, strict=True))
        backbone = teacher.embedder.load_backbone()
        make_trainable(teacher, backbone)
        trained_images = seeds * (settings.epochs * len(data.train) + staged)
        seconds += trained_images / training_throughput(backbone, embedder, settings, context)
        for tagger in teacher.taggers:
            seconds += labelled / forward_throughput(tagger.embedder, data.train.photos, context)
    seconds += forward_images / forward_throughput(embedder, data.train.photos, context)
    size = all_images * 3 * embedder.size**2 + forward_images * _BYTES_PER_FEATURE * embedder.width
    size += _activation_bytes(plan, embedder, settings, labelled)
    return EstimatedStep(step=f"teacher {settings.name}", what=what, seconds=seconds, bytes=size)


def _student_step(plan: Plan, student: StudentPlan, controls: int) -> EstimatedStep:
    data, context, settings, embedder = plan.data, plan.context, student.settings, student.embedder
    all_images, taught_images = len(data.catalog) + len(data.unlabelled), len(data.train) + len(data.unlabelled)
    backbone = embedder.load_backbone()
    freeze_untuned_blocks("The student", backbone, settings)
    trainings = plan.recipe.seeds + settings.refit
    trained_images = trainings * settings.epochs * (taught_images + controls * len(data.train))
    forward_images = (1 + controls) * (all_images + settings.epochs * len(data.val))
    seconds = trained_images / training_throughput(backbone, embedder, settings, context)
    seconds += forward_images / forward_throughput(embedder, data.train.photos, context)
    size = all_images * sum(3 * side**2 for side in {embedder.size, crop_source_size(embedder.size)})
    size += int((controls + _COPIES_OF_A_STUDENT) * embedder.bytes)
    size += _activation_bytes(plan, embedder, settings, taught_images)
    what = f"{student.title}, {settings.epochs} epochs"
    if controls:
        what += f", and {controls} controls"
    return EstimatedStep(step="student", what=what, seconds=seconds, bytes=size)


def _activation_bytes(plan: Plan, embedder: Embedder, settings: TrainingSettings, images: int) -> int:
    if not embedder.frozen_prefix:
        return 0
    of_one_image = embedder.inputs(plan.data.train.photos.take(np.arange(1)), plan.context)[:].nbytes
    return images * (1 + settings.views) * of_one_image
