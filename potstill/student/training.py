"""Training the student, and its control, which learns from the labels alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from potstill.artifact import WEIGHTS_FILE
from potstill.config import HeadSettings, StudentSettings, TrainingSettings
from potstill.config.models import DistillationSettings
from potstill.data.catalog import Catalog
from potstill.data.joining import join
from potstill.data.photos import Photos
from potstill.evaluation.balance import headline_metric
from potstill.evaluation.calibration import calibrate, calibrated_loss, predictions_from, with_rule
from potstill.evaluation.metrics import Outcomes
from potstill.models.backbones import Backbone
from potstill.models.classifier import Classifier, Heads, InferenceModel, save_weights
from potstill.models.devices import reusing_memory
from potstill.models.embedding import early_layers, with_textures
from potstill.models.sources import Source, fetch
from potstill.predictions import Predictions
from potstill.spec import ModelSpec, SameRoom
from potstill.store import make_key
from potstill.student.distillation import Distillation, OnlineDistillation
from potstill.teachers.ensemble import Ensemble
from potstill.training.augmentation import apply_augmentation
from potstill.training.features import Embedder, RunContext, pretrained_backbone, pretrained_embedder, run_batches
from potstill.training.loop import History, fit
from potstill.training.objective import Objective
from potstill.training.partial import training_embedder, tunable
from potstill.training.probes import fit_probe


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
        return tunable("The student", pretrained_backbone(self.source, self.settings), self.settings)


@dataclass(frozen=True)
class Student:
    plan: StudentPlan
    key: str
    served: InferenceModel
    history: History
    pad: bool
    white: float | None
    val_loss: float = np.nan
    val_score: float = np.nan
    """The sum of the heads' headline metrics."""
    same_room: SameRoom | None = None
    _parts: dict[str, list[Tensor]] = field(default_factory=dict)

    @property
    def spec(self) -> ModelSpec:
        contract = self.served.classifier.backbone.input.model_copy(update={"white": self.white})
        contract = contract.model_copy(update={"resize": "pad-bilinear"}) if self.pad else contract
        return ModelSpec(input=contract, heads=self.served.heads, same_room=self.same_room)

    @torch.no_grad()
    def describe(self, batches: Iterable[tuple[np.ndarray, Tensor | None]], context: RunContext) -> list[Tensor]:
        """Features and textures of pixels or of views of them, in FP32: the reference for every exported file."""
        backbone = self.served.classifier.backbone.eval().to(context.device)
        layers, found = early_layers(backbone), []
        # cuDNN would otherwise round convolutions to TF32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), reusing_memory():
            for pixels, views in batches:
                views = None if views is None else views.to(context.device)
                images = apply_augmentation(torch.from_numpy(pixels).to(context.device), views, backbone.input.size)
                found.append([part.cpu() for part in with_textures(backbone, layers, images)])
        backbone.cpu()
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def parts(self, photos: Photos, context: RunContext) -> list[Tensor]:
        if (key := make_key(photos.ids)) not in self._parts:
            batches = photos.pixels(self.plan.embedder.size, context.store).batches(context.batch_size)
            self._parts[key] = self.describe(((batch, None) for batch in batches), context)
        return self._parts[key]

    @torch.no_grad()
    def predict(self, photos: Photos, context: RunContext) -> Predictions:
        outputs = zip(self.spec.outputs, self.served.from_parts(self.parts(photos, context)), strict=True)
        return Predictions(photos.ids, self.served.heads, {name: values.numpy() for name, values in outputs})

    def with_rules(self, rules: Mapping[str, HeadSettings], val: Catalog, context: RunContext) -> "Student":
        """With the thresholds that the recipe asks for."""
        scores = self.predict(val.photos, context).scores
        heads = [with_rule(h, rules.get(h.name), scores[h.name], val.targets[h.name]) for h in self.served.heads]
        return replace(self, served=InferenceModel(self.served.classifier, heads))


def plan_student(settings: StudentSettings) -> StudentPlan:
    source = fetch(settings.backbone)
    embedder = pretrained_embedder("student", source, settings)
    backbone = StudentPlan(settings, source, embedder).backbone()
    if settings.checkpointing:
        backbone.save_memory()
    complete = {"size": embedder.size, "learning_rate": settings.learning_rate or backbone.usual_learning_rate}
    embedder = training_embedder(embedder, settings.tuned_blocks) if settings.store_activations else embedder
    return StudentPlan(settings.model_copy(update=complete), source, embedder)


def untuned_loss(plan: StudentPlan, train: Catalog, val: Catalog, context: RunContext) -> float:
    """The validation loss of heads on the pretrained backbone: a cheap guide to how well it will train."""
    embedder = replace(plan.embedder, frozen_prefix=None)
    heads = fit_probe(embedder, train, val, plan.settings, context).heads
    return calibrated_loss(val.heads, embedder.logits(heads, val.photos, context), val.targets, context.uneven)


def train_student(
    plan: StudentPlan,
    ensemble: Ensemble | None,
    train: Catalog,
    extra: Photos | None,
    val: Catalog,
    seed: int,
    context: RunContext,
    refit: Student | None = None,
) -> Student:
    """Without an ensemble, this trains on labels alone. `refit` is the finished model to repeat with `val` added."""
    settings, embedder = plan.settings, plan.embedder
    keep_epoch = max(1, refit.history.best_epoch) if refit else None
    name = "student" if ensemble else f"control at rate {settings.learning_rate:g}"

    def build(folder: Path) -> None:
        model = Classifier(plan.backbone(), fit_probe(embedder, train, val, settings, context).heads)
        lessons = join(train, val) if refit else train
        torch.manual_seed(seed)
        if ensemble is None:
            objective = Objective(lessons, None, embedder, settings, seed, context)
        else:
            kind = OnlineDistillation if settings.online else Distillation
            objective = kind(lessons, extra, embedder, ensemble, settings, seed, context)
        fit(name + f", seed {seed}" * bool(seed) + ", refit" * bool(refit), model, objective, val, folder, keep_epoch)
        save_weights(model, folder / WEIGHTS_FILE)

    taught = (ensemble.key, settings.only(DistillationSettings), extra.ids if extra else []) if ensemble else None
    white = train.photos.white or (extra.white if extra else None)
    training = settings.only(TrainingSettings), context.augment, context.costs_key(settings), seed, keep_epoch
    key = make_key(embedder.key, training, train.digest(), val.digest(), context.uneven, taught, white)
    folder = context.distributed.entry(context.store, "students", key, build)
    model = Classifier(plan.backbone(), Heads(train.heads, embedder.width, settings.hidden))
    model.load_state_dict(load_file(folder / WEIGHTS_FILE))
    key = context.store.digest(folder)
    if refit:
        # Fitted again on images that it has now learned from, the temperatures would make it overconfident.
        return replace(refit, key=key, served=InferenceModel(model, refit.served.heads), _parts={})
    student = Student(plan, key, InferenceModel(model, train.heads), History.read(folder), train.photos.pad, white)
    logits = run_batches(model.heads, iter([student.parts(val.photos, context)[0].numpy()]))
    heads = calibrate(val.heads, logits, val.targets)
    outcomes = Outcomes.by_head(predictions_from(val.photos.ids, heads, logits), val)
    score = sum(own.counted(headline_metric(own.head, name in context.uneven)) for name, own in outcomes.items())
    loss = calibrated_loss(val.heads, logits, val.targets, context.uneven)
    return replace(student, served=InferenceModel(model, heads), val_loss=loss, val_score=score)


def train_control(plan: StudentPlan, train: Catalog, val: Catalog, seed: int, context: RunContext) -> Student | None:
    """The best on validation data of one control per learning rate."""
    settings, controls = plan.settings, []
    assert settings.learning_rate is not None
    for factor in settings.control_rates:
        own = {"learning_rate": settings.learning_rate * factor, "views": settings.views * settings.store_activations}
        tried = replace(plan, settings=settings.model_copy(update=own))
        controls.append(train_student(tried, None, train.labelled(), None, val, seed, context))
    if not controls:
        return None
    return controls[context.distributed.broadcast(lambda: int(np.argmin([control.val_loss for control in controls])))]
