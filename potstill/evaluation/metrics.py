"""Metrics on `Predictions`. Their intervals resample groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from potstill.data.catalog import Catalog
from potstill.evaluation.balance import headline_metric, is_uneven
from potstill.evaluation.ranking import ranking_metrics
from potstill.predictions import Predictions
from potstill.spec import Head

CONFIDENCE = 0.95
_DRAWS, _RANKING_DRAWS = 4000, 200
_MOST_WEIGHTS_AT_ONCE = 2**23
_CALIBRATION_BINS = 15

Formula = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)


def _f1(hits: np.ndarray, extra: np.ndarray, missed: np.ndarray) -> np.ndarray:
    return _ratio(2 * hits, 2 * hits + extra + missed)


def _recall(hits: np.ndarray, _: np.ndarray, missed: np.ndarray) -> np.ndarray:
    return _ratio(hits.sum(-1), (hits + missed).sum(-1))


def _class_recall(hits: np.ndarray, _: np.ndarray, missed: np.ndarray) -> np.ndarray:
    return _ratio(hits, hits + missed)


def _macro(by_class: Formula) -> Formula:
    """The mean over the classes that have images."""

    def mean(hits: np.ndarray, extra: np.ndarray, missed: np.ndarray) -> np.ndarray:
        present = hits + missed > 0
        return _ratio((by_class(hits, extra, missed) * present).sum(-1), present.sum(-1))

    return mean


# Each takes true positives, false positives and false negatives, with classes along the last axis.
COUNTED: dict[str, Formula] = {
    "accuracy": _recall,
    "balanced_accuracy": _macro(_class_recall),
    "micro_f1": lambda hits, extra, missed: _f1(hits.sum(-1), extra.sum(-1), missed.sum(-1)),
    "macro_f1": _macro(_f1),
    "macro_precision": _macro(lambda hits, extra, _: _ratio(hits, hits + extra)),
    "macro_recall": _macro(_class_recall),
    "precision": lambda hits, extra, _: _ratio(hits.sum(-1), (hits + extra).sum(-1)),
    "recall": _recall,
}
PER_CLASS = {"precision": "precision", "recall": "recall", "f1": "micro_f1"}


def counted_metrics(head: Head) -> tuple[str, ...]:
    if head.multi:
        return ("micro_f1", "macro_f1", "precision", "recall")
    return ("accuracy", "balanced_accuracy", "macro_f1")


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Outcomes:
    """One model's answers for one head, beside the truth, in the truth's class order."""

    head: Head
    scores: np.ndarray
    decisions: np.ndarray
    targets: np.ndarray
    groups: np.ndarray

    @classmethod
    def by_head(cls, predictions: Predictions, catalog: Catalog) -> dict[str, "Outcomes"]:
        """For each head that the model has and that some image is labelled for, those images."""
        outcomes = {}
        for head in catalog.heads:
            targets = catalog.targets[head.name]
            rows = (targets >= 0).any(axis=1)
            if head.name in predictions.scores and rows.any():
                scores, decisions = predictions.matched(head)
                outcomes[head.name] = cls(head, scores[rows], decisions[rows], targets[rows], catalog.groups[rows])
        return outcomes

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def support(self) -> np.ndarray:
        return (self.targets == 1).sum(axis=0)

    def of_classes(self, columns: Sequence[int]) -> "Outcomes":
        head = self.head.model_copy(update={"classes": tuple(self.head.classes[column] for column in columns)})
        return Outcomes(
            head, self.scores[:, columns], self.decisions[:, columns], self.targets[:, columns], self.groups
        )

    def cells(self) -> list[np.ndarray]:
        """Hits, extra labels and missed labels."""
        present, absent = self.targets == 1, self.targets == 0
        return [self.decisions & present, self.decisions & absent, ~self.decisions & present]

    def counted(self, metric: str) -> float:
        return float(COUNTED[metric](*(cells.sum(axis=0) for cells in self.cells())))

    def recalls(self) -> np.ndarray:
        """By class. A class without images gets 0."""
        return _class_recall(*(cells.sum(axis=0) for cells in self.cells()))

    def estimate(self, metric: str) -> Estimate:
        if metric == "balanced_accuracy":
            (counts,) = _resampled([self], by_class=True, prior_per_class=True)
            return _mean_over_classes(self.recalls(), _class_recall(*counts), self.support > 0, least=0)
        return _with_interval(self.counted(metric), COUNTED[metric](*_resampled([self], "macro" in metric)[0]))

    def drop_to(self, other: "Outcomes", metric: str) -> Estimate:
        """How much lower `other` scores on the same images, with the paired interval."""
        if metric == "balanced_accuracy":
            first, second = _resampled([self, other], by_class=True, prior_per_class=True)
            drops = _class_recall(*first) - _class_recall(*second)
            return _mean_over_classes(self.recalls() - other.recalls(), drops, self.support > 0, least=-1)
        own, theirs = (COUNTED[metric](*counts) for counts in _resampled([self, other], "macro" in metric))
        return _with_interval(self.counted(metric) - other.counted(metric), own - theirs)

    def coverage(self) -> float:
        """The share of images that get a label."""
        return float(self.decisions.any(axis=1).mean())

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By bin of confidence: the answers in it, their summed confidence, and how many are right.

        Each label of a multi-label head counts as an answer.
        """
        counted = self.targets >= 0 if self.head.multi else self.decisions
        scores, right = np.nan_to_num(self.scores[counted]), self.targets[counted]
        bins = np.minimum((scores * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        return np.bincount(bins), np.bincount(bins, scores), np.bincount(bins, right)

    def calibration_error(self) -> float:
        """The expected gap between confidence and being right."""
        answers, confidence, right = self.reliability()
        return float(np.abs(confidence - right).sum() / max(1, answers.sum()))

    def ranking(self) -> dict[str, Estimate]:
        groups = np.unique(self.groups, return_inverse=True)[1]
        weights = np.random.default_rng(0).standard_exponential((groups.max() + 1, 1 + _RANKING_DRAWS), np.float32)
        weights[:, 0] = 1
        found = ranking_metrics(self.scores, self.targets, groups, weights.clip(1e-6))
        return {metric: _with_interval(float(values[0]), values[1:]) for metric, values in found.items()}

    def headline(self, metric: str | None = None) -> dict[str, Any]:
        """One score with its interval, by default the one that suits these images' classes.

        A single-label head also gets what always giving the commonest class would score, and its weakest classes.
        """
        if metric is None:
            # On images of a single class, accuracy would give full marks for a constant answer.
            one_class = not self.head.multi and np.count_nonzero(self.support) == 1
            metric = headline_metric(self.head, bool(one_class) or is_uneven(self.head, self.targets))
        score = {"metric": metric, "images": len(self), **vars(self.estimate(metric))}
        if self.head.multi:
            return score
        classes, support, recalls = self.head.classes, self.support, self.recalls()
        commonest = int(support.argmax())
        worst = min(np.flatnonzero(support), key=lambda at: (recalls[at], support[at]))
        return score | {
            "accuracy": self.counted("accuracy"),
            "commonest_class": {
                "name": classes[commonest],
                "accuracy": float(support[commonest] / support.sum()),
                "balanced_accuracy": 1 / int(np.count_nonzero(support)),
            },
            "worst_class": {"name": classes[worst], "recall": float(recalls[worst]), "images": int(support[worst])},
            "unmeasured_classes": [classes[at] for at in np.flatnonzero(support == 0)],
        }

    def details(self) -> dict[str, Any]:
        counts, (draws,) = [cells.sum(axis=0) for cells in self.cells()], _resampled([self], by_class=True)
        by_class = {key: COUNTED[metric](*(own[:, None] for own in counts)) for key, metric in PER_CLASS.items()}
        classes = {
            name: {"support": support} | {key: float(own[at]) if support else None for key, own in by_class.items()}
            for at, (name, support) in enumerate(zip(self.head.classes, self.support.tolist(), strict=True))
        }
        metrics = [metric for metric in COUNTED if "accuracy" not in metric or not self.head.multi]
        estimates = {
            m: _with_interval(float(COUNTED[m](*counts)), COUNTED[m](*draws)) for m in metrics
        } | self.ranking()
        if not self.head.multi:
            estimates["balanced_accuracy"] = self.estimate("balanced_accuracy")
        values = {m: estimates[m].value if m in estimates else None for m in (*metrics, "map", "auroc")}
        return self.headline() | {
            "metrics": values | {"calibration_error": self.calibration_error(), "coverage": self.coverage()},
            "intervals": {metric: [estimate.low, estimate.high] for metric, estimate in estimates.items()},
            "classes": classes,
        }


def _with_interval(value: float, draws: np.ndarray) -> Estimate:
    low, high = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(value, min(value, float(low)), max(value, float(high)))


def _mean_over_classes(values: np.ndarray, draws: np.ndarray, measured: np.ndarray, least: float) -> Estimate:
    """The mean of the measured classes' values, with an interval for the mean of all classes.

    The classes' own intervals are combined as in Zou and Donner's MOVER, so a class with one image keeps its doubt
    however many the others have. A class without images may lie anywhere from `least` to 1.
    """
    values, unmeasured = values[measured], int((~measured).sum())
    deviations = draws[:, measured] - values
    lows, highs = np.quantile(deviations, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)
    # Many classes with a few flawless images each would otherwise leave no room above the mean.
    normal = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * np.sqrt(np.square(deviations).mean(axis=0).sum())
    below, above = (max(float(np.linalg.norm(side.clip(0))), normal) for side in (-lows, highs))
    low = max(values.sum() - below, least * len(values)) + least * unmeasured
    high = min(values.sum() + above, len(values)) + unmeasured
    return Estimate(float(values.sum() / max(1, len(values))), float(low / len(measured)), float(high / len(measured)))


def share_estimate(parts: np.ndarray, wholes: np.ndarray) -> Estimate:
    """The share that all parts are of all wholes. Each pair of a part and its whole is one group."""
    random = np.random.default_rng(0)
    weights, doubt = random.standard_exponential((_DRAWS, len(parts)), np.float32), random.gamma(0.5, size=(2, _DRAWS))
    draws = (weights @ parts + doubt[0]) / (weights @ wholes + doubt.sum(axis=0))
    return _with_interval(float(parts.sum() / wholes.sum()), draws)


def _resampled(
    models: Sequence[Outcomes], by_class: bool, prior_per_class: bool = False
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Hits, extra and missed labels from the Bayesian bootstrap over groups, with the same draws for each model.

    Half an image that is right and half a one that is wrong are added, the other way round for a second model.
    This is Jeffreys' prior: without it, a few images with no mistake would give an interval of zero width.
    The classes share those two halves, unless each gets its own with `prior_per_class`.
    """
    random = np.random.default_rng(0)
    groups = np.unique(models[0].groups, return_inverse=True)[1]
    members = csr_array((np.ones(len(groups), np.float32), (groups, np.arange(len(groups)))))
    supported = (models[0].support > 0) / max(1, int((models[0].support > 0).sum()))
    cells = [cells for model in models for cells in model.cells()]
    if not by_class:
        cells, supported = [values.sum(axis=1, keepdims=True) for values in cells], np.ones(1)
    counts = (members @ hstack([csr_array(values).astype(np.float32) for values in cells])).T
    # For one class among many, most groups count for nothing and need no weight.
    counts = counts.tocsc()[:, np.flatnonzero(counts.sum(axis=0))]
    parts = np.array_split(np.arange(_DRAWS), 1 + _DRAWS * counts.shape[1] // _MOST_WEIGHTS_AT_ONCE)
    totals = np.hstack([counts @ random.standard_exponential((counts.shape[1], len(p)), np.float32) for p in parts])
    if prior_per_class:
        doubt = random.gamma(0.5, size=(2, _DRAWS, len(supported)))
    else:
        doubt = random.gamma(0.5, size=(2, _DRAWS, 1)) * supported
    return [
        (hits.T + doubt[at], extra.T + doubt[1 - at], missed.T + doubt[1 - at])
        for at, (hits, extra, missed) in enumerate(totals.reshape(len(models), 3, len(supported), _DRAWS))
    ]
