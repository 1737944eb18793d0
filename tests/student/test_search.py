"""The search for the student. Speeds come from a made-up clock, since a test may not depend on the machine's."""

import json
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import potstill
from potstill.errors import CheckFailed
from potstill.evaluation.agreement import Drop
from potstill.student.durations import Durations
from potstill.student.search import Search
from potstill.student.speed import Speed, Stopwatch
from potstill.student.trials import Trials

ENSEMBLE_SPEED = 10
# Each candidate's images a second, and its drop in points with heads alone and after a short tuning.
SCENES = {"cnn 1": (900, 20, 15), "vit 1": (400, 14, 10), "vit 2": (150, 6, 4), "vit 3": (60, 4, 3)}


def search(plan, candidates, decoding=1e9, error=0.2, minutes=None, seconds_left=None, **dials):
    """Runs the real search over made-up trials. A candidate is named by its backbone and a number."""
    (student,), calls, exported = plan.students, [], []
    students = [
        replace(
            student,
            source=replace(student.source, name=name.split()[0]),
            embedder=replace(student.embedder, key=name),
            is_transformer=not name.startswith("cnn"),
            flops=round(1e9 / speed),
        )
        for name, (speed, *_) in candidates.items()
    ]
    recipe = plan.recipe.model_copy(update={"student": student.settings.model_copy(update=dials), "minutes": minutes})
    plan = replace(plan, recipe=recipe, students=sorted(students, key=lambda one: one.flops))

    def trial(kind, column):
        def drop(candidate):
            calls.append((kind, candidate.embedder.key))
            return Drop(candidates[candidate.embedder.key][column] / 100, error / 100)

        return drop

    def timed(_, candidate):
        speed = candidates[candidate.embedder.key][0]
        exported.append(candidate.embedder.key)
        return Speed(speed, 1e3 / speed)

    trials = SimpleNamespace(with_heads_alone=trial("heads", 1), with_short_tuning=trial("tuned", 2))
    with pytest.MonkeyPatch.context() as patch:
        if seconds_left:
            # Each trial takes a second, a full training a hundred, and finishing no time.
            plan, trials.photos, trials.judge = replace(plan, deadline=0), [], SimpleNamespace(photos=[])
            patch.setattr("potstill.student.search.seconds_left", lambda _: seconds_left)
            for step, seconds in (("trial", 1), ("training", 100), ("finishing", 0)):
                patch.setattr(Durations, step, lambda *_, seconds=seconds: seconds)
        patch.setattr(Trials, "of", lambda *_: trials)
        patch.setattr("potstill.student.speed.measure_speed", timed)
        # PyTorch flatters each file by a half.
        patch.setattr(type(plan), "throughput", lambda _, embedder, device: 0.75 * candidates[embedder.key][0])
        patch.setattr(Stopwatch, "_decoding_speed", lambda *_: decoding)
        patch.setattr(Search, "ensemble_throughput", ENSEMBLE_SPEED)
        winner, reason = Search(plan, None, lambda candidate: candidate).run()
    return SimpleNamespace(winner=winner.plan.embedder.key, reason=reason, calls=calls, exported=exported)


@pytest.mark.parametrize(
    ("dials", "winner", "reason"),
    [
        ({}, "vit 2", "at least 10 times as fast"),
        ({"max_drop": 0.05}, "vit 2", "fastest candidate that the search tried that is within 5 points"),
        ({"max_drop": 0.16}, "cnn 1", "within 16 points"),
        ({"min_images_per_second": 300}, "vit 1", "most accurate candidate within the speed budget"),
        ({"min_images_per_second": 390}, "cnn 1", "most accurate candidate within the speed budget"),
        ({"min_images_per_second": 890}, "cnn 1", "most accurate candidate within the speed budget"),
        ({"max_latency_ms": 20}, "vit 3", "most accurate candidate within the speed budget"),
        ({"max_drop": 0.01}, "vit 3", "most accurate"),
    ],
)
def test_each_dial_gets_its_student(plan, dials, winner, reason):
    result = search(plan, SCENES, **dials)
    assert (result.winner, reason in result.reason) == (winner, True)


def test_the_search_ends_at_the_first_candidate_that_is_close_enough(plan):
    result = search(plan, SCENES | {"vit 1": (400, 1.4, 0.5)})
    assert result.winner == "vit 1"
    assert result.calls == [("heads", "cnn 1"), ("heads", "vit 1"), ("tuned", "vit 1")]
    assert ("tuned", "cnn 1") in search(plan, SCENES | {"cnn 1": (900, 2, 1.5), "vit 1": (400, 0.5, 0.5)}).calls


def test_a_backbone_that_is_poor_frozen_wins_if_tuning_shows_it_to_be_good(plan):
    assert search(plan, SCENES | {"cnn 1": (900, 20, -2)}).winner == "cnn 1"


def test_the_leader_is_not_tuned_while_it_leads_and_a_backbone_far_behind_is_not_tried_larger(plan):
    result = search(plan, SCENES | {"other 1": (140, 20, 12), "other 2": (110, 18, 11)})
    assert ("tuned", "other 1") in result.calls
    assert {("tuned", "vit 2"), ("heads", "other 2")}.isdisjoint(result.calls)


def test_weak_evidence_and_equal_speed_both_favour_accuracy(plan):
    close = {"vit 1": (400, 0.7, 0.7), "vit 2": (150, 0.1, 0.1)}
    assert search(plan, close).winner == "vit 1"
    assert search(plan, close, error=0.6).winner == "vit 2"
    assert search(plan, close, decoding=5).winner == "vit 2"


def test_in_a_hurry_only_a_winner_that_may_miss_the_budget_is_exported(plan):
    clear, close = (search(plan, SCENES, minutes=5, min_images_per_second=budget) for budget in (20, 70))
    assert (clear.winner, clear.exported) == ("vit 3", [])
    assert (close.winner, close.exported) == ("vit 2", ["vit 3"])


def test_in_a_hurry_a_rival_is_tuned_only_if_the_leader_can_still_be_trained_in_full(plan):
    short, ample = (search(plan, SCENES, minutes=5, seconds_left=left, min_images_per_second=20) for left in (99, 102))
    assert {kind for kind, _ in short.calls} == {"heads"}
    assert ("tuned", "cnn 1") in ample.calls


@pytest.mark.parametrize("minutes", [None, 5])
@given(
    drops=st.lists(st.tuples(st.floats(-2, 20), st.floats(-2, 20)), min_size=4, max_size=4), budget=st.floats(50, 900)
)
def test_the_winner_is_never_outside_the_speed_budget(plan, minutes, drops, budget):
    candidates = {name: (SCENES[name][0], *drop) for name, drop in zip(SCENES, drops, strict=True)}
    assert candidates[search(plan, candidates, minutes=minutes, min_images_per_second=budget).winner][0] >= budget


@pytest.fixture
def searching(backbones, monkeypatch):
    """Overrides for a real search among tiny networks."""
    monkeypatch.setattr("potstill.student.speed.measure_speed", lambda _, one: Speed(1e4 / one.settings.size, 1))
    candidates = [{"backbone": str(backbones / name), "size": size} for name, size in (("cnn", 32), ("dinov2", 48))]
    return {"student.candidates": candidates, "student.epochs": 1, "report.learning_curve": []}


def test_a_run_says_what_it_found_and_its_recipe_and_commands_need_no_search(
    recipe, searching, tmp_path, cli, monkeypatch
):
    changes = [f"--set={key}={json.dumps(value)}" for key, value in searching.items()]
    result = cli("run", recipe, "--out", tmp_path / "run", "--until", "student", *changes)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    rows = summary["search"]["candidates"]
    (chosen,) = (row for row in rows if row["chosen"])
    assert f"The student is {chosen['name']}. {summary['search']['reason']}" in result.out
    assert all(text in result.out for text in ("points below ensemble", "On tags, distillation", "Next: "))
    scores = {row["name"]: row["heads"]["tags"]["value"] for row in summary["results"]}
    assert summary["gained_over_control"]["tags"]["value"] == pytest.approx(scores["student"] - scores["control"])

    monkeypatch.setattr(Search, "run", lambda _: pytest.fail("it searched again"))
    other = next(row for row in rows if not row["chosen"])
    assert cli(*shlex.split(other["command"])[1:], "--until", "student", "--set", "student.control_rates=[]").code == 0
    named = yaml.safe_load((tmp_path / "run-other/recipe.yaml").read_text())["student"]
    assert other["name"].endswith(f"{named['backbone'].rpartition('/')[2]} at {named['size']} px")

    monkeypatch.setattr("potstill.student.training.fit", lambda *_, **__: pytest.fail("it trained again"))
    again = potstill.run(tmp_path / "run/recipe.yaml", tmp_path / "again", until="student")
    assert [row["heads"] for row in again["results"]] == [row["heads"] for row in summary["results"]]


def test_a_candidates_stored_activations_give_way_to_a_transform(recipe, backbones, searching):
    candidate = {"backbone": str(backbones / "dinov2"), "size": 32, "tuned_blocks": 1}
    overrides = searching | {"student.candidates": [candidate], "student.control_rates": [], "student.embedding": False}
    plan, shown = potstill.prepare(recipe, teachers=[str(backbones / "siglip")], overrides=overrides), []
    assert plan.students[0].embedder.frozen_prefix
    ensemble = potstill.build_ensemble(plan, potstill.train_teachers(plan))
    student = potstill.distill(plan, ensemble, transform=lambda image: shown.append(image) or image)
    assert len(shown) >= len(plan.data.train) and student.model.settings.tuned_blocks == 1


def test_a_winner_that_is_close_with_heads_alone_is_not_tuned(recipe, backbones, searching, monkeypatch):
    monkeypatch.setattr(Trials, "with_heads_alone", lambda *_: Drop(0.004, 0.002))
    monkeypatch.setattr("potstill.student.training.fit", lambda *_, **__: pytest.fail("it was tuned"))
    plan = potstill.prepare(recipe, teachers=[str(backbones / "siglip")], overrides=searching)
    student = potstill.distill(plan, potstill.build_ensemble(plan, potstill.train_teachers(plan)))
    assert "its backbone is not tuned" in student.search["reason"] and student.control


def test_trials_are_judged_on_photos_and_groups_that_they_do_not_learn_from(plan):
    teachers = [teacher for teacher in potstill.train_teachers(plan) if teacher.name == "siglip"]
    train = plan.data.train
    plan = replace(plan, data=replace(plan.data, unlabelled=plan.data.test.photos))
    trials = Trials.of(plan, potstill.build_ensemble(plan, teachers))
    judged = set(trials.judge.photos.ids)
    assert all(judged & set(part.ids) for part in (train.photos, plan.data.val.photos, plan.data.unlabelled))
    assert judged.isdisjoint(trials.photos.ids)
    judged_groups = {group for image, group in zip(train.photos.ids, train.groups, strict=True) if image in judged}
    assert judged_groups.isdisjoint(trials.train.groups)


def test_with_max_drop_a_teachers_own_backbone_ships_untuned_or_else_the_run_fails(
    recipe, backbones, searching, tmp_path, monkeypatch
):
    blind = {"backbone": str(backbones / "dinov2"), "size": 16, "blocks": 1, "epoch_share": 0}
    monkeypatch.setattr("potstill.student.candidates.packaged_settings", lambda _: {"fast": [blind]})
    monkeypatch.setattr("potstill.models.backbones.Backbone.normalise", _blind_at_16_px)
    options = {"teachers": [str(backbones / "siglip")], "until": "student"}
    overrides = {"student.max_drop": 0.02, "student.control_rates": [], "report.learning_curve": []}
    summary = potstill.run(recipe, tmp_path, overrides=overrides, **options)
    assert [row["name"] for row in summary["search"]["candidates"] if row["chosen"]] == ["siglip at 32 px"]
    assert "backbone not tuned" in summary["results"][-1]["note"]
    with pytest.raises(CheckFailed, match=r"No student is within student.max_drop=0.02.*Set student.max_drop=0\.\d"):
        potstill.run(recipe, tmp_path, overrides=overrides | {"student.candidates": [blind]}, **options)


def _blind_at_16_px(backbone, pixels):
    return (pixels - backbone.mean) * backbone.scale * (backbone.input.size > 16)
