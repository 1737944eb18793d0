"""Metrics on `Predictions`. Those that come from counting decisions also have intervals, which resample groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from potstill.data.catalog import Catalog
from potstill.predictions import Predictions
from potstill.spec import Head

CONFIDENCE = 0.95
_DRAWS = 4000
_MOST_WEIGHTS_AT_ONCE = 2**23
_CALIBRATION_BINS = 15

Formula = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)


def _f1(hits: np.ndarray, extra: np.ndarray, missed: np.ndarray) -> np.ndarray:
    return _ratio(2 * hits, 2 * hits + extra + missed)


def _recall(hits: np.ndarray, _: np.ndarray, missed: np.ndarray) -> np.ndarray:
    return _ratio(hits.sum(-1), (hits + missed).sum(-1))


# Each takes true positives, false positives and false negatives, with classes along the last axis.
COUNTED: dict[str, Formula] = {
    "accuracy": _recall,
    "micro_f1": lambda hits, extra, missed: _f1(hits.sum(-1), extra.sum(-1), missed.sum(-1)),
    "macro_f1": lambda hits, extra, missed: _ratio(_f1(hits, extra, missed).sum(-1), (hits + missed > 0).sum(-1)),
    "precision": lambda hits, extra, _: _ratio(hits.sum(-1), (hits + extra).sum(-1)),
    "recall": _recall,
}
PER_CLASS = {"precision": "precision", "recall": "recall", "f1": "micro_f1"}


def counted_metrics(head: Head) -> tuple[str, ...]:
    return ("micro_f1", "macro_f1", "precision", "recall") if head.multi else ("accuracy", "macro_f1")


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

    def estimate(self, metric: str) -> Estimate:
        return _with_interval(self.counted(metric), _resampled(metric, [self])[0])

    def drop_to(self, other: "Outcomes", metric: str) -> Estimate:
        """How much lower `other` scores on the same images, with the paired interval."""
        own, theirs = _resampled(metric, [self, other])
        return _with_interval(self.counted(metric) - other.counted(metric), own - theirs)

    def coverage(self) -> float:
        """The share of images that get a label."""
        return float(self.decisions.any(axis=1).mean())

    def calibration_error(self) -> float:
        """The expected gap between confidence and being right: of the answer, or of each label if there are several."""
        counted = self.targets >= 0 if self.head.multi else self.decisions
        scores, right = np.nan_to_num(self.scores[counted]), self.targets[counted]
        bins = np.minimum((scores * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        return float(np.abs(np.bincount(bins, scores - right)).sum() / max(1, len(scores)))

    def ranking(self) -> dict[str, float | None]:
        """Means over the classes that have both positive and negative images."""
        from sklearn.metrics import average_precision_score, roc_auc_score

        pairs = [
            (targets[targets >= 0], np.nan_to_num(scores[targets >= 0]))
            for targets, scores in zip(self.targets.T, self.scores.T, strict=True)
            if (targets == 1).any() and (targets == 0).any()
        ]
        scorers = {"map": average_precision_score, "auroc": roc_auc_score}
        return {name: float(np.mean([score(*p) for p in pairs])) if pairs else None for name, score in scorers.items()}

    def headline(self) -> dict[str, Any]:
        metric = self.head.main_metric
        return {"metric": metric, "images": len(self), **vars(self.estimate(metric))}

    def details(self) -> dict[str, Any]:
        classes = {
            name: {"support": int(support)}
            | {key: self.of_classes([at]).counted(metric) if support else None for key, metric in PER_CLASS.items()}
            for at, (name, support) in enumerate(zip(self.head.classes, self.support, strict=True))
        }
        scored = {"calibration_error": self.calibration_error(), "coverage": self.coverage(), **self.ranking()}
        counted = {metric: self.counted(metric) for metric in counted_metrics(self.head)}
        return self.headline() | {"metrics": counted | scored, "classes": classes}


def _with_interval(value: float, draws: np.ndarray) -> Estimate:
    low, high = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(value, min(value, float(low)), max(value, float(high)))


def _resampled(metric: str, models: Sequence[Outcomes]) -> list[np.ndarray]:
    """The Bayesian bootstrap over groups, with the same draws for each model.

    Half an image that is right and half a one that is wrong are added, the other way round for a second model.
    This is Jeffreys' prior: without it, a few images with no mistake would give an interval of zero width.
    """
    random = np.random.default_rng(0)
    groups = np.unique(models[0].groups, return_inverse=True)[1]
    members = csr_array((np.ones(len(groups), np.float32), (groups, np.arange(len(groups)))))
    supported = (models[0].support > 0) / max(1, int((models[0].support > 0).sum()))
    cells = [cells for model in models for cells in model.cells()]
    if metric != "macro_f1":
        cells, supported = [values.sum(axis=1, keepdims=True) for values in cells], np.ones(1)
    counts = (members @ hstack([csr_array(values).astype(np.float32) for values in cells])).T
    parts = np.array_split(np.arange(_DRAWS), 1 + _DRAWS * members.shape[0] // _MOST_WEIGHTS_AT_ONCE)
    totals = np.hstack([counts @ random.standard_exponential((members.shape[0], len(p)), np.float32) for p in parts])
    doubt = random.gamma(0.5, size=(2, _DRAWS, 1)) * supported
    return [
        COUNTED[metric](hits.T + doubt[at], extra.T + doubt[1 - at], missed.T + doubt[1 - at])
        for at, (hits, extra, missed) in enumerate(totals.reshape(len(models), 3, len(supported), _DRAWS))
    ]
