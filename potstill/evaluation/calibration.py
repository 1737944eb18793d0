"""From logits to probabilities that mean what they say, and to a threshold for each multi-label head."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit, softmax

from potstill.config import HeadSettings
from potstill.errors import CannotMeasure
from potstill.evaluation.balance import class_weights
from potstill.predictions import Predictions, decide
from potstill.spec import Head

_THRESHOLDS = np.arange(2, 99) / 100
_LOG_TEMPERATURES = (np.log(1 / 20), np.log(20))


def probabilities(head: Head, logits: np.ndarray) -> np.ndarray:
    scaled = logits.astype(np.float32) / np.float32(head.temperature)
    return expit(scaled) if head.multi else softmax(scaled, axis=1)


def predictions_from(ids: Sequence[str], heads: Sequence[Head], logits: Mapping[str, np.ndarray]) -> Predictions:
    return Predictions(ids, tuple(heads), {head.name: probabilities(head, logits[head.name]) for head in heads})


class LogLoss:
    """The mean loss per labelled image, computed in the precision of the logits that it is given.

    Targets are softened by one image's worth of doubt, as in Platt's method: a validation set without any
    mistake would otherwise drive every probability to 0 or 1. With `balanced`, each class of a single-label head
    counts equally, however few images it has.
    """

    def __init__(self, head: Head, targets: np.ndarray, balanced: bool = False) -> None:
        self.multi, self.known = head.multi, targets >= 0
        images = max(1, int(self.known.any(axis=1).sum()))
        doubt = 1 / (1 + (int(self.known.sum()) if head.multi else images))
        self.soft = targets * np.float32(1 - doubt) + np.float32(doubt / (2 if head.multi else targets.shape[1]))
        self.soft *= self.known
        if balanced:
            self.soft *= ((targets == 1) @ class_weights(targets))[:, None]
        self.shares, self.scale = self.soft.sum(axis=1), head.loss_scale / images

    def __call__(self, logits: np.ndarray) -> float:
        if self.multi:
            losses = np.logaddexp(0, logits) * self.known - self.soft * logits
        else:
            below_top = logits - logits.max(axis=1, keepdims=True)
            losses = -np.vecdot(self.soft, below_top)
            losses += self.shares * np.log(np.exp(below_top, out=below_top).sum(axis=1))
        return float(losses.sum(dtype=np.float64) * self.scale)

    def gradient(self, logits: np.ndarray) -> np.ndarray:
        answers = expit(logits) * self.known if self.multi else softmax(logits, axis=1) * self.shares[:, None]
        return (answers - self.soft) * self.scale


def fit_temperature(head: Head, logits: np.ndarray, targets: np.ndarray, balanced: bool = False) -> tuple[float, float]:
    """The best temperature, and the loss with it."""
    loss = LogLoss(head, targets, balanced)
    best = minimize_scalar(lambda log: loss(logits / math.exp(log)), bounds=_LOG_TEMPERATURES, options={"xatol": 1e-3})
    return math.exp(best.x), float(best.fun)


def calibrated_loss(
    heads: Sequence[Head],
    logits: Mapping[str, np.ndarray],
    targets: Mapping[str, np.ndarray],
    uneven: Collection[str] = (),
) -> float:
    """What epochs are chosen by: steadier than accuracy on few images, and blind to curable overconfidence.

    In the heads that `uneven` names, each class counts equally.
    """
    if not all(np.isfinite(logits[head.name]).all() for head in heads):
        return float("nan")
    return sum(fit_temperature(head, logits[head.name], targets[head.name], head.name in uneven)[1] for head in heads)


def calibrate(
    heads: Sequence[Head], logits: Mapping[str, np.ndarray], targets: Mapping[str, np.ndarray]
) -> tuple[Head, ...]:
    """The heads with their temperature and threshold fitted to these validation logits."""
    fitted = []
    for head in heads:
        head = head.model_copy(update={"temperature": fit_temperature(head, logits[head.name], targets[head.name])[0]})
        if head.multi:
            threshold = _best_threshold(probabilities(head, logits[head.name]), targets[head.name])
            head = head.model_copy(update={"threshold": threshold})
        fitted.append(head)
    return tuple(fitted)


def with_rule(head: Head, rule: HeadSettings | None, scores: np.ndarray, targets: np.ndarray) -> Head:
    """The head with a pinned threshold, or with the lowest that reaches a precision on these validation scores."""
    if rule is None or (rule.threshold is None and rule.precision is None):
        return head
    cut = rule.threshold
    if rule.precision is not None:
        candidates = (targets >= 0) & (head.multi or decide(head, scores))
        order = np.argsort(-scores[candidates], kind="stable")
        ranked, right = scores[candidates][order], targets[candidates][order]
        precisions = right.cumsum() / np.arange(1, len(right) + 1)
        # Equal scores pass a threshold together.
        ends = np.flatnonzero(np.append(ranked[1:] < ranked[:-1], True))
        if not (precisions[ends] >= rule.precision).any():
            raise CannotMeasure(
                f"No threshold gives {head.name!r} a precision of {rule.precision:g} on validation data; the best is "
                f"{precisions[ends].max():.3f}. Lower heads.{head.name}.precision and run again: the training is kept."
            )
        last = ends[precisions[ends] >= rule.precision][-1]
        cut = float(ranked[last : last + 2].sum() / 2) if last + 1 < len(ranked) or head.multi else 0.0
    return head.model_copy(update={"threshold" if head.multi else "abstain_below": cut})


def uncalibrated(head: Head, scores: np.ndarray) -> np.ndarray:
    """The probabilities that the head would give with a temperature of 1."""
    scores = scores.astype(np.float64).clip(1e-30, 1 - 1e-9)
    return expit(head.temperature * logit(scores)) if head.multi else softmax(head.temperature * np.log(scores), axis=1)


def count_from(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many values reach each threshold."""
    return len(values) - np.searchsorted(np.sort(values), thresholds)


def _best_threshold(scores: np.ndarray, targets: np.ndarray) -> float:
    """The threshold of highest micro-F1; of several that tie, the middle one."""
    positives = scores[targets == 1]
    f1 = (
        2
        * count_from(positives, _THRESHOLDS)
        / np.maximum(1, count_from(scores[targets >= 0], _THRESHOLDS) + len(positives))
    )
    best = _THRESHOLDS[f1 == f1.max()]
    return float(best[len(best) // 2])
