import json

import numpy as np
import pytest

import potstill
from potstill.data.images import decode
from potstill.teachers.ready import own_heads
from tests.importing.foreign import CLASSES, GIVEN, foreign, logits


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    potstill.import_model(foreign(folder / "theirs.onnx", batch=1), folder / "slow", **GIVEN, resize_to=20)
    return folder / "slow"


@pytest.fixture(scope="module")
def small(backbones):
    student = {"backbone": str(backbones / "cnn"), "size": 32, "epochs": 0, "control_rates": [], "embedding": False}
    return {"student": student, "augment.flip": False}


def test_an_imported_teacher_gives_its_own_logits_for_its_own_crop(theirs, table, small):
    plan = potstill.prepare(table, teachers=[theirs], labels="colour", overrides=small, device="cpu")
    (teacher,), photos = potstill.train_teachers(plan), plan.data.val.photos
    resizing = potstill.load(theirs).spec.input.resizing
    expected = logits(np.stack([decode(path, 16, resizing=resizing) for path in photos.paths]))
    expected = expected[:, [CLASSES.index(name) for name in plan.data.val.heads[0].classes]]
    centred = expected - expected.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(teacher.logits(photos, plan.context)["colour"], centred, atol=1e-4)


def test_a_student_learns_an_imported_models_classes_from_photos_without_labels(theirs, table, small):
    plan = potstill.prepare(table.parent / "images", teachers=[theirs], overrides=small, device="cpu")
    assert plan.data.train.heads == own_heads(plan.recipe.teachers[0])
    assert plan.data.test.model_labelled.all()
    ensemble = potstill.build_ensemble(plan, potstill.train_teachers(plan))
    photos = plan.data.test.photos
    # The teacher's doubts reach the student as they are.
    np.testing.assert_array_equal(
        ensemble.logits(photos, plan.context)["label"], ensemble.teachers[0].logits(photos, plan.context)["label"]
    )
    answers = potstill.distill(plan, ensemble).model.predict(photos, plan.context).scores["label"].argmax(axis=1)
    drawn = [("blue", "green", "red")[int(path.stem) % 3] for path in photos.paths]
    assert np.mean(np.array(CLASSES)[answers] == drawn) > 0.95


def test_folders_that_are_no_classes_count_as_unlabelled_only_when_asked(theirs, table, cli, tmp_path):
    for number, path in enumerate(sorted((table.parent / "images").iterdir())[:40]):
        (month := tmp_path / "photos" / ("may", "june")[number % 2]).mkdir(parents=True, exist_ok=True)
        (month / path.name).symlink_to(path)
    common = ["--teacher", theirs, "--out", tmp_path / "run", "--device", "cpu"]
    refused = cli("run", tmp_path / "photos", *common)
    assert (refused.code, "--unlabelled alone" in refused.err) == (2, True), refused.err
    asked = cli("run", "--unlabelled", tmp_path / "photos", *common, "--until", "data")
    assert (asked.code, "measure agreement" in asked.err) == (0, True), asked.err


def test_an_imported_model_cannot_be_trained_further(theirs, recipe):
    with pytest.raises(potstill.BadInput, match="give it to --teacher"):
        potstill.prepare(recipe, start_from=theirs)


@pytest.mark.slow
def test_import_then_run_without_labels_ends_in_a_model_that_can_be_exported_again(theirs, table, small, cli, tmp_path):
    student = ["--set", f"student={json.dumps(small['student'])}", "--set", "export.precisions=fp32"]
    done = cli("run", "--teacher", theirs, "--unlabelled", table.parent / "images", "--out", tmp_path / "run", *student)
    assert done.code == 0, done.err
    assert "model-labelled" in (tmp_path / "run" / "report.html").read_text()
    assert potstill.evaluate(tmp_path / "run", table, labels="colour")["heads"]["label"]["value"] > 0.9
    assert "fp16" in potstill.export_model(tmp_path / "run")["variants"]
