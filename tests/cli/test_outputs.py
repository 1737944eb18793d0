"""No command replaces a file that it did not write, or that was edited since."""

import json
import os
import shutil
import threading

import pytest

import potstill
from potstill.errors import BadInput
from tests.handmade import colour, handmade
from tests.support import ROOT, write_photos

MODEL = ROOT / "tests/stored/model-v2"
COMMANDS = {
    "predict": ("tags.csv", "predict {model} {images} --out {file}"),
    "predict lines": ("tags.jsonl", "predict {model} {images} --out {file}"),
    "tour": ("tour.csv", "tour {model} {images} --out {file}"),
    "tour page": ("tour.html", "tour {model} {images} --out {file}"),
    "evaluate": ("report.html", "evaluate {model} {table} --report {file}"),
    "junit": ("gate.xml", "gate {model} --data {table} --policy {policy} --junit {file}"),
    "markdown": ("gate.md", "gate {model} --data {table} --policy {policy} --markdown {file}"),
    "profile": ("trace.json", "profile {model} --out {folder}"),
    "audit": ("suspects.csv", "audit {recipe} --out {folder}"),
    "label": ("made.csv", "label {images} --classes red,blue --set teachers=[{siglip}] --out {file}"),
    "sweep": (
        "best.yaml",
        "sweep {recipe} --trials 1 --set sweep={{judge:_ensemble,search:_{{seed:_[0]}}}} --out {folder}",
    ),
}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    table = write_photos(tmp_path_factory.mktemp("few"), 30, first=9000)
    (table.parent / "policy.yaml").write_text("heads: {colour: {min: {main: 0.3}}}")
    return table


@pytest.fixture
def command(few, recipe, backbones, cli):
    def call(name, file, *more):
        places = {"model": MODEL, "images": few.parent / "images", "table": few, "policy": few.parent / "policy.yaml"}
        places |= {"recipe": recipe, "siglip": backbones / "whole-siglip", "file": file, "folder": file.parent}
        return cli(*(word.replace(":_", ": ").format(**places) for word in COMMANDS[name][1].split()), *more)

    return call


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_replaces_its_own_output_and_nothing_else(name, command, tmp_path):
    (tmp_path / "out").mkdir()
    (file := tmp_path / "out" / COMMANDS[name][0]).write_text("path,room\na.jpg,kitchen\n")
    refused = command(name, file)
    assert (refused.code, file.read_text()) == (2, "path,room\na.jpg,kitchen\n")
    assert f"{file} exists" in refused.err
    file.unlink()
    assert command(name, file).code == 0
    file = shutil.move(tmp_path / "out", tmp_path / "moved") / file.name
    assert command(name, file).code == 0
    file.write_text(edited := file.read_text() + "\n")
    refused = command(name, file)
    assert (refused.code, "has been edited" in refused.err, file.read_text()) == (2, True, edited)


def test_a_ci_job_repeats_a_command_with_an_empty_store(command, tmp_path, monkeypatch):
    for job in ("first", "second"):
        monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / job))
        assert command("label", tmp_path / "made.csv").code == command("junit", tmp_path / "gate.xml").code == 0
    shutil.rmtree(tmp_path / ".potstill")
    assert command("junit", tmp_path / "gate.xml").code == 0


def test_one_commands_output_is_not_anothers_to_replace(command, tmp_path):
    assert command("label", file := tmp_path / "labels.csv").code == 0
    assert "was written by `potstill label`" in command("predict", file).err


def test_a_model_is_not_ruined_by_an_output_in_its_folder(few, tmp_path):
    copy = shutil.copytree(MODEL, tmp_path / "model")
    with pytest.raises(BadInput, match="is kept"):
        potstill.tour(copy, few.parent / "images", copy / "potstill.json")
    assert potstill.load(copy)


def test_an_empty_file_a_link_and_a_pipe_take_a_verdict(command, tmp_path):
    (summary := tmp_path / "summary").touch()
    (link := tmp_path / "link.md").symlink_to(summary)
    assert command("markdown", link).code == 0
    assert link.is_symlink()
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    (reader := threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)).start()
    assert command("markdown", pipe).code == 0
    reader.join()
    assert read == [summary.read_text()] != [""]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("copied", [False, True])
def test_predict_resumes_only_with_the_model_that_began(few, tmp_path, cli, suffix, copied):
    first, other = handmade(tmp_path / "first"), handmade(tmp_path / "other", acts_as={"red": "never"})
    out, images = tmp_path / f"tags{suffix}", few.parent / "images"
    cli("predict", first, images, "--out", out)
    whole = out.read_bytes()
    out = out.with_stem("copy") if copied else out
    out.write_bytes(begun := whole[: len(whole) // 2])
    refused = cli("predict", other, images, "--out", out, "--resume")
    assert (refused.code, out.read_bytes()) == (2, begun)
    assert potstill.load(other).model_id in refused.err
    resumed = cli("predict", first, images, "--out", out, "--resume")
    assert f"rows of model {potstill.load(first).model_id}" in resumed.err
    assert out.read_bytes().count(b"\n") == whole.count(b"\n")


def test_resuming_keeps_corrections_for_good(few, tmp_path, cli):
    model, out, images = handmade(tmp_path / "model"), tmp_path / "tags.csv", sorted(few.parent.glob("images/*"))
    cli("predict", model, *images[:5], "--out", out)
    out.write_text(out.read_text().replace(",red,", ",pink,"))
    assert cli("predict", model, *images, "--out", out, "--resume").code == 0
    assert cli("predict", model, *images, "--out", out).code == 2
    assert ",pink," in out.read_text()


def test_an_interrupted_predict_can_also_start_again(few, tmp_path, cli, monkeypatch):
    from potstill.runtime.predictor import Predictor

    def interrupted(self, sources, embeddings, by_class):
        yield from self.label_batch([next(sources)], embeddings=embeddings, by_class=by_class)
        raise KeyboardInterrupt

    arguments = ["predict", handmade(tmp_path / "model"), few.parent / "images", "--out", out := tmp_path / "tags.csv"]
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "label_all", interrupted)
        cli(*arguments)
    assert len(out.read_text().splitlines()) == 2
    assert (cli(*arguments).code, len(out.read_text().splitlines())) == (0, 31)


@pytest.mark.parametrize("edit", [{"classes": ["red", "green", "blue"]}, {"name": "hue"}, {"abstain_below": 0.99}])
def test_a_manifest_that_does_not_describe_its_onnx_file_is_refused(few, tmp_path, cli, edit):
    path = handmade(tmp_path / "model", colour()) / "potstill.json"
    manifest = json.loads(path.read_text())
    manifest["spec"]["heads"][0] |= edit
    path.write_text(json.dumps(manifest))
    result = cli("predict", path.parent, few.parent / "images")
    assert (result.code, "they differ in `spec.heads`" in result.err) == (2, True)


def test_a_lone_file_takes_its_precision_in_any_case_and_has_its_models_id():
    assert potstill.load(MODEL / "model.fp32.onnx", precision="FP32").model_id == potstill.load(MODEL).model_id
