"""Training one student, or one control, which learns from the labels alone."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file

from potstill.artifact import WEIGHTS_FILE
from potstill.config import StudentSettings, TrainingSettings
from potstill.config.models import DistillationSettings
from potstill.data.catalog import Catalog
from potstill.data.joining import join
from potstill.data.photos import Photos
from potstill.evaluation.balance import headline_metric
from potstill.evaluation.calibration import calibrate, calibrated_loss, predictions_from
from potstill.evaluation.metrics import Outcomes
from potstill.models.backbones import lacks_batch_statistics
from potstill.models.classifier import Classifier, Heads, InferenceModel, build_classifier, save_weights
from potstill.predictions import Scores
from potstill.spec import InputSpec
from potstill.store import make_key
from potstill.student.dataset import DistillationSet, OnlineDistillationSet
from potstill.student.heads import HEADS_VERSION, first_photos, taught_heads
from potstill.student.losses import DistillationCriterion
from potstill.student.repeating import RepeatingSet
from potstill.teachers.ensemble import Ensemble
from potstill.training.context import RunContext
from potstill.training.criterion import Criterion
from potstill.training.customisation import Customisation
from potstill.training.dataset import TrainSet
from potstill.training.features import run_batches
from potstill.training.loop import History, fit
from potstill.training.partial import freeze_untuned_blocks
from potstill.training.plan import StudentPlan
from potstill.training.probes import fit_probe
from potstill.training.trained import TrainedModel


@dataclass(frozen=True)
class StudentTraining:
    """All that shapes one training of a student's backbone. Without an ensemble, it is a control's."""

    plan: StudentPlan
    settings: StudentSettings
    train: Catalog
    val: Catalog
    seed: int
    context: RunContext
    ensemble: Ensemble | None = None
    unlabelled: Photos | None = None
    repeated_images: int = 0
    """How many more images a control draws from its labelled ones in each epoch."""
    custom: Customisation = field(default_factory=Customisation)
    refit_epochs: int | None = None
    """Also learn from `val`, and stop after this many epochs."""
    is_trial: bool = False
    """A short training for the search, which keeps its last epoch."""

    @cached_property
    def key(self) -> str:
        """The store key of the trained weights."""
        distillation = None
        if self.ensemble:
            unlabelled = (self.unlabelled.ids, self.unlabelled.decoding) if self.unlabelled else None
            distillation = self.ensemble.key, self.settings.only(DistillationSettings), unlabelled, HEADS_VERSION
        return self.custom.training_key(
            self.plan.source,
            self.plan.embedder.key,
            self.settings.only(TrainingSettings),
            distillation or self.repeated_images,
            (self.train.digest(), self.val.digest()),
            (self.context.augment, self.context.loss_key(self.settings)),
            (self.seed, self.refit_epochs, self.is_trial),
        )

    def model(self) -> TrainedModel:
        """The model, trained now unless the store has it, and calibrated on the validation images."""
        key, classifier, history = self._trained()
        module = InferenceModel(classifier, self.train.heads)
        model = TrainedModel(self.plan, self.settings, key, module, self._input(classifier), history)
        if not history.best_epoch:
            model = replace(model, _features=self.plan.untuned_features)
        val, uneven = self.val, self.context.uneven
        features = model.features(val.photos, self.context)
        logits = run_batches(classifier.heads, iter([features.numpy()]))
        heads = calibrate(val.heads, logits, val.targets)
        outcomes = Outcomes.by_head(predictions_from(val.photos.ids, heads, logits), val)
        return replace(
            model,
            module=InferenceModel(classifier, heads),
            val_loss=calibrated_loss(val.heads, logits, val.targets, uneven),
            val_score=sum(outcomes[head.name].counted(headline_metric(head, head.name in uneven)) for head in heads),
        )

    def refitted(self, first_fit: TrainedModel) -> TrainedModel:
        """The same training once more, with the validation images too, up to the epoch that the first fit kept."""
        key, classifier, _ = replace(self, refit_epochs=max(1, first_fit.history.best_epoch))._trained()
        # Fitted again on images that it has now learned from, the temperatures would make it overconfident.
        return first_fit.with_weights(key, InferenceModel(classifier, first_fit.module.heads))

    def logits(self, photos: Photos) -> Scores:
        """The trained model's uncalibrated logits for whole photos. The store keeps what they are computed from."""
        key, classifier, _ = self._trained()
        tuned = replace(self.plan.embedder, name=self._name(), key=key, load=lambda: deepcopy(classifier.backbone))
        return tuned.logits(classifier.heads, photos, self.context)

    def _trained(self) -> tuple[str, Classifier, History]:
        store = self.context.store
        folder = self.context.distributed.entry(store, "students", self.key, self._train)
        classifier = self._classifier()
        classifier.load_state_dict(load_file(folder / WEIGHTS_FILE))
        history = History.read(folder) if self.settings.epochs else History([], best_epoch=0)
        return make_key(self.plan.embedder.key, store.digest(folder)), classifier, history

    def _classifier(self) -> Classifier:
        classifier = build_classifier(self.plan.source, self.settings.architecture, self.train.heads)
        freeze_untuned_blocks(classifier.backbone, self.settings)
        return classifier

    def _train(self, folder: Path) -> None:
        classifier = self._classifier()
        classifier.heads.load_state_dict(self._starting_heads(classifier).state_dict())
        if self.settings.epochs:
            train_set, criterion = self._train_set_and_criterion()
            fit(
                self._name(),
                classifier,
                train_set,
                criterion,
                self.val,
                folder,
                keep_epoch=self.settings.epochs if self.is_trial else self.refit_epochs,
                callbacks=self.custom.callbacks,
            )
        save_weights(classifier, folder / WEIGHTS_FILE)

    def _starting_heads(self, classifier: Classifier) -> Heads:
        """Fitted heads spare the backbone the noise of random ones, unless its features are about to change scale."""
        if self.settings.update_batch_norm and lacks_batch_statistics(classifier.backbone):
            torch.manual_seed(self.seed)
            return Heads(self.train.heads, classifier.backbone.width, self.settings.hidden)
        if self.ensemble is None or self.settings.hidden or not self.settings.alpha:
            return fit_probe(self.plan.embedder, self.train, self.val, self.settings, self.context).heads
        is_tuned, heads = bool(self.settings.epochs), self.train.heads
        is_tuned_cnn = is_tuned and not self.plan.is_transformer
        photos = first_photos(self.train, self.unlabelled, is_tuned)
        return taught_heads(self.plan.embedder, self.ensemble, heads, photos, self.context, small_weights=is_tuned_cnn)

    def _train_set_and_criterion(self) -> tuple[TrainSet, Criterion]:
        labelled = join(self.train, self.val) if self.refit_epochs else self.train
        embedder, transform = self.plan.embedder, self.custom.transform
        if self.ensemble is None:
            more = self.repeated_images
            train_set = RepeatingSet(
                labelled, embedder, self.settings, self.seed, self.context, more=more, transform=transform
            )
            return train_set, Criterion(train_set, self.custom.loss)
        kind = OnlineDistillationSet if self.settings.online else DistillationSet
        taught_set = kind(
            labelled,
            embedder,
            self.ensemble,
            self.settings,
            self.seed,
            self.context,
            unlabelled=self.unlabelled,
            transform=transform,
        )
        # Only now, since filling the store loads networks, which draws random numbers.
        torch.manual_seed(self.seed)
        return taught_set, DistillationCriterion(taught_set, self.ensemble, self.custom.loss)

    def _name(self) -> str:
        """For messages and loggers."""
        parts = ["student" if self.ensemble else f"control at rate {self.settings.learning_rate:g}"]
        if self.is_trial:
            parts = [f"trial of {self.plan.title}"]
        if self.seed:
            parts.append(f"seed {self.seed}")
        if self.refit_epochs:
            parts.append("refit")
        return ", ".join(parts)

    def _input(self, classifier: Classifier) -> InputSpec:
        photos = self.train.photos + self.unlabelled if self.unlabelled else self.train.photos
        resize = "pad-bilinear" if photos.pad else "stretch-bilinear"
        return classifier.backbone.input.model_copy(update={"resize": resize, "white": photos.white})
