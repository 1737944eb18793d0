"""Training on a share of each image's patches."""

import pytest
import torch

import potstill
from potstill.config import StudentSettings
from potstill.errors import BadInput
from potstill.models.blocks import FrozenPrefix, find_blocks
from potstill.student.planning import plan_student


def planned(folder, size=64, **settings):
    return plan_student(StudentSettings(backbone=str(folder), size=size, patch_dropout=0.5, **settings))


def token_counts(backbone):
    """Fills with the number of tokens that the last block gets in each call."""
    counts = []
    find_blocks(backbone).blocks[-1].register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
    return counts


@pytest.mark.parametrize("more", [{}, {"checkpointing": True}, {"tuned_blocks": 1, "store_activations": True}])
@pytest.mark.parametrize(("name", "patches", "leading"), [("vit", 16, 1), ("dinov2", 64, 1), ("siglip", 64, 0)])
def test_only_a_training_step_leaves_out_patches(backbones, name, patches, leading, more):
    student = planned(backbones / name, **more)
    embedder, backbone = student.embedder, student.embedder.load_backbone().train()
    inputs = torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8)
    if embedder.frozen_prefix:
        inputs = FrozenPrefix(backbone, embedder.first_block)(inputs.float().permute(0, 3, 1, 2)).detach()
    if student.settings.checkpointing:
        backbone.save_memory()
    names, counts = list(backbone.state_dict()), token_counts(backbone)

    embedder.apply_in_training(backbone, inputs, None, student.settings).square().sum().backward()
    assert set(counts) == {leading + patches // 2}
    assert any(weight.grad.any() for weight in find_blocks(backbone).blocks[-1].parameters())

    embedder.apply(backbone, inputs, None)
    assert counts[-1] == leading + patches
    assert list(backbone.state_dict()) == names


@pytest.mark.parametrize(("name", "size"), [("cnn", 32), ("eva", 56)])
def test_a_backbone_that_knows_patches_by_their_place_is_refused(recipe, backbones, name, size):
    with pytest.raises(BadInput, match=r"The student needs all .* Set its `patch_dropout` to 0"):
        planned(backbones / name, size)
    teacher = {"name": "one", "backbone": str(backbones / name), "size": size, "mode": "full", "patch_dropout": 0.5}
    with pytest.raises(BadInput, match="Teacher one needs all"):
        potstill.prepare(recipe, overrides={"teachers": [teacher]})


@pytest.mark.parametrize(("asked", "expected"), [(None, [None, 0.5]), (0, [0, 0]), (0.25, [None, 0.25])])
def test_the_students_setting_overrules_the_candidates_that_allow_it(recipe, backbones, monkeypatch, asked, expected):
    listed = [
        {"backbone": str(backbones / "cnn"), "size": 32},
        {"backbone": str(backbones / "vit"), "size": 64, "patch_dropout": 0.5},
    ]
    monkeypatch.setattr("potstill.student.candidates.packaged_settings", lambda _: {"fast": listed})
    plan = potstill.prepare(recipe, overrides={"student.backbone": "auto", "student.patch_dropout": asked})
    students = sorted(plan.students, key=lambda student: student.is_transformer)
    assert [student.settings.patch_dropout for student in students] == expected


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_the_mean_of_the_patches_leaves_the_class_token_out_in_a_training_step_too(backbones, name):
    student = planned(backbones / name, pooling="mean")
    backbone, outputs = student.embedder.load_backbone(), []
    last_norm = getattr(backbone.net, "layernorm", None) or backbone.net.norm
    last_norm.register_forward_hook(lambda _, __, tokens: outputs.append(tokens))
    pixels = torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8)
    features = student.embedder.apply_in_training(backbone, pixels, None, student.settings)
    torch.testing.assert_close(features, outputs[0][:, 1:].mean(dim=1))
