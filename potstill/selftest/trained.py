"""The self-test's models where PyTorch is installed: a tiny ViT and a tiny CNN, made by the stages of a real run."""

from pathlib import Path

import timm
import torch

from potstill.artifact import Artifact
from potstill.errors import CheckFailed
from potstill.export.student import export_student
from potstill.pipeline.preparing import prepare
from potstill.runtime.opening import open_runner
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.self_check import carried_images
from potstill.selftest.backends import Specimen
from potstill.selftest.stripes import SIZE, write_stripes
from potstill.student.distill import distill
from potstill.teachers.selection import build_ensemble
from potstill.teachers.training import train_teachers
from potstill.training.plan import Plan
from potstill.training.trained import TrainedModel

_ARCHITECTURES = {"ViT": ("test_vit", {"patch_size": 8, "depth": 2}), "CNN": ("test_resnet", {})}
_IMAGES = 480
_LEAST_ACCURACY = 0.8
_RECIPE = {
    "augment": {"flip": False, "min_crop": 0.9},
    "export": {"precisions": ["fp32", "fp16", "int8"], "sample_images": 32},
}
_TRAINING = {"size": SIZE, "epochs": 3, "batch_size": 16, "learning_rate": 0.002}


def train(name: str, folder: Path) -> tuple[Plan, TrainedModel]:
    """Distil a tuned teacher into this student, on the default device. Raises `CheckFailed` unless it learns."""
    if not (folder / "images").exists():
        _write_inputs(folder)
    teacher = {"backbone": str(folder / "ViT"), "mode": "lora"} | _TRAINING
    student = {"backbone": str(folder / name), "control_rates": [], "views": 1} | _TRAINING
    plan = prepare(folder / "images", preset="fast", overrides=_RECIPE | {"teachers": [teacher], "student": student})
    model = distill(plan, build_ensemble(plan, train_teachers(plan))).model
    if model.history.best_epoch == 0 or model.val_score < _LEAST_ACCURACY:
        losses = ", ".join(f"{loss:.2f}" for loss in model.history.val_loss)
        raise CheckFailed(f"It did not learn on {plan.context.device}: the validation losses by epoch are {losses}.")
    return plan, model


def export(name: str, plan: Plan, model: TrainedModel, folder: Path) -> Specimen:
    """Export the model in every precision. Its right answers are those of the PyTorch student."""
    export_student(plan, model, folder / "runs" / name)
    artifact = Artifact.open(folder / "runs" / name)
    carried = carried_images(artifact)
    assert carried is not None

    def has_file_for(setup: RuntimeConfig) -> bool:
        return not setup.row.runs_onnx or artifact.manifest.variants[setup.variant].passed

    return Specimen(name, carried[0], carried[1].scores, has_file_for, lambda setup: open_runner(artifact, setup))


def _write_inputs(folder: Path) -> None:
    """Write the images and the untrained backbones."""
    write_stripes(folder / "images", _IMAGES)
    for name, (architecture, options) in _ARCHITECTURES.items():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            network = timm.create_model(architecture, **options)
        timm.models.save_for_hf(network, folder / name, model_args=options, safe_serialization=True)
