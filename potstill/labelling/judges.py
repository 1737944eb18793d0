"""Untuned teachers' opinions of each image's labels, each from a fit that saw nothing of that image's group."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import median_abs_deviation
from torch import Tensor

from potstill.config import AugmentSettings, BackboneSettings, HeadFitting, HeadSettings, Recipe, TeacherSettings
from potstill.data.photos import Photos
from potstill.errors import BadInput
from potstill.models.devices import choose_device
from potstill.spec import Head, name_key
from potstill.store import Store
from potstill.teachers.planning import plan_teacher
from potstill.training.context import RunContext
from potstill.training.linear_probe import LinearProbe, Scaling
from potstill.training.losses import HeadLoss
from potstill.training.plan import TeacherPlan
from potstill.training.probes import enough_images

FOLDS = 5


@dataclass(frozen=True)
class Judge:
    """One backbone's scaled features of the images, and what its text tower says, if it has one."""

    features: Tensor
    text_weights: Tensor | None
    zero_shot: np.ndarray | None

    def linear_probe(
        self, head: Head, targets: Tensor, folds: np.ndarray, trusted: np.ndarray
    ) -> tuple[LinearProbe, float]:
        """A probe for the trusted images, and the penalty that suits their first fold. Of many, a sample chooses it."""
        probe = LinearProbe(HeadLoss(head, HeadFitting()))
        sample = np.flatnonzero(trusted)[: enough_images(head)]
        features, targets = self.features[torch.from_numpy(sample)], targets[torch.from_numpy(sample)]
        if self.text_weights is not None:
            probe = probe.anchored(self.text_weights, features, targets)
        is_val = torch.from_numpy(folds[sample] == 0)
        val_targets = targets[is_val].cpu().numpy()
        penalty = probe.fit_best(features[~is_val], targets[~is_val], features[is_val], val_targets)[1]
        return probe, penalty * len(sample) / int(trusted.sum())

    def outlier_scores(self, classes: np.ndarray) -> np.ndarray:
        """How much farther than usual each image is from the nearest centre of a class, in standard deviations."""
        members = torch.from_numpy(classes[:, classes.any(axis=0)]).to(self.features)
        centres = members.T @ self.features / members.sum(dim=0)[:, None]
        distances = torch.cdist(self.features, centres).amin(dim=1).cpu().numpy()
        return (distances - np.median(distances)) / max(1e-6, median_abs_deviation(distances, scale="normal"))


def untuned_teachers(recipe: Recipe, heads: tuple[Head, ...], store: Store) -> tuple[list[TeacherPlan], RunContext]:
    """The recipe's pretrained backbones, to judge or make labels with."""
    rules = {name_key(name): rule for name, rule in recipe.heads.items()}
    words = {head.name: rules.get(name_key(head.name), HeadSettings()).words for head in heads}
    kept = {"name", "text_start", *BackboneSettings.model_fields}
    settings = [
        TeacherSettings(balance=None, **teacher.model_dump(include=kept))
        for teacher in recipe.teachers
        if teacher.mode != "ready"
    ]
    context = RunContext(
        store, choose_device(recipe.device), AugmentSettings(flip=False), precision=recipe.training_precision
    )
    return [plan_teacher(teacher, heads, store, words) for teacher in settings], context


def make_judges(teachers: Sequence[TeacherPlan], head: Head, photos: Photos, context: RunContext) -> list[Judge]:
    """A judge of these photos for each distinct backbone among the teachers, finished classifiers aside."""
    # Of teachers that share a backbone, one with a text tower has the last word.
    ordered = sorted((plan for plan in teachers if not plan.ready), key=lambda plan: plan.zero_shot is not None)
    if not ordered:
        raise BadInput(
            "The teachers are finished classifiers, which may have been trained on the labels that they should "
            "check. Add a teacher with `mode: frozen`."
        )
    judges = []
    for plan in {plan.embedder.key: plan for plan in ordered}.values():
        raw = torch.from_numpy(plan.embedder.features(photos, context)[:]).to(context.device)
        scaling = Scaling.of(raw)
        weights = zero_shot = None
        if plan.zero_shot and head in plan.zero_shot.specs:
            weights = scaling.of_unit_weights(plan.zero_shot.weights()[head.name])
            zero_shot = plan.embedder.logits(plan.zero_shot, photos, context)[head.name]
        judges.append(Judge(scaling(raw), weights, zero_shot))
    return judges
