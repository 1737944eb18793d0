"""Each of the two distillation losses must leave its mark on the student that `distill` returns."""

from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from torch import nn

import potstill
from potstill.training.probes import fit_probe


@pytest.fixture(scope="module")
def plan(recipe, backbones):
    """One frozen teacher, and a student of four features, which can hold only what its loss asks for."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.GELU(), nn.Flatten(), nn.Linear(128, 4))
    student = potstill.Network(net, epochs=12, batch_size=16, learning_rate=0.01, control_rates=[], same_room=False)
    with patch("potstill.student.candidates.trial_export"):  # It would take longer than all the training here.
        return potstill.prepare(recipe, teachers=[str(backbones / "siglip")], student=student, labels=["colour"])


@pytest.fixture(scope="module")
def ensemble(plan):
    return potstill.build_ensemble(plan, potstill.train_teachers(plan))


def distilled(plan, ensemble, **changes):
    """The student starts from heads for shuffled labels. Its usual ones would already know the answers."""
    train = plan.data.train
    shuffled = replace(train, targets={"colour": np.random.default_rng(0).permutation(train.targets["colour"])})
    student = replace(plan.students[0], settings=plan.students[0].settings.model_copy(update=changes))
    plan = replace(plan, data=replace(plan.data, train=shuffled), students=[student])
    heads = fit_probe(student.embedder, shuffled, plan.data.val, student.settings, plan.context).heads
    with patch("potstill.student.training.taught_heads", return_value=heads):
        return potstill.distill(plan, ensemble).model


def test_the_soft_label_loss_alone_brings_the_student_to_agree_with_the_ensemble(plan, ensemble):
    photos = plan.data.test.photos
    answers = ensemble.logits(photos, plan.context)["colour"].argmax(axis=1)

    def agreement(alpha):
        student = distilled(plan, ensemble, alpha=alpha, embedding_weight=0.0)
        return (student.predict(photos, plan.context).scores["colour"].argmax(axis=1) == answers).mean()

    assert agreement(alpha=0.0) < 0.8
    assert agreement(alpha=1.0) > 0.95


def test_the_embedding_loss_brings_the_students_features_closer_to_the_teachers(plan, ensemble, monkeypatch):
    """The teacher's features also show the photos' bands of sky and floor, about which no label says anything."""
    # Each epoch seems better than the last, so that both students are compared after equally many.
    losses = count(0, -1)
    monkeypatch.setattr("potstill.training.loop.calibrated_loss", lambda *_: next(losses))
    splits = plan.data.train.photos, plan.data.test.photos
    teacher_train, teacher_test = (ensemble.embedders[0].features(photos, plan.context)[:] for photos in splits)

    def unexplained_variance(embedding_weight):
        student = distilled(plan, ensemble, alpha=1.0, embedding_weight=embedding_weight)
        student_train, student_test = (student.features(photos, plan.context).numpy() for photos in splits)
        estimate = LinearRegression().fit(student_train, teacher_train).predict(student_test)
        return 1 - r2_score(teacher_test, estimate, multioutput="variance_weighted")

    assert unexplained_variance(embedding_weight=10.0) < 0.5 * unexplained_variance(embedding_weight=0.0)
