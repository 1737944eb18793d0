from copy import deepcopy

import numpy as np
import pytest
import torch

from potstill.config import TrainingSettings
from potstill.config.models import AuxiliaryTask
from potstill.models.backbones import build_backbone
from potstill.models.classifier import Classifier, Heads, build_classifier
from potstill.models.devices import quick_backward_pass
from potstill.spec import Architecture
from potstill.training.criterion import Criterion
from potstill.training.dataset import TrainSet
from potstill.training.loop import fit
from potstill.training.optimising import make_optimiser, make_schedule


def test_sam_takes_the_step_worked_out_by_hand(plan, tmp_path, monkeypatch):
    """The loss is x² + 2y² at (3, 2), so the gradient is (6, 8), of length 10.

    A radius of 0.5 leads to (3.3, 2.4), where the gradient is (6.6, 9.6). A step of 0.1 from (3, 2) gives (2.34, 1.04).
    """

    class Bowl(Criterion):
        def forward(self, *_):
            x, y = model.heads.layers[1].bias
            return x**2 + 2 * y**2

    student = plan.students[0]
    model = build_classifier(student.source, student.settings.architecture, plan.data.train.heads)
    model.heads.layers[1].bias.data = torch.tensor([3.0, 2.0])
    monkeypatch.setattr(
        "potstill.training.lightning_module.make_optimiser", lambda *_: torch.optim.SGD(model.parameters(), 0.1)
    )
    settings = TrainingSettings(epochs=1, batch_size=1000, learning_rate=0.1, sam_radius=0.5)
    train_set = TrainSet(plan.data.train, student.embedder, settings, 0, plan.context)
    fit("bowl", model, train_set, Bowl(train_set), plan.data.val, tmp_path, keep_epoch=1)
    assert model.heads.layers[1].bias.tolist() == pytest.approx([2.34, 1.04])


def test_each_block_learns_at_a_share_of_the_one_above(backbones, plan):
    model = Classifier(build_backbone(backbones / "dinov2", Architecture()), Heads(plan.data.train.heads, 64))
    groups = make_optimiser(model, torch.nn.Identity(), TrainingSettings(learning_rate=1, layer_decay=0.5)).param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    net = model.backbone.net
    parts = (net.embeddings, *net.encoder.layer, net.layernorm, model.heads)
    assert [{rates[weight] for weight in part.parameters()} for part in parts] == [{1 / 8}, {1 / 4}, {1 / 2}, {1}, {1}]


@pytest.mark.parametrize(("kind", "shares"), [("step", [0.1, 1, 0.1, 0.01]), ("cosine", [0.1, 0.8536, 0.5, 0.1464])])
def test_schedules(kind, shares):
    schedule = make_schedule(torch.optim.SGD([torch.zeros(1)], 1), kind, 100)
    assert [schedule.lr_lambdas[0](step) for step in (0, 25, 50, 75)] == pytest.approx(shares, abs=1e-4)


def test_an_epoch_draws_auxiliary_images_by_their_ratio_and_rare_classes_more_often(plan):
    train = deepcopy(plan.data.train)
    colours = train.targets["colour"]
    colours[np.flatnonzero(colours[:, 0] == 1)[5:]] = -1
    main, embedder = (colours >= 0).any(axis=1), plan.students[0].embedder

    def order(ratio, **settings):
        task = {"tags": AuxiliaryTask(head="tags", ratio=ratio)}
        train_set = TrainSet(train, embedder, TrainingSettings(**settings), 0, plan.context, auxiliary=task)
        return np.concatenate([train_set.order(epoch) for epoch in range(10)])

    assert [(~main[order(ratio)]).sum() / main.sum() / 10 for ratio in (0.25, 2)] == pytest.approx([0.25, 2], abs=0.01)
    drawn = order(1, balance="sampling")
    assert colours[drawn[main[drawn]]].mean(axis=0) == pytest.approx([1 / 3] * 3, abs=0.05)


def test_plain_attention_gives_the_fused_kernels_gradients_and_leaves_no_trace(backbones):
    backbone, pixels = build_backbone(backbones / "vit", Architecture(size=32)), 255 * torch.rand(4, 3, 32, 32)

    def gradient(checkpointing):
        with torch.autocast("cpu", torch.bfloat16), quick_backward_pass(32, checkpointing):
            assert torch.backends.cuda.flash_sdp_enabled() == checkpointing
            features = backbone(pixels)
        return torch.autograd.grad(features[:, 0].sum(), backbone.net.blocks[0].attn.qkv.weight)[0].flatten()

    assert torch.cosine_similarity(gradient(False), gradient(True), dim=0) > 0.99
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
