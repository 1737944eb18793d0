"""Each worked recipe, with made-up photos and tiny backbones in place of its own."""

import csv
import json
import re
import shutil

import numpy as np
import onnx
import pytest
import yaml

import potstill
from potstill.artifact import SEEN_FILE, Artifact, record_file
from potstill.data.catalog import folder_photos
from potstill.store import Store
from tests.support import ROOT, photo, read_rows, write_photos, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def tiny(backbones, table):
    """The overrides that shrink a recipe. `teachers` names each teacher's tiny backbone."""

    def overrides(teachers, frozen=(), **more):
        shrunk = {f"teachers.{name}": {"backbone": backbones / net, "size": 32} for name, net in teachers.items()}
        shrunk |= {f"teachers.{name}.epochs": 1 for name in teachers if name not in frozen}
        student = {"backbone": backbones / "cnn", "size": 32, "epochs": 2, "views": 1, "control_rates": []}
        shared = {"student": student, "export.precisions": "fp32", "device": "cpu", "augment.min_crop": 0.9}
        return shrunk | shared | {"data.source": table} | more

    return overrides


@pytest.fixture(scope="module")
def other_photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("other"), 90, first=3000)


def rows_of(summary):
    return {row["name"]: row["heads"] for row in summary["results"]}


def test_short_stay(tiny, other_photos, backbones, tmp_path):
    (noisy := tmp_path / "noisy").mkdir()
    rows = [row for row in read_rows(write_photos(noisy, 45, first=4000)) if row["colour"] in ("red", "blue")]
    changes = {
        "data": {"labels": "scene=colour", "unlabelled": []},
        "data.others.0": {"source": other_photos, "labels": "objects=tags"},
        "teachers.staged.stages.0.data.source": write_rows(tmp_path / "noisy.csv", rows, ["path", "colour"]),
        "teachers.staged.auxiliary.backbone": backbones / "classifier",
        "report.loggers": ["csv", "tensorboard"],
    }
    overrides = tiny({"staged": "dinov2", "with-objects": "vit"}, **changes)
    summary = potstill.run(ROOT / "configs/short-stay.yaml", tmp_path / "run", overrides=overrides)
    heads = {name: list(scores) for name, scores in rows_of(summary).items()}
    assert (heads["teacher staged"], heads["teacher with-objects"]) == (["scene"], ["scene", "objects"])
    assert heads["ONNX fp32"] == ["scene"]
    assert [point["share"] for point in summary["learning_curve"]["scene"]] == [0.0625, 0.125, 0.25, 0.5, 1]
    seen = np.load(tmp_path / "run/model" / SEEN_FILE)["id"]
    assert np.isin(folder_photos([noisy], Store(), []).fingerprints["id"], seen).sum() == len(rows)
    with (tmp_path / "run/logs/csv/student/version_0/metrics.csv").open() as file:
        logged = [float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"]]
    assert logged == pytest.approx(
        next(row for row in summary["results"] if row["name"] == "student")["history"]["val_loss"]
    )
    assert list(tmp_path.glob("run/logs/tensorboard/student/*/events.*"))


def test_property_portal(tiny, tmp_path):
    changes = {"data.labels": "tags", "heads.tags.threshold": 0.4}
    overrides = tiny({"siglip": "ijepa", "dinov2": "radio", "lora": "radio"}, ["siglip", "dinov2"], **changes)
    summary = potstill.run(ROOT / "configs/property-portal.yaml", tmp_path, overrides=overrides)
    assert all(scores["tags"]["value"] > 0.8 for scores in rows_of(summary).values())
    assert potstill.load(tmp_path).spec.heads[0].threshold == 0.4


def test_a_sweep_prunes_resumes_shares_the_store_and_writes_the_best_recipe(tiny, tmp_path, monkeypatch, cli):
    from potstill.pipeline import search

    overrides = tiny(
        {"siglip": "siglip", "dinov2": "dinov2", "lora": "vit"}, ["siglip", "dinov2"], **{"data.labels": "tags"}
    )
    overrides |= {"teachers.lora.epochs": 2, "sweep.sampler": "random"}
    recipe, loss, started = ROOT / "configs/property-portal.yaml", search._loss, []

    def interrupted(trial_recipe, *rest):
        started.append(trial_recipe.teachers[2])
        if len(started) == 2:
            raise KeyboardInterrupt
        return loss(trial_recipe, *rest)

    monkeypatch.setattr(search, "_loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        potstill.sweep(recipe, tmp_path, trials=7, overrides=overrides)
    frozen = set(Store().root.glob("probes/*"))
    result = potstill.sweep(recipe, tmp_path, trials=7, overrides=overrides)
    assert (len(result["trials"]), len(started), started[1]) == (7, 8, started[2])
    assert set(Store().root.glob("probes/*")) == frozen
    assert {row["state"] for row in result["trials"]} == {"complete", "pruned"}
    best = min((row for row in result["trials"] if row["val_loss"]), key=lambda row: row["val_loss"])
    written = yaml.safe_load((tmp_path / "best.yaml").read_text())["teachers"][2]
    assert written["learning_rate"] == best["values"]["teachers.lora.learning_rate"]
    assert cli("run", tmp_path / "best.yaml", "--out", tmp_path / "run", "--until", "data").code == 0
    failed = cli(
        "sweep", tmp_path / "best.yaml", "--set", "sweep.search={student.epoch: {low: 1, high: 3}}", "--out", tmp_path
    )
    assert (failed.code, "Did you mean 'epochs'" in failed.err) == (2, True)


def test_a_sweep_draws_whole_numbers_only_where_the_key_needs_them(recipe, tmp_path):
    search = {"student.epochs": {"low": 1, "high": 2}, "student.alpha": {"low": 0, "high": 1}}
    (trial,) = potstill.sweep(recipe, tmp_path, trials=1, overrides={"sweep.search": search})["trials"]
    assert trial["values"]["student.epochs"] in (1, 2)
    assert 0 < trial["values"]["student.alpha"] < 1


def test_newspaper_archive(tiny, table, tmp_path):
    rows = [row for row in read_rows(table) if row["colour"] and row["tags"] != "?"]
    for row in rows:
        inside = row["colour"] != "green"
        row |= {"place": "inside" if inside else "outside", "room": row["colour"] if inside else "n/a"}
    data = write_rows(tmp_path / "labels.csv", rows)
    overrides = tiny({"siglip2": "whole-siglip"}, **{"data.source": data, "seeds": 2, "student.control_rates": [1]})
    summary = potstill.run(ROOT / "configs/newspaper-archive.yaml", tmp_path / "run", overrides=overrides)
    scores, model = rows_of(summary), tmp_path / "run/model"
    for name in ("teacher siglip2", "ensemble", "student", "control"):
        seeds = scores[name]["place"]["seeds"]
        assert (len(seeds["values"]), seeds["mean"]) == (2, np.mean(seeds["values"]))
    assert scores["ONNX fp32"] == scores["refit"]
    assert scores["refit"]["room"]["images"] < scores["refit"]["place"]["images"]
    assert (tmp_path / "run/teachers/siglip2/room/model.safetensors").exists()

    stored = json.loads(onnx.load(model / "model.fp32.onnx").metadata_props[0].value)["heads"][1]
    assert (stored["classes"], stored["parent"], stored["when"]) == (["blue", "red"], "place", ["inside"])
    outside, inside = potstill.load(model / "model.fp32.onnx").predict([photo(1, "green"), photo(2, "red")])
    assert (outside["place"], outside["room"], outside["room_confidence"], outside["room.red"]) == (
        "outside",
        None,
        None,
        None,
    )
    assert inside["room"] == "red"
    assert potstill.evaluate(model, data)["heads"]["room"]["images"] == scores["refit"]["room"]["images"]

    # Padded in training, in predict and in the card's code alike.
    catalog, (ids, recorded) = (
        folder_photos([table.parent], Store(), []),
        Artifact.open(model).arrays(record_file("fp32"), "ids"),
    )
    shutil.copy(catalog.paths[catalog.ids.index(ids[0])], tmp_path / "photo.jpg")
    assert potstill.load(model).predict(tmp_path / "photo.jpg")[0]["place.inside"] == pytest.approx(
        recorded["place"][0, 0], abs=1e-3
    )
    code, names = re.search(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL)[1], {}
    exec(code.replace("photo.jpg", str(tmp_path / "photo.jpg")).replace("model.fp32", str(model / "model.fp32")), names)
    assert names["scores"] == pytest.approx(recorded["room"][0], abs=1e-3)
    assert np.asarray(names["image"])[0].tolist() == [[128] * 3] * 32

    potstill.run(tmp_path / "run/recipe.yaml", tmp_path / "first", overrides={"student.refit": False})
    assert Artifact.open(tmp_path / "first").manifest.spec.heads == Artifact.open(model).manifest.spec.heads
    assert Artifact.open(tmp_path / "first").manifest.files != Artifact.open(model).manifest.files


def test_rental_search(tiny, other_photos, tmp_path):
    changes = {"data.labels": "colour", "data.others.0": {"source": other_photos, "labels": "tags"}}
    overrides = tiny({"vit": "vit", "efficientnet": "cnn"}, **changes)
    summary = potstill.run(ROOT / "configs/rental-search.yaml", tmp_path, overrides=overrides)
    assert all(
        list(scores) == ["colour", "tags"] and scores["colour"]["value"] > 0.9 for scores in rows_of(summary).values()
    )
    (row,) = potstill.load(tmp_path, backend="torch", device="cpu").predict(photo(1, "green"))
    assert row["colour"] == "green"
    assert potstill.export_model(tmp_path, "fp16")["variants"]["fp16"]["parity"]["val"]["heads"].keys() == {
        "colour",
        "tags",
    }


def test_noisy_labels(tiny, table, tmp_path):
    rows = [row for row in read_rows(table) if row["colour"]]
    for at, row in enumerate(rows):
        row |= {"split": ("train", "train", "train", "val", "test")[at % 5], "scene": row["colour"]}
    for row in rows[::20]:
        row["scene"] = "red" if row["scene"] == "blue" else "blue"
    data = write_rows(tmp_path / "labels.csv", rows, ["path", "split", "scene"])
    changes = {
        "data": {"source": data, "drop_suspects": True},
        "heads.scene.words": None,
        "heads.scene.precision": 0.99,
    }
    overrides = tiny({"siglip": "whole-siglip", "dinov2": "dinov2"}, ["siglip"], **changes) | {
        "heads.scene": {"words": {"green": "grass"}}
    }
    summary = potstill.run(ROOT / "configs/noisy-labels.yaml", tmp_path / "run", overrides=overrides)
    assert sum(map(int, re.findall(r"\d+", summary["notes"][-1]))) == len(rows[::20])
    assert rows_of(summary)["ONNX fp32"]["scene"]["value"] > 0.9
    assert summary["data"]["images"]["test"] == len(rows[4::5])
