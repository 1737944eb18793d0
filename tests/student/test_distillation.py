from dataclasses import replace

import numpy as np
import pytest
import torch
from potstill.student.distillation import Distillation, OnlineDistillation

from potstill.models.classifier import Heads
from potstill.student.training import plan_student
from potstill.teachers.ensemble import Ensemble, Teacher
from potstill.training.augmentation import apply_augmentation
from potstill.training.features import Embedder


class Thumbnail(torch.nn.Module):
    """A teacher whose answer is a small picture of what it was shown."""

    shown = 0

    def forward(self, pixels):
        Thumbnail.shown += len(pixels)
        return torch.nn.functional.adaptive_avg_pool2d(pixels, 4).flatten(1)


def objective(plan, kind=Distillation, **settings):
    train = plan.data.train
    teacher = Teacher("key", Embedder("eye", "eye", 64, 48, 0, Thumbnail), Heads(train.heads, 48), {}, tuned=False)
    ensemble = Ensemble([teacher], {head.name: {"eye": 1.0} for head in train.heads})
    context = replace(plan.context, augment=plan.context.augment.model_copy(update={"min_crop": 0.3}))
    return kind(
        train,
        plan.data.test.photos,
        plan.students[0].plan.embedder,
        ensemble,
        plan.students[0].plan.settings.model_copy(update=settings),
        0,
        context,
    )


def gap_to_teacher(lessons, rows, epoch):
    batch = lessons.batch(rows, epoch)
    return (
        (Thumbnail()(apply_augmentation(batch["inputs"], batch["views"], 32)) - lessons.teacher_features(batch)[0])
        .abs()
        .mean(dim=1)
    )


def test_a_replayed_view_is_the_view_that_the_teachers_saw(plan):
    lessons, rows = objective(plan, views=2), np.arange(60)
    for epoch in range(3):
        gap, replayed = gap_to_teacher(lessons, rows, epoch), lessons.stored_views(rows, epoch) > 0
        assert gap[replayed].max() < 2 < 10 < gap[~replayed].mean()


def test_online_teachers_see_the_students_view(plan):
    assert gap_to_teacher(objective(plan, OnlineDistillation, online=True), np.arange(30), 5).max() < 2


def test_more_views_reuse_those_stored(plan):
    images = len(objective(plan, views=2).photos)
    Thumbnail.shown = 0
    objective(plan, views=3)
    assert Thumbnail.shown == images


@pytest.mark.parametrize("alpha", [0, 0.8])
def test_unlabelled_images_teach_through_the_ensemble_alone(plan, alpha):
    lessons = objective(plan, views=0, alpha=alpha)
    batch = lessons.batch(np.arange(len(plan.data.train), len(lessons.photos)), 0)
    logits = {name: torch.zeros(targets.shape, requires_grad=True) for name, targets in batch["targets"].items()}
    lessons(torch.ones(len(batch["views"]), plan.students[0].plan.embedder.width), logits, batch).backward()
    assert all(bool(values.grad.any()) == bool(alpha) for values in logits.values())


def test_stored_activations_are_of_the_view_that_the_teachers_saw(plan, backbones):
    settings = {"backbone": str(backbones / "vit"), "tuned_blocks": 1, "store_activations": True, "views": 1}
    student = plan_student(plan.recipe.student.model_copy(update=settings))
    teacher = Teacher("key", replace(student.embedder, key="twin", frozen_prefix=None), Heads((), 64), {}, tuned=False)
    lessons = Distillation(
        plan.data.train, None, student.embedder, Ensemble([teacher], {}), student.settings, 0, plan.context
    )
    first, second = (lessons.batch(np.arange(20), epoch) for epoch in (0, 1))
    own = student.embedder.apply(student.backbone(), first["inputs"], first["views"])
    assert (own - first["teachers"][0]).abs().mean() < 0.2 * (own - second["teachers"][0]).abs().mean()
