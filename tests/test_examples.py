"""Each script runs as it is. The photos are made up, and the recipe that names them has tiny backbones."""

import runpy
import sys

import pytest
import torch
import yaml
from torchvision.models import resnet18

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


def test_a_torchvision_teacher_from_a_state_dict(example):
    network = resnet18(num_classes=3)
    torch.save(network.state_dict(), "resnet18.pt")
    teacher = example("torchvision_teacher.py", "resnet18.pt", "red", "green", "blue")["summary"]["results"][0]
    assert teacher["name"] == "teacher resnet"


def test_a_hand_written_student(example):
    names = example("custom_student.py")
    model = names["distilled"].model
    assert str(model.module.classifier.backbone.net) == str(names["cnn"])
    assert min(model.history.val_loss) < model.history.val_loss[0] / 2


def test_a_custom_loss_with_randaugment(example):
    summary = example("custom_loss.py")["summary"]
    assert summary["shipped"] == "student"
    assert "your own loss" in summary["notes"][-1]
