import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from potstill.config import HeadSettings, TableSettings, TeacherSettings
from potstill.data.joining import stage_catalog
from potstill.errors import BadInput
from potstill.models.backbones import to_images
from potstill.models.classifier import build_classifier
from potstill.models.text import class_vectors
from potstill.store import Store
from potstill.teachers.costs import prototype_costs, stated_costs
from potstill.teachers.planning import make_trainable, plan_teacher
from potstill.teachers.saving import save_teacher
from potstill.teachers.training import train_teacher
from potstill.training.criterion import Criterion
from potstill.training.dataset import TrainSet
from potstill.training.loop import fit
from tests.support import read_rows, write_photos, write_rows, write_table


@pytest.fixture
def planned(plan, backbones):
    def make(name, stage_data=(), **settings):
        complete = TeacherSettings(**{"backbone": str(backbones / name), "size": 32, "epochs": 1} | settings)
        return plan_teacher(complete, plan.data.train.heads, plan.context.store, stages=stage_data)

    return make


@pytest.fixture
def exact(plan, tmp_path, monkeypatch):
    """A context that computes in FP32, and on which each epoch seems better than the last."""
    losses = iter(range(0, -100, -1))
    monkeypatch.setattr("potstill.training.context.fast_dtype", lambda *_: torch.float32)
    monkeypatch.setattr("potstill.training.loop.calibrated_loss", lambda *_: next(losses))
    return replace(plan.context, store=Store(tmp_path / "store"))


@pytest.mark.parametrize("name", ["vit", "siglip", "dinov2", "ijepa", "radio"])
def test_lora_from_stored_activations_matches_the_uncached_loss_and_gradient(planned, plan, exact, name):
    teacher_plan, train = (
        planned(name, mode="lora", lora_blocks=1, store_activations=True, checkpointing=True),
        plan.data.train,
    )
    model = build_classifier(teacher_plan.source, teacher_plan.settings.architecture, train.heads)
    make_trainable(teacher_plan, model.backbone)
    tuned = [weight for weight in model.backbone.parameters() if weight.requires_grad]
    for weight in tuned:
        torch.nn.init.normal_(weight, std=0.2)
    train_set = TrainSet(train, teacher_plan.training_embedder, teacher_plan.settings, 0, exact)
    batch, pixels = train_set.batch(np.arange(16), 0), torch.from_numpy(train.photos.first_pixels(16, 32, exact.store))
    plain = model.backbone(to_images(pixels))
    model.backbone.save_memory()
    model.train()
    stored = train_set.embedder.apply(model.backbone, batch["inputs"], None)
    losses = [Criterion(train_set)(features, model.heads(features), batch) for features in (stored, plain)]
    assert batch["inputs"].dtype == torch.float16
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-3)
    gradients = [torch.cat([part.flatten() for part in torch.autograd.grad(loss, tuned)]) for loss in losses]
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


def test_full_tuning_of_the_last_block_leaves_the_others_alone(planned, plan, exact):
    teacher_plan = planned(
        "dinov2", mode="full", tuned_blocks=1, store_activations=True, learning_rate=0.01, refit_heads=True
    )
    before, teacher = (
        teacher_plan.embedder.load().state_dict(),
        train_teacher(teacher_plan, plan.data.train, plan.data.val, exact),
    )
    changed = [
        name for name, after in teacher.embedder.load().state_dict().items() if not torch.equal(before[name], after)
    ]
    assert {re.match(r"net\.(encoder\.layer\.\d+|\w+)", name)[1] for name in changed} == {
        "encoder.layer.1",
        "layernorm",
    }
    pixels = torch.from_numpy(plan.data.val.photos.pixels(32, exact.store)[:])
    stored = teacher.embedder.features(plan.data.val.photos, exact)[:]
    assert stored == pytest.approx(teacher.embedder.load()(to_images(pixels)).detach().numpy(), abs=0.01)


def test_a_stage_covers_some_classes_skips_held_out_photos_and_hands_on_its_weights(
    planned, plan, exact, tmp_path, monkeypatch
):
    rows = [row for row in read_rows(write_photos(tmp_path, 60, first=5000)) if row["colour"] != "red"]
    rows += [{"path": plan.data.test.photos.paths[0], "colour": "blue"}]
    data = TableSettings(source=write_rows(tmp_path / "noisy.csv", rows, ["path", "colour"]))
    stage = stage_catalog(data, replace(plan.data.catalog, notes=[]), exact.store)
    assert plan.data.test.photos.ids[0] not in stage.photos.ids
    assert (stage.targets["colour"] >= 0).all(axis=0).tolist() == [True, True, False]
    states = []

    def recorded(name, model, *arguments, **options):
        states.append(model.changing_state())
        fit(name, model, *arguments, **options)
        states.append(model.changing_state())

    monkeypatch.setattr("potstill.teachers.tuning.fit", recorded)
    teacher_plan = planned("vit", [stage], mode="lora", stages=[{"data": data}], weight_decay=0)
    train_teacher(teacher_plan, plan.data.train, plan.data.val, exact)
    start, staged, resumed, _ = states
    assert all(torch.equal(staged[name], resumed[name]) for name in staged)
    assert (start["heads.layers.0.bias"] != staged["heads.layers.0.bias"]).tolist() == [True, True, False]


def test_a_classifiers_answers_steer_the_tuning_and_leave_no_head_behind(planned, plan, exact, backbones):
    tasks = ([], [{"backbone": str(backbones / "classifier"), "weight": 5}])
    plain, helped = (
        train_teacher(planned("vit", mode="lora", auxiliary=auxiliary), plan.data.train, plan.data.val, exact)
        for auxiliary in tasks
    )
    assert helped.heads.specs == plain.heads.specs
    assert not np.allclose(*(teacher.embedder.features(plan.data.val.photos, exact)[:] for teacher in (plain, helped)))


def test_zero_shot_scores_are_the_whole_models_own(planned, plan, exact, backbones, monkeypatch):
    import transformers

    monkeypatch.setattr("potstill.models.text._TEMPLATES", ["{}"])
    teacher_plan, photos = planned("whole-siglip", mode="zero_shot"), plan.data.val.photos
    logits = train_teacher(teacher_plan, plan.data.train, plan.data.val, exact).logits(photos, exact)["colour"]
    ids = transformers.AutoTokenizer.from_pretrained(teacher_plan.source.folder)(
        ["blue", "green", "red"], padding="max_length", max_length=8
    )
    pixels = to_images(torch.from_numpy(photos.pixels(32, exact.store)[:])) / 127.5 - 1
    whole = transformers.AutoModel.from_pretrained(teacher_plan.source.folder)(torch.tensor(ids.input_ids), pixels)
    assert logits == pytest.approx(whole.logits_per_image.detach().numpy(), abs=1e-4)
    assert [planned(name).settings.text_start for name in ("whole-siglip", "siglip")] == [True, False]
    with pytest.raises(BadInput, match="no text tower"):
        planned("dinov2", text_start=True)


def test_costs_are_one_minus_the_mean_cosine_similarity(planned, plan, tmp_path):
    teacher_plan, train, head = planned("whole-siglip"), plan.data.train, plan.data.train.heads[0]
    features = torch.nn.functional.normalize(
        torch.from_numpy(teacher_plan.embedder.features(train.photos, plan.context)[:])
    )
    blue, _, red = (features[train.targets["colour"][:, at] == 1][:8] for at in range(3))
    costs = prototype_costs(head, teacher_plan, train, plan.context)
    assert (costs[0, 2], *costs.diagonal()) == pytest.approx((1 - (blue @ red.T).mean().item(), 0, 0, 0), abs=1e-5)
    by_word = [
        class_vectors(teacher_plan.source, head, {"green": [word]}, plan.context.store) for word in ("green", "grass")
    ]
    costs = stated_costs(
        head, HeadSettings(costs="text", words={"Green": ["green", "grass"]}), [teacher_plan], plan.context
    )
    assert costs[0, 1] == pytest.approx(1 - np.mean([vectors[0] @ vectors[1] for vectors in by_word]), abs=1e-5)
    rows = [["", "Red", "blue", "green"], ["green", 0.3, "0,4", 0], ["red", 0, 0.1, 0.2], ["blue", 0.5, 0, 0.6]]
    costs = stated_costs(head, HeadSettings(cost_file=write_table(tmp_path / "costs.csv", rows)), [], plan.context)
    assert costs == pytest.approx(np.array([[0, 0.6, 0.5], [0.4, 0, 0.3], [0.1, 0.2, 0]]))
    with pytest.raises(BadInput, match=r"line 4: the cost under 'green' is 'high'"):
        rows[3][3] = "high"
        stated_costs(head, HeadSettings(cost_file=write_table(tmp_path / "costs.csv", rows)), [], plan.context)


PLAIN_LOADING = """
import json, sys, numpy, timm, torch, transformers
from PIL import Image
sys.modules["potstill"] = None
image = Image.open(sys.argv[1])
for folder in sys.argv[2:]:
    if "architecture" in json.load(open(f"{folder}/config.json")):
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        logits = model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None])
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(folder)
        assert list(model.config.id2label.values()) == ["blue", "green", "red"]
        logits = model(**transformers.AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")).logits
    numpy.save(f"{folder}/logits.npy", logits.detach())
"""


@pytest.mark.slow
def test_saved_teachers_load_in_plain_timm_and_transformers(planned, plan, exact, tmp_path):
    teachers = {
        "vit": {"mode": "lora", "pooling": "mean", "blocks": 2},
        "cnn": {"mode": "full"},
        "dinov2": {"mode": "lora", "size": 48},
        "whole-siglip": {"mode": "full", "pooling": "mean"},
    }
    photos, expected = plan.data.val.photos.take([0]), {}
    Image.open(photos.paths[0]).resize((40, 30)).save(tmp_path / "photo.png")
    for name, settings in teachers.items():
        teacher_plan = planned(name, save=True, learning_rate=0.003, **settings)
        teacher = train_teacher(teacher_plan, plan.data.train.take(np.arange(64)), plan.data.val, exact)
        save_teacher(teacher_plan.settings, teacher_plan.source, teacher, tmp_path, pad=False)
        pixels = np.array(
            Image.open(tmp_path / "photo.png").resize((teacher_plan.embedder.size,) * 2, Image.Resampling.BILINEAR)
        )
        features = teacher.embedder.load()(to_images(torch.from_numpy(pixels[None])))
        expected[tmp_path / name / "colour"] = teacher.heads(features)["colour"].detach().numpy()
    subprocess.run([sys.executable, "-c", PLAIN_LOADING, tmp_path / "photo.png", *expected], check=True)
    for folder, logits in expected.items():
        assert np.load(folder / "logits.npy") == pytest.approx(logits, abs=0.05)
    with pytest.raises(BadInput, match="set `pooling` to mean for SigLIP"):
        planned("siglip", save=True)
