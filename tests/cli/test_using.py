import csv
import io
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import potstill
from potstill.errors import BadInput
from tests.support import photo, write_photos

WITHOUT_TRAINING_LIBRARIES = """
import os, sys
from importlib.machinery import PathFinder
hidden = {"torch", "timm", "transformers", "peft", "pytorch_lightning", "onnxscript", "safetensors"}
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in hidden else find(name, *rest)
from potstill.cli.main import main
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
main()
"""


def test_predict_writes_one_row_per_input_in_order(trained, table, tmp_path, cli):
    good = [table.parent / f"images/{number:04}.jpg" for number in (11, 0, 1)]
    (cut := tmp_path / "cut.jpg").write_bytes(good[0].read_bytes()[:900])
    inputs = [good[0], cut, good[1], tmp_path / "absent.jpg", good[2]]
    result = cli("predict", trained.model, *inputs, "--scores", "--device", "cpu")
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert result.code == 0
    assert "onnxruntime, fp32, cpu" in result.err
    assert list(rows[0])[:7] == [
        "path",
        "colour",
        "colour_confidence",
        "tags",
        "tags_confidence",
        "error",
        "colour.blue",
    ]
    assert [row["path"] for row in rows] == list(map(str, inputs))
    assert [row["colour"] for row in rows] == ["red", "", "blue", "", "green"]
    assert [bool(row["error"]) for row in rows] == [False, True, False, True, False]
    assert rows[0]["tags_confidence"].split("|") == [rows[0][f"tags.{tag}"] for tag in rows[0]["tags"].split("|")]
    assert cli("predict", trained.model, *inputs, "--out", tmp_path / "tags.jsonl").code == 0
    assert [list(json.loads(line)) for line in (tmp_path / "tags.jsonl").read_text().splitlines()] == [
        list(rows[0])
    ] * 5


def test_python_takes_paths_bytes_images_and_arrays(trained, tmp_path):
    photo(3, "green").save(path := tmp_path / "photo.png")
    predictor, array = potstill.load(trained.model), np.asarray(Image.open(path))
    rows = predictor.predict([path, str(path), path.read_bytes(), Image.open(path), array, tmp_path])
    rows += [
        row for one in (path, path.read_bytes(), Image.open(path), array, array[None]) for row in predictor.predict(one)
    ]
    assert [row["colour.green"] for row in rows] == pytest.approx([rows[0]["colour_confidence"]] * 11, abs=1e-3)
    assert "uint8" in predictor.predict(array / 255)[0]["error"]
    assert predictor.predict([]) == []


def test_streaming_reads_only_a_little_ahead(trained, table):
    taken = itertools.count()
    endless = (table.parent / "images/0000.jpg" for _ in taken)
    assert (
        len(list(itertools.islice(potstill.load(trained.model, device="cpu", threads=2).stream(endless), 100))) == 100
    )
    assert next(taken) < 150


def test_a_model_whose_files_do_not_match_their_hashes_is_refused(model_copy):
    (model_copy / "model.fp32.onnx").write_bytes((model_copy / "model.fp16.onnx").read_bytes())
    with pytest.raises(BadInput, match="does not match its recorded hash"):
        potstill.load(model_copy, device="cpu")


def test_evaluate_leaves_out_what_the_model_has_seen(trained, table, cli):
    result = json.loads(cli("evaluate", trained.model, table, "--json", "--device", "cpu").out)
    counts, exported = trained.summary["data"]["images"], trained.summary["results"][-2]["heads"]
    assert (result["images"], result["left_out_as_seen"]) == (counts["test"], 240 - counts["test"])
    assert {name: head["value"] for name, head in result["heads"].items()} == {
        name: head["value"] for name, head in exported.items()
    }


def test_a_new_photo_of_a_seen_listing_or_a_resized_copy_does_not_judge_the_model(trained, plan, tmp_path):
    table = write_photos(tmp_path, 12, first=1000)
    Image.open(plan.data.train.photos.paths[0]).resize((192, 144)).save(tmp_path / "images/1000.jpg", quality=90)
    result = potstill.evaluate(trained.model, table)
    assert (result["images"], result["left_out_as_seen"]) == (10, 2)


def test_evaluate_matches_folders_by_name_when_a_class_is_absent(trained, tmp_path):
    for number, (folder, colour) in enumerate([("Green", "green"), ("red", "red"), ("red", "red"), ("purple", "red")]):
        (tmp_path / folder).mkdir(exist_ok=True)
        photo(2000 + number, colour).save(tmp_path / folder / f"{number}.jpg")
    result = potstill.evaluate(trained.model, tmp_path)
    recalls = {name: figures["recall"] for name, figures in result["heads"]["colour"]["classes"].items()}
    assert recalls == {"blue": None, "green": 1, "red": 1, "purple": 0}
    assert "count as errors: purple" in result["notes"][0]


def test_every_command_but_training_works_without_pytorch(model_copy, table, recipe):
    def call(*arguments):
        command = [sys.executable, "-c", WITHOUT_TRAINING_LIBRARIES, *map(str, arguments), "--device", "cpu"]
        return subprocess.run(command, capture_output=True, text=True, check=False, cwd=model_copy.parent)

    (policy := model_copy.parent / "policy.yaml").write_text("every_head: {min: {main: 0.1}}")
    for arguments in (
        ("predict", model_copy, table.parent / "images"),
        ("evaluate", model_copy, table),
        ("bench", model_copy, "--batch-size", 1, "--seconds", 0.1),
        ("gate", model_copy, "--data", table, "--policy", policy),
        ("export", model_copy, "--precision", "int8"),
    ):
        assert (result := call(*arguments)).returncode == 0, result.stderr
    refused = call("run", recipe)
    assert refused.returncode == 3
    assert 'pip install ".[train]"' in refused.stderr


def test_doctor_says_why_a_backend_does_not_work(cli):
    backends = json.loads(cli("doctor", "--json").out)["backends"]
    assert {(row["backend"], row["device"]) for row in backends if row["works"]} >= {
        ("onnxruntime", "cpu"),
        ("torch", "cpu"),
    }
    assert all(row["works"] != bool(row["reason"]) for row in backends)


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize("kept_bytes", [0, 10, 3000])
def test_an_interrupted_predict_goes_on_after_its_last_whole_row(trained, table, tmp_path, cli, kind, kept_bytes):
    command = [
        "predict",
        trained.model,
        table.parent / "images",
        "--threads",
        1,
        "--out",
        out := tmp_path / f"tags.{kind}",
    ]
    cli(*command)
    whole = out.read_bytes()
    out.write_bytes(whole[:kept_bytes])
    rows = max(0, whole[:kept_bytes].count(b"\n") - (kind == "csv"))
    assert f"Labelled {240 - rows} of" in cli(*command, "--resume").err
    assert [line[:90] for line in out.read_bytes().splitlines()] == [line[:90] for line in whole.splitlines()]
    other = cli("predict", trained.model, table.parent / "images/0007.jpg", "--out", out, "--resume")
    assert (other.code, len(out.read_bytes().splitlines())) == (2, len(whole.splitlines()))
