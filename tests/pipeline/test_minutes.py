"""Planning for `minutes`, by a made-up clock and made-up speeds."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import potstill
from potstill.student.durations import Durations, PerImage
from potstill.student.shortening import shortened

IMAGES = 240


@pytest.fixture
def planned(recipe, backbones, monkeypatch):
    """An image costs `siglip` a second. At 64 px it costs `dinov2` a tenth of that, and as much again with tuning."""

    def seconds(teacher, images, *_):
        settings = teacher.settings
        return images * (1 if settings.name == "siglip" else 0.1 * (1 + settings.tuned) * (settings.size / 64) ** 2)

    monkeypatch.setattr("potstill.pipeline.minutes.teacher_seconds", seconds)
    monkeypatch.setattr("potstill.pipeline.minutes.FINISHING_SECONDS", 0)
    monkeypatch.setattr("potstill.pipeline.minutes.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("potstill.pipeline.preparing.time", SimpleNamespace(monotonic=lambda: 0))
    teachers = [
        {"name": "siglip", "backbone": str(backbones / "siglip"), "on_demand": True},
        {"name": "dinov2", "backbone": str(backbones / "dinov2"), "size": 64, "mode": "lora"},
    ]
    monkeypatch.setattr("potstill.student.speed.Stopwatch.require_budget", lambda _: None)
    return lambda minutes, *more: potstill.prepare(
        recipe, teachers=teachers, minutes=minutes, overrides=["augment.flip=no", *more]
    )


@pytest.mark.parametrize(
    ("minutes", "teachers", "note"),
    [
        (15, [("frozen", 32), ("lora", 64)], None),
        (5, [("lora", 64)], "does without these teachers: siglip"),
        (1.5, [("frozen", 64)], "teacher dinov2 is frozen and sees 64 px"),
        (0.6, [("frozen", 48)], "teacher dinov2 is frozen and sees 48 px"),
        (0.05, [("frozen", 40)], "will not end in time"),
    ],
)
def test_teachers_are_dropped_frozen_and_shrunk_until_they_fit(planned, minutes, teachers, note):
    plan = planned(minutes)
    assert [(teacher.mode, teacher.size) for teacher in plan.recipe.teachers] == teachers
    notes = " ".join(plan.data.catalog.notes)
    assert note in notes if note else "in time" not in notes
    assert plan.recipe_with(plan.students[0]).minutes is None


def test_with_a_speed_budget_the_teacher_leaves_more_time_to_the_student(planned):
    assert [teacher.size for teacher in planned(1.2).recipe.teachers] == [64]
    assert [teacher.size for teacher in planned(1.2, "student.min_images_per_second=1").recipe.teachers] == [48]


@given(st.floats(0, 400))
def test_the_student_gets_as_much_training_as_fits(plan, seconds):
    data = replace(plan.data, unlabelled=plan.data.catalog.photos, catalog=replace(plan.data.catalog, notes=[]))
    durations, (student,) = Durations(replace(plan, data=data)), plan.students
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Durations, "_time", lambda *_: PerImage(forward=0.01, training=0.1))
        finishing = durations.finishing(student)
        patch.setattr("potstill.student.shortening.seconds_left", lambda _: finishing + seconds)
        short = shortened(student, durations, labelling_seconds=0.2)
    settings = short.settings
    unlabelled = IMAGES if settings.max_unlabelled is None else settings.max_unlabelled

    def needed(epochs):
        return durations.training(short, epochs, len(data.train) + unlabelled) + 0.2 * unlabelled

    if settings.epochs:
        assert needed(settings.epochs) + durations.control(short, settings.epochs) <= seconds + 2
    if settings.epochs < student.settings.epochs and settings.epochs:
        assert needed(settings.epochs + 1) > seconds
    least = durations.training(durations.tuned_in_part(student), 1, len(data.train))
    assert bool(settings.epochs) == (least <= seconds)
    assert bool(data.catalog.notes) == (short != student)


@pytest.mark.parametrize(
    ("epochs_in_time", "settings", "epochs", "tuned_blocks"),
    [(6, {}, 6, None), (4.5, {}, 6, 8), (0.8, {}, 1, 8), (0.1, {}, 0, None), (4, {"update_batch_norm": True}, 4, None)],
)
def test_a_cnn_that_would_lose_half_of_its_epochs_leaves_its_first_blocks_instead(
    plan, monkeypatch, epochs_in_time, settings, epochs, tuned_blocks
):
    data = replace(plan.data, catalog=replace(plan.data.catalog, notes=[]))
    durations, (student,) = Durations(replace(plan, data=data)), plan.students
    student = replace(student, settings=student.settings.model_copy(update={"epochs": 10} | settings))
    monkeypatch.setattr(Durations, "_time", lambda *_: PerImage(0, 1))
    seconds = durations.finishing(student) + (epochs_in_time + 0.01) * len(data.train)
    monkeypatch.setattr("potstill.student.shortening.seconds_left", lambda _: seconds)
    short = shortened(student, durations, labelling_seconds=0).settings
    assert (short.epochs, short.tuned_blocks) == (epochs, tuned_blocks)
    (note,) = data.catalog.notes
    assert ("leaves its first blocks" in note) == bool(tuned_blocks)


def test_a_run_with_no_time_left_still_ends_with_a_whole_model(recipe, tmp_path, cli):
    result = cli("run", recipe, "--out", tmp_path, "--minutes", 0.001, "--set", "export.precisions=fp32")
    assert (result.code, "trains for 0 of its 3 epochs" in result.err) == (0, True)
    assert "backbone not tuned" in result.out
    assert potstill.load(tmp_path).spec.heads
