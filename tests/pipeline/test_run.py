import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import onnx
import pytest
import yaml

import potstill
from potstill.artifact import Artifact, record_file
from potstill.data.images import decode
from potstill.errors import BadInput, CheckFailed
from potstill.export.fp16 import fp16_attempts
from potstill.store import file_sha256
from potstill.student.speed import Speed
from tests.support import photo, scramble_heads, write_table


def forbid(monkeypatch, *targets):
    for target in targets:
        monkeypatch.setattr(f"potstill.{target}", lambda *_, target=target, **__: pytest.fail(f"{target} ran again"))


def test_a_run_reports_every_model_on_both_heads_and_learns(trained):
    rows = {row["name"]: row for row in trained.summary["results"]}
    assert list(rows) == ["teacher siglip", "teacher vit", "ensemble", "student", "control", "ONNX fp32", "ONNX fp16"]
    assert all(list(row["heads"]) == ["colour", "tags"] and row["images_per_second"] > 0 for row in rows.values())
    assert rows["ONNX fp32"]["heads"]["colour"]["value"] > 0.9
    assert rows["ONNX fp32"]["heads"] == rows[trained.summary["shipped"]]["heads"]
    assert json.loads((trained.out / "summary.json").read_text()) == trained.summary


def test_the_resolved_recipe_repeats_the_run_without_training(trained, tmp_path, monkeypatch):
    forbid(
        monkeypatch,
        "teachers.tuning.fit",
        "training.linear_probe.LinearProbe.fit",
        "student.training.fit",
        "export.student.export_fp32",
    )
    potstill.run(trained.out / "recipe.yaml", tmp_path)
    assert Artifact.open(tmp_path).manifest.files == Artifact.open(trained.model).manifest.files


def test_a_changed_student_reuses_all_teacher_work_and_keeps_the_previous_model(
    trained, recipe, store, tmp_path, monkeypatch
):
    out = shutil.copytree(trained.out, tmp_path / "run")
    forbid(monkeypatch, "teachers.tuning.fit")
    features = set(store.root.glob("features/*/*.npy"))
    for _ in ("changed", "repeated"):
        potstill.run(recipe, out, overrides={"student.heads": "colour", "export.sample_images": 8})
    assert set(store.root.glob("features/*/*.npy")) == features
    assert [head.name for head in potstill.load(out / "model").spec.heads] == ["colour"]
    assert len(Artifact.open(out).arrays("sample.npz", "pixels")[0]) == 8
    assert Artifact.open(out / "previous").manifest == Artifact.open(trained.model).manifest


def test_a_control_that_wins_on_validation_data_ships(trained, recipe, tmp_path, monkeypatch):
    from potstill.student.training import StudentTraining

    train = StudentTraining.model

    def spoiled(training):
        """Taught by an ensemble that is wrong about everything, and never allowed back to its starting weights."""
        ensemble, epochs = training.ensemble, count()
        if ensemble is None:
            return train(training)
        ensemble.factors = {
            head: {name: -factor for name, factor in members.items()} for head, members in ensemble.factors.items()
        }
        settings = training.settings.model_copy(update={"alpha": 1, "learning_rate": 0.01})
        with monkeypatch.context() as patch:
            patch.setattr("potstill.training.loop.calibrated_loss", lambda *_: -next(epochs))
            return train(replace(training, settings=settings))

    monkeypatch.setattr(StudentTraining, "model", spoiled)
    summary = potstill.run(recipe, tmp_path, until="student")
    assert summary["shipped"] == "control"
    assert "labels alone" in summary["notes"][-1]
    assert not (tmp_path / "model").exists()


def test_an_earlier_model_teaches_as_it_is(trained, recipe, tmp_path):
    teachers = [{"name": "earlier", "backbone": str(trained.model), "mode": "ready"}]
    summary = potstill.run(recipe, tmp_path, overrides={"teachers": teachers}, until="ensemble")
    earlier = trained.summary["results"][-2]["heads"]["colour"]
    assert earlier["low"] <= summary["results"][0]["heads"]["colour"]["value"] <= earlier["high"]


def test_an_fp16_file_with_finite_but_wrong_scores_fails_the_run_and_is_not_offered(
    trained, recipe, tmp_path, cli, monkeypatch
):
    def faulty(model, pixels):
        scramble_heads(model)
        yield next(fp16_attempts(model, pixels))

    monkeypatch.setattr("potstill.export.variants.fp16_attempts", faulty)
    result = cli("run", recipe, "--out", tmp_path)
    assert result.code == 1
    assert re.search(r"ONNX fp16.*REJECTED.*decisions changed.*colour lost", result.out)
    assert not (tmp_path / "model/model.fp16.onnx").exists()
    assert potstill.load(tmp_path / "model", device="cpu").runner.setup.precision == "fp32"
    with pytest.raises(CheckFailed, match="failed parity"):
        potstill.load(tmp_path / "model", precision="fp16", device="cpu")


def test_predict_on_a_file_equals_the_runs_own_test_prediction(trained, plan):
    ids, scores = Artifact.open(trained.model).arrays(record_file("fp32"), "ids")
    assert ids.tolist() == plan.data.test.photos.ids
    rows = potstill.load(trained.model, device="cpu").predict(plan.data.test.photos.paths)
    assert np.array([row["colour.green"] for row in rows]) == pytest.approx(scores["colour"][:, 1], abs=1e-6)


def test_normalisation_and_calibration_are_inside_the_graph(trained, table, backbones):
    import timm
    import torch
    from safetensors.torch import load_file

    weights, path = load_file(trained.model / "student.safetensors"), table.parent / "images/0001.jpg"
    net = timm.create_model(f"local-dir:{backbones / 'cnn'}", num_classes=0).eval()
    net.load_state_dict(
        {key.removeprefix("backbone.net."): value for key, value in weights.items() if "backbone" in key}
    )
    pixels = (decode(path, 32) / 255 - net.pretrained_cfg["mean"]) / net.pretrained_cfg["std"]
    features = net(torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None])[0]
    predictor = potstill.load(trained.model / "model.fp32.onnx", device="cpu")
    logits = weights["heads.layers.1.weight"] @ features + weights["heads.layers.1.bias"]
    (row,) = predictor.predict(path)
    expected = torch.sigmoid(logits / predictor.spec.heads[1].temperature).tolist()
    assert [row["tags.floor"], row["tags.sky"]] == pytest.approx(expected, abs=1e-4)


def test_the_cards_code_gives_potstills_answer_from_the_file_alone(trained, tmp_path):
    card = (trained.model / "README.md").read_text()
    shutil.copy(trained.model / "model.fp32.onnx", tmp_path)
    photo(7, "green", size=(640, 480)).save(tmp_path / "photo.jpg")
    code = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    (row,) = potstill.load(trained.model, device="cpu").predict(tmp_path / "photo.jpg")
    assert float(re.match(r"colour \{'green': ([\d.]+)", printed)[1]) == pytest.approx(
        row["colour_confidence"], abs=1e-6
    )
    for fact in (
        file_sha256(trained.model / "student.safetensors"),
        trained.summary["data"]["digest"],
        "No photo.",
        "lora_rank",
    ):
        assert fact in card


def test_exported_files_hold_no_local_paths(trained):
    for precision in ("fp32", "fp16"):
        onnx.checker.check_model(trained.model / f"model.{precision}.onnx", full_check=True)
        assert b"site-packages" not in (trained.model / f"model.{precision}.onnx").read_bytes()


def test_awkward_names_survive_and_stay_text(recipe, table, tmp_path, cli):
    names = {"red": "<script>", "green": "=1+1", "blue": "[bold]01"}
    rows = [line.split(",") for line in table.read_text().splitlines()[1:]]
    awkward = write_table(
        tmp_path / "awkward.csv", [["path", "view"], *([row[0], names.get(row[2], "")] for row in rows)]
    )
    data = {"source": awkward, "root": table.parent, "labels": [], "group": None}
    potstill.run(
        recipe, tmp_path / "run", overrides={"data": data, "teachers.vit.mode": "frozen", "student.control_rates": []}
    )
    assert "<script>" not in (tmp_path / "run/model/README.md").read_text()
    assert (
        cli("predict", tmp_path / "run/model", table.parent / "images/0001.jpg").out.splitlines()[1].split(",")[1]
        == "'=1+1"
    )
    assert "[bold]01" in cli("evaluate", tmp_path / "run/model", awkward, "--root", table.parent).out


def test_a_folder_that_no_run_made_is_never_overwritten(recipe, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(BadInput, match="no potstill run made"):
        potstill.run(recipe, tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("student.backbone=no_such_model", "neither a folder nor a pretrained timm model"),
        ("teachers.vit.backbone=no/such/folder", "cannot be fetched"),
        ("student.heads=color", "Did you mean 'colour'"),
        ("student.blocks=3", "0 transformer blocks"),
        ("data.labels=listing", "ids or numbers"),
        ("data.unlabelled=nowhere", "not a folder with images"),
    ],
)
def test_bad_input_is_reported_before_training(recipe, tmp_path, cli, monkeypatch, override, message):
    forbid(monkeypatch, "teachers.training.train_teacher")
    result = cli("run", recipe, "--out", tmp_path / "run", "--set", override)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert not (tmp_path / "run").exists()


def test_one_class_is_too_few(table, tmp_path, cli):
    rows = [["path", "room"], *([f"images/{number:04}.jpg", "kitchen"] for number in range(20))]
    result = cli("run", write_table(tmp_path / "one.csv", rows), "--root", table.parent, "--out", tmp_path / "run")
    assert result.code == 2
    assert "only one class, 'kitchen'" in result.err


def test_a_dry_run_prints_the_plan_and_trains_nothing(recipe, tmp_path, cli, monkeypatch):
    forbid(monkeypatch, "teachers.training.train_teacher")
    result = cli("run", recipe, "--out", tmp_path / "run", "--dry-run")
    assert result.code == 0
    assert re.search(r"teacher vit.*lora.*student.*total\s+\d+ (s|min)\s+\d+", result.out, re.DOTALL)
    assert not (tmp_path / "run").exists()


def test_a_speed_budget_is_held_before_training_and_against_the_file_that_ships(
    trained, recipe, tmp_path, cli, monkeypatch
):
    """Really timed, with budgets that no machine misses or meets."""
    backbone = f"student.backbone={yaml.safe_load(recipe.read_text())['student']['backbone']}"
    options = ["run", recipe, "--out", tmp_path, "--set", backbone, "--set", "export.precisions=fp32", "--set"]
    with monkeypatch.context() as patch:
        forbid(patch, "teachers.training.train_teacher")
        refused = cli(*options, "student.max_latency_ms=1e-6")
    assert (refused.code, "No student meets the speed budget" in refused.err) == (3, True)

    monkeypatch.setattr("potstill.student.speed.measure_speed", lambda *_: Speed(1e9, 1e-9))
    missed = cli(*options, "student.max_latency_ms=1e-6")
    assert (missed.code, "The file that ships misses the speed budget" in missed.err) == (1, True)
    assert not json.loads((tmp_path / "summary.json").read_text())["passed"]
    assert cli(*options, "student.max_latency_ms=1e6").code == 0
    assert yaml.safe_load((tmp_path / "recipe.yaml").read_text())["student"]["max_latency_ms"] is None


def test_untuned_teachers_on_one_backbone_count_once_in_the_time_for_views(recipe, backbones, plan, monkeypatch):
    monkeypatch.setattr(
        "potstill.pipeline.planning.forward_throughput", lambda *_: len(plan.data.train) + len(plan.data.unlabelled)
    )
    teachers = [{"name": m, "mode": m, "backbone": str(backbones / "whole-siglip")} for m in ("frozen", "zero_shot")]
    overrides = {"teachers": teachers, "student": {"view_minutes": 4.5 / 60, "epochs": 9}}
    assert potstill.prepare(recipe, overrides=overrides).recipe.student.views == 4


@pytest.mark.parametrize("command", ["run", "audit", "sweep", "label"])
@pytest.mark.parametrize("where", ["The GPU", "This machine"])
def test_memory_running_out_gives_advice(command, where, recipe, table, backbones, tmp_path, cli, monkeypatch):
    import torch

    def allocate(*_):
        if where == "The GPU":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "store"))
    monkeypatch.setattr("potstill.training.features.Embedder.apply", allocate)
    arguments = {
        "sweep": [recipe, "--trials", 1, "--set", "sweep.search={seed: [1]}"],
        "label": [table.parent, "--classes", "red,blue", "--set", f"teachers=[{backbones / 'whole-siglip'}]"],
    }
    result = cli(command, *arguments.get(command, [recipe]), "--out", tmp_path / "out.csv")
    assert (result.code, f"{where} ran out of memory. Lower" in result.err) == (3, True)


def test_a_photo_edited_between_runs_gives_the_result_of_an_empty_store(trained, recipe, tmp_path, monkeypatch):
    folder = shutil.copytree(recipe.parent, tmp_path / "photos")

    def learned(out):
        summary = potstill.run(folder / recipe.name, tmp_path / out, until="teachers")
        return [(row["heads"], row["history"]) for row in summary["results"]]

    before = learned("before")
    for path in sorted(folder.glob("images/*"))[:30]:
        times = path.stat()
        photo(int(path.stem) + 5000, "blue").save(path)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = learned("after")
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "store"))
    assert after != before
    for (heads, history), (fresh_heads, fresh_history) in zip(after, learned("fresh"), strict=True):
        assert heads == fresh_heads
        assert not history or history["val_loss"] == pytest.approx(fresh_history["val_loss"], rel=0.02)
