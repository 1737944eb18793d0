"""Whatever shapes a stored result must change its key, or a run would get another run's result.

The cases follow from the recipe's schema. A new setting fails here until it is in `CHANGES` or in `SHAPES_NOTHING`.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args, get_origin
from unittest.mock import Mock

import numpy as np
import pytest
import timm
from PIL import Image
from safetensors.torch import load_file, save_file

import potstill
from potstill.config import Recipe, TableSettings
from potstill.config.base import Settings
from potstill.student.search import Search
from potstill.student.training import StudentTraining
from potstill.teachers.tuning import Tuning
from tests.support import photo, read_rows, write_photos, write_rows, write_table

RECIPE = {
    "preset": "fast",
    "device": "cpu",
    "data": {"source": "labels.csv", "labels": ["colour"], "white": 4095},
    "augment": {"flip": False},
    "teachers": [{"name": "teacher", "backbone": "vit", "size": 32, "mode": "full"}],
    "student": {"backbone": "vit", "size": 32, "control_rates": [1], "same_room": False},
}

# The stored results. A view is the teacher's features of an augmented photo, and the probe is its fitted heads.
TUNED = {"teacher", "student"}
FITTED = TUNED | {"probe"}
EMBEDDED = FITTED | {"features", "view"}
STUDENTS = {"student", "control"}
TRAINED = FITTED | STUDENTS
EVERYTHING = EMBEDDED | STUDENTS


@dataclass(frozen=True)
class Change:
    """Another value for a setting, and the results that it shapes."""

    value: Any
    results: set[str]
    given: dict[str, Any] = field(default_factory=dict)
    """What the recipe needs for this setting to have an effect."""


@dataclass(frozen=True)
class Edit:
    """A change to a file that the recipe names, under the same path."""

    apply: Callable[[], None]
    results: set[str]
    given: dict[str, Any] = field(default_factory=dict)


def backbone_changes(section, results, given=None):
    values = {"backbone": "other-vit", "size": 48, "blocks": 1, "pooling": "mean"}
    return {f"{section}.{key}": Change(value, results, given or {}) for key, value in values.items()}


def training_changes(section, of_heads, of_tuning):
    def change(value, results, **given):
        return Change(value, results, {f"{section}.{key}": value for key, value in given.items()})

    changes = {
        "hidden": change(8, of_heads),
        "label_smoothing": change(0.1, of_heads),
        "balance": change("sampling", of_heads, balance="loss"),
        "balance_heads": Change(["tags"], of_heads, TWO_HEADS | {f"{section}.balance": "loss"}),
        "transport_weight": change(0.2, of_heads, transport_weight=0.5),
        "transport_blur": change(1, of_heads, transport_weight=0.5),
        "epochs": change(3, of_tuning),
        "batch_size": change(8, of_tuning),
        "learning_rate": change(0.02, of_tuning),
        "weight_decay": change(0.2, of_tuning),
        "update_batch_norm": change(True, of_tuning),
        "schedule": change("step", of_tuning),
        "layer_decay": change(0.5, of_tuning),
        "sam_radius": change(0.05, of_tuning),
        "accumulate": change(2, of_tuning),
        "checkpointing": change(True, of_tuning),
        "patch_dropout": change(0.5, of_tuning),
        "tuned_blocks": change(1, of_tuning),
        "store_activations": change(True, of_tuning),
        "views": change(2, of_tuning, store_activations=True),
    }
    return {f"{section}.{key}": value for key, value in changes.items()}


TWO_HEADS = {"data.labels": ["colour", "tags"]}
THREE_HEADS = {"data.labels": ["colour", "tags", "marks"], "data.empty": "none"}
DEPENDENT = THREE_HEADS | {"heads.colour": {"parent": "tags", "when": ["sky"]}}
LORA = {"teachers.0.mode": "lora"}
TEXT = {"teachers.0.backbone": "whole-siglip"}
TRANSPORT = {"teachers.0.transport_weight": 0.5, "student.transport_weight": 0.5}
COST_FILE = TRANSPORT | {"heads.colour.cost_file": "costs.csv"}
HEAD_TASK = THREE_HEADS | {"teachers.0.auxiliary": [{"head": "tags"}]}
TAGGER = {"teachers.0.auxiliary": [{"backbone": "classifier"}]}
STAGE = {"teachers.0.stages": [{"data": {"source": "more/labels.csv", "labels": ["colour"]}}]}
CANDIDATE = {"student.candidates": [{"backbone": "vit", "size": 32}]}
AUGMENT = {"min_crop": 0.8, "flip": True, "jitter": 0.1, "colour": 0.1, "rotation": 10, "perspective": 0.1}

CHANGES = {
    "training_precision": Change("bf16", EVERYTHING),
    "seed": Change(1, STUDENTS),
    "seeds": Change(2, TUNED | STUDENTS),
    "data.source": Change("more/labels.csv", TRAINED),
    "data.root": Change("more", TRAINED, {"data.source": "short.csv"}),
    "data.labels": Change(["tags"], TRAINED),
    "data.group": Change("listing", TRAINED),
    "data.empty": Change("unknown", TRAINED, {"data.labels": ["marks"], "data.empty": "none"}),
    "data.rooms": Change("listing", TRAINED),
    "data.pairs": Change("pairs.csv", TRAINED),
    "data.others": Change([{"source": "more/labels.csv", "labels": ["colour"]}], TRAINED),
    "data.unlabelled": Change(["more/images"], {"student"}),
    "data.val_share": Change(0.4, TRAINED),
    "data.test_share": Change(0.4, TRAINED),
    "data.pad": Change(True, EVERYTHING),
    "data.white": Change(65535, EVERYTHING),
    "data.drop_suspects": Change(True, TRAINED, {"data.source": "noisy.csv"}),
    "heads.colour.parent": Change("marks", TRAINED, DEPENDENT),
    "heads.colour.when": Change(["floor"], TRAINED, DEPENDENT),
    "heads.colour.words": Change({"green": ["grass"]}, FITTED, TEXT),
    "heads.colour.costs": Change("text", TRAINED, TEXT | TRANSPORT),
    "heads.colour.cost_file": Change("costs.csv", TRAINED, TRANSPORT),
    **{f"augment.{key}": Change(value, {"view"} | TUNED | STUDENTS) for key, value in AUGMENT.items()},
    "teachers": Change([*RECIPE["teachers"], {"backbone": "other-vit", "size": 32}], {"student"}),
    **backbone_changes("teachers.0", EMBEDDED),
    **training_changes("teachers.0", FITTED, TUNED),
    "teachers.0.mode": Change("lora", TUNED, {"teachers.0.learning_rate": 0.01}),
    "teachers.0.lora_rank": Change(2, TUNED, LORA),
    "teachers.0.lora_blocks": Change(1, TUNED, LORA),
    "teachers.0.text_start": Change(False, FITTED, TEXT),
    "teachers.0.auxiliary.0.head": Change("marks", TUNED, HEAD_TASK),
    "teachers.0.auxiliary.0.backbone": Change("other-vit", TUNED, TAGGER),
    "teachers.0.auxiliary.0.weight": Change(2, TUNED, TAGGER),
    "teachers.0.auxiliary.0.ratio": Change(2, TUNED, HEAD_TASK),
    "teachers.0.stages.0.data": Change({"source": "short.csv", "root": "more"}, TUNED, STAGE),
    "teachers.0.stages.0.epochs": Change(2, TUNED, STAGE),
    "teachers.0.stages.0.learning_rate": Change(0.02, TUNED, STAGE),
    "teachers.0.refit_heads": Change(True, {"student"}),
    **backbone_changes("student", STUDENTS),
    **training_changes("student", STUDENTS, STUDENTS),
    "student.alpha": Change(0.5, {"student"}),
    "student.temperature": Change(4, {"student"}),
    "student.embedding_weight": Change(1, {"student"}),
    "student.online": Change(True, {"student"}),
    "student.heads": Change(["tags"], STUDENTS, TWO_HEADS),
    "student.control_rates": Change([0.5], {"control"}),
    "student.control_same_steps": Change(True, {"control"}, {"data.unlabelled": ["more/images"]}),
    "student.refit": Change(True, {"student"}),
    **backbone_changes("student.candidates.0", STUDENTS, CANDIDATE),
    "student.candidates.0.learning_rate": Change(0.02, STUDENTS, CANDIDATE),
    "student.candidates.0.layer_decay": Change(0.5, STUDENTS, CANDIDATE),
    "student.candidates.0.patch_dropout": Change(0.5, STUDENTS, CANDIDATE),
    "student.candidates.0.tuned_blocks": Change(1, STUDENTS, CANDIDATE),
    "student.candidates.0.epoch_share": Change(0.5, STUDENTS, CANDIDATE),
    "student.max_unlabelled": Change(5, {"student"}, {"data.unlabelled": ["more/images"]}),
}

AFTER_TRAINING = "It is applied to the trained model anew in each run."
CHOOSES_CANDIDATE = "It only chooses among the candidates, and each of those has its own key."
SHAPES_NOTHING = {
    "preset": "It only gives other settings their values.",
    "device": "It changes only the rounding, and a result from one device serves on another.",
    "data.skip_missing": "Without it, the run stops instead of giving another result.",
    "heads.colour.threshold": AFTER_TRAINING,
    "heads.colour.precision": AFTER_TRAINING,
    "heads.colour.withhold_unfamiliar": AFTER_TRAINING,
    "teachers.0.name": "It only labels results.",
    "teachers.0.save": "It only copies the finished teacher into the run's folder.",
    "student.view_minutes": "`prepare` replaces it with a number of `views`.",
    "minutes": "The run replaces it with other teachers, epochs and numbers of photos, which are in the keys.",
    "teachers.0.tune_on_demand": "A teacher whose tuning is skipped has the key of the frozen one.",
    "teachers.0.on_demand": "It changes the ensemble's members or its stand-in, which are in the ensemble's key.",
    "student.max_drop": CHOOSES_CANDIDATE,
    "student.serve_on": CHOOSES_CANDIDATE,
    "student.min_images_per_second": CHOOSES_CANDIDATE,
    "student.max_latency_ms": CHOOSES_CANDIDATE,
    "student.finalists": CHOOSES_CANDIDATE,
    "student.embedding": "It only decides whether the embedding heads, which have their own keys, are fitted.",
    "student.unfamiliar_share": "It only shapes the `unfamiliar` head, and is in that head's own key.",
    "export.precisions": AFTER_TRAINING,
    "export.sample_images": AFTER_TRAINING,
    "export.parity": AFTER_TRAINING,
    "report.learning_curve": "It fits probes on less data, and the data is in their keys.",
    "report.price_per_hour": "It is only reported.",
    "report.loggers": "They only receive the training curves.",
    "report.mlflow_experiment": "It only says where the finished run is logged.",
    "report.register_as": "It only names the finished model.",
    "sweep": "A run ignores it.",
}


def relabel(table):
    rows = read_rows(Path(table).resolve())
    for row in rows[:6]:
        row["colour"] = "red"
    write_rows(Path(table), rows)


def replace_photos(folder):
    for number, path in enumerate(sorted(Path(folder).glob("*.jpg"))[:6]):
        photo(9000 + number).save(path)


def change_weights(backbone):
    path = Path(backbone, "model.safetensors")
    save_file({name: 0.9 * weight for name, weight in load_file(path).items()}, path, {"format": "pt"})


def change_preprocessing(backbone):
    path = Path(backbone, "config.json")
    config = json.loads(path.read_text())
    config["pretrained_cfg"]["mean"] = [0.1, 0.2, 0.3]
    path.write_text(json.dumps(config))


def write_costs(path, cost):
    rows = [["", "blue", "green", "red"], ["blue", 0, cost, 1], ["green", 1, 0, 1], ["red", 1, 1, 0]]
    write_table(Path(path), rows)


READY = {"teachers": [{"backbone": "classifier", "mode": "ready"}]}
ZERO_SHOT = {"teachers": [{"backbone": "whole-siglip", "mode": "zero_shot"}]}
UNLABELLED = {"data.unlabelled": ["more/images"]}
EDITS = {
    "labels": Edit(lambda: relabel("labels.csv"), TRAINED),
    "photos": Edit(lambda: replace_photos("images"), TRAINED),
    "unlabelled photos": Edit(lambda: replace_photos("more/images"), {"student"}, UNLABELLED),
    "labels of a stage": Edit(lambda: relabel("more/labels.csv"), TUNED, STAGE),
    "costs": Edit(lambda: write_costs("costs.csv", 0.2), TRAINED, COST_FILE),
    "backbone weights": Edit(lambda: change_weights("vit"), EVERYTHING),
    "backbone preprocessing": Edit(lambda: change_preprocessing("vit"), EVERYTHING),
    "weights of a tagger": Edit(lambda: change_weights("classifier"), TUNED, TAGGER),
    "weights of a ready teacher": Edit(lambda: change_weights("classifier"), {"features", "student"}, READY),
    "weights of a zero-shot teacher": Edit(lambda: change_weights("whole-siglip"), {"features", "student"}, ZERO_SHOT),
}


def settings_of(model, prefix=""):
    """Each setting's dotted key. A list of sections is entered at its first item, and `heads` at `colour`."""
    for name, definition in model.model_fields.items():
        key, annotation = prefix + name, definition.annotation
        item = {list: "0.", dict: "colour."}.get(get_origin(annotation), "")
        section = get_args(annotation)[-1] if item else annotation
        is_section = isinstance(section, type) and issubclass(section, Settings)
        # Further tables have the settings of `data`, and the same code reads them.
        if is_section and section is not TableSettings and key not in SHAPES_NOTHING:
            yield from settings_of(section, f"{key}.{item}")
        else:
            yield key


SETTINGS = [*settings_of(Recipe), "teachers"]


def store_keys(overrides):
    """By result, the keys that a run asks the store for. No backbone is tuned, exported or timed."""
    keys = defaultdict(set)

    def tuned_teacher(tuning):
        keys["probe"].add(tuning.frozen.key)
        keys["teacher"].add(tuning.key)
        return replace(tuning.frozen, key=tuning.key, tuned=True)

    def trained_model(training):
        keys["student" if training.ensemble else "control"].add(training.key)
        return Mock(val_score=0, val_loss=0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tuning, "teacher", tuned_teacher)
        patch.setattr(StudentTraining, "model", trained_model)
        patch.setattr(StudentTraining, "refitted", lambda training, _: trained_model(replace(training, refit_epochs=1)))
        patch.setattr("potstill.student.candidates.trial_export", Mock())
        patch.setattr("potstill.student.search.Trials", Mock())
        patch.setattr(Search, "run", lambda search: (Mock(plan=search.plan.students[0]), ""))
        patch.setattr(Search, "summary", Mock())
        patch.setattr(Search, "needs_no_tuning", lambda *_: False)
        patch.setattr("potstill.student.distill.with_unfamiliar", lambda model, _: model)
        plan = potstill.prepare(RECIPE, overrides=overrides)
        potstill.distill(plan, potstill.build_ensemble(plan, potstill.train_teachers(plan)))

    giving_keys = replace(plan.context, store=SimpleNamespace(rows=lambda _kind, key, *_: key))
    for result, view in (("features", 0), ("view", 1)):
        keys[result].add(plan.teachers[0].embedder.features(plan.data.train.photos, giving_keys, view))
    return keys


@pytest.fixture(scope="module")
def files(backbones, tmp_path_factory):
    """A folder with all that the recipe and its changes name."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ("classifier", "whole-siglip"):
        shutil.copytree(backbones / name, folder / name)
    tiny = {"embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 10}
    timm.models.save_for_hf(
        timm.create_model("test_vit", **tiny), folder / "vit", model_args=tiny, safe_serialization=True
    )
    change_weights(shutil.copytree(folder / "vit", folder / "other-vit"))
    write_costs(folder / "costs.csv", 0.5)

    more = read_rows(write_photos(folder / "more", 40, first=1000))
    rows = read_rows(write_photos(folder, 60))
    for number, row in enumerate(rows):
        row["path"] = f"images/{Path(row['path']).name}"
        row["marks"] = ("sky", "floor", "sky|floor", "", "-")[number % 5]
    for number, row in enumerate(rows[-4:]):
        row["path"] = f"images/deep-{number}.png"
        Image.fromarray(16 * np.array(photo(2000 + number).convert("L"), np.uint16)).save(folder / row["path"])
    write_rows(folder / "labels.csv", rows)
    write_rows(folder / "noisy.csv", [row | {"colour": "red"} for row in rows[:30:9]] + rows[1:30:9] + rows[30:])
    pairs = [[first["path"], second["path"], 1] for first, second in zip(rows[:10], rows[10:20], strict=True)]
    write_table(folder / "pairs.csv", [["first", "second", "same"], *pairs])

    # Under either `root`, this table's paths lead to photos, but not to the same ones.
    for row, other in zip(rows, more, strict=False):
        shutil.copy(other["path"], folder / "more" / row["path"])
    write_rows(folder / "short.csv", rows[: len(more)])
    return folder


@pytest.fixture(scope="module")
def keys_by_context():
    """The keys before a change, which many cases share."""
    return {}


@pytest.fixture(autouse=True)
def in_folder(files, monkeypatch):
    # One step fits heads well enough here. The store is this file's alone, so that no other test gets those heads.
    monkeypatch.setattr("potstill.training.linear_probe._ITERATIONS", 1)
    monkeypatch.setattr("potstill.training.linear_probe._PENALTIES", [0.1])
    monkeypatch.setenv("POTSTILL_STORE", str(files.with_name("keys-store")))
    monkeypatch.chdir(files)


@pytest.mark.parametrize("name", [*(key for key in SETTINGS if key not in SHAPES_NOTHING), *EDITS])
def test_what_shapes_a_stored_result_changes_its_key(name, files, keys_by_context, tmp_path, monkeypatch):
    case = CHANGES.get(name) or EDITS.get(name)
    assert case, f"Give {name} another value in CHANGES, or a reason in SHAPES_NOTHING."
    if isinstance(case, Edit):
        monkeypatch.chdir(shutil.copytree(files, tmp_path / "edited"))
        before = store_keys(case.given)
        case.apply()
        after = store_keys(case.given)
    else:
        context = json.dumps(case.given)
        if context not in keys_by_context:
            keys_by_context[context] = store_keys(case.given)
        before, after = keys_by_context[context], store_keys(case.given | {name: case.value})
    stale = {result for result in case.results if after[result] <= before[result]}
    assert not stale


def test_the_same_recipe_and_files_have_the_same_keys_in_any_folder(files, tmp_path, monkeypatch):
    """Otherwise a key would seem to change with every setting."""
    given = TRANSPORT | HEAD_TASK | STAGE | UNLABELLED
    here = store_keys(given)
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "moved"))
    assert store_keys(given) == here
    assert here.keys() == EVERYTHING


def test_each_listed_setting_exists_and_is_listed_once():
    assert CHANGES.keys() | SHAPES_NOTHING.keys() <= set(SETTINGS)
    assert not CHANGES.keys() & SHAPES_NOTHING.keys()
