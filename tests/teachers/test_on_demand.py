"""A costly teacher runs only where it can help."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import potstill
from potstill.models.classifier import Heads
from potstill.store import Store
from potstill.teachers.ensemble import Ensemble
from potstill.teachers.sampling import fitting_images
from potstill.teachers.stand_in import fit_stand_in
from potstill.teachers.teacher import Teacher
from potstill.training.features import Embedder
from tests.support import read_rows, write_photos, write_rows


@pytest.mark.parametrize(("wrong_labels", "names"), [(0, ["cheap"]), (12, ["costly", "cheap"])])
def test_a_teacher_and_a_tuning_are_skipped_only_if_the_others_make_next_to_no_mistake(
    table, backbones, tmp_path, monkeypatch, wrong_labels, names
):
    monkeypatch.setattr("potstill.teachers.on_demand._LEAST_IMAGES", 100)
    rows = read_rows(table)
    rows[: 3 * wrong_labels : 3] = [row | {"colour": "red"} for row in rows[: 3 * wrong_labels : 3]]
    teachers = [
        {"name": "costly", "backbone": str(backbones / "dinov2"), "size": 32, "on_demand": True},
        {"name": "cheap", "backbone": str(backbones / "siglip"), "mode": "lora", "epochs": 1, "tune_on_demand": True},
    ]
    overrides = {"student": {"backbone": str(backbones / "cnn"), "size": 32}, "augment.flip": False}
    source = write_rows(tmp_path / "labels.csv", rows)
    summary = potstill.run(
        source, tmp_path / "run", teachers=teachers, labels=["colour"], overrides=overrides, until="ensemble"
    )
    assert [row["name"] for row in summary["results"]] == [*(f"teacher {name}" for name in names), "ensemble"]
    assert any("Teacher costly is skipped" in note for note in summary["notes"]) == (len(names) == 1)
    assert ("tuning was not needed" in summary["results"][-2]["note"]) == (len(names) == 1)


class Colours(torch.nn.Module):
    """Sees a photo's mean colour, blurred by as much noise as it is told to."""

    def __init__(self, noise, shown):
        super().__init__()
        self.noise, self.shown = noise, shown

    def forward(self, pixels):
        self.shown.append(len(pixels))
        by_content = torch.sin(pixels[:, 0, 8, 4:7] * 12.9898)
        return pixels.mean(dim=(2, 3)).flip(1) / 16 + self.noise * by_content


def teacher(name, noise, head, shown):
    heads = Heads([head], 3)
    heads.layers[0].load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    return Teacher(name, Embedder(name, name, 16, 3, 0, lambda: Colours(noise, shown)), heads, {}, tuned=False)


@pytest.fixture(scope="module")
def with_unlabelled(recipe, tmp_path_factory):
    more = write_photos(tmp_path_factory.mktemp("unlabelled"), 90, first=5000).parent
    overrides = {"teachers.siglip.on_demand": True, "data.test_share": 0, "augment.flip": False}
    return potstill.prepare(recipe, labels=["colour"], unlabelled=more, overrides=overrides)


def test_it_is_asked_only_about_doubtful_unlabelled_photos_and_the_answers_hold(with_unlabelled, tmp_path):
    plan = replace(with_unlabelled, context=replace(with_unlabelled.context, store=Store(tmp_path)))
    (head,), photos, shown = plan.data.train.heads, plan.data.unlabelled, []
    teachers = [teacher("siglip", 0, head, shown), teacher("vit", 5, head, [])]
    ensemble = Ensemble(teachers, {"colour": {"siglip": 1.0, "vit": 0.1}})
    plain_key = ensemble.key
    ensemble.stand_in = fit_stand_in(plan, ensemble.members, ensemble.embedders, ensemble.logits_from)
    assert ensemble.key != plain_key
    shown.clear()
    features = [ensemble.features(embedder, photos, plan.context)[:] for embedder in ensemble.embedders]
    assert 0 < sum(shown) < 0.7 * len(photos)

    real = ensemble.logits(photos, plan.context)["colour"].argmax(axis=1)
    assert np.mean(teachers[1].logits(photos, plan.context)["colour"].argmax(axis=1) == real) < 0.93
    assert np.mean(ensemble.logits_from(features)["colour"].argmax(axis=1) == real) > 0.97
    labelled = plan.data.train.photos
    taught = ensemble.features(teachers[0].embedder, labelled, plan.context)[:]
    assert np.array_equal(taught, teachers[0].embedder.features(labelled, plan.context)[:])


def test_a_dropped_teacher_does_no_more_work(with_unlabelled):
    plan, shown = with_unlabelled, []
    (head,) = plan.data.train.heads
    ensemble = Ensemble([teacher("kept", 0, head, []), teacher("dropped", 0, head, shown)], {"colour": {"kept": 1.0}})
    student = replace(plan.students[0], settings=plan.students[0].settings.model_copy(update={"epochs": 1}))
    assert potstill.distill(replace(plan, students=[student]), ensemble).model.val_score > 0.5
    assert not shown


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr("potstill.teachers.sampling._LEAST_IMAGES", 20)
    monkeypatch.setattr("potstill.teachers.sampling._LEAST_PER_CLASS", 5)
    monkeypatch.setattr("potstill.teachers.stand_in._LEAST_IMAGES", 60)


def test_its_sample_is_a_third_of_the_training_images_unless_a_class_needs_more(with_unlabelled, small_samples):
    (costly, cheap), train = with_unlabelled.recipe.teachers, with_unlabelled.data.train
    assert fitting_images(costly, train).photos.ids == train.photos.ids[: math.ceil(len(train) / 3)]
    assert fitting_images(cheap, train) is train
    assert fitting_images(costly.model_copy(update={"save": True}), train) is train

    for last_row, expected in ((len(train) // 2 - 1, len(train) // 2), (len(train) // 2, len(train))):
        targets = np.zeros((len(train), 2), np.int8)
        targets[:, 0], targets[last_row] = 1, (0, 1)
        assert len(fitting_images(costly, replace(train, targets={"colour": targets}))) == expected


def test_a_run_shows_it_only_its_sample_and_the_doubtful_training_images(table, backbones, tmp_path, small_samples):
    shown = []
    teachers = [
        potstill.Network(Colours(0, shown), size=16, name="costly"),
        potstill.Network(Colours(0.5, []), size=16, name="cheap"),
    ]
    overrides = {"teachers.0.on_demand": True, "data.test_share": 0, "augment.flip": False}
    overrides |= {"student": {"backbone": str(backbones / "cnn"), "size": 32, "epochs": 1, "control_rates": []}}
    plan = potstill.prepare(table, teachers=teachers, labels=["colour"], overrides=overrides, device="cpu")
    plan = replace(plan, context=replace(plan.context, store=Store(tmp_path)))
    shown.clear()
    trained = potstill.train_teachers(plan)
    assert "costly" in potstill.build_ensemble(plan, trained).shares["colour"]
    assert sum(shown) <= math.ceil(len(plan.data.train) / 3) + len(plan.data.val)
    assert any("fits its heads on" in note for note in plan.data.catalog.notes)

    ensemble = Ensemble(trained, {"colour": {"costly": 1.0, "cheap": 1.0}})
    ensemble.stand_in = fit_stand_in(plan, ensemble.members, ensemble.embedders, ensemble.logits_from)
    ensemble.features(trained[0].embedder, plan.data.train.photos, plan.context)
    assert sum(shown) < 0.8 * len(plan.data.train) + len(plan.data.val)
