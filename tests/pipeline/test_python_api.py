"""The stages from Python, with a user's own networks, losses, transforms and callbacks."""

import logging
import random
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from pytorch_lightning import Callback
from torch import nn
from torchvision.transforms import v2

import potstill
from potstill.artifact import Artifact
from tests.server.test_server import jpeg, post, serving
from tests.support import COLOURS, write_photos

QUICK = {"student": {"control_rates": [], "same_room": False, "epochs": 1}, "report.learning_curve": []}


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 32, 3, 2, 1)

    def forward(self, images):
        return self.second(self.first(images).relu()).relu()


class MeanColour(nn.Module):
    """A finished classifier, whose answer also depends on a value that is not among its weights."""

    channels = (0, 1, 2)

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, images):
        return images.mean(dim=(2, 3))[:, list(self.channels)] * self.gain


class Epochs(Callback):
    count = 0

    def on_train_epoch_end(self, *_):
        self.count += 1


def colour_accuracy(plan, teachers):
    return potstill.score_models(plan, potstill.build_ensemble(plan, teachers))[0]["heads"]["colour"]["value"]


def weights_of(student):
    return torch.cat([value.flatten() for value in student.model.module.classifier.backbone.parameters()])


@pytest.fixture(scope="module")
def taught(recipe):
    plan = potstill.prepare(recipe, overrides=QUICK)
    return plan, potstill.build_ensemble(plan, potstill.train_teachers(plan))


@pytest.fixture(scope="module")
def custom(recipe, tmp_path_factory):
    out, module = tmp_path_factory.mktemp("custom"), Cnn()
    overrides = {"student.control_rates": [], "report.learning_curve": []}
    summary = potstill.run(recipe, out, student=potstill.Network(module, size=32, epochs=2), overrides=overrides)
    return SimpleNamespace(model=out / "model", module=module, summary=summary)


def test_every_public_name_is_listed_and_documented():
    assert {"Recipe", "train_teachers", "build_ensemble", "distill", "BadInput"} <= set(dir(potstill))
    assert all(getattr(potstill, name).__doc__ for name in potstill.__all__)


def test_the_stages_called_by_hand_make_the_runs_model(trained, plan, tmp_path):
    student = potstill.distill(plan, potstill.build_ensemble(plan, potstill.train_teachers(plan)))
    exported = potstill.export_student(plan, student.model, tmp_path)
    assert (exported.folder, list(exported.variants)) == (tmp_path / "model", ["fp32", "fp16"])
    assert Artifact.open(exported.folder).manifest.files == Artifact.open(trained.model).manifest.files


def test_an_export_into_a_runs_folder_leaves_no_summary_of_the_replaced_model(trained, taught, tmp_path):
    out = shutil.copytree(trained.out, tmp_path / "run")
    potstill.export_student(taught[0], potstill.distill(*taught).model, out)
    (kept,) = (out / "history").iterdir()
    assert Artifact.open(kept).id == Artifact.open(trained.model).id != Artifact.open(out).id
    for name in ("recipe.yaml", "summary.json", "report.html"):
        assert (kept / name).read_bytes() == (trained.out / name).read_bytes()
        assert not (out / name).exists()


def test_a_recipe_may_be_a_file_an_object_or_a_dict(plan, recipe, table):
    values = yaml.safe_load(recipe.read_text())
    values["data"]["source"] = table
    for source in (values, potstill.Recipe.load(recipe)):
        assert potstill.prepare(source).recipe == plan.recipe
    with pytest.raises(potstill.BadInput, match="Did you mean 'student'"):
        potstill.run(values | {"studnet": {}})


def test_a_custom_student_is_trained_on_a_copy_and_exported(custom):
    assert (custom.summary["passed"], list(custom.summary["variants"])) == (True, ["fp32", "fp16"])
    assert custom.summary["results"][-1]["heads"]["colour"]["value"] > 0.9
    assert all(torch.equal(*pair) for pair in zip(custom.module.parameters(), Cnn().parameters(), strict=True))


WITHOUT_THE_USERS_CODE = """
import sys
sys.modules["torch"] = None
import potstill
model, table = sys.argv[1:]
assert potstill.export_model(model, "int8")["variants"]["int8"]["parity"]
policy = {"speed": {"max_slowdown": None}}
print(potstill.gate(model, table, baseline=model, policy=policy, precision="fp32")["verdict"])
"""


def test_a_custom_student_takes_int8_and_the_gate_without_its_code_or_pytorch(custom, tmp_path):
    command = [sys.executable, "-c", WITHOUT_THE_USERS_CODE, custom.model, write_photos(tmp_path, 60, first=9000)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "pass\n", done.stderr


def test_a_custom_student_is_served_but_not_by_pytorch(custom):
    with serving(custom.model) as served:
        assert '"colour":"green"' in post(f"{served.url}/predict", jpeg(9000, "green")).data.decode()
    with pytest.raises(potstill.PotstillError, match="ONNX"):
        potstill.load(custom.model, backend="torch", device="cpu")


def test_a_teachers_changed_weights_or_code_give_new_answers(recipe, store, monkeypatch):
    def accuracy(module):
        teacher = potstill.Network(module, classes=["red", "green", "blue"], size=32)
        plan = potstill.prepare(recipe, teachers=[teacher], labels="colour")
        return colour_accuracy(plan, potstill.train_teachers(plan))

    module = MeanColour()
    assert accuracy(module) == 1
    with monkeypatch.context() as patch:
        patch.setattr(MeanColour, "channels", (1, 2, 0))
        assert accuracy(module) < 0.4
    module.gain.data *= -1
    assert accuracy(module) < 0.4
    module.gain.data *= -1
    stored = set(store.root.glob("features/*"))
    assert accuracy(module) == 1
    assert set(store.root.glob("features/*")) == stored


def test_a_finished_teacher_whose_classes_are_corrected_teaches_anew(recipe):
    def teacher_key(*classes):
        teacher = potstill.Network(MeanColour(), classes=classes, size=32)
        plan = potstill.prepare(recipe, teachers=[teacher], labels="colour")
        return potstill.train_teachers(plan)[0].key

    assert teacher_key("red", "green", "blue") != teacher_key("blue", "green", "red")


def test_a_users_backbone_is_tuned_as_a_teacher_with_their_loss_transform_and_callbacks(recipe):
    plan = potstill.prepare(recipe, teachers=[potstill.Network(Cnn(), size=32, mode="full", epochs=2)])
    steps, seen, epochs = [], [], Epochs()
    teachers = potstill.train_teachers(
        plan,
        loss=lambda step: steps.append(step) or step.label_loss,
        transform=lambda image: seen.append(image) or image,
        callbacks=[epochs],
    )
    assert (epochs.count, set(steps[0].logits), steps[0].teacher_logits) == (2, {"colour", "tags"}, {})
    assert len(seen) >= 2 * len(plan.data.train.labelled()) - 2 * len(steps[0].features)
    assert colour_accuracy(plan, teachers) > 0.9


def test_a_loss_that_changes_behind_its_name_is_never_answered_from_the_store(taught, monkeypatch):
    # So that the last epoch is kept, whatever it did to the validation loss.
    losses = iter(range(0, -100, -1))
    monkeypatch.setattr("potstill.training.loop.calibrated_loss", lambda *_: next(losses))
    signs = [1]

    def loss(step):
        return signs[0] * step.default_loss

    first, again = (weights_of(potstill.distill(*taught, loss=loss)) for _ in range(2))
    signs[0] = -1
    assert torch.equal(first, again)
    assert not torch.equal(first, weights_of(potstill.distill(*taught, loss=loss)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": "kl"}, "must be a function"),
        ({"loss": lambda step: step.logits["colour"]}, "one number"),
        ({"transform": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32)])}, "Leave out ToTensor"),
        ({"callbacks": [print]}, "list of callbacks"),
    ],
)
def test_code_that_cannot_work_is_explained(taught, arguments, message):
    with pytest.raises(potstill.BadInput, match=message):
        potstill.distill(*taught, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"student": nn.Conv2d(1, 8, 3)}, r"does not work on a batch shaped \(1, 3,"),
        ({"student": "resnet18"}, "needs a torch.nn.Module"),
        ({"teachers": Cnn()}, "must be a list"),
        ({"teachers": [potstill.Network(MeanColour(), classes=list(COLOURS)[:2])]}, "3 logits for 2"),
    ],
)
def test_a_network_that_cannot_work_is_refused_before_training(recipe, arguments, message):
    with pytest.raises(potstill.BadInput, match=message):
        potstill.prepare(recipe, **arguments)


def host_settings():
    return {
        "random numbers": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "PyTorch": (torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.is_grad_enabled()),
        "cuDNN": (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
        "Pillow": Image.MAX_IMAGE_PIXELS,
        "warnings": list(warnings.filters),
        "logging": [logging.getLogger(name).level for name in ("", "transformers", "pytorch_lightning", "torch")],
    }


def test_a_run_leaves_the_hosts_settings_and_can_be_silenced(custom, recipe, tmp_path, capfd, caplog):
    before = host_settings()
    with caplog.at_level(logging.WARNING, "potstill"):
        potstill.run(recipe, tmp_path, overrides=QUICK | {"seed": 5, "export.precisions": ["fp32"]})
    assert capfd.readouterr() == ("", "")
    assert host_settings() == before
