import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import potstill
from potstill.config.files import read_yaml
from potstill.data.fingerprints import copies_any
from potstill.teachers.earlier_heads import earlier_weights
from tests import support
from tests.support import read_rows, write_photos, write_rows


@pytest.fixture(scope="module")
def month_two(trained, recipe, table, tmp_path_factory):
    """The session's photos, some more, and a class that sorts between the known ones."""
    folder = tmp_path_factory.mktemp("month-two")
    rows = read_rows(table) + read_rows(write_photos(folder, 24, first=3000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(support.COLOURS, "orange", (230, 200, 20))
        for number in range(4000, 4060):
            support.photo(number, "orange").save(path := folder / f"{number}.jpg")
            rows.append({"path": path, "listing": number, "colour": "orange", "tags": "-"})
    overrides = {"data.source": str(write_rows(folder / "all.csv", rows)), "student.epochs": 1}
    return potstill.prepare(recipe, start_from=trained.model, overrides=overrides)


def test_the_model_is_the_students_first_weights_and_its_only_teacher(month_two, trained):
    shipped = load_file(trained.model / "student.safetensors")
    (student,), (teacher,) = month_two.students, month_two.teachers
    for key, values in student.embedder.load().state_dict().items():
        assert torch.equal(values, shipped[f"backbone.{key}"])
    assert teacher.embedder.key == student.embedder.key
    assert (student.settings.epochs, student.settings.control_rates) == (1, [])


def test_known_classes_start_from_their_own_weights_by_name(month_two, trained):
    (teacher,) = month_two.teachers
    anchors = earlier_weights(teacher.source.artifact, teacher.embedder, month_two.data.train, month_two.context)
    assert month_two.data.train.heads[0].classes == ("blue", "green", "orange", "red")
    assert not anchors["colour"][2].any()
    before = load_file(trained.model / "student.safetensors")["heads.layers.0.weight"].numpy()
    assert np.corrcoef(anchors["colour"][[0, 1, 3]].ravel(), (before - before.mean(axis=0)).ravel())[0, 1] > 0.9999


def test_it_learns_the_added_class_and_keeps_the_known_ones(month_two):
    student = potstill.distill(month_two, potstill.build_ensemble(month_two, potstill.train_teachers(month_two)))
    test = month_two.data.test.with_heads(["colour"]).labelled()
    truth = test.targets["colour"] == 1
    right = student.model.predict(test.photos, month_two.context).decisions("colour") & truth
    assert (right.sum(axis=0) / truth.sum(axis=0)).min() >= 0.8


def test_what_the_model_has_seen_tests_nothing_and_what_it_learned_from_validates_nothing(trained, recipe, table):
    seen, validated = (np.load(trained.model / name) for name in ("seen.npy", "validated.npy"))
    learned = seen[~np.isin(seen["id"], validated)]
    kept = potstill.prepare(recipe, start_from=trained.model, check_only=True).data
    assert kept.val.photos.ids == validated.astype(str).tolist()
    shares = {"data.test_share": 0.2, "data.val_share": 0.4}
    shifted = potstill.prepare(recipe, start_from=trained.model, overrides=shares, check_only=True).data
    assert not copies_any(shifted.test.photos.fingerprints, seen).any()
    assert not copies_any(shifted.val.photos.fingerprints, learned).any()
    assert len(shifted.val)
    assert np.isin(seen["id"], shifted.seen()["id"]).all()


def test_the_weights_fit_only_their_own_size(trained, recipe):
    with pytest.raises(potstill.BadInput, match="was trained with `size: 32`"):
        potstill.prepare(recipe, start_from=trained.model, overrides={"student.size": 48})


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_run_starts_from_a_model_of_each_format(version, recipe, tmp_path):
    values = read_yaml(recipe) | {"data": {"source": write_photos(tmp_path, 40, 5000), "labels": ["colour"]}}
    plan = potstill.prepare(values, start_from=support.ROOT / f"tests/stored/model-v{version}", check_only=True)
    assert potstill.train_teachers(plan)[0].heads.specs == plan.data.train.heads
