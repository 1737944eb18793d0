"""Choosing each head's members and weights, on predictions for images that the teachers did not learn from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from potstill.data.catalog import Catalog
from potstill.evaluation.calibration import LogLoss, fit_temperature
from potstill.spec import Head
from potstill.teachers.ensemble import Ensemble, Teacher
from potstill.training.features import RunContext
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


def choose_ensemble(
    teachers: Sequence[Teacher], train: Catalog, val: Catalog, context: RunContext
) -> tuple[Ensemble, dict[str, dict[str, float]]]:
    """The ensemble, and each member's share per head."""
    factors, shares = {}, {}
    for head in train.heads:
        rows = enough_rows(val, head)
        able = [(t, t.logits(val.photos.take(rows), context)[head.name]) for t in teachers if head in t.heads.specs]
        if not able:
            continue
        uneven, targets = head.name in context.uneven, val.targets[head.name][rows]
        evidence, temperatures = _calibrated(head, [logits for _, logits in able], targets, np.inf, uneven)
        sets = [evidence]
        if all(teacher.out_of_fold for teacher, _ in able):
            # A tuned teacher's out-of-fold logits are those of its untuned self, so they may not outvote validation.
            most = evidence.weight / 2 if any(teacher.tuned for teacher, _ in able) else np.inf
            targets = train.targets[head.name][enough_rows(train, head)]
            sets.append(_calibrated(head, [t.out_of_fold[head.name] for t, _ in able], targets, most, uneven)[0])
        weights = choose_weights(head, sets)
        members = [(able[at][0].name, weights[at], temperatures[at]) for at in np.flatnonzero(weights)]
        factors[head.name] = {name: float(weight / temperature) for name, weight, temperature in members}
        shares[head.name] = {name: float(weight / weights.sum()) for name, weight, _ in members}
    return Ensemble(teachers, factors), shares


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
    return HeldOutLogits(scaled, targets, min(most_weight, (targets >= 0).any(axis=1).sum()), balanced), temperatures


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
