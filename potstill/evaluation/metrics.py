"""Metrics on `Predictions`. Their intervals resample groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from potstill.data.catalog import Catalog
from potstill.evaluation.balance import headline_metric, is_uneven
from potstill.evaluation.ranking import ranking_metrics
from potstill.evaluation.results import ClassScores, DetailedScore, Score
from potstill.predictions import Predictions
from potstill.spec import Head

CONFIDENCE = 0.95
_QUANTILES = ((1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2)
_DRAWS = 4000
_RANKING_DRAWS = 200
_MOST_WEIGHTS_AT_ONCE = 2**23
_CALIBRATION_BINS = 15


class Counts(NamedTuple):
    """What precision, recall and F1 are computed from, with classes along the last axis."""

    true_positives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray

    def summed(self, axis: int) -> "Counts":
        """Each count added up along an axis."""
        return Counts(*(values.sum(axis) for values in self))


Formula = Callable[[Counts], np.ndarray]


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)


def _precision(counts: Counts) -> np.ndarray:
    return _ratio(counts.true_positives, counts.true_positives + counts.false_positives)


def _recall(counts: Counts) -> np.ndarray:
    return _ratio(counts.true_positives, counts.true_positives + counts.false_negatives)


def _f1(counts: Counts) -> np.ndarray:
    return _ratio(
        2 * counts.true_positives, 2 * counts.true_positives + counts.false_positives + counts.false_negatives
    )


def _micro_precision(counts: Counts) -> np.ndarray:
    return _ratio(counts.true_positives.sum(-1), (counts.true_positives + counts.false_positives).sum(-1))


def _micro_recall(counts: Counts) -> np.ndarray:
    return _ratio(counts.true_positives.sum(-1), (counts.true_positives + counts.false_negatives).sum(-1))


def _micro_f1(counts: Counts) -> np.ndarray:
    return _f1(counts.summed(axis=-1))


def _macro(by_class: Formula) -> Formula:
    """The mean over the classes that have images."""

    def mean(counts: Counts) -> np.ndarray:
        present = counts.true_positives + counts.false_negatives > 0
        return _ratio((by_class(counts) * present).sum(-1), present.sum(-1))

    return mean


COUNTED: dict[str, Formula] = {
    "accuracy": _micro_recall,
    "balanced_accuracy": _macro(_recall),
    "micro_f1": _micro_f1,
    "macro_f1": _macro(_f1),
    "macro_precision": _macro(_precision),
    "macro_recall": _macro(_recall),
    "precision": _micro_precision,
    "recall": _micro_recall,
}
"""The metrics that follow from counting decisions, as opposed to those that rank scores."""
PER_CLASS = {"precision": "precision", "recall": "recall", "f1": "micro_f1"}
"""For each metric of a class, the counted metric that equals it when the other classes are left out."""


def counted_metrics(head: Head) -> tuple[str, ...]:
    """The metrics on which a gate can set limits for this kind of head."""
    if head.multi:
        return ("micro_f1", "macro_f1", "precision", "recall")
    return ("accuracy", "balanced_accuracy", "macro_f1")


@dataclass(frozen=True)
class Estimate:
    """A measured value with the ends of its 95% interval."""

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
        """The outcomes of each head that both the model and the labels have, on the images labelled for it."""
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
        """How many images each class has."""
        return (self.targets == 1).sum(axis=0)

    def of_classes(self, columns: Sequence[int]) -> "Outcomes":
        """The outcomes of only the classes in these columns, on the same images."""
        head = self.head.model_copy(update={"classes": tuple(self.head.classes[column] for column in columns)})
        return Outcomes(
            head, self.scores[:, columns], self.decisions[:, columns], self.targets[:, columns], self.groups
        )

    def cells(self) -> Counts:
        """Per image and class, whether the decision is a true positive, a false positive or a false negative."""
        present = self.targets == 1
        absent = self.targets == 0
        return Counts(self.decisions & present, self.decisions & absent, ~self.decisions & present)

    def counted(self, metric: str) -> float:
        """The value of one of the `COUNTED` metrics."""
        return float(COUNTED[metric](self.cells().summed(axis=0)))

    def recalls(self) -> np.ndarray:
        """Each class's recall. A class without images gets 0."""
        return _recall(self.cells().summed(axis=0))

    def estimate(self, metric: str) -> Estimate:
        """One of the `COUNTED` metrics, with an interval that resamples groups."""
        if metric == "balanced_accuracy":
            (draws,) = _resampled([self], by_class=True, prior_per_class=True)
            return _mean_over_classes(self.recalls(), _recall(draws), self.support > 0, least=0)
        (draws,) = _resampled([self], by_class="macro" in metric)
        return _with_interval(self.counted(metric), COUNTED[metric](draws))

    def drop_to(self, other: "Outcomes", metric: str) -> Estimate:
        """How much lower `other` scores on the same images, with the paired interval."""
        if metric == "balanced_accuracy":
            draws, other_draws = _resampled([self, other], by_class=True, prior_per_class=True)
            drops = _recall(draws) - _recall(other_draws)
            return _mean_over_classes(self.recalls() - other.recalls(), drops, self.support > 0, least=-1)
        draws, other_draws = _resampled([self, other], by_class="macro" in metric)
        drops = COUNTED[metric](draws) - COUNTED[metric](other_draws)
        return _with_interval(self.counted(metric) - other.counted(metric), drops)

    def coverage(self) -> float:
        """The share of images that get a label."""
        return float(self.decisions.any(axis=1).mean())

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By bin of confidence: the answers in it, their summed confidence, and how many are right.

        Each label of a multi-label head counts as an answer.
        """
        counted = self.targets >= 0 if self.head.multi else self.decisions
        scores = np.nan_to_num(self.scores[counted])
        right = self.targets[counted]
        bins = np.minimum((scores * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        return np.bincount(bins), np.bincount(bins, scores), np.bincount(bins, right)

    def calibration_error(self) -> float:
        """The expected gap between confidence and being right."""
        answers, confidence, right = self.reliability()
        return float(np.abs(confidence - right).sum() / max(1, answers.sum()))

    def ranking(self) -> dict[str, Estimate]:
        """mAP and AUROC with their intervals. Empty if no class has both positive and negative images."""
        groups = np.unique(self.groups, return_inverse=True)[1]
        random = np.random.default_rng(0)
        weights = random.standard_exponential((groups.max() + 1, 1 + _RANKING_DRAWS), np.float32)
        prior = random.gamma(0.5, size=(2, 1 + _RANKING_DRAWS))
        weights[:, 0], prior[:, 0] = 1, 0  # The first column gives the value itself, and the others its interval.
        by_metric = ranking_metrics(self.scores, self.targets, groups, weights.clip(1e-6), prior)
        return {metric: _with_interval(float(values[0]), values[1:]) for metric, values in by_metric.items()}

    def headline(self, metric: str | None = None) -> Score:
        """One score with its interval, by default the one that suits these images' classes.

        A single-label head also gets what always giving the commonest class would score, and its weakest classes.
        """
        if metric is None:
            # On images of a single class, accuracy would give full marks for a constant answer.
            one_class = not self.head.multi and np.count_nonzero(self.support) == 1
            metric = headline_metric(self.head, bool(one_class) or is_uneven(self.head, self.targets))
        estimate = self.estimate(metric)
        score = Score(metric=metric, images=len(self), value=estimate.value, low=estimate.low, high=estimate.high)
        if self.head.multi:
            return score
        classes = self.head.classes
        support = self.support
        recalls = self.recalls()
        commonest = int(support.argmax())
        worst = min(np.flatnonzero(support), key=lambda column: (recalls[column], support[column]))
        score["accuracy"] = self.counted("accuracy")
        score["commonest_class"] = {
            "name": classes[commonest],
            "accuracy": float(support[commonest] / support.sum()),
            "balanced_accuracy": 1 / int(np.count_nonzero(support)),
        }
        score["worst_class"] = {"name": classes[worst], "recall": float(recalls[worst]), "images": int(support[worst])}
        score["unmeasured_classes"] = [classes[column] for column in np.flatnonzero(support == 0)]
        return score

    def details(self) -> DetailedScore:
        """The headline score, every other metric that suits the head, and the scores of each class."""
        counts = self.cells().summed(axis=0)
        (draws,) = _resampled([self], by_class=True)
        metrics = [metric for metric in COUNTED if "accuracy" not in metric or not self.head.multi]
        estimates = {name: _with_interval(float(COUNTED[name](counts)), COUNTED[name](draws)) for name in metrics}
        estimates |= self.ranking()
        if not self.head.multi:
            estimates["balanced_accuracy"] = self.estimate("balanced_accuracy")
        values = {name: estimates[name].value if name in estimates else None for name in (*metrics, "map", "auroc")}
        return {
            **self.headline(),
            "metrics": values | {"calibration_error": self.calibration_error(), "coverage": self.coverage()},
            "intervals": {metric: [estimate.low, estimate.high] for metric, estimate in estimates.items()},
            "classes": dict(zip(self.head.classes, _class_scores(counts), strict=True)),
        }


def _class_scores(counts: Counts) -> list[ClassScores]:
    columns = (counts.true_positives + counts.false_negatives, _precision(counts), _recall(counts), _f1(counts))
    scores = []
    for support, precision, recall, f1 in zip(*(column.tolist() for column in columns), strict=True):
        if support:
            scores.append(ClassScores(support=support, precision=precision, recall=recall, f1=f1))
        else:
            scores.append(ClassScores(support=0, precision=None, recall=None, f1=None))
    return scores


def _with_interval(value: float, draws: np.ndarray) -> Estimate:
    low, high = np.quantile(draws, _QUANTILES)
    return Estimate(value, min(value, float(low)), max(value, float(high)))


def _mean_over_classes(values: np.ndarray, draws: np.ndarray, measured: np.ndarray, least: float) -> Estimate:
    """The mean of the measured classes' values, with an interval for the mean of all classes.

    The classes' own intervals are combined as in Zou and Donner's MOVER, so a class with one image keeps its doubt
    however many the others have. A class without images may lie anywhere from `least` to 1.
    """
    values = values[measured]
    unmeasured = int((~measured).sum())
    deviations = draws[:, measured] - values
    lows, highs = np.quantile(deviations, _QUANTILES, axis=0)
    # Many classes with a few flawless images each would otherwise leave no room above the mean.
    normal_margin = NormalDist().inv_cdf(_QUANTILES[1]) * np.sqrt(np.square(deviations).mean(axis=0).sum())
    below, above = (max(float(np.linalg.norm(side.clip(0))), normal_margin) for side in (-lows, highs))
    low = max(values.sum() - below, least * len(values)) + least * unmeasured
    high = min(values.sum() + above, len(values)) + unmeasured
    return Estimate(float(values.sum() / max(1, len(values))), float(low / len(measured)), float(high / len(measured)))


def share_estimate(parts: np.ndarray, wholes: np.ndarray) -> Estimate:
    """The share that all parts are of all wholes. Each pair of a part and its whole is one group."""
    random = np.random.default_rng(0)
    weights = random.standard_exponential((_DRAWS, len(parts)), np.float32)
    prior = random.gamma(0.5, size=(2, _DRAWS))
    draws = (weights @ parts + prior[0]) / (weights @ wholes + prior.sum(axis=0))
    return _with_interval(float(parts.sum() / wholes.sum()), draws)


def _resampled(models: Sequence[Outcomes], by_class: bool, prior_per_class: bool = False) -> list[Counts]:
    """One or two models' counts under the Bayesian bootstrap over groups, with the same draws for each model.

    Half an image that is right and half a one that is wrong are added, the other way round for a second model.
    This is Jeffreys' prior: without it, a few images with no mistake would give an interval of zero width.
    The classes share those two halves, unless each gets its own with `prior_per_class`.
    """
    random = np.random.default_rng(0)
    cells = [values for model in models for values in model.cells()]
    if by_class:
        has_images = models[0].support > 0
        prior_shares = has_images / max(1, int(has_images.sum()))
    else:
        cells = [values.sum(axis=1, keepdims=True) for values in cells]
        prior_shares = np.ones(1)
    totals = _reweighted_totals(cells, models[0].groups, random)
    totals = totals.reshape(len(models), len(Counts._fields), len(prior_shares), _DRAWS)
    if prior_per_class:
        prior = random.gamma(0.5, size=(2, _DRAWS, len(prior_shares)))
    else:
        prior = random.gamma(0.5, size=(2, _DRAWS, 1)) * prior_shares
    draws = []
    for at, (true_positives, false_positives, false_negatives) in enumerate(totals):
        right, wrong = prior[at], prior[1 - at]
        draws.append(Counts(true_positives.T + right, false_positives.T + wrong, false_negatives.T + wrong))
    return draws


def _reweighted_totals(cells: Sequence[np.ndarray], groups: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The sum over images of each column of each array, under `_DRAWS` random weightings of the images' groups."""
    groups = np.unique(groups, return_inverse=True)[1]
    members = csr_array((np.ones(len(groups), np.float32), (groups, np.arange(len(groups)))))
    by_group = (members @ hstack([csr_array(values).astype(np.float32) for values in cells])).T
    # For one class among many, most groups count for nothing and need no weight.
    by_group = by_group.tocsc()[:, np.flatnonzero(by_group.sum(axis=0))]
    group_count = by_group.shape[1]
    chunks = np.array_split(np.arange(_DRAWS), 1 + _DRAWS * group_count // _MOST_WEIGHTS_AT_ONCE)
    totals = [by_group @ random.standard_exponential((group_count, len(chunk)), np.float32) for chunk in chunks]
    return np.hstack(totals)
