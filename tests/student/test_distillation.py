from dataclasses import replace

import numpy as np
import pytest
import torch

import potstill
from potstill.errors import BadInput
from potstill.models.classifier import Heads
from potstill.student.dataset import DistillationSet, OnlineDistillationSet
from potstill.student.losses import DistillationCriterion
from potstill.student.planning import plan_student
from potstill.teachers.ensemble import Ensemble
from potstill.teachers.teacher import Teacher
from potstill.training.augmentation import apply_augmentation
from potstill.training.features import Embedder


class Thumbnail(torch.nn.Module):
    """A teacher whose answer is a small picture of what it was shown."""

    shown = 0

    def forward(self, pixels):
        Thumbnail.shown += len(pixels)
        return torch.nn.functional.adaptive_avg_pool2d(pixels, 4).flatten(1)


def thumbnail_ensemble(plan):
    heads = plan.data.train.heads
    teacher = Teacher("key", Embedder("eye", "eye", 64, 48, 0, Thumbnail), Heads(heads, 48), {}, tuned=False)
    return Ensemble([teacher], {head.name: {"eye": 1.0} for head in heads})


def distillation_set(plan, kind=DistillationSet, **changes):
    student, ensemble = plan.students[0], thumbnail_ensemble(plan)
    settings = student.settings.model_copy(update=changes)
    context = replace(plan.context, augment=plan.context.augment.model_copy(update={"min_crop": 0.3}))
    return kind(plan.data.train, student.embedder, ensemble, settings, 0, context, unlabelled=plan.data.test.photos)


def gap_to_teacher(train_set, rows, epoch):
    batch = train_set.batch(rows, epoch)
    shown = Thumbnail()(apply_augmentation(batch["inputs"], batch["views"], 32))
    return (shown - train_set.teacher_features(batch)[0]).abs().mean(dim=1)


def test_a_replayed_view_is_the_view_that_the_teachers_saw(plan):
    train_set, rows = distillation_set(plan, views=2), np.arange(60)
    for epoch in range(3):
        gap, replayed = gap_to_teacher(train_set, rows, epoch), train_set.stored_view_numbers(rows, epoch) > 0
        assert gap[replayed].max() < 2 < 10 < gap[~replayed].mean()


def test_online_teachers_see_the_students_view(plan):
    assert gap_to_teacher(distillation_set(plan, OnlineDistillationSet, online=True), np.arange(30), 5).max() < 2


def test_more_views_reuse_those_stored(plan):
    images = len(distillation_set(plan, views=2).photos)
    Thumbnail.shown = 0
    distillation_set(plan, views=3)
    assert Thumbnail.shown == images


@pytest.mark.parametrize("alpha", [0, 0.8])
def test_unlabelled_images_teach_through_the_ensemble_alone(plan, alpha):
    train_set = distillation_set(plan, views=0, alpha=alpha)
    batch = train_set.batch(np.arange(len(plan.data.train), len(train_set.photos)), 0)
    logits = {name: torch.zeros(targets.shape, requires_grad=True) for name, targets in batch["targets"].items()}
    features = torch.ones(len(batch["inputs"]), train_set.embedder.width)
    DistillationCriterion(train_set, thumbnail_ensemble(plan))(features, logits, batch).backward()
    assert all(bool(values.grad.any()) == bool(alpha) for values in logits.values())


def test_a_cnn_can_be_tuned_in_part_but_not_from_stored_activations(recipe, plan):
    in_part = {"student.tuned_blocks": 8, "student.control_rates": [], "student.epochs": 1, "student.refit": True}
    partial_plan = potstill.prepare(recipe, overrides=in_part)
    student = potstill.distill(partial_plan, potstill.build_ensemble(plan, potstill.train_teachers(plan)))
    before, after = plan.students[0].embedder.load_backbone(), student.model.module.classifier.backbone
    kept = [torch.equal(*pair) for pair in zip(before.parameters(), after.parameters(), strict=True)]
    assert kept == sorted(kept, reverse=True) and np.mean(kept) == pytest.approx(1 / 3, abs=0.05)
    with pytest.raises(BadInput, match=r"not a plain stack .* Leave out `store_activations`"):
        potstill.prepare(recipe, overrides=in_part | {"student.store_activations": True})


def test_stored_activations_are_of_the_view_that_the_teachers_saw(plan, backbones):
    settings = {"backbone": str(backbones / "vit"), "tuned_blocks": 1, "store_activations": True, "views": 1}
    student = plan_student(plan.recipe.student.model_copy(update=settings))
    teacher = Teacher("key", replace(student.embedder, key="twin", frozen_prefix=None), Heads((), 64), {}, tuned=False)
    train_set = DistillationSet(
        plan.data.train,
        student.embedder,
        Ensemble([teacher], {"colour": {teacher.name: 1.0}}),
        student.settings,
        0,
        plan.context,
    )
    first, second = (train_set.batch(np.arange(20), epoch) for epoch in (0, 1))
    features = student.embedder.apply(student.embedder.load(), first["inputs"], first["views"])
    assert (features - first["teachers"][0]).abs().mean() < 0.2 * (features - second["teachers"][0]).abs().mean()
