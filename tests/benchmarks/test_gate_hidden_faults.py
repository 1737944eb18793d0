"""Faults that leave the main metric of the baseline's heads all but unchanged."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import potstill
from potstill.artifact import Artifact, onnx_file
from potstill.benchmarks.gate.accuracy import Answers, accuracy_checks
from potstill.benchmarks.gate.checks import verdict
from potstill.config.policy import Policy
from potstill.data.holdout import Holdout
from potstill.predictions import Predictions
from potstill.spec import EMBEDDING_NAME, Embedding, Head
from tests.handmade import UNTIMED, colour, graph, handmade, tags
from tests.support import made_up_catalog, read_rows, rewrite_onnx, write_photos, write_rows


def numbered(class_count, kind="single"):
    return Head(name="room", kind=kind, classes=tuple(f"c{number}" for number in range(class_count)))


def judged(head, targets, candidate, baseline, groups=None, baseline_head=None, **limits):
    """The checks of two models that are given by their decisions."""
    sides = [
        Answers(Predictions([""] * len(targets), (side_head,), {"room": np.where(decisions, 0.9, 0.001)}))
        for side_head, decisions in ((head, candidate), (baseline_head or head, baseline))
    ]
    holdout = Holdout.of(made_up_catalog(head, targets, groups))
    return accuracy_checks(Policy.model_validate({"every_head": limits}), holdout, *sides)


def failed(checks):
    return [check.name for check in checks if check.status == "fail"]


def with_a_weak_class(class_count, images, found):
    """The targets of evenly spread classes, and decisions that find only some images of the first class."""
    truth = np.repeat(np.arange(class_count), images)
    answers = truth.copy()
    answers[found:images] = 1
    one_hot = np.eye(class_count, dtype=bool)
    return one_hot[truth], one_hot[answers]


@pytest.mark.parametrize(("images", "found"), [(10, 3), (50, 15), (100, 70)])
def test_one_of_a_hundred_classes_that_clearly_lost_recall_fails(images, found):
    targets, candidate = with_a_weak_class(100, images, found)
    (check,) = (check for check in judged(numbered(100), targets, candidate, targets) if check.status != "pass")
    assert check.status == "fail"
    assert f"c0 (100% to {found / images:.0%} of {images} images)" in check.detail


def test_a_rare_tag_that_clearly_lost_recall_fails():
    rows = np.arange(2000)
    targets, candidate = (np.stack([rows % 2 == 0, rows < found], axis=1) for found in (20, 6))
    assert verdict(judged(numbered(2, "multi"), targets, candidate, targets)) == "fail"


@pytest.mark.parametrize(
    "limits", [{"allow_collapse": True}, {"classes": {"c0": {"max_drop": {"recall": 0.9}}}}, {"max_drop": 0.6}]
)
def test_a_policy_can_allow_a_class_to_lose_recall(limits):
    targets, candidate = with_a_weak_class(100, 20, 6)
    assert verdict(judged(numbered(100), targets, candidate, targets, **limits)) == "pass"


def test_the_photos_of_one_listing_are_one_piece_of_evidence_against_a_class():
    targets, candidate = with_a_weak_class(100, 20, 6)
    groups = np.arange(len(targets))
    groups[6:20] = 6
    assert not failed(judged(numbered(100), targets, candidate, targets, groups))


@pytest.mark.parametrize(("class_count", "images"), [(10, 100), (100, 10)])
def test_an_equally_good_model_seldom_fails_and_single_classes_never_leave_it_undecided(class_count, images):
    """The models differ on 13% of the images, and by 5 points in a typical class, as students of two seeds did."""
    random, trials, failures = np.random.default_rng(0), 20, 0
    truth, one_hot = np.repeat(np.arange(class_count), images), np.eye(class_count, dtype=bool)
    for _ in range(trials):
        drops = random.normal(0, 0.05, class_count)
        drops = (drops - drops.mean())[truth]
        differs = random.random(len(truth)) < np.maximum(0.13, abs(drops))
        lost = random.random(len(truth)) < (1 + drops / 0.13) / 2
        both_right = random.random(len(truth)) < 0.75
        sides = [
            one_hot[np.where(np.where(differs, right, both_right), truth, (truth + 1) % class_count)]
            for right in (~lost, lost)
        ]
        checks = judged(numbered(class_count), one_hot[truth], *sides)
        failures += verdict(checks) == "fail"
        assert {check.name for check in checks if check.status == "undecided"} <= {"room: accuracy drop"}
    assert failures <= 0.05 * trials


@pytest.mark.parametrize(
    ("floors", "fires_below", "expected"),
    [
        ({"recall": 0.9}, 1000, "fail"),
        ({"precision": 0.5}, 30, "fail"),
        ({"precision": 0.5, "recall": 0.1}, 30, "pass"),
    ],
)
def test_a_floor_on_one_kind_of_error_does_not_excuse_an_added_class_from_the_other(floors, fires_below, expected):
    rows = np.arange(1000)
    targets, candidate = (np.stack([rows % 2 == 0, rows < end], axis=1) for end in (200, fires_below))
    checks = judged(
        numbered(2, "multi"),
        targets,
        candidate,
        targets[:, :1],
        baseline_head=numbered(1, "multi"),
        classes={"c1": {"min": floors}},
    )
    assert verdict(checks) == expected


@pytest.fixture(scope="module")
def holdout(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("holdout"), 240, first=40_000)


def gate(model, data, baseline=None, **policy):
    """The verdict, and the checks that did not pass."""
    result = potstill.gate(model, data, baseline=baseline, policy=(UNTIMED if baseline else {}) | policy, device="cpu")
    return result["verdict"], {check["name"]: check for check in result["checks"] if check["status"] != "pass"}


def with_embedding(folder):
    """Give a handmade model an embedding, by which all photos of one colour show one room."""
    artifact = Artifact.open(folder)
    embedding = Embedding(width=3, close_from=0.5)
    artifact.manifest.spec = artifact.manifest.spec.model_copy(update={"embedding": embedding})
    model = graph(artifact.manifest.spec, {})
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, np.float32), "embedding.weight"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["colour", "embedding.weight"], [EMBEDDING_NAME]))
    model.graph.output.append(onnx.helper.make_tensor_value_info(EMBEDDING_NAME, onnx.TensorProto.FLOAT, ["batch", 3]))
    onnx.save(model, folder / onnx_file("fp32"))
    artifact.register(onnx_file("fp32"))
    artifact.save()
    return folder


def spoil(folder, output, value):
    def fill(model):
        weight = next(weight for weight in model.graph.initializer if weight.name == f"{output}.weight")
        weight.CopyFrom(onnx.numpy_helper.from_array(np.full(tuple(weight.dims), value, np.float32), weight.name))

    rewrite_onnx(folder, fill)


@pytest.mark.parametrize(("output", "value"), [("tags", np.nan), (EMBEDDING_NAME, np.nan), (EMBEDDING_NAME, np.inf)])
def test_any_output_that_is_not_finite_fails(holdout, tmp_path, output, value):
    data = write_rows(tmp_path / "rows.csv", read_rows(holdout), ["path", "colour"])
    new, old = with_embedding(handmade(tmp_path / "new", colour(), tags())), handmade(tmp_path / "old")
    assert gate(new, data, old)[0] == "pass"
    spoil(new, output, value)
    for result, checks in (gate(new, data, old), gate(new, data, heads={"colour": {"min": 0.9}})):
        assert (result, list(checks)) == ("fail", [f"{output}: finite outputs"])


def test_a_nan_on_one_seen_image_fails():
    head, targets = numbered(2), np.eye(2)[np.arange(400) % 2]
    sound = Predictions([""] * 400, (head,), {"room": targets})
    holdout = Holdout.of(made_up_catalog(head, targets), [np.arange(400) < 1])
    answers = Answers(sound.take(np.arange(1, 400)), replace(sound.take([0]), scores={"room": np.full((1, 2), np.nan)}))
    assert failed(accuracy_checks(Policy(), holdout, answers, None)) == ["room: finite outputs"]


def test_an_added_head_must_work_unless_the_policy_sets_its_floor(holdout, tmp_path):
    old = handmade(tmp_path / "old")
    assert gate(handmade(tmp_path / "good", colour(), tags()), holdout, old)[0] == "pass"
    bad = handmade(tmp_path / "bad", colour(), tags(), acts_as={"sky": "always"})
    result, checks = gate(bad, holdout, old)
    assert (result, list(checks)) == ("fail", ["tags: added class sky"])
    assert gate(bad, holdout, old, heads={"tags": {"min": 0.5}})[0] == "pass"


def test_a_model_that_lost_the_embedding_fails(holdout, tmp_path):
    result, checks = gate(handmade(tmp_path / "new"), holdout, with_embedding(handmade(tmp_path / "old")))
    assert (result, list(checks)) == ("fail", ["embedding: embedding kept"])
    assert gate(tmp_path / "new", holdout, tmp_path / "old", allow_lost_embedding=True)[0] == "pass"


def tour_verdict(model, rows, folder, known, listings=8):
    """The verdict on data that gives the rooms of its first `known` photos, which come from so many listings."""
    rows = [
        row | ({"listing": at % listings, "room_id": row["colour"]} if at < known else {"listing": at, "room_id": ""})
        for at, row in enumerate(row for row in rows if row["colour"])
    ]
    data = write_rows(folder / "rooms.csv", rows, ["path", "colour", "listing", "room_id"])
    policy = {"tour": {"max_error": 0.1}}
    return potstill.gate(model, data, policy=policy, group="listing", rooms="room_id", device="cpu")["verdict"]


@pytest.mark.parametrize(
    ("known", "listings", "expected"), [(80, 8, "pass"), (8, 8, "undecided"), (80, 2, "undecided")]
)
def test_a_tour_error_passes_only_on_enough_photos_of_known_rooms(holdout, tmp_path, known, listings, expected):
    model = with_embedding(handmade(tmp_path / "new"))
    assert tour_verdict(model, read_rows(holdout), tmp_path, known, listings) == expected


def test_a_nan_embedding_fails_under_a_tour_limit_too(holdout, tmp_path):
    model = with_embedding(handmade(tmp_path / "new"))
    spoil(model, EMBEDDING_NAME, np.nan)
    assert tour_verdict(model, read_rows(holdout), tmp_path, 80) == "fail"
