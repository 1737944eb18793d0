"""Trainings that together pass through all the code that meets a GPU. Run as a module, they use the pretend GPU."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from pytorch_lightning import Callback

import potstill
from potstill.runtime.opening import RuntimeOptions
from tests import support


class Watcher(Callback):
    def __init__(self):
        self.devices, self.loss_scales = set(), []

    def on_train_batch_start(self, trainer, module, batch, _):
        self.devices |= {batch["inputs"].device.type, *(weight.device.type for weight in module.parameters())}
        if scaler := trainer.precision_plugin.scaler:
            self.loss_scales.append(scaler.get_scale())


class Scenarios:
    def __init__(self, backbones, folder, precision="auto"):
        self.backbones, self.folder, self.precision = backbones, folder, precision
        self.table = support.write_photos(folder / "photos", 72)

    def net(self, name, **more):
        return {"backbone": str(self.backbones / name), "size": 32} | more

    def tuned(self, name, **more):
        return self.net(name, epochs=1) | more

    def recipe(self, teachers, student, data=None, **more):
        return {
            "preset": "fast",
            "training_precision": self.precision,
            "data": {"source": str(self.table), "labels": ["colour", "tags"], "group": "listing"} | (data or {}),
            "teachers": teachers,
            "student": student,
            "report": {"learning_curve": []},
        } | more

    def balanced(self):
        """That preset's shape, through to the exported files."""
        teachers = [
            self.tuned("whole-siglip", mode="lora"),
            self.tuned("dinov2", mode="lora", auxiliary={"backbone": str(self.backbones / "classifier")}),
        ]
        recipe, watcher = self.recipe(teachers, self.net("dinov2", views=1, epochs=2, control_rates=[])), Watcher()
        assert potstill.run(recipe, self.folder / "balanced", callbacks=[watcher])["passed"]
        assert len(watcher.devices) == 1 and watcher.devices != {"cpu"}
        assert watcher.loss_scales == sorted(watcher.loss_scales), "a step was skipped"
        return watcher

    def options(self):
        stage = {"data": {"source": str(self.table), "labels": ["colour"]}}
        teachers = [
            self.tuned("dinov2", mode="lora", lora_blocks=1, store_activations=True, views=1, refit_heads=True),
            self.tuned("vit", mode="full", sam_radius=0.05, accumulate=2, checkpointing=True, stages=stage, save=True),
            {"backbone": str(self.backbones / "classifier"), "mode": "ready"},
            self.net("whole-siglip", mode="zero_shot"),
        ]
        student = self.tuned(
            "cnn", online=True, transport_weight=0.3, balance="loss", update_batch_norm=True, refit=True
        )
        augment = {"rotation": 5, "colour": 0.1, "perspective": 0.1}
        recipe = self.recipe(teachers, student | {"control_rates": []}, {"drop_suspects": True}, augment=augment)
        assert potstill.run(recipe, self.folder / "options", until="student")["results"]

    def search(self):
        """With whichever runtimes are installed, so also with none for a GPU."""
        student = {"candidates": [self.net("cnn"), self.net("dinov2")], "epochs": 1, "control_rates": []}
        summary = potstill.run(self.recipe([self.net("siglip")], student), self.folder / "search")
        device = RuntimeOptions().resolve(None).device
        assert summary["search"]["device"] == device and device in summary["serving"]["setup"]
        files = {"fp32", "fp16", "int8"} if device == "cpu" else {"fp32", "fp16"}
        assert set(summary["variants"]) == files
        assert set(potstill.run(self.folder / "search/recipe.yaml", self.folder / "again")["variants"]) == files

    def dry_run(self):
        recipe = self.recipe([self.tuned("vit", mode="lora", checkpointing=True)], self.net("cnn"))
        assert potstill.run(recipe, self.folder / "dry", dry_run=True)["device"] != "cpu"

    def resume(self):
        from potstill.training.lightning_module import ClassifierModule

        recipe = self.recipe([self.net("siglip")], self.net("cnn", epochs=2, control_rates=[]))
        start_epoch, epochs = ClassifierModule.on_train_epoch_start, []

        def crash_once(module):
            epochs.append(module.current_epoch)
            if epochs == [0, 1]:
                raise ZeroDivisionError
            start_epoch(module)

        with mock.patch.object(ClassifierModule, "on_train_epoch_start", crash_once):
            with pytest.raises(ZeroDivisionError):
                potstill.run(recipe, self.folder / "resume", until="student")
            potstill.run(recipe, self.folder / "resume", until="student")
        assert epochs == [0, 1, 1]

    def labelling(self):
        teachers, labels = [self.net("whole-siglip")], self.folder / "labels.csv"
        potstill.audit(self.table, out=self.folder / "audit", labels=["colour"], overrides={"teachers": teachers})
        potstill.label(self.table.parent / "images", list(support.COLOURS), labels, overrides={"teachers": teachers})
        assert len(labels.read_text().splitlines()) == 73


NAMES = ("balanced", "options", "search", "dry_run", "resume", "labelling")

if __name__ == "__main__":
    from tests.training import pretend_device

    pretend_device.check_strictness()
    pretend_device.use_in_potstill()
    scenarios = Scenarios(*map(Path, sys.argv[1:]))
    assert scenarios.balanced().loss_scales, f"FP16 was not used on {torch.device(pretend_device.NAME)}"
    for name in NAMES[1:]:
        getattr(scenarios, name)()
