"""Training the student, and its control, which learns from the labels alone."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from potstill.artifact import WEIGHTS_FILE
from potstill.config import StudentSettings, TrainingSettings
from potstill.config.recipe import DistillationSettings
from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.evaluation.calibration import calibrate, calibrated_loss, predictions_from
from potstill.evaluation.metrics import Outcomes
from potstill.modeling.backbones import Backbone, build_backbone
from potstill.modeling.classifier import Classifier, Heads, Served, save_weights
from potstill.modeling.ensemble import Ensemble
from potstill.modeling.features import Embedder, Workbench, pretrained_embedder, run_batches
from potstill.modeling.objective import Objective
from potstill.modeling.probes import fit_probe
from potstill.modeling.sources import Source, fetch
from potstill.modeling.training import fit
from potstill.modeling.views import render
from potstill.predictions import Predictions, Scores
from potstill.spec import ModelSpec
from potstill.store import make_key
from potstill.student.distillation import Distillation, OnlineDistillation

# A pretrained transformer forgets what it knows at the rate that suits a small convolutional network.
_TRANSFORMER_RATE, _CONVOLUTIONAL_RATE = 2e-5, 3e-4


@dataclass(frozen=True)
class StudentPlan:
    """A student whose backbone has been fetched and tried, with its settings complete."""

    settings: StudentSettings
    source: Source
    embedder: Embedder

    @property
    def title(self) -> str:
        settings = self.settings
        return f"{Path(settings.backbone).name} at {settings.size} px" + f", {settings.blocks} blocks" * bool(
            settings.blocks
        )

    def backbone(self) -> Backbone:
        return build_backbone(self.source.folder, self.settings.size, self.settings.blocks)


@dataclass(frozen=True)
class Student:
    plan: StudentPlan
    key: str
    served: Served
    val_loss: float
    val_score: float
    """The sum of the heads' main metrics."""

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(input=self.served.classifier.backbone.input, heads=self.served.heads)

    def predict(self, photos: Photos, bench: Workbench) -> Predictions:
        return predictions_from(photos.ids, self.served.heads, _exact_logits(self.served.classifier, photos, bench))


def plan_student(settings: StudentSettings) -> StudentPlan:
    source = fetch(settings.backbone)
    plan = StudentPlan(settings, source, pretrained_embedder("student", source, settings))
    rate = settings.learning_rate or (_TRANSFORMER_RATE if plan.backbone().is_transformer else _CONVOLUTIONAL_RATE)
    return replace(plan, settings=settings.model_copy(update={"size": plan.embedder.size, "learning_rate": rate}))


def untuned_loss(plan: StudentPlan, train: Catalog, val: Catalog, bench: Workbench) -> float:
    """The validation loss of linear heads on the pretrained backbone: a cheap guide to how well it will train."""
    heads = fit_probe(plan.embedder, train, val, bench, out_of_fold=False).heads
    logits = run_batches(heads, plan.embedder.features(val.photos, bench).batches(len(val)))
    return calibrated_loss(val.heads, logits, val.targets)


def train_student(
    plan: StudentPlan,
    ensemble: Ensemble | None,
    train: Catalog,
    extra: Photos | None,
    val: Catalog,
    seed: int,
    bench: Workbench,
) -> Student:
    """Without an ensemble, this trains on labels alone."""
    settings, embedder = plan.settings, plan.embedder

    def build(folder: Path) -> None:
        model = Classifier(plan.backbone(), fit_probe(embedder, train, val, bench, out_of_fold=False).heads)
        torch.manual_seed(seed)
        if ensemble is None:
            name, objective = (
                f"control at rate {settings.learning_rate:g}",
                Objective(train, None, embedder.size, seed, bench),
            )
        else:
            kind = OnlineDistillation if settings.online else Distillation
            name, objective = "student", kind(train, extra, embedder, ensemble, settings, seed, bench)
        fit(name, model, objective, val, settings, bench, folder)
        save_weights(model, folder / WEIGHTS_FILE)

    taught = (ensemble.key, settings.only(DistillationSettings), extra.ids if extra else []) if ensemble else None
    key = make_key(
        embedder.key, settings.only(TrainingSettings), train.digest(), val.digest(), bench.augment, seed, taught
    )
    folder = bench.store.entry("students", key, build)
    model = Classifier(plan.backbone(), Heads(train.heads, embedder.width))
    model.load_state_dict(load_file(folder / WEIGHTS_FILE))
    logits = _exact_logits(model, val.photos, bench)
    served = Served(model, calibrate(val.heads, logits, val.targets))
    outcomes = Outcomes.by_head(predictions_from(val.photos.ids, served.heads, logits), val)
    score = sum(own.counted(own.head.main_metric) for own in outcomes.values())
    return Student(plan, bench.store.digest(folder), served, calibrated_loss(val.heads, logits, val.targets), score)


def train_control(plan: StudentPlan, train: Catalog, val: Catalog, seed: int, bench: Workbench) -> Student | None:
    """The best on validation data of one control per learning rate."""
    rate = plan.settings.learning_rate
    assert rate is not None
    tried = (
        plan.settings.model_copy(update={"learning_rate": rate * factor}) for factor in plan.settings.control_rates
    )
    controls = (
        train_student(replace(plan, settings=settings), None, train, None, val, seed, bench) for settings in tried
    )
    return min(controls, key=lambda control: control.val_loss, default=None)


def _exact_logits(model: Classifier, photos: Photos, bench: Workbench) -> Scores:
    """In FP32, as the reference that every exported file is held to."""
    model.eval().to(bench.device)
    batches = photos.pixels(model.backbone.input.size, bench.store).batches(bench.batch_size)
    # cuDNN would otherwise round convolutions to TF32.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = run_batches(lambda pixels: model(render(pixels.to(bench.device))), batches)
    model.cpu()
    return logits
