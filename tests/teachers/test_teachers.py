from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from potstill.config import TeacherSettings
from potstill.errors import BadInput
from potstill.models.backbones import build_backbone, to_images
from potstill.spec import Architecture, Head
from potstill.store import Store
from potstill.teachers.lora import add_adapters, merge_adapters
from potstill.teachers.planning import plan_teacher
from potstill.teachers.selection import HeldOutLogits, choose_weights
from potstill.teachers.training import train_teacher
from potstill.training.loop import fit

HEAD = Head(name="h", kind="single", classes=tuple("abcde"))


@pytest.mark.parametrize("name", ["vit", "eva", "siglip", "dinov2", "ijepa", "radio"])
def test_merged_adapters_equal_unmerged_ones_and_touch_only_queries_and_values(backbones, name):
    backbone, pixels = build_backbone(backbones / name, Architecture(size=112)), 255 * torch.rand(2, 3, 112, 112)
    before, plain = {key: value.clone() for key, value in backbone.state_dict().items()}, backbone(pixels)
    add_adapters(name, backbone, rank=4, blocks=1)
    tuned = [weight for weight in backbone.parameters() if weight.requires_grad]
    assert len(tuned) == 4
    for weight in tuned:
        torch.nn.init.normal_(weight, std=0.2)
    unmerged = backbone(pixels)
    changed, after = merge_adapters(backbone), backbone.state_dict()
    assert not torch.allclose(unmerged, plain, atol=1e-3)
    assert torch.allclose(backbone(pixels), unmerged, atol=1e-4)
    assert after.keys() == before.keys()
    assert changed == sorted(key for key in before if not torch.equal(before[key], after[key]))
    for key in changed:
        assert (
            torch.equal(before[key].chunk(3)[1], after[key].chunk(3)[1])
            if "qkv" in key
            else key.endswith(("q_proj.weight", "v_proj.weight", "query.weight", "value.weight"))
        )


def test_adapters_that_match_no_layer_are_refused_before_training(backbones):
    with pytest.raises(BadInput, match="no query and value projections"):
        plan_teacher(TeacherSettings(backbone=str(backbones / "cnn"), mode="lora"), (HEAD,), Store())


def test_adapters_that_get_no_gradient_are_refused(backbones):
    backbone = build_backbone(backbones / "vit", Architecture(size=32))
    backbone.net.blocks[-1].forward = lambda tokens, **_: tokens
    with pytest.raises(BadInput, match="gets no gradient"):
        add_adapters("vit", backbone, rank=4, blocks=None)


def test_a_reloaded_lora_teacher_scores_as_it_did_when_training_ended(plan, tmp_path, monkeypatch):
    val, context, at_the_end = plan.data.val, replace(plan.context, store=Store(tmp_path)), {}
    planned = plan_teacher(
        plan.teachers[1].settings.model_copy(update={"learning_rate": 0.01}), val.heads, context.store
    )
    losses = iter([3.0, 2.0, 1.0])

    def fit_and_score(name, model, *rest, **options):
        fit(name, model, *rest, **options)
        at_the_end.update(model(to_images(torch.from_numpy(val.photos.pixels(32, context.store)[:]))))

    monkeypatch.setattr("potstill.training.loop.calibrated_loss", lambda *_: next(losses))
    monkeypatch.setattr("potstill.training.context.fast_dtype", lambda *_: torch.float32)
    monkeypatch.setattr("potstill.teachers.tuning.fit", fit_and_score)
    train_teacher(planned, plan.data.train, val, context)
    reloaded = train_teacher(planned, plan.data.train, val, context)
    for head, logits in reloaded.logits(val.photos, context).items():
        assert logits == pytest.approx(at_the_end[head].detach().numpy(), abs=1e-3)
    assert not np.allclose(
        reloaded.embedder.features(val.photos, context)[:], planned.embedder.features(val.photos, context)[:], atol=1e-2
    )


def test_a_finished_classifier_teaches_with_classes_matched_by_name(plan, backbones):
    settings = TeacherSettings(backbone=str(backbones / "classifier"), mode="ready")
    planned, photos = plan_teacher(settings, plan.data.val.heads, Store()), plan.data.val.photos
    teacher = train_teacher(planned, plan.data.train, plan.data.val, plan.context)
    logits = teacher.logits(photos, plan.context)
    assert list(logits) == ["colour"]
    assert logits["colour"] == pytest.approx(teacher.embedder.features(photos, plan.context)[:][:, [2, 3, 0]])
    with pytest.raises(BadInput, match="cannot teach any head"):
        plan_teacher(settings, (HEAD,), Store())


def evidence(seed, images, noises):
    random = np.random.default_rng(seed)
    truth = random.normal(0, 3, (images, 5))
    logits = np.stack([truth + random.normal(0, noise, truth.shape) for noise in noises])
    return HeldOutLogits(logits, random.multinomial(1, softmax(truth, axis=1)).astype(np.int8), images)


def test_a_teacher_that_would_spoil_the_average_is_dropped():
    weights = choose_weights(HEAD, [evidence(0, 1000, [1.5, 1.5, 15])])
    assert weights[2] == 0
    assert weights[0] == pytest.approx(weights[1], abs=0.15)


def test_few_images_do_not_pick_a_winner_among_equals():
    weights = np.array([choose_weights(HEAD, [evidence(seed, 30, [1.5, 1.5])]) for seed in range(20)])
    assert (weights[:, 0] / weights.sum(axis=1)).std() < 0.2
