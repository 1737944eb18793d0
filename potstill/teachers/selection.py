"""`build_ensemble`: the second stage. It weights the teachers on images that they did not learn from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from potstill.data.catalog import Catalog
from potstill.errors import BadInput
from potstill.evaluation.calibration import LogLoss, fit_temperature
from potstill.models.devices import using_torch
from potstill.progress import say
from potstill.spec import Head
from potstill.teachers.ensemble import Ensemble
from potstill.teachers.ready import own_heads
from potstill.teachers.stand_in import fit_stand_in
from potstill.teachers.teacher import Teacher, out_of_fold_rows
from potstill.training.context import RunContext
from potstill.training.plan import Plan
from potstill.training.probes import enough_rows

# The pull towards equal weights, in nats over all images: it decides when they are few, and fades as they grow.
_PULL_TO_EQUAL = 5.0
# A member must lower the loss by this share to be worth keeping.
_LEAST_GAIN = 0.002


@dataclass(frozen=True)
class HeldOutLogits:
    """Held-out logits, shaped (teachers, images, classes), and how many images they count as."""

    logits: np.ndarray
    targets: np.ndarray
    weight: float
    balanced: bool = False
    """Whether each class counts equally."""


@using_torch()
def build_ensemble(plan: Plan, teachers: Sequence[Teacher]) -> Ensemble:
    """Weight the teachers for each head, on validation and out-of-fold predictions. One that adds nothing gets none."""
    train, val = plan.data.train, plan.data.val
    if plan.data.labelled_by_teacher:
        # Calibrated on its own answers, the teacher would lose all its doubts.
        (teacher,), heads = teachers, own_heads(plan.recipe.teachers[0])
        factors = {head.name: {teacher.name: 1 / head.temperature} for head in heads}
        return Ensemble(teachers, factors, {head.name: {teacher.name: 1.0} for head in heads})
    ensemble = choose_ensemble(teachers, train, val, plan.context)
    for head in plan.student_train.heads:
        if head.name not in ensemble.shares:
            raise BadInput(f"None of these teachers knows the head {head.name!r}. Pass more of them.")
    for head_name, members in ensemble.shares.items():
        say(f"Ensemble for {head_name}: {', '.join(f'{name} {share:.0%}' for name, share in members.items())}")
    further_seeds = range(1, 1 + max(len(teacher.repeats) for teacher in teachers))
    ensemble.repeats = tuple(
        choose_ensemble([teacher.of_repeat(repeat) for teacher in teachers], train, val, plan.context)
        for repeat in further_seeds
    )
    for of_seed in (ensemble, *ensemble.repeats):
        of_seed.stand_in = fit_stand_in(plan, of_seed.members, of_seed.embedders, of_seed.logits_from)
    return ensemble


def choose_ensemble(teachers: Sequence[Teacher], train: Catalog, val: Catalog, context: RunContext) -> Ensemble:
    """The ensemble of these teachers, for each head that one of them knows."""
    factors, shares = {}, {}
    for head in train.heads:
        able = [teacher for teacher in teachers if head in teacher.heads.specs]
        if not able:
            continue
        uneven, rows = head.name in context.uneven, enough_rows(val, head)
        val_logits = [teacher.logits(val.photos.take(rows), context)[head.name] for teacher in able]
        on_val, temperatures = _calibrated(head, val_logits, val.targets[head.name][rows], np.inf, uneven)
        sets = [on_val]
        if all(teacher.out_of_fold for teacher in able):
            # A tuned teacher's out-of-fold logits are those of its untuned self, so they may not outvote validation.
            most_weight = on_val.weight / 2 if any(teacher.tuned for teacher in able) else np.inf
            rows = out_of_fold_rows(able, train, head)
            out_of_fold = [teacher.out_of_fold[head.name][: len(rows)] for teacher in able]
            targets = train.targets[head.name][rows]
            sets.append(_calibrated(head, out_of_fold, targets, most_weight, uneven)[0])
        weights = choose_weights(head, sets)
        members = np.flatnonzero(weights)
        factors[head.name] = {able[index].name: float(weights[index] / temperatures[index]) for index in members}
        shares[head.name] = {able[index].name: float(weights[index] / weights.sum()) for index in members}
    return Ensemble(teachers, factors, shares)


def choose_weights(head: Head, sets: Sequence[HeldOutLogits]) -> np.ndarray:
    """Non-negative weights for a sum of logits. Teachers that add nothing are dropped, one at a time."""
    members = np.ones(len(sets[0].logits), bool)
    weights, loss = _fit_weights(head, sets, members)
    while members.sum() > 1:
        fewer = [members & (np.arange(len(members)) != dropped) for dropped in np.flatnonzero(members)]
        fits = [_fit_weights(head, sets, kept) for kept in fewer]
        best = int(np.argmin([fit[1] for fit in fits]))
        if fits[best][1] > loss * (1 + _LEAST_GAIN):
            break
        members, (weights, loss) = fewer[best], fits[best]
    return weights


def _calibrated(
    head: Head, logits: Sequence[np.ndarray], targets: np.ndarray, most_weight: float, balanced: bool
) -> tuple[HeldOutLogits, list[float]]:
    temperatures = [fit_temperature(head, values, targets, balanced)[0] for values in logits]
    scaled = np.stack([values / temperature for values, temperature in zip(logits, temperatures, strict=True)])
    labelled = int((targets >= 0).any(axis=1).sum())
    return HeldOutLogits(scaled, targets, min(most_weight, labelled), balanced), temperatures


def _fit_weights(head: Head, sets: Sequence[HeldOutLogits], members: np.ndarray) -> tuple[np.ndarray, float]:
    equal = members / members.sum()
    images = sum(evidence.weight for evidence in sets)
    losses = [LogLoss(head, evidence.targets, evidence.balanced) for evidence in sets]

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = _PULL_TO_EQUAL * np.square(weights - equal).sum(), 2 * _PULL_TO_EQUAL * (weights - equal)
        for evidence, loss in zip(sets, losses, strict=True):
            mixed = np.tensordot(weights, evidence.logits, 1)
            total += evidence.weight * loss(mixed)
            gradient += evidence.weight * np.tensordot(evidence.logits, loss.gradient(mixed), 2)
        return total / images, gradient / images

    best = minimize(loss_and_gradient, equal, jac=True, bounds=[(1e-3, None) if kept else (0, 0) for kept in members])
    return best.x, float(best.fun)
