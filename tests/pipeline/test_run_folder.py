"""What a run and an export do to the files that are already there, and what a model folder gives away."""

import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import yaml
from onnx import numpy_helper

import potstill
from potstill.artifact import Artifact
from potstill.data.images import decode
from potstill.errors import BadInput, CannotMeasure, CheckFailed
from tests.support import ROOT, read_rows, rewrite_onnx, scramble_heads, write_photos, write_rows


@pytest.fixture
def out(trained, tmp_path):
    return shutil.copytree(trained.out, tmp_path / "run")


def rerun(recipe, out, threshold):
    """Another model, for which nothing has to be trained."""
    return potstill.run(recipe, out, overrides={"heads.tags.threshold": threshold, "export.precisions": "fp32"})


def threshold_of(model):
    return Artifact.open(model).manifest.spec.heads[1].threshold


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".potstill" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_every_replaced_model_is_kept_with_its_recipe_summary_and_report(recipe, out, capsys):
    first = snapshot(out)
    rerun(recipe, out, 0.31)
    (out / "previous/notes.txt").write_text("in production")
    (out / "model/README.md").write_text("our own card")
    for threshold in (0.32, 0.32):
        rerun(recipe, out, threshold)
    assert (threshold_of(out / "model"), threshold_of(out / "previous")) == (0.32, 0.31)
    oldest, annotated, second = sorted((out / "history").iterdir())
    assert snapshot(oldest) == first
    assert oldest.name == f"001-{Artifact.open(oldest).id}"
    assert f"is kept in {oldest}" in capsys.readouterr().err
    assert (annotated / "model/notes.txt").read_text() == "in production"
    assert (second / "model/README.md").read_text() == "our own card"
    assert yaml.safe_load((second / "recipe.yaml").read_text())["heads"]["tags"]["threshold"] == 0.31


def test_an_audit_does_not_make_a_users_folder_a_runs(recipe, tmp_path, cli):
    (tmp_path / "previous").mkdir()
    for name in ("previous/plans.txt", "recipe.yaml"):
        (tmp_path / name).write_text("mine")
    assert cli("audit", recipe, "--out", tmp_path).code == 0
    for name in ("previous", "recipe.yaml"):
        before, refused = snapshot(tmp_path), cli("run", recipe, "--out", tmp_path)
        assert (refused.code, snapshot(tmp_path)) == (2, before)
        assert str(tmp_path / name) in refused.err
        (tmp_path / name).rename(tmp_path / f"my-{name}")


def test_an_edited_recipe_is_kept_and_a_folder_without_its_records_goes_on(recipe, out):
    (out / "recipe.yaml").write_text(edited := "# Mine\n" + (out / "recipe.yaml").read_text())
    with pytest.raises(BadInput, match=r"recipe\.yaml has been edited"):
        potstill.run(recipe, out)
    shutil.rmtree(out / ".potstill")
    potstill.run(recipe, out)
    assert [path.read_text() for path in out.glob("history/*/recipe.yaml")] == [edited]


def test_different_data_gets_different_default_folders(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = [Path(name) for name in ("a/photos/rooms.csv", "a/photos/quality.csv", "b/photos/quality.csv")]
    for source in sources:
        source.parent.mkdir(parents=True, exist_ok=True)
        write_rows(source, read_rows(table), ["path", "colour"])
    folders = [potstill.run(source, until="data")["out"] for source in (*sources, *sources, "runs/photos/recipe.yaml")]
    assert folders == [*["runs/photos", "runs/photos-quality", "runs/photos-quality-2"] * 2, "runs/photos"]


def test_a_run_that_fails_while_writing_changes_nothing(recipe, out, monkeypatch):
    before = snapshot(out)
    monkeypatch.setattr("potstill.report.findings.head_section", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rerun(recipe, out, 0.31)
    assert snapshot(out) == before


def states_after_each_rename(folder, copies, monkeypatch):
    """Fills `copies` with the folder as a kill would leave it, after each rename within it."""
    numbers = count()
    rename = os.replace

    def renaming(source, target, **options):
        rename(source, target, **options)
        if Path(target).is_relative_to(folder):
            shutil.copytree(folder, copies / str(next(numbers)))

    monkeypatch.setattr(os, "rename", renaming)
    monkeypatch.setattr(os, "replace", renaming)


def test_a_kill_never_loses_a_model_or_leaves_it_beside_anothers_summary(recipe, out, tmp_path, monkeypatch):
    earlier = threshold_of(out / "model")
    states_after_each_rename(out, tmp_path / "states", monkeypatch)
    rerun(recipe, out, 0.31)
    for state in (tmp_path / "states").iterdir():
        models = [path.parent for path in state.rglob("potstill.json") if ".potstill" not in path.parts]
        assert earlier in map(threshold_of, models)
        if (state / "recipe.yaml").exists():
            rule = yaml.safe_load((state / "recipe.yaml").read_text())["heads"].get("tags", {"threshold": earlier})
            assert rule["threshold"] == threshold_of(state / "model")


def test_a_kill_during_a_second_export_leaves_one_export_or_the_other(model_copy, tmp_path, monkeypatch, capsys):
    speeds = {"fp32": 1, "fp16": 1, "int8": 2}
    monkeypatch.setattr(
        "potstill.export.cpu_timing.median_throughputs",
        lambda runners, *_: {name: speeds[runner.setup.precision] for name, runner in runners.items()},
    )
    potstill.export_model(model_copy, "int8")
    assert "serves its int8 file with onnxruntime instead of fp32" in " ".join(capsys.readouterr().err.split())
    first, table = Artifact.open(model_copy).manifest.files, write_photos(tmp_path, 240, first=7000)
    states_after_each_rename(model_copy, tmp_path / "states", monkeypatch)
    potstill.export_model(model_copy, "int8", data=table)
    second = Artifact.open(model_copy).manifest.files
    assert first["model.int8.onnx"] != second["model.int8.onnx"]
    for state in (tmp_path / "states").iterdir():
        artifact = Artifact.open(state)
        assert all(artifact.file(name) for name in artifact.manifest.files)
        assert artifact.manifest.files in (first, second)


def test_int8_is_undecided_on_few_photos_and_counts_training_photos_too(model_copy, tmp_path):
    with pytest.raises(CannotMeasure, match=r"149 photos are needed to check it, and there are \d\d "):
        potstill.export_model(model_copy, "int8", data=write_photos(tmp_path, 50, first=7000))
    assert not (model_copy / "model.int8.onnx").exists()
    parity = potstill.export_model(model_copy, "int8")["variants"]["int8"]["parity"]["val"]
    assert (parity["failures"], parity["images"] >= 149) == ([], True)


def test_a_run_on_few_photos_ships_no_int8(recipe, table, tmp_path):
    few = write_rows(tmp_path / "few.csv", read_rows(table)[:60])
    settings = {"data.source": few, "teachers.vit.mode": "frozen", "export.precisions": ["int8"]}
    summary = potstill.run(
        recipe, tmp_path / "run", overrides=settings | {"student": {"epochs": 1, "control_rates": []}}
    )
    assert (summary["passed"], summary["serving"]["precision"]) == (True, "fp32")
    assert not (tmp_path / "run/model/model.int8.onnx").exists()
    assert "149 photos are needed" in summary["notes"][-1]


def test_an_export_keeps_an_edited_card(model_copy):
    (model_copy / "README.md").write_text("our own card")
    potstill.export_model(model_copy, "int8")
    assert (model_copy / "README.md").read_text() == "our own card"


def assert_reveals_nothing(model, table):
    size = Artifact.open(model).manifest.spec.input.size
    photos = np.stack([decode(row["path"], size) for row in read_rows(table)]).astype(float)
    for path in (path for path in model.rglob("*") if path.is_file()):
        for private in (table.parent.parent, ROOT):
            assert os.fsencode(private) not in path.read_bytes().replace(b"\\", b""), path
        for image in np.load(path).get("pixels", ()) if path.suffix == ".npz" else ():
            assert np.abs(photos - image).mean(axis=(1, 2, 3)).min() > 8


def test_a_model_holds_no_photo_and_no_path_and_still_checks_itself(model_copy, table):
    assert_reveals_nothing(model_copy, table)
    assert Artifact.open(model_copy).id in (model_copy / "README.md").read_text()
    assert potstill.load(model_copy, backend="openvino")
    rewrite_onnx(model_copy, scramble_heads)
    with pytest.raises(CheckFailed, match="decisions changed"):
        potstill.load(model_copy, backend="openvino")


@pytest.mark.parametrize("fault", ["overflow", "one answer"])
def test_the_drawn_images_show_an_overflow_and_a_collapse(model_copy, fault):
    def plant(model):
        weight = next(weight for weight in model.graph.initializer if weight.name.endswith("heads.layers.0.weight"))
        values = np.full(weight.dims, np.inf if fault == "overflow" else 0, np.float32)
        weight.CopyFrom(numpy_helper.from_array(values, weight.name))

    rewrite_onnx(model_copy, plant)
    with pytest.raises(CheckFailed, match="NaN" if fault == "overflow" else "decisions changed"):
        potstill.load(model_copy, backend="openvino")


@pytest.fixture
def earlier_model(table, tmp_path):
    """A stored model of format 2, with the paths that a real run's has."""
    model = shutil.copytree(ROOT / "tests/stored/model-v2", tmp_path / "earlier")
    for name in ("potstill.json", "README.md"):
        text = (model / name).read_text().replace("photos/labels.csv", str(table))
        (model / name).write_text(text.replace("backbones/", f"{table.parent.parent}/backbones/"))
    return model


def test_an_existing_model_can_be_stripped(earlier_model, table, cli):
    before = potstill.load(earlier_model).model_id
    assert cli("export", earlier_model, "--strip").code == 0
    assert not (earlier_model / "sample.npz").exists()
    assert_reveals_nothing(earlier_model, table)
    assert potstill.load(earlier_model, backend="torch", device="cpu").model_id == before
    rewrite_onnx(earlier_model, scramble_heads)
    with pytest.raises(CheckFailed):
        potstill.load(earlier_model, backend="openvino")


def test_a_model_works_once_its_sample_photos_are_deleted(earlier_model, table, cli):
    (earlier_model / "sample.npz").unlink()
    assert cli("bench", earlier_model, "--seconds", 0.05, "--batch-size", 1).code == 0
    assert cli("predict", earlier_model, table.parent / "images/0000.jpg", "--backend", "openvino").code == 0
    assert cli("export", earlier_model, "--precision", "fp16").code == 0


def test_the_runs_data_is_found_without_the_store_and_asked_for_elsewhere(out, model_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "store"))
    assert potstill.export_model(out, "int8")["variants"]["int8"]["bytes"]
    with pytest.raises(BadInput, match=r"labels\.csv, is not here\. Add --data"):
        potstill.export_model(model_copy, "int8")
