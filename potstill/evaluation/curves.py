"""What a head's scores look like across thresholds, confidences and classes."""

import numpy as np

from potstill.evaluation.calibration import count_from
from potstill.evaluation.metrics import COUNTED, Counts, Outcomes

_THRESHOLDS = np.arange(1, 100) / 100


def threshold_curves(outcomes: Outcomes) -> dict[str, np.ndarray]:
    """Micro-averaged scores, and the share of images left without a label, at each threshold."""
    scores, targets = outcomes.scores, outcomes.targets
    if not outcomes.head.multi:
        scores = np.where(scores == scores.max(axis=1, keepdims=True), scores, 0)
    true_positives = count_from(scores[targets == 1], _THRESHOLDS)[:, None]
    false_positives = count_from(scores[targets == 0], _THRESHOLDS)[:, None]
    counts = Counts(true_positives, false_positives, false_negatives=(targets == 1).sum() - true_positives)
    unlabelled = 1 - count_from(scores.max(axis=1), _THRESHOLDS) / len(scores)
    curves = {metric: COUNTED[metric](counts) for metric in ("micro_f1", "precision", "recall")}
    return {"threshold": _THRESHOLDS, **curves, "without a label": unlabelled}


def confusions(outcomes: Outcomes) -> np.ndarray:
    """Counts by true class and answer, for a single-label head. Images without an answer are not in it."""
    count = len(outcomes.head.classes)
    answered = outcomes.decisions.any(axis=1)
    cells = outcomes.targets[answered].argmax(axis=1) * count + outcomes.decisions[answered].argmax(axis=1)
    return np.bincount(cells, minlength=count**2).reshape(count, count)
