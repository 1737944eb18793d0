from pathlib import Path

import pytest

from potstill.config.files import read_yaml, validate
from potstill.config.policy import Policy
from potstill.config.resolve import recipe_yaml, resolve_recipe
from potstill.errors import BadInput
from potstill.store import make_key
from tests.support import ROOT


def resolve(source=Path("labels.csv"), *overrides, preset=None):
    return resolve_recipe(source, preset, "fast", {}, overrides)


@pytest.mark.parametrize("preset", ["fast", "balanced", "best"])
def test_a_resolved_recipe_resolves_to_itself(preset, tmp_path):
    recipe = resolve(preset=preset)
    (tmp_path / "recipe.yaml").write_text(recipe_yaml(recipe))
    assert make_key(resolve(tmp_path / "recipe.yaml")) == make_key(recipe)
    assert "lora" in [teacher.mode for teacher in recipe.teachers]


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_worked_files_load(path):
    loaded = validate(Policy, read_yaml(path), path.name) if "policy" in path.name else resolve(path)
    assert loaded.model_fields_set


def test_an_option_of_zero_counts_as_given():
    assert (
        resolve_recipe(Path("a.csv"), None, "fast", {"data.test_share": 0, "data.labels": None}, ()).data.test_share
        == 0
    )


def test_text_is_read_as_the_schema_means_it(tmp_path):
    text = "data: {source: photos/labels.csv, labels: [no, 010]}\nstudent: {learning_rate: 1e-4}\naugment: {flip: no}\n"
    (tmp_path / "recipe.yaml").write_text(text)
    recipe = resolve(
        tmp_path / "recipe.yaml",
        "teachers.dinov2.epochs=7",
        "teachers.0.size=64",
        "preset=FAST",
        "teachers.0.mode=LoRA",
    )
    assert (recipe.data.labels, recipe.student.learning_rate, recipe.augment.flip) == (["no", "010"], 1e-4, False)
    assert (recipe.preset, recipe.teachers[0].mode) == ("fast", "lora")
    assert recipe.data.source == tmp_path / "photos/labels.csv"
    assert (recipe.teachers[1].epochs, recipe.teachers[0].size) == (7, 64)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("student.epoch=3", "unknown key 'student.epoch'. Did you mean 'epochs'"),
        ("teachers.0.mod=lora", "Did you mean 'mode'"),
        ("student.alpha=2", "student.alpha.*less than or equal to 1"),
        ("student.learning_rate=nan", "student.learning_rate"),
        ("teachers.dino.size=64", "Did you mean 'dinov2'"),
        ("teachers=[a/b, c/b]", "two teachers are named 'b'"),
        ("student={max_latency_ms: }", "student.max_latency_ms"),
        ("student.epochs", "KEY=VALUE"),
        ("student={size: 64, size: 32}", "given twice"),
        ("student=[", "Correct the YAML"),
    ],
)
def test_a_bad_setting_is_refused_by_name(override, message):
    with pytest.raises(BadInput, match=message):
        resolve(Path("labels.csv"), override)
