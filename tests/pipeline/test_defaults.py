"""The run looks at the data before it trusts a default."""

import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw

import potstill
from potstill.config.resolve import resolve_recipe
from potstill.data.fingerprints import copies_any
from potstill.errors import BadInput
from potstill.pipeline.data import read_data
from tests.support import photo, read_rows, write_photos, write_rows, write_table


def small_recipe(folder, rows, backbones):
    values = {
        "preset": "fast",
        "device": "cpu",
        "data": {"source": str(write_table(folder / "labels.csv", rows))},
        "augment": {"min_crop": 0.9, "jitter": 0},
        "teachers": [{"name": "siglip", "backbone": str(backbones / "siglip")}],
        "student": {"backbone": str(backbones / "cnn"), "size": 32, "epochs": 1, "control_rates": []},
        "export": {"precisions": ["fp32"]},
        "report": {"learning_curve": []},
    }
    values["student"]["same_room"] = False
    (folder / "recipe.yaml").write_text(yaml.safe_dump(values))
    return folder / "recipe.yaml"


def planned(recipe, *overrides):
    return potstill.prepare(recipe, overrides=overrides)


def parts(folder, split, good, broken, first):
    """Broken parts are a little brighter, so the classes overlap and the decision depends on their weights."""
    rows = []
    for number in range(first, first + good + broken):
        is_broken = number >= first + good
        shift = np.random.default_rng([1, number]).normal(20 * is_broken, 10)
        pixels = np.asarray(photo(number, "green", size=(32, 32))) * 0.5 + 50 + shift
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        rows.append([f"{number}.png", "broken" if is_broken else "good", split])
    return rows


@pytest.fixture(scope="module")
def uneven(tmp_path_factory, backbones):
    folder = tmp_path_factory.mktemp("uneven")
    rows = [*parts(folder, "train", 200, 8, 0), *parts(folder, "val", 60, 3, 300), *parts(folder, "test", 40, 1, 400)]
    write_table(folder / "new.csv", [["path", "state", "split"], *parts(folder, "test", 60, 60, 500)])
    recipe = small_recipe(folder, [["path", "state", "split"], *rows], backbones)
    return folder, potstill.run(recipe, folder / "out")


def test_the_shipped_model_finds_the_rare_class(uneven):
    folder, _ = uneven
    classes = potstill.evaluate(folder / "out", folder / "new.csv")["heads"]["state"]["classes"]
    assert classes["broken"]["recall"] > 0.6
    assert classes["good"]["recall"] > 0.6


def test_one_rare_test_image_gives_a_wide_headline_beside_the_commonest_class(uneven):
    folder, summary = uneven
    score = summary["results"][-1]["heads"]["state"]
    assert score["high"] - score["low"] > 0.35
    assert score["metric"] == "balanced_accuracy"
    assert score["commonest_class"] == {"name": "good", "accuracy": 40 / 41, "balanced_accuracy": 0.5}
    for page in ("model/README.md", "report.html"):
        text = (folder / "out" / page).read_text()
        assert "scores 97.6% accuracy and 50.0% balanced accuracy" in text
        assert "worst class" in text


def test_the_data_stage_counts_the_rare_class_by_split(uneven, tmp_path):
    (note,) = potstill.run(uneven[0] / "recipe.yaml", tmp_path, until="data")["notes"]
    assert "broken (8 training, 3 validation and 1 test images)" in note
    assert "`balance: auto`" in note


def test_a_rare_class_without_validation_images_gets_some_from_training(uneven, tmp_path):
    rows = [row for row in read_rows(uneven[0] / "labels.csv") if (row["state"], row["split"]) != ("broken", "val")]
    overrides = {"data.source": write_rows(tmp_path / "labels.csv", rows)}
    notes = potstill.run(uneven[0] / "recipe.yaml", tmp_path / "out", overrides=overrides, until="data")["notes"]
    assert "broken (6 training, 2 validation and 1 test images)" in notes[-1]


def test_the_resolved_recipe_holds_the_choices_and_trains_nothing(uneven, tmp_path, monkeypatch):
    written = uneven[0] / "out/recipe.yaml"
    values = yaml.safe_load(written.read_text())
    assert values["augment"]["flip"] is True
    for model in (*values["teachers"], values["student"]):
        assert (model["balance"], model["balance_heads"]) == ("loss", ["state"])
    for step in ("student.training.fit", "training.linear_probe.LinearProbe.fit"):
        monkeypatch.setattr(f"potstill.{step}", lambda *_: pytest.fail("trained again"))
    again = potstill.run(written, tmp_path, until="student")
    assert again["results"][-1]["heads"] == uneven[1]["results"][-2]["heads"]


def test_even_classes_and_stated_settings_are_left_alone(plan, uneven):
    assert (plan.recipe.student.balance, plan.recipe.augment.flip, plan.context.uneven) == (None, True, ())
    stated = planned(uneven[0] / "recipe.yaml", "student.balance=null", "augment.flip=false").recipe
    assert (stated.student.balance, stated.teachers[0].balance, stated.augment.flip) == (None, "loss", False)
    with pytest.raises(BadInput, match=r"student\.balance_heads names 'stat'"):
        planned(uneven[0] / "recipe.yaml", "student.balance_heads=stat")
    with pytest.raises(BadInput, match=r"augment\.flip: write true, false or auto"):
        planned(uneven[0] / "recipe.yaml", "augment.flip=sometimes")


def arrows(folder, labels, count=160):
    """`labels` maps the directions in which the arrows point to their cells."""
    rows, random = [["path", "sign"]], np.random.default_rng(0)
    for number in range(count):
        direction = list(labels)[number % len(labels)]
        image, (x, y) = photo(number, "blue", size=(48, 48)), random.integers(16, 32, 2).tolist()
        across, down = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}[direction]
        corners = [(14, 0), (-10, 12), (-10, -12)]
        ImageDraw.Draw(image).polygon(
            [(x + a * across - b * down, y + a * down + b * across) for a, b in corners], "white"
        )
        image.save(folder / f"{number}.png")
        rows.append([f"{number}.png", labels[direction]])
    return rows


@pytest.mark.parametrize(
    ("labels", "flip"),
    [
        ({"left": "a", "right": "b"}, False),
        ({"left": "a", "right": "b", "up": "c", "down": "d"}, False),
        ({"left": "a|b", "right": "b", "up": "-"}, False),
        ({"up": "TurnLeft", "down": "turn right"}, False),
        ({"up": "right", "down": "wrong"}, True),
        ({"left": "across", "right": "across", "up": "upright", "down": "upright"}, True),
    ],
    ids=["twins", "some twins", "a tag", "names", "harmless names", "either way"],
)
def test_views_are_mirrored_only_where_that_keeps_the_label(labels, flip, tmp_path, backbones):
    plan = planned(small_recipe(tmp_path, arrows(tmp_path, labels), backbones))
    assert plan.recipe.augment.flip is flip
    assert plan.context.augment.flip is flip
    assert any(f"augment.flip={str(flip).lower()}" in note for note in plan.data.catalog.notes)


def taught_by(model, recipe, source, store):
    overrides = {"teachers": [{"name": "earlier", "backbone": str(model), "mode": "ready"}], "data.source": source}
    return read_data(resolve_recipe(recipe, None, "fast", {}, overrides), store)


def test_what_a_ready_teacher_has_seen_judges_nothing_and_stays_seen(trained, recipe, table, tmp_path, store):
    seen = np.load(trained.model / "seen.npy")
    old, new = read_rows(table)[:60], read_rows(write_photos(tmp_path, 60, first=1000))
    for number, row in enumerate(old):
        Image.open(row["path"]).resize((90, 68)).save(tmp_path / f"copy{number}.png")
        row["path"] = tmp_path / f"copy{number}.png"
    rows = [row | {"split": ("train", "val", "test")[at // 2 % 3]} for at, row in enumerate(old + new)]
    companion = next(row for row in rows[60:] if row["split"] == "test")
    companion["listing"] = rows[4]["listing"]
    data = taught_by(trained.model, recipe, write_rows(tmp_path / "mixed.csv", rows), store)
    held_out = data.val.photos + data.test.photos
    assert not copies_any(held_out.fingerprints, seen).any()
    assert companion["path"] in map(str, data.train.photos.paths)
    moved = (data.catalog.splits == 0).sum() - 40
    counts = next(note for note in data.catalog.notes if "ready teacher" in note).split()
    assert moved == sum(int(word) for word in counts if word.isdigit()) > 20
    assert np.isin(seen["id"], data.seen()["id"]).all()


def test_a_ready_teacher_on_its_own_data_validates_on_images_that_it_has_not_seen(trained, recipe, table, store):
    data = taught_by(trained.model, recipe, table, store)
    assert len(data.val)
    assert len(data.test)
    held_out = data.val.photos + data.test.photos
    assert not copies_any(held_out.fingerprints, np.load(trained.model / "seen.npy")).any()
