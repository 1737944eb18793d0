"""Each script runs as it is. The photos are made up, and the recipe that names them has tiny backbones."""

import runpy
import sys

import pytest
import torch
import yaml
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.models import resnet18
from torchvision.transforms import Compose, Normalize, Resize, ToTensor

import potstill
from tests.support import COLOURS, ROOT, photo, write_photos


@pytest.fixture
def example(recipe, tmp_path, monkeypatch, capsys):
    values = yaml.safe_load(recipe.read_text())
    values["data"] = {"source": str(write_photos(tmp_path, 120)), "labels": ["colour"]}
    values["teachers"] = values["teachers"][:1]
    values["student"] |= {"control_rates": [], "same_room": False}
    values |= {"report": {"learning_curve": []}, "export": {"precisions": ["fp32"]}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "recipe.yaml", *arguments])
        names = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        model = potstill.load(capsys.readouterr().out.strip(), device="cpu")
        assert [row["colour"] for row in model.predict(photo(9000, colour) for colour in COLOURS)] == list(COLOURS)
        return names

    return run


@pytest.mark.slow
def test_a_torchvision_teacher_from_a_state_dict(example):
    network = resnet18(num_classes=3).eval()
    prepare = Compose([Resize((224, 224)), ToTensor(), Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)])
    images = torch.stack([prepare(photo(seed, colour)) for colour in ("red", "green", "blue") for seed in range(3)])
    with torch.no_grad():  # The last layer answers with the class whose mean features are nearest.
        means = torch.nn.Sequential(*list(network.children())[:-1])(images).view(3, 3, -1).mean(dim=1)
        network.fc.load_state_dict({"weight": means, "bias": -means.square().sum(dim=1) / 2})
    torch.save(network.state_dict(), "resnet18.pt")
    teacher = example("torchvision_teacher.py", "resnet18.pt", "red", "green", "blue")["summary"]["results"][0]
    assert (teacher["name"], teacher["heads"]["colour"]["value"] > 0.8) == ("teacher resnet", True)


def test_a_hand_written_student(example):
    names = example("custom_student.py")
    model = names["distilled"].model
    assert str(model.module.classifier.backbone.net) == str(names["cnn"])
    assert min(model.history.val_loss) < model.history.val_loss[0] / 2


def test_a_custom_loss_with_randaugment(example):
    summary = example("custom_loss.py")["summary"]
    assert summary["shipped"] == "student"
    assert "your own loss" in summary["notes"][-1]
