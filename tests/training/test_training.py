from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, strategies

from potstill.config import AugmentSettings, TrainingSettings
from potstill.errors import BadInput, CannotMeasure
from potstill.models.backbones import build_backbone, to_images
from potstill.models.classifier import build_classifier
from potstill.models.sources import fetch
from potstill.spec import Architecture
from potstill.training.augmentation import apply_augmentation, draw_views
from potstill.training.criterion import Criterion
from potstill.training.dataset import TrainSet
from potstill.training.loop import History, fit


@given(strategies.text(), strategies.integers(1, 1000), strategies.floats(0.05, 1))
def test_a_view_stays_inside_the_photo(image, number, min_crop):
    view = draw_views([image], [number], AugmentSettings(min_crop=min_crop, flip=False))
    assert max(abs(view.centre_x) + view.width, abs(view.centre_y) + view.height) <= 1 + 1e-6
    assert view.width * view.height >= min_crop - 1e-6


@pytest.mark.parametrize("more", [{}, {"rotation": 30, "perspective": 0.2, "colour": 0.5}])
def test_view_zero_is_the_photo_itself(more):
    pixels = torch.randint(0, 256, (2, 16, 16, 3), dtype=torch.uint8)
    views = draw_views(["a", "b"], [0, 0], AugmentSettings(**more))
    assert torch.allclose(apply_augmentation(pixels, views, 16), to_images(pixels), atol=1e-2)


def test_a_quarter_turn_and_no_saturation_do_what_they_say():
    pixels = torch.randint(0, 256, (1, 8, 8, 3), dtype=torch.uint8)
    unchanged = draw_views(["a"], [0], AugmentSettings(rotation=90))
    view = unchanged._replace(angle=torch.tensor([np.pi / 2]), saturation=torch.zeros(1))
    grey = to_images(pixels).mean(dim=1, keepdim=True).expand(-1, 3, -1, -1)
    assert torch.allclose(apply_augmentation(pixels, view, 8), grey.rot90(1, (2, 3)), atol=1e-2)


@pytest.mark.parametrize(
    ("name", "width"), [("vit", 64), ("siglip", 32), ("dinov2", 64), ("classifier", 32), ("ijepa", 32), ("radio", 64)]
)
def test_transformers_of_both_libraries_load_whole_at_any_size_and_depth(backbones, name, width):
    pixels = 255 * torch.rand(2, 3, 48, 48)
    first, second, cut = (
        build_backbone(backbones / name, Architecture(size=48, blocks=blocks))(pixels) for blocks in (None, None, 1)
    )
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
    student = plan.students[0]
    start = build_classifier(student.source, student.settings.architecture, plan.data.train.heads)

    def call(folder, train_set_class=TrainSet, criterion_class=Criterion, rate=0.003, **more):
        (tmp_path / folder).mkdir(exist_ok=True)
        model, settings = deepcopy(start), TrainingSettings(epochs=3, learning_rate=rate, **more)
        train_set = train_set_class(plan.data.train, student.embedder, settings, 0, plan.context)
        fit("model", model, train_set, criterion_class(train_set), plan.data.val, tmp_path / folder)
        return model.state_dict(), History.read(tmp_path / folder)

    return call


@pytest.mark.parametrize("more", [{}, {"accumulate": 2, "sam_radius": 0.05, "balance": "sampling", "schedule": "step"}])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(train, more):
    train = partial(train, **more)
    epochs = []

    class Interrupted(TrainSet):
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
    assert history.best_epoch == 3
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)


def test_a_cut_off_checkpoint_is_not_resumed_from(train, tmp_path):
    (tmp_path / "cut").mkdir()
    torch.save({"weights": torch.ones(999)}, checkpoint := tmp_path / "cut/last.ckpt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:2000])
    assert train("cut")[1] == train("fresh")[1]


def test_the_best_epoch_is_kept_even_if_it_is_the_start(train, monkeypatch):
    losses = iter([1.0, 2.0, 3.0, 4.0] * 2)
    monkeypatch.setattr("potstill.training.loop.calibrated_loss", lambda *_: next(losses))
    (slow, history), (quick, _) = train("slow"), train("quick", rate=0.01)
    assert history.best_epoch == 0
    assert all(torch.equal(slow[name], quick[name]) for name in slow)


def test_a_diverging_loss_stops_with_advice(train):
    class Exploding(Criterion):
        def forward(self, *arguments):
            return super().forward(*arguments) * np.inf

    with pytest.raises(CannotMeasure, match=r"diverged in epoch 1.*learning_rate"):
        train("diverging", criterion_class=Exploding)


@pytest.mark.parametrize("more", [{"checkpointing": True}, {"batch_size": 29, "accumulate": 2}])
def test_saving_memory_changes_nothing_that_is_learned(train, more):
    (_, plain), (_, saving) = (
        train("plain", rate=0.001, batch_size=58),
        train("saving", rate=0.001, **{"batch_size": 58} | more),
    )
    assert saving.val_loss == pytest.approx(plain.val_loss, rel=1e-5 if "checkpointing" in more else 0.05)
    assert plain.val_loss[-1] < 0.9 * plain.val_loss[0]


@pytest.mark.parametrize(("name", "first_patch"), [("vit", 1), ("siglip", 0), ("dinov2", 1)])
def test_mean_pooling_averages_the_patch_tokens(backbones, name, first_patch):
    backbone, normalised = (
        build_backbone(backbones / name, Architecture(size=32, pooling="mean")),
        torch.randn(2, 3, 32, 32),
    )
    tokens = backbone.net.forward_features(normalised) if name == "vit" else backbone.net(normalised).last_hidden_state
    assert torch.allclose(backbone.embed(normalised), tokens[:, first_patch:].mean(dim=1))
