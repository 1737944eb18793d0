"""Ways in which a bad model could get past the gate, each tried from files to exit code."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import potstill
from potstill.errors import PotstillError
from tests.handmade import UNTIMED, colour, handmade, tags
from tests.support import photo, read_rows, write_photos, write_rows

SWAPPED = {"red": "green", "green": "red"}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture(scope="module")
def holdout(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("holdout"), 600, first=20_000)


@pytest.fixture(scope="module")
def rows(holdout):
    return [row for row in read_rows(holdout) if row["colour"]]


@pytest.fixture
def gate(tmp_path, holdout, cli):
    """Returns the command's result, with its checks by name."""

    def call(model, baseline=None, *more, data=holdout, **policy):
        (tmp_path / "policy.yaml").write_text(json.dumps((UNTIMED if baseline else {}) | policy))
        options = ["--policy", tmp_path / "policy.yaml", *(["--baseline", baseline] if baseline else []), *more]
        result = cli("gate", model, "--data", data, "--json", "--device", "cpu", *options)
        result.json = json.loads(result.out or '{"checks": []}')
        result.checks = {check["name"]: check for check in result.json["checks"]}
        return result

    return call


def paths_of(rows, *colours):
    return [Path(row["path"]) for row in rows if row["colour"] in colours]


def test_an_equal_model_passes_and_every_format_names_both_and_counts_the_images(gate, rows, tmp_path):
    (tmp_path / "pointer.jpg").write_text(LFS_POINTER)
    data = write_rows(tmp_path / "rows.csv", [*rows, rows[0] | {"path": tmp_path / "pointer.jpg"}])
    new, old = handmade(tmp_path / "new", seen=[Path(row["path"]) for row in rows[:100]]), handmade(tmp_path / "old")
    result = gate(new, old, "--junit", tmp_path / "gate.xml", "--markdown", tmp_path / "gate.md", data=data)
    assert result.code == 0
    for text in (result.err, (tmp_path / "gate.xml").read_text(), (tmp_path / "gate.md").read_text()):
        assert f"{len(rows) - 100} images judged, 100 left out as seen, 1 unreadable" in text
        assert result.json["model_id"] in text
    assert (result.json["images"], result.json["left_out_as_seen"], result.json["unreadable"]) == (
        len(rows) - 100,
        100,
        1,
    )


def test_each_side_is_judged_with_the_file_that_would_serve(gate, tmp_path):
    new, old = handmade(tmp_path / "new", int8_acts_as=SWAPPED), handmade(tmp_path / "old")
    result = gate(new, old)
    assert result.code == 1
    assert (result.json["setup"]["precision"], result.json["baseline_setup"]["precision"]) == ("int8", "fp32")
    assert gate(new, old, "--precision", "fp32").code == 0
    assert gate(new, old, "--precision", "int8").code == 1
    (new / "model.int8.onnx").write_bytes(b"broken")
    assert gate(new, old).code == 2


@pytest.mark.parametrize(("int8", "images", "code"), [({}, 200, 0), (SWAPPED, 200, 1), ({}, 40, 3)])
def test_int8_is_gated_against_fp32_of_the_same_model(gate, rows, tmp_path, int8, images, code):
    model = handmade(tmp_path / "model", int8_acts_as=int8)
    data, twin = write_rows(tmp_path / "rows.csv", rows[:images]), shutil.copytree(model, tmp_path / "twin")
    assert gate(model, model, data=data).code == code
    assert gate(model, twin, "--baseline-precision", "FP32", data=data).code == code


def test_a_candidate_cannot_bring_looser_parity_limits(gate, tmp_path):
    old = handmade(tmp_path / "old")
    new = handmade(tmp_path / "new", int8_acts_as=SWAPPED, parity={"int8": {"max_changed": 1}})
    manifest = json.loads((new / "potstill.json").read_text())
    manifest["files"]["student.safetensors"] = json.loads((old / "potstill.json").read_text())["files"][
        "student.safetensors"
    ]
    (new / "potstill.json").write_text(json.dumps(manifest))
    assert gate(new, old).checks["changed decisions"]["status"] == "fail"


@pytest.mark.parametrize("how", ["seen", "absent", "unreadable", "missing"])
def test_a_model_does_not_pass_because_the_classes_that_it_gets_wrong_are_left_out(gate, rows, tmp_path, how):
    wrong = {"red": "never"} if how in ("unreadable", "missing") else SWAPPED
    new = handmade(tmp_path / "new", acts_as=wrong, seen=paths_of(rows, *wrong) if how == "seen" else ())
    if how == "unreadable":
        (tmp_path / "gone.jpg").write_text(LFS_POINTER)
    if how != "seen":
        gone = [row | {"path": tmp_path / "gone.jpg"} for row in rows if row["colour"] in wrong and how != "absent"]
        rows = [row for row in rows if row["colour"] not in wrong] + gone
    data, limits = write_rows(tmp_path / "rows.csv", rows), {"allow_collapse": True}
    for baseline, policy in ((handmade(tmp_path / "old"), limits), (None, {"min": {"main": 0.9}})):
        result = gate(new, baseline, "--skip-missing", data=data, every_head=policy)
        assert result.code == 3
        assert "red (0 judged of" in result.checks["colour: classes covered"]["detail"]


def test_the_baselines_groups_hold_for_a_candidate_without_any(gate, rows, tmp_path):
    old = handmade(tmp_path / "old", seen=[Path(rows[0]["path"])], group="listing")
    assert gate(handmade(tmp_path / "new"), old).json["left_out_as_seen"] == 2


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A folder, and rows of which every fifth has a sky."""
    folder, names, rows = tmp_path_factory.mktemp("awkward"), ["blue", "green", "red"], []
    for number in range(450):
        photo(30_000 + number, names[number % 3], ["sky"] if number % 5 == 0 else []).save(folder / f"{number}.jpg")
        rows.append({"path": folder / f"{number}.jpg", "colour": names[number % 3], "hard": number % 5 == 0})
    (folder / "pointer.jpg").write_text(LFS_POINTER)
    return folder, rows


@settings(max_examples=20)
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_a_clearly_worse_model_never_passes_whichever_rows_are_missing_unreadable_or_seen(
    awkward, tmp_path_factory, data, seed
):
    """The candidate takes every photo with a sky for blue, which costs it 13 points on the whole holdout."""
    (photos, rows), folder, random = awkward, tmp_path_factory.mktemp("case"), np.random.default_rng(seed)
    fates = data.draw(
        st.lists(st.sampled_from(["new", "old", "both", "unreadable", "missing"]), min_size=1, max_size=3)
    )
    of_wrong, of_right = data.draw(st.sampled_from([0.5, 0.9, 1, 1])), data.draw(st.sampled_from([0, 0, 0.3, 0.6]))
    seen, table = {"new": [], "old": []}, []
    for row in rows:
        is_wrong = row["hard"] and row["colour"] != "blue"
        fate = random.choice(fates) if random.random() < (of_wrong if is_wrong else of_right) else None
        for side in seen.keys() & ({"new", "old"} if fate == "both" else {fate}):
            seen[side].append(row["path"])
        path = {"unreadable": photos / "pointer.jpg", "missing": photos / "absent.jpg"}.get(fate, row["path"])
        table.append(row | {"path": path})
    new = handmade(folder / "new", acts_as={"blue": "blue or sky"}, seen=seen["new"])
    old, path = handmade(folder / "old", seen=seen["old"]), write_rows(folder / "rows.csv", table, ["path", "colour"])
    for options in ({"baseline": old, "policy": UNTIMED}, {"policy": {"every_head": {"min": {"main": 0.97}}}}):
        try:
            verdict = potstill.gate(new, path, skip_missing=True, device="cpu", **options)["verdict"]
        except PotstillError as error:
            verdict = error.exit_code
        assert verdict in ("fail", "undecided", 2, 3)


@pytest.mark.parametrize(
    ("images", "acts_as", "code"), [(1, {"blue": "always"}, 3), (45, {}, 3), (90, {}, 0), (30, SWAPPED, 1)]
)
def test_a_floor_needs_enough_images_and_says_how_many(gate, rows, tmp_path, images, acts_as, code):
    blue_first = rows[next(at for at, row in enumerate(rows) if row["colour"] == "blue") :]
    data = write_rows(tmp_path / "rows.csv", blue_first[:images])
    result = gate(handmade(tmp_path / "new", acts_as=acts_as), data=data, every_head={"min": {"main": 0.95}})
    assert result.code == code
    assert code != 3 or result.checks["colour: accuracy"]["images_needed"] >= 59


def test_answers_that_a_new_rule_withholds_are_lost(gate, tmp_path):
    old = handmade(tmp_path / "old", colour(), tags())
    new = handmade(tmp_path / "new", colour(), tags(parent="colour", when=("blue",)))
    result = gate(new, old)
    assert (result.code, result.checks["tags: micro_f1 drop"]["value"]) == (1, pytest.approx(0.5, abs=0.03))
    assert {image["head"] for image in result.json["changed_images"]} == {"tags"}
    assert gate(new, heads={"tags": {"min": {"main": 0.9}}}).code == 1
    assert gate(new, heads={"tags": {"min": {"main": 0.9}, "trust_rule": True}}).code == 0


def test_a_rule_that_the_data_follows_costs_nothing(gate, rows, tmp_path):
    data = write_rows(
        tmp_path / "rows.csv", [row if row["colour"] == "blue" else row | {"tags": "n/a"} for row in rows]
    )
    new, old = (handmade(tmp_path / name, colour(), tags(parent="colour", when=("blue",))) for name in ("new", "old"))
    assert gate(new, old, data=data).code == gate(new, data=data, every_head={"min": {"main": 0.95}}).code == 0


@pytest.mark.parametrize(
    ("acts_as", "failed"), [({}, []), ({"red": "never"}, ["colour"]), ({"sky": "always"}, ["tags"])]
)
def test_each_added_class_has_a_line_and_must_work(gate, tmp_path, acts_as, failed):
    old = handmade(tmp_path / "old", colour("blue", "green"), tags("floor"))
    result = gate(handmade(tmp_path / "new", colour(), tags(), acts_as=acts_as), old)
    assert result.code == len(failed)
    for head, name in (("colour", "red"), ("tags", "sky")):
        assert result.checks[f"{head}: added class {name}"]["status"] == ("fail" if head in failed else "pass")


def test_a_model_that_never_answers_has_no_calibration_error_to_pass_with(gate, tmp_path):
    silent = handmade(tmp_path / "new", colour(abstain_below=0.9), acts_as=dict.fromkeys(colour().classes, "never"))
    assert gate(silent, every_head={"max_calibration_error": 0.05}).code == 3


@pytest.mark.parametrize(
    "policy",
    [
        {"every_head": {"max_drop": {"main": 1}}},
        {"every_head": {"every_class": {"max_drop": {"recall": 1}}}},
        {"every_head": {"max_calibration_error": 1}},
        {"speed": {"max_slowdown": 10}},
        {"max_changed": 1},
    ],
)
def test_a_number_that_was_meant_as_per_cent_is_refused(gate, tmp_path, policy):
    result = gate(handmade(tmp_path / "new"), handmade(tmp_path / "old"), **policy)
    assert (result.code, '%" or 0.' in result.err) == (2, True)


def test_per_cent_is_read(gate, tmp_path):
    limits = {"max_drop": "1%", "min": {"main": "97,5 %"}}
    checks = gate(handmade(tmp_path / "new"), handmade(tmp_path / "old"), every_head=limits).checks
    assert (checks["colour: accuracy drop"]["limit"], checks["colour: accuracy"]["limit"]) == (0.01, 0.975)


def test_a_drop_fails_only_on_evidence_that_it_breaks_the_limit(gate, awkward, tmp_path):
    data = write_rows(tmp_path / "rows.csv", awkward[1], ["path", "colour"])
    worse, better = handmade(tmp_path / "worse", acts_as={"blue": "blue or sky"}), handmade(tmp_path / "better")
    codes = [
        gate(worse, better, data=data, every_head={"max_drop": {"main": most}}).code for most in (0.05, 0.15, 0.25)
    ]
    assert codes == [1, 3, 0]
    detail = gate(better, worse, data=data).checks["colour: accuracy drop"]["detail"]
    assert "a gain of 13.3 points" in detail
    assert "-" not in detail


def test_a_respelled_head_is_the_same_head(gate, tmp_path):
    old = handmade(tmp_path / "old", colour(), tags(parent="colour", when=("blue",)))
    new = handmade(tmp_path / "new", colour(name="Colour"), tags(parent="Colour", when=("blue",)))
    result = gate(new, old)
    assert (result.code, "Colour: accuracy drop" in result.checks) == (0, True)


@pytest.mark.parametrize("mistake", [["--data", "absent.csv"], ["--threads", "many"]])
def test_no_earlier_verdict_outlives_a_gate_that_stops(gate, tmp_path, mistake):
    files = ["--junit", junit := tmp_path / "gate.xml", "--markdown", markdown := tmp_path / "gate.md"]
    sides = handmade(tmp_path / "new"), handmade(tmp_path / "old")
    assert gate(*sides, *files).code == 0
    assert gate(*sides, *files, *mistake).code == 2
    assert not markdown.exists() or "NO VERDICT" in markdown.read_text()
    assert not junit.exists() or "absent.csv" in ElementTree.parse(junit).find(".//error").get("message")


def test_gate_and_evaluate_need_no_store(gate, holdout, tmp_path, cli, monkeypatch):
    sides = handmade(tmp_path / "new"), handmade(tmp_path / "old")
    (tmp_path / "file").touch()  # Not even root can make a folder below a file.
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "file/store"))
    assert gate(*sides).code == cli("evaluate", sides[0], holdout).code == 0
