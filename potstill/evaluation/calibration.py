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
    """A head's logits as probabilities, at its temperature."""
    scaled = logits.astype(np.float32) / np.float32(head.temperature)
    return expit(scaled) if head.multi else softmax(scaled, axis=1)


def predictions_from(ids: Sequence[str], heads: Sequence[Head], logits: Mapping[str, np.ndarray]) -> Predictions:
    """The predictions for these images, from each head's logits."""
    return Predictions(ids, tuple(heads), {head.name: probabilities(head, logits[head.name]) for head in heads})


class LogLoss:
    """The mean loss per labelled image, computed in the precision of the logits that it is given.

    Targets are softened by one image's worth of doubt, as in Platt's method: a validation set without any
    mistake would otherwise drive every probability to 0 or 1. With `balanced`, each class of a single-label head
    counts equally, however few images it has.
    """

    def __init__(self, head: Head, targets: np.ndarray, balanced: bool = False) -> None:
        self._multi = head.multi
        self._known = targets >= 0
        images = max(1, int(self._known.any(axis=1).sum()))
        labels = int(self._known.sum()) if head.multi else images
        choices = 2 if head.multi else targets.shape[1]
        smoothing = 1 / (1 + labels)
        self._soft_targets = targets * np.float32(1 - smoothing) + np.float32(smoothing / choices)
        self._soft_targets *= self._known
        if balanced:
            self._soft_targets *= ((targets == 1) @ class_weights(targets))[:, None]
        self._image_weights = self._soft_targets.sum(axis=1)
        self._scale = head.loss_scale / images

    def __call__(self, logits: np.ndarray) -> float:
        """The loss of these logits, which have a row per image."""
        if self._multi:
            losses = np.logaddexp(0, logits) * self._known - self._soft_targets * logits
        else:
            below_top = logits - logits.max(axis=1, keepdims=True)
            losses = -np.vecdot(self._soft_targets, below_top)
            losses += self._image_weights * np.log(np.exp(below_top, out=below_top).sum(axis=1))
        return float(losses.sum(dtype=np.float64) * self._scale)

    def gradient(self, logits: np.ndarray) -> np.ndarray:
        """The derivative of the loss with respect to each logit."""
        scores = expit(logits) * self._known if self._multi else softmax(logits, axis=1) * self._image_weights[:, None]
        return (scores - self._soft_targets) * self._scale


def fit_temperature(head: Head, logits: np.ndarray, targets: np.ndarray, balanced: bool = False) -> tuple[float, float]:
    """The temperature that gives these logits the lowest log loss, and that loss."""
    loss = LogLoss(head, targets, balanced)
    best = minimize_scalar(lambda log: loss(logits / math.exp(log)), bounds=_LOG_TEMPERATURES, options={"xatol": 1e-3})
    return math.exp(best.x), float(best.fun)


def calibrated_loss(
    heads: Sequence[Head],
    logits: Mapping[str, np.ndarray],
    targets: Mapping[str, np.ndarray],
    uneven: Collection[str] = (),
) -> float:
    """The sum of the heads' log losses, each at its best temperature, or NaN if a logit is not finite.

    Epochs are chosen by it: it is steadier than accuracy on few images, and ignores overconfidence that calibration
    removes. In the heads that `uneven` names, each class counts equally.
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
    if rule and rule.withhold_unfamiliar:
        head = head.model_copy(update={"withhold_unfamiliar": True})
    if rule is None or (rule.threshold is None and rule.precision is None):
        return head
    threshold = rule.threshold
    if rule.precision is not None:
        threshold = _threshold_for_precision(head, rule.precision, scores, targets)
    return head.model_copy(update={"threshold" if head.multi else "abstain_below": threshold})


def _threshold_for_precision(head: Head, precision: float, scores: np.ndarray, targets: np.ndarray) -> float:
    """The lowest threshold at which the head's answers reach this precision."""
    candidates = targets >= 0
    if not head.multi:
        candidates &= decide(head, scores)
    order = np.argsort(-scores[candidates], kind="stable")
    ranked = scores[candidates][order]
    precisions = targets[candidates][order].cumsum() / np.arange(1, len(ranked) + 1)
    # Equal scores pass a threshold together.
    ends = np.flatnonzero(np.append(ranked[1:] < ranked[:-1], True))
    precise_enough = ends[precisions[ends] >= precision]
    if not len(precise_enough):
        raise CannotMeasure(
            f"No threshold gives {head.name!r} a precision of {precision:g} on validation data; the best is "
            f"{precisions[ends].max():.3f}. Lower heads.{head.name}.precision and run again: the training is kept."
        )
    last = precise_enough[-1]
    if last + 1 == len(ranked) and not head.multi:
        return 0.0  # It is precise enough without ever abstaining.
    # Halfway to the next lower score, or to 0 if there is none.
    return float(ranked[last : last + 2].sum() / 2)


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
    true_positives = count_from(positives, _THRESHOLDS)
    predicted = count_from(scores[targets >= 0], _THRESHOLDS)
    f1 = 2 * true_positives / np.maximum(1, predicted + len(positives))
    best = _THRESHOLDS[f1 == f1.max()]
    return float(best[len(best) // 2])
