"""Trying a candidate cheaply: on a sample of the training photos, and judged on others that it has not seen."""

import math
from dataclasses import dataclass, replace

import numpy as np

from potstill.data.catalog import Catalog
from potstill.data.labels import UNKNOWN
from potstill.data.photos import Photos
from potstill.evaluation.agreement import Drop, estimated_drop
from potstill.predictions import Scores, join_scores
from potstill.student.heads import enough_for_heads, taught_heads
from potstill.student.training import StudentTraining
from potstill.teachers.ensemble import Ensemble
from potstill.teachers.teacher import Teacher
from potstill.training.plan import Plan, StudentPlan
from potstill.training.probes import enough_rows, folds_of

_LEAST_JUDGED, _MOST_JUDGED = 640, 1024
# A trial keeps its last epoch, so its validation only has to notice a diverging loss.
_TRIAL_VAL_IMAGES = 16
_TRIAL_SHARE_OF_EPOCHS = 0.25
# Out-of-fold predictions are those of the untuned teacher. They stand for one whose loss fell by no more than this.
_SMALL_GAIN = 0.1


@dataclass(frozen=True)
class Judge:
    """Photos that a student has not learned from, with the ensemble's logits and with what labels they have."""

    plan: Plan
    photos: Photos
    reference: Scores
    targets: dict[str, np.ndarray]

    @classmethod
    def of(cls, plan: Plan, labelled: Catalog, reference: Scores) -> "Judge":
        """A judge by labelled images, for which the ensemble gives these logits."""
        return cls(plan, labelled.photos, reference, labelled.targets)

    def __add__(self, other: "Judge") -> "Judge":
        reference, targets = join_scores([self.reference, other.reference]), join_scores([self.targets, other.targets])
        return Judge(self.plan, self.photos + other.photos, reference, targets)

    def drop(self, logits: Scores) -> Drop:
        """How far these logits for its photos are below the ensemble's."""
        heads, context = self.plan.student_val.heads, self.plan.context
        return context.distributed.broadcast(
            lambda: estimated_drop(heads, self.reference, logits, self.targets, context.uneven)
        )


@dataclass(frozen=True)
class Trials:
    """The photos that every candidate learns from in its trials, and those by which it is then judged."""

    plan: Plan
    ensemble: Ensemble
    train: Catalog
    unlabelled: Photos
    judge: Judge

    @classmethod
    def of(cls, plan: Plan, ensemble: Ensemble) -> "Trials":
        """Split the photos. A small validation set is joined by unlabelled photos, and then by training images."""
        train, unlabelled, context = plan.student_train, plan.data.unlabelled, plan.context
        val = _sample(plan.student_val, _MOST_JUDGED)
        judge = Judge.of(plan, val, ensemble.logits(val.photos, context))

        if count := min(max(0, _LEAST_JUDGED - len(judge.photos)), len(unlabelled) // 3):
            photos, unlabelled = unlabelled.take(np.arange(count)), unlabelled.take(np.arange(count, len(unlabelled)))
            unknown = {head.name: np.full((count, len(head.classes)), UNKNOWN, np.int8) for head in val.heads}
            judge += Judge(plan, photos, ensemble.logits(photos, context), unknown)

        missing = max(0, _LEAST_JUDGED - len(judge.photos))
        rows = np.flatnonzero(folds_of(train.groups, 3) == 2)[:missing]
        if len(rows) and all(map(_has_fair_out_of_fold, ensemble.members)):
            judge += Judge.of(plan, train.take(rows), ensemble.out_of_fold_logits(plan.data.train, rows, context))
            train = train.take(np.flatnonzero(~np.isin(train.groups, train.groups[rows])))

        count = enough_for_heads(train.heads)
        train = train.take(np.arange(min(count, len(train))))
        return cls(plan, ensemble, train, unlabelled.take(np.arange(min(count - len(train), len(unlabelled)))), judge)

    @property
    def photos(self) -> Photos:
        """All that a candidate learns from."""
        return self.train.photos + self.unlabelled

    def with_heads_alone(self, student: StudentPlan) -> Drop:
        """The drop of the pretrained backbone with fitted heads."""
        embedder, context = replace(student.embedder, name=student.title), self.plan.context
        embedder.features(self.photos + self.judge.photos, context)  # In one pass, with one bar.
        heads = taught_heads(embedder, self.ensemble, self.train.heads, self.photos, context)
        return self.judge.drop(embedder.logits(heads, self.judge.photos, context))

    def with_short_tuning(self, training: StudentTraining) -> Drop:
        """The drop after a short form of this training."""
        changes = {"epochs": trial_epochs(training.plan), "views": 0, "online": False}
        trial = replace(
            training,
            settings=training.settings.model_copy(update=changes),
            train=self.train,
            val=_sample(training.val, _TRIAL_VAL_IMAGES),
            unlabelled=self.unlabelled,
            custom=replace(training.custom, callbacks=()),
            is_trial=True,
        )
        return self.judge.drop(trial.logits(self.judge.photos))


def judged_images(plan: Plan) -> int:
    """About how many photos the candidates are judged on."""
    available = len(plan.data.val) + (len(plan.data.unlabelled) + len(plan.data.train)) // 3
    return min(max(len(plan.data.val), _LEAST_JUDGED), _MOST_JUDGED, available)


def trial_epochs(student: StudentPlan) -> int:
    """The length of a candidate's short tuning."""
    return math.ceil(_TRIAL_SHARE_OF_EPOCHS * student.settings.epochs)


def _sample(val: Catalog, count: int) -> Catalog:
    """Up to this many labelled images for each head, and for a single-label head some of each class."""
    rows = [enough_rows(val, head)[:count] for head in val.heads]
    for head in (head for head in val.heads if not head.multi):
        per_class = count // (2 * len(head.classes))
        rows += [np.flatnonzero(column == 1)[:per_class] for column in val.targets[head.name].T]
    return val.take(np.unique(np.concatenate(rows)))


def _has_fair_out_of_fold(teacher: Teacher) -> bool:
    if not teacher.tuned or teacher.history is None:
        return bool(teacher.out_of_fold)
    losses = teacher.history.val_loss
    return losses[teacher.history.best_epoch] >= (1 - _SMALL_GAIN) * losses[0]
