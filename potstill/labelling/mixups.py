"""Pairs of classes that the labels confuse wholesale.

A mistake that is made often enough is learned by any probe. The class names are a witness that the labels cannot teach,
but they can be wrong too. The two cases differ: where the names are wrong, the photos that they lump together really
differ, and a probe tells them apart. Where the labels are wrong, nothing in the photos says which label they got.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from scipy.stats import beta, mannwhitneyu

_SURE = 0.9
_LEAST_IMAGES = 5
_TIMES_STRAY_MISTAKES = 3
_LEAST_RATE_BOTH_WAYS = 0.03
# An exchange hits both classes about equally. Classes that overlap, as showers and bathrooms do, give disagreement
# mainly in one direction, so that needs a higher rate to count.
_MOST_RATIO_OF_RATES = 2
_LEAST_RATE_ONE_WAY = 0.2
_MOST_AUROC = 0.7


@dataclass(frozen=True)
class Mixup:
    """Photos of one class that carry another's label. Classes are given by their columns."""

    shown: int
    labelled: int
    mislabelled: int
    """How many photos surely show the one class, and have the other's label."""
    agreeing: int
    """How many surely show it, and have its own label."""

    @property
    def rate(self) -> float:
        """The share of the class's photos that have the other's label."""
        return self.mislabelled / (self.mislabelled + self.agreeing)

    @property
    def least_rate(self) -> float:
        """The rate's lower 95% bound."""
        return float(beta.ppf(0.05, self.mislabelled, self.agreeing + 1))


def find_mixups(by_name: np.ndarray, learned: np.ndarray, labels: np.ndarray) -> list[Mixup]:
    """The mix-ups that the logits of the class names show, and the out-of-fold logits of probes cannot explain."""
    named = _surely_named(by_name)
    unexplained = {}
    for mixup in _disagreements(named, labels, by_name.shape[1]):
        if mixup.agreeing >= _LEAST_IMAGES and mixup.least_rate >= _LEAST_RATE_BOTH_WAYS:
            margins = learned[:, mixup.labelled] - learned[:, mixup.shown]
            doubted, agreed = (margins[(named == mixup.shown) & (labels == at)] for at in (mixup.labelled, mixup.shown))
            if mannwhitneyu(doubted, agreed).statistic / (len(doubted) * len(agreed)) <= _MOST_AUROC:
                unexplained[mixup.shown, mixup.labelled] = mixup
    return [
        mixup for mixup in unexplained.values() if _is_wholesale(mixup, unexplained.get((mixup.labelled, mixup.shown)))
    ]


def _is_wholesale(mixup: Mixup, reverse: Mixup | None) -> bool:
    if reverse is None:
        return mixup.least_rate >= _LEAST_RATE_ONE_WAY
    rarer, commoner = sorted((mixup, reverse), key=lambda direction: direction.rate)
    return commoner.rate <= _MOST_RATIO_OF_RATES * rarer.rate or commoner.least_rate >= _LEAST_RATE_ONE_WAY


def crossed_names(by_name: np.ndarray, labels: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of classes whose photos all seem to have each other's label, which leaves a probe nothing to test."""
    whole = {
        (mixup.shown, mixup.labelled)
        for mixup in _disagreements(_surely_named(by_name), labels, by_name.shape[1])
        if mixup.agreeing < _LEAST_IMAGES < mixup.mislabelled / 2
    }
    return sorted((first, second) for first, second in whole if first < second and (second, first) in whole)


def doubted_by_name(mixups: Sequence[Mixup], by_name: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Per image, whether the class names take its label for one of these mix-ups."""
    doubted = np.zeros(len(labels), bool)
    for mixup in mixups:
        doubted |= (labels == mixup.labelled) & (by_name[:, mixup.shown] > by_name[:, mixup.labelled])
    return doubted


def _surely_named(by_name: np.ndarray) -> np.ndarray:
    """Each image's class by the names alone, or -1 where they are not sure."""
    return np.where(softmax(by_name, axis=1).max(axis=1) >= _SURE, by_name.argmax(axis=1), -1)


def _disagreements(named: np.ndarray, labels: np.ndarray, classes: int) -> list[Mixup]:
    """The pairs on which names and labels disagree far more often than on the named class's other pairs."""
    differs = (named >= 0) & (named != labels)
    agreeing = np.bincount(named[named == labels], minlength=classes)
    disagreeing = np.bincount(named[differs], minlength=classes)
    counts = Counter(zip(named[differs].tolist(), labels[differs].tolist(), strict=True))
    return [
        Mixup(shown, labelled, count, int(agreeing[shown]))
        for (shown, labelled), count in sorted(counts.items())
        if count >= max(_LEAST_IMAGES, _TIMES_STRAY_MISTAKES * (disagreeing[shown] - count) / max(1, classes - 2))
    ]
