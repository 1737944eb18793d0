"""The shapes in which scores are returned to users and written to JSON."""

from typing import NotRequired, TypedDict


class Gap(TypedDict):
    """How much lower one model scores than another on the same images."""

    value: float
    """The first model's score minus the second's."""
    low: float
    """The lower end of the paired 95% interval."""
    high: float
    """The upper end of the paired 95% interval."""


class SeedScores(TypedDict):
    """The scores of models whose training differed only in its seed."""

    values: list[float]
    """Each seed's score."""
    mean: float
    """Their mean."""
    sd: float
    """Their sample standard deviation."""


class CommonestClass(TypedDict):
    """What a model would score if it always answered with the commonest class."""

    name: str
    """The class with the most images."""
    accuracy: float
    """The accuracy of that constant answer."""
    balanced_accuracy: float
    """The balanced accuracy of that constant answer."""


class WorstClass(TypedDict):
    """The class with the lowest recall."""

    name: str
    """The class's name."""
    recall: float
    """The share of its images that the model gets right."""
    images: int
    """How many images it has."""


class Score(TypedDict):
    """One model's headline score for one head."""

    metric: str
    """The metric's name: `accuracy`, `balanced_accuracy` or `micro_f1`."""
    images: int
    """How many labelled images were scored."""
    value: float
    """The score, from 0 to 1."""
    low: float
    """The lower end of its 95% interval."""
    high: float
    """The upper end of its 95% interval."""
    accuracy: NotRequired[float]
    """Plain accuracy, whatever the metric is. Single-label heads only."""
    commonest_class: NotRequired[CommonestClass]
    """The score of a constant answer, for comparison. Single-label heads only."""
    worst_class: NotRequired[WorstClass]
    """The class with the lowest recall. Single-label heads only."""
    unmeasured_classes: NotRequired[list[str]]
    """The classes that none of the images have. Single-label heads only."""
    seeds: NotRequired[SeedScores]
    """The spread over seeds, where a run trained the model more than once."""


class ClassScores(TypedDict):
    """How well a model finds one class. The scores are None for a class without images."""

    support: int
    """How many images have the class."""
    precision: float | None
    """The share of the model's answers with this class that are right."""
    recall: float | None
    """The share of the class's images that the model finds."""
    f1: float | None
    """The harmonic mean of precision and recall."""


class DetailedScore(Score):
    """A headline score, with every other metric and the scores of each class."""

    metrics: dict[str, float | None]
    """Each metric's value by name. It is None where these images cannot measure it."""
    intervals: dict[str, list[float]]
    """The two ends of the 95% interval, for each metric that has one."""
    classes: dict[str, ClassScores]
    """The scores of each class, by name."""
