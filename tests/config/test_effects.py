"""Settings without an effect, and teachers that `--set` finds by a default name."""

import json

import pytest
import yaml

from potstill.config import TeacherSettings
from potstill.config.resolve import recipe_yaml, resolve_recipe
from potstill.errors import BadInput
from tests.support import ROOT

TUNING = {
    "stages": [{"data": {"source": "noisy.csv"}}],
    "auxiliary": [{"backbone": "a/tagger"}],
    "epochs": 3,
    "sam_radius": 0.05,
    "learning_rate": 0.01,
    "batch_size": 8,
    "store_activations": True,
    "refit_heads": True,
    "lora_rank": 4,
}


@pytest.fixture
def resolve(tmp_path):
    def resolved(values, *overrides):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"data": {"source": "labels.csv"}} | values))
        return resolve_recipe(tmp_path / "recipe.yaml", None, "fast", {}, overrides)

    return resolved


def teacher(**settings):
    return {"teachers": [{"name": "t", "backbone": "a/b"} | settings]}


@pytest.mark.parametrize("mode", [{}, {"mode": "frozen"}, {"mode": "zero_shot"}, {"mode": "ready"}])
def test_each_tuning_setting_is_refused_on_an_untuned_teacher(resolve, mode):
    with pytest.raises(BadInput) as refusal:
        resolve(teacher(**mode, **TUNING))
    for key in TUNING:
        assert f"teachers.t.{key} has no effect" in str(refusal.value)
    assert resolve(teacher(mode="lora", **TUNING)).teachers[0].epochs == 3


@pytest.mark.parametrize(
    ("values", "overrides", "message"),
    [
        (teacher(mode="full", lora_blocks=2), [], "lora_blocks.*Set `mode: lora`"),
        (teacher(mode="zero_shot", label_smoothing=0.1), [], "label_smoothing.*zero_shot"),
        (teacher(mode="ready", pooling="mean"), [], "pooling.*ready"),
        (teacher(mode="lora", views=2), [], "views.*store_activations"),
        (teacher(transport_blur=1), [], "transport_blur.*transport_weight"),
        ({"student": {"transport_blur": 1}}, [], "student.transport_blur"),
        ({"student": {"backbone": "a/b", "finalists": 2}}, [], "student.finalists.*candidates"),
        ({"student": {"online": True, "views": 3}}, [], "student.views.*online"),
        ({"student": {"view_minutes": 1, "views": 3}}, [], "student.views.*view_minutes"),
        ({"student": {"alpha": 0, "temperature": 4}}, [], "student.temperature.*alpha"),
        ({"heads": {"room": {"costs": "text"}}}, [], "heads.room.costs.*transport_weight"),
        ({}, ["teachers.siglip.epochs=3"], "teachers.siglip.epochs"),
        ({}, ["teachers.dinov2.tuned_blocks=2"], "tuned_blocks.*lora_blocks"),
        ({}, ["teachers.dinov2.epochs=3", "teachers.dinov2.mode=frozen"], "teachers.dinov2.epochs"),
        (teacher(epochs=3), ["teachers.t.size=64"], "teachers.t.epochs"),
    ],
)
def test_a_setting_without_an_effect_is_refused_with_its_cure(resolve, values, overrides, message):
    with pytest.raises(BadInput, match=message):
        resolve(values, *overrides)


def test_the_command_line_exits_with_2(cli, recipe, tmp_path):
    result = cli("run", recipe, "--out", tmp_path, "--until", "data", "--set", "teachers.siglip.sam_radius=0.05")
    assert (result.code, "teachers.siglip.sam_radius" in result.err) == (2, True)


def test_what_an_earlier_layer_leaves_over_is_reset(resolve):
    frozen = resolve({}, "teachers.dinov2.mode=frozen").teachers[1]
    assert frozen == TeacherSettings(name="dinov2", backbone=frozen.backbone, size=frozen.size)
    switched = resolve(teacher(mode="lora", **TUNING), "teachers.t.mode=frozen").teachers[0]
    assert switched == TeacherSettings(name="t", backbone="a/b")
    assert resolve({"preset": "balanced", "student": {"online": True}}).student.views == 0


def test_a_head_stays_auxiliary_when_its_teacher_is_switched_to_frozen(resolve):
    recipe = resolve(teacher(mode="lora", auxiliary={"head": "objects"}), "teachers.t.mode=frozen")
    assert [task.head for task in recipe.teachers[0].auxiliary] == ["objects"]


def test_defaults_are_never_refused_and_an_override_can_give_a_setting_its_effect(resolve):
    assert resolve(teacher(mode="ready", epochs=10, sam_radius=0, stages=[], balance=None)).teachers[0].epochs == 10
    assert resolve(teacher(epochs=3), "teachers.t.mode=full").teachers[0].epochs == 3


def test_a_resolved_recipe_keeps_its_leftovers_but_takes_no_new_ones(resolve):
    stored = yaml.safe_load(recipe_yaml(resolve({})))
    stored["teachers"][1]["mode"] = "frozen"
    stored["student"] |= {"backbone": "a/b", "finalists": 2}
    assert yaml.safe_load(recipe_yaml(resolve(stored))) == stored
    with pytest.raises(BadInput, match=r"teachers\.dinov2\.epochs"):
        resolve(stored, "teachers.dinov2.epochs=7")


@pytest.mark.parametrize("model", ["model-v1", "model-v2"])
def test_the_recipes_of_earlier_releases_run_with_their_leftovers(resolve, model):
    stored = json.loads((ROOT / "tests/stored" / model / "potstill.json").read_text())["recipe"]
    stored["teachers"][0] |= {"epochs": 2, "lora_blocks": 4}
    (frozen,) = resolve(stored).teachers
    assert (frozen.mode, frozen.epochs, frozen.lora_blocks) == ("frozen", 2, 4)


def test_a_sweep_may_vary_a_setting_together_with_what_gives_it_an_effect(resolve):
    search = {"teachers.t.lora_rank": [4, 16], "teachers.0.mode": ["frozen", "lora"]}
    values = teacher(epochs=3) | {"sweep": {"search": search}}
    assert resolve(values, "teachers.t.lora_rank=4", "teachers.0.mode=frozen").teachers[0].lora_rank == 8
    tuned = resolve(values, "teachers.t.lora_rank=4", "teachers.0.mode=lora").teachers[0]
    assert (tuned.lora_rank, tuned.epochs) == (4, 3)
    with pytest.raises(BadInput, match="lora_rank"):
        resolve(teacher() | {"sweep": {"search": {"teachers.t.lora_rank": [4, 16]}}}, "teachers.t.lora_rank=4")


@pytest.mark.parametrize("written", ["facebook/dinov2-small", {"backbone": "facebook/dinov2-small"}])
@pytest.mark.parametrize("address", ["dinov2-small", "1"])
def test_set_finds_a_teacher_that_has_no_name_of_its_own(resolve, written, address):
    changes = f"teachers.{address}.size=64", f"teachers.{address}={{mode: lora}}"
    changed = resolve({"teachers": ["a/b", written]}, *changes).teachers[1]
    assert changed == TeacherSettings(backbone="facebook/dinov2-small", size=64, mode="lora")


def test_a_default_name_outlasts_a_change_of_backbone_and_is_suggested():
    def with_teacher(*changes):
        overrides = ["teachers=[resnet18.a1_in1k]", *changes]
        return resolve_recipe(ROOT / "configs/quick.yaml", None, "fast", {}, overrides).teachers[0]

    changed = with_teacher("teachers.resnet18.backbone=a/b", "teachers.resnet18.size=64")
    assert (changed.backbone, changed.size) == ("a/b", 64)
    with pytest.raises(BadInput, match="Did you mean 'resnet18'"):
        with_teacher("teachers.resnet.size=64")


NAMED = {"student": {"backbone": "a/b", "size": 98, "learning_rate": 0.01, "epochs": 3}}


@pytest.mark.parametrize(
    ("values", "overrides", "student"),
    [
        ({}, [], ("auto", None, None, True)),
        ({}, ["student.size=96"], ("auto", 96, None, True)),
        ({}, ["student.backbone=a/b"], ("a/b", 144, None, False)),
        (NAMED, [], ("a/b", 98, 0.01, False)),
        (NAMED, ["student.max_drop=0"], ("auto", None, None, True)),
        (NAMED, ["student.backbone=auto", "student.size=64"], ("auto", 64, None, True)),
        ({}, ["student.backbone=a/b", "student.max_drop=1%"], ("a/b", 144, None, True)),
    ],
)
def test_a_search_replaces_only_a_backbone_that_an_earlier_layer_names(resolve, values, overrides, student):
    settings = resolve(values, *overrides).student
    assert (settings.backbone, settings.size, settings.learning_rate, settings.is_searched) == student
