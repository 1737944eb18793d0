"""Labels from class names alone, refined by teaching the teachers' heads with the surest of them."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import softmax

from potstill.config import HeadFitting
from potstill.labelling.judges import FOLDS, Judge
from potstill.progress import progress
from potstill.spec import Head
from potstill.training.linear_probe import LinearProbe
from potstill.training.losses import HeadLoss
from potstill.training.probes import folds_of

_TRUSTED_SHARES = (0.5, 0.7, 0.9)
_PENALTY = 0.03
# With fewer, heads learn too little to correct anything.
_LEAST_IMAGES_PER_CLASS = 10


def label_scores(head: Head, judges: Sequence[Judge], groups: np.ndarray, refine: bool) -> np.ndarray:
    """Each image's probability for each class, from the judges' text towers.

    Refined probabilities come from probes that never saw the image's own label, so a label cannot confirm itself.
    """
    logits = zero_shot = np.mean([judge.zero_shot for judge in judges if judge.zero_shot is not None], axis=0)
    folds = folds_of(groups, FOLDS)
    if not refine or len(np.unique(groups)) < _LEAST_IMAGES_PER_CLASS * len(head.classes):
        return softmax(zero_shot, axis=1)
    probe = LinearProbe(HeadLoss(head, HeadFitting()))
    with progress("Refining the labels", len(_TRUSTED_SHARES)) as advance:
        for share in _TRUSTED_SHARES:
            labels = logits.argmax(axis=1)
            confidence = softmax(logits, axis=1).max(axis=1)
            # Class by class, or the classes whose names work best would crowd out the others.
            least = {label: np.quantile(confidence[labels == label], 1 - share) for label in np.unique(labels)}
            trusted = confidence >= np.array([least[label] for label in labels])
            targets = torch.from_numpy(np.eye(len(head.classes), dtype=np.int8)[labels]).to(judges[0].features.device)
            learned = [probe.out_of_fold(judge.features, targets, folds, _PENALTY, trusted) for judge in judges]
            logits = np.mean([zero_shot, *learned], axis=0)
            advance(1)
    return softmax(logits, axis=1)
