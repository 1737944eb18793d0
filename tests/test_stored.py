"""A model folder as each format version wrote it. They are never regenerated: every later release must open them."""

import shutil

import pytest

import potstill
from potstill.artifact import FORMAT_VERSION, Artifact
from potstill.config import Recipe
from potstill.config.files import validate
from tests.support import COLOURS, ROOT, photo, write_photos

MODELS = sorted(ROOT.glob("tests/stored/model-v*"))
each_version = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)


@each_version
@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_it_predicts(model, backend):
    rows = potstill.load(model, backend=backend, device="cpu").predict(photo(9000, colour) for colour in COLOURS)
    assert [row["colour"] for row in rows] == list(COLOURS)


@each_version
def test_it_serves_as_a_baseline_and_takes_new_exports(model, tmp_path):
    copy, table = shutil.copytree(model, tmp_path / "copy"), write_photos(tmp_path, 60, first=9000)
    assert (
        potstill.gate(copy, table, baseline=model, policy={"speed": {"max_slowdown": None}}, device="cpu")["verdict"]
        == "pass"
    )
    assert not potstill.export_model(copy, "fp16", data=table)["variants"]["fp16"]["parity"]["val"]["failures"]


def test_each_version_is_kept_and_its_recipe_still_resolves():
    manifests = [Artifact.open(model).manifest for model in MODELS]
    assert {manifest.format_version for manifest in manifests} == set(range(1, FORMAT_VERSION + 1))
    assert manifests[-1].spec.unfamiliar
    assert all(validate(Recipe, manifest.recipe, "stored").student.size == 32 for manifest in manifests)
