import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import potstill
from potstill.artifact import WEIGHTS_FILE, Artifact
from potstill.benchmarks.gate.accuracy import Answers, accuracy_checks
from potstill.benchmarks.gate.checks import verdict
from potstill.benchmarks.gate.speed import TimedModel, speed_checks
from potstill.config.policy import Policy, SpeedLimits
from potstill.data.holdout import Holdout
from potstill.errors import BadInput
from tests.support import answering, labelled, rewrite_onnx, scramble_heads, write_photos

UNTIMED = {"speed": {"max_slowdown": None}}


def judged(truth, candidate, baseline=None, classes="abc", groups=None, **policy):
    holdout = Holdout.of(labelled(classes, truth, groups))
    checks = accuracy_checks(Policy.model_validate(policy), holdout, Answers(candidate), baseline and Answers(baseline))
    return verdict(checks), {check.name: check for check in checks}


def with_errors(truth, rows):
    return answering(
        "abc", [{"a": "b", "b": "c", "c": "a"}[label] if row in rows else label for row, label in enumerate(truth)]
    )


@pytest.mark.parametrize(
    ("images", "lost", "gained", "expected"),
    [(3000, 30, 30, "pass"), (3000, 150, 30, "fail"), (150, 4, 3, "undecided"), (30, 0, 0, "undecided")],
)
def test_a_drop_is_judged_by_its_paired_interval(images, lost, gained, expected):
    truth = list("abc" * (images // 3))
    result, checks = judged(truth, with_errors(truth, range(lost)), with_errors(truth, range(images - gained, images)))
    assert result == expected
    assert (checks["room: accuracy drop"].images_needed or 0) > images or expected != "undecided"


def test_the_number_of_images_asked_for_decides():
    truth = list("abc" * 50)
    models = [with_errors(truth, rows) for rows in (range(4), range(10, 14))]
    repeats = -(-judged(truth, *models)[1]["room: accuracy drop"].images_needed // 150)
    rows = np.tile(np.arange(150), repeats)
    assert judged(truth * repeats, *(model.take(rows) for model in models))[0] == "pass"
    assert judged(truth * repeats, *(model.take(rows) for model in models), groups=rows)[0] == "undecided"


@pytest.mark.parametrize(("rare", "expected"), [(8, "fail"), (2, "undecided")])
def test_a_lost_rare_class_never_passes(rare, expected):
    truth = ["c"] * rare + list("ab" * 1000)
    result, checks = judged(truth, with_errors(truth, range(rare)), answering("abc", truth))
    assert (result, checks["room: accuracy drop"].status) == (expected, "pass")


@pytest.mark.parametrize(("lost", "expected"), [(0, "pass"), (30, "fail")])
def test_a_rare_class_that_is_found_far_less_often_fails_although_accuracy_holds(lost, expected):
    truth = ["c"] * 60 + list("ab" * 2000)
    result, checks = judged(truth, with_errors(truth, range(lost)), answering("abc", truth))
    assert (result, checks["room: accuracy drop"].status) == (expected, "pass")


def test_a_forgotten_class_does_not_pass_just_because_the_data_lacks_it():
    truth = list("ab" * 500)
    baseline, forgetful = answering("abc", truth), answering("abc", truth)
    assert judged(truth, forgetful, baseline)[0] == "undecided"
    lenient = {"max_unjudged_classes": 0.5}
    assert judged(truth, forgetful, baseline, every_head=lenient)[0] == "pass"
    forgetful.scores["room"][:, 2] /= 100
    assert judged(truth, forgetful, baseline, every_head=lenient)[0] == "undecided"


def test_reordered_added_and_removed_classes():
    truth = list("abc" * 200)
    baseline = answering("abc", truth)
    assert judged(truth, answering("cab", truth), baseline)[0] == "pass"
    assert "no longer has: c" in judged(truth, answering("ab", truth), baseline)[1]["room: classes kept"].detail
    more, weak = [*truth, *"d" * 50], answering("dabc", [*truth, *"d" * 20, *"a" * 30])
    baseline = answering("abc", [*truth, *"a" * 50])
    assert judged(more, weak, baseline, "dabc")[1]["room: accuracy drop"].value == 0
    result, checks = judged(more, weak, baseline, "dabc", every_head={"every_class": {"min": {"recall": 0.8}}})
    assert (result, [name for name, check in checks.items() if check.status == "fail"]) == (
        "fail",
        ["room: recall of d"],
    )


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"min": {"accuracy": 0.9, "macro_f1": 0.85}, "min_coverage": 1, "max_calibration_error": 0.01}, "pass"),
        ({"min": {"main": 0.91}}, "fail"),
        ({"classes": {"A": {"min": {"recall": 0.95}}}}, "fail"),
        ({"classes": {"c": {"min": {"recall": 0.1}}}}, "undecided"),
    ],
)
def test_floors(limits, expected):
    truth = list("ab" * 150)
    assert (
        judged(truth, with_errors(truth, range(30)), heads={"room": limits | {"max_unjudged_classes": 0.5}})[0]
        == expected
    )


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (None, "neither a baseline nor a policy"),
        ({"heads": {"color": {"min": {"main": 0.5}}}}, "Did you mean 'colour'"),
        ({"heads": {"colour": {"classes": {"pink": {"min": {"f1": 0.5}}}}}}, "class 'pink'"),
        ({"heads": {"tags": {"min": {"accuracy": 0.5}}}}, "has no accuracy"),
        ({"every_head": {"min": {"acuracy": 0.5}}}, "acuracy"),
        ({"every_head": {"min": {"main": 95}}}, "95 would mean 9500%"),
        ({"every_head": {"max_drop": {"main": 0.1}}}, "Add --baseline"),
    ],
)
def test_what_cannot_be_measured_is_an_error(trained, table, policy, message):
    with pytest.raises(BadInput, match=message):
        potstill.gate(trained.model, table, policy=policy)


def test_a_model_passes_against_its_own_export_on_few_images(trained, model_copy, table):
    result = potstill.gate(model_copy, table, baseline=trained.model, policy=UNTIMED)
    assert result["verdict"] == "pass"
    assert "changed decisions" in [check["name"] for check in result["checks"]]


def test_a_broken_model_fails_in_every_format(trained, model_copy, table, tmp_path, cli):
    rewrite_onnx(model_copy, scramble_heads)
    (tmp_path / "policy.yaml").write_text(json.dumps(UNTIMED))
    files = ["--policy", tmp_path / "policy.yaml", "--junit", tmp_path / "gate.xml", "--markdown", tmp_path / "gate.md"]
    result = cli("gate", model_copy, "--data", table, "--baseline", trained.model, "--json", "--device", "cpu", *files)
    report = json.loads(result.out)
    failed = [check["name"] for check in report["checks"] if check["status"] == "fail"]
    assert (result.code, report["verdict"]) == (1, "fail")
    assert {"colour: accuracy drop", "changed decisions", "model: recorded scores"} <= set(failed)
    assert [
        case.get("name") for case in ElementTree.parse(tmp_path / "gate.xml").iterfind(".//testcase[failure]")
    ] == failed
    assert report["changed_images"][0]["path"].rpartition("/")[2] in (tmp_path / "gate.md").read_text()


def test_too_few_images_for_a_retrained_model_exit_3(trained, model_copy, tmp_path, cli):
    artifact = Artifact.open(model_copy)
    artifact.manifest.files[WEIGHTS_FILE] = "other weights"
    artifact.save()
    (tmp_path / "policy.yaml").write_text(json.dumps(UNTIMED))
    data = write_photos(tmp_path, 20, first=3000)
    result = cli("gate", model_copy, "--data", data, "--baseline", trained.model, "--policy", tmp_path / "policy.yaml")
    assert result.code == 3
    assert "images are needed" in result.out


def test_a_runtime_upgrade_that_changes_both_models_alike_is_caught_and_named(model_copy, table, tmp_path, monkeypatch):
    rewrite_onnx(model_copy, scramble_heads)
    artifact = Artifact.open(model_copy)
    variant = artifact.manifest.variants["fp32"]
    runtime = next(name for name in variant.machine["versions"] if name.startswith("onnxruntime"))
    variant.machine["versions"][runtime] = "1.0.0"
    variant.images_per_second = {key: 100 * speed for key, speed in variant.images_per_second.items()}
    artifact.save()
    monkeypatch.setattr("potstill.benchmarks.gate.gating.speed_checks", lambda *_: [])

    def checks():
        result = potstill.gate(
            shutil.copytree(model_copy, tmp_path / "twin", dirs_exist_ok=True), table, baseline=model_copy, device="cpu"
        )
        return {check["name"]: check for check in result["checks"]}

    found = checks()
    assert (found["changed decisions"]["status"], found["baseline: recorded scores"]["status"]) == ("pass", "fail")
    assert f"{runtime} 1.0.0 to" in found["baseline: recorded scores"]["detail"]
    assert found["baseline: recorded speed"]["status"] != "pass"
    variant.machine["hardware"]["cores"] += 1
    artifact.save()
    assert "baseline: recorded speed" not in checks()


@pytest.mark.parametrize(
    ("slowdown", "noise", "expected", "least_rounds"),
    [(1, 0.01, "pass", 12), (1.2, 0.01, "fail", 12), (1, 0.15, "pass", 24), (1.1, 0.3, "undecided", 48)],
)
def test_speed_is_measured_until_its_interval_decides(monkeypatch, slowdown, noise, expected, least_rounds):
    """On a made-up clock, since a test may not depend on the machine's timing."""
    random, calls = np.random.default_rng(1), []

    def seconds(runner, *_):
        calls.append(runner)
        return runner.factor * random.lognormal(0, noise)

    monkeypatch.setattr("potstill.benchmarks.gate.speed.latency_trial", seconds)
    monkeypatch.setattr("potstill.benchmarks.gate.speed.throughput_trial", lambda *arguments: 1 / seconds(*arguments))
    monkeypatch.setattr(
        "potstill.benchmarks.gate.speed.time", type("Clock", (), {"monotonic": lambda: 0.1 * len(calls)})
    )
    sides = [
        TimedModel(type("Runner", (), {"factor": factor, "batch_size": 4}), np.zeros(1)) for factor in (slowdown, 1)
    ]
    assert verdict(speed_checks(SpeedLimits(), *sides)) == expected
    assert least_rounds <= len(calls) / 4 <= 103
