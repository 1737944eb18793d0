import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from torch.distributions import Bernoulli, Categorical, kl_divergence

from potstill.config import AugmentSettings, TrainingSettings
from potstill.errors import BadInput, CannotMeasure
from potstill.modeling.backbones import build_backbone
from potstill.modeling.classifier import Classifier, Heads
from potstill.modeling.losses import hard_loss, soft_loss
from potstill.modeling.objective import Objective
from potstill.modeling.sources import fetch
from potstill.modeling.training import HISTORY_FILE, fit
from potstill.modeling.views import render, view_parameters
from potstill.spec import Head

SINGLE, MULTI = (Head(name="h", kind=kind, classes=tuple("abcd")) for kind in ("single", "multi"))


@pytest.mark.parametrize(("head", "targets"), [(SINGLE, [[0, 1, 0, 0], [-1] * 4]), (MULTI, [[1, -1, 0, 1], [-1] * 4])])
def test_unlabelled_cells_get_no_gradient(head, targets):
    logits, targets = torch.randn(2, 4, requires_grad=True), torch.tensor(targets)
    hard_loss(head, logits, targets).backward()
    assert torch.equal(logits.grad != 0, targets >= 0)
    assert hard_loss(head, logits, targets) == hard_loss(head, logits[:1], targets[:1])
    assert hard_loss(head, logits[1:], targets[1:]) == 0


@pytest.mark.parametrize(("head", "family"), [(SINGLE, Categorical), (MULTI, Bernoulli)])
def test_the_soft_loss_is_kl_times_the_temperature_squared(head, family):
    student, teacher = 3 * torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    expected = 9 * kl_divergence(family(logits=teacher / 3), family(logits=student / 3)).sum() / 5 * head.loss_scale
    assert soft_loss(head, student, teacher, 3) == pytest.approx(expected.item(), rel=1e-4)


@given(strategies.text(), strategies.integers(1, 1000), strategies.floats(0.05, 1))
def test_a_view_stays_inside_the_photo(image, number, min_crop):
    width, height, x, y, *_ = view_parameters([image], [number], AugmentSettings(min_crop=min_crop, flip=False))[0]
    assert max(abs(x) + width, abs(y) + height) <= 1 + 1e-6
    assert width * height >= min_crop - 1e-6


def test_view_zero_is_the_photo_itself():
    pixels = torch.randint(0, 256, (2, 16, 16, 3), dtype=torch.uint8)
    views = torch.from_numpy(view_parameters(["a", "b"], [0, 0], AugmentSettings()))
    assert torch.allclose(render(pixels, views, 16), render(pixels), atol=1e-2)


@pytest.mark.parametrize(("name", "width"), [("vit", 64), ("siglip", 32), ("dinov2", 64), ("classifier", 32)])
def test_transformers_of_both_libraries_load_whole_at_any_size_and_depth(backbones, name, width):
    pixels = 255 * torch.rand(2, 3, 48, 48)
    first, second, cut = (build_backbone(backbones / name, 48, blocks)(pixels) for blocks in (None, None, 1))
    assert first.shape == (2, width)
    assert torch.equal(first, second), "some weights were left random"
    assert not torch.allclose(first, cut)


def test_pickled_weights_are_never_opened(backbones, tmp_path):
    (tmp_path / "config.json").write_bytes((backbones / "cnn/config.json").read_bytes())
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(BadInput, match="safetensors"):
        fetch(str(tmp_path))


@pytest.fixture
def train(plan, tmp_path):
    torch.manual_seed(0)
    start = Classifier(
        plan.students[0].plan.backbone(), Heads(plan.data.train.heads, plan.students[0].plan.embedder.width)
    )

    def call(folder, objective=Objective, rate=0.003):
        (tmp_path / folder).mkdir(exist_ok=True)
        model, settings = deepcopy(start), TrainingSettings(epochs=3, learning_rate=rate)
        fit(
            "model",
            model,
            objective(plan.data.train, None, 32, 0, plan.bench),
            plan.data.val,
            settings,
            plan.bench,
            tmp_path / folder,
        )
        return model.state_dict(), json.loads((tmp_path / folder / HISTORY_FILE).read_text())

    return call


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(train):
    epochs = []

    class Interrupted(Objective):
        def batch(self, rows, epoch):
            epochs.append(epoch)
            if epochs.count(2) == 2 and epochs[0] == 0:
                raise KeyboardInterrupt
            return super().batch(rows, epoch)

    with pytest.raises(KeyboardInterrupt):
        train("broken", Interrupted)
    epochs.clear()
    (resumed, history), (unbroken, expected) = train("broken", Interrupted), train("unbroken")
    assert set(epochs) == {2}
    assert history == expected
    assert history["best_epoch"] == 3
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)


def test_the_best_epoch_is_kept_even_if_it_is_the_start(train, monkeypatch):
    losses = iter([1.0, 2.0, 3.0, 4.0] * 2)
    monkeypatch.setattr("potstill.modeling.training.calibrated_loss", lambda *_: next(losses))
    (slow, history), (quick, _) = train("slow"), train("quick", rate=0.01)
    assert history["best_epoch"] == 0
    assert all(torch.equal(slow[name], quick[name]) for name in slow)


def test_a_diverging_loss_stops_with_advice(train):
    class Exploding(Objective):
        def forward(self, *arguments):
            return super().forward(*arguments) * np.inf

    with pytest.raises(CannotMeasure, match=r"diverged in epoch 1.*learning_rate"):
        train("diverging", Exploding)
