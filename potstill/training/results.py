"""The parts of a run's summary that every stage shares."""

from typing import Literal, TypedDict

from potstill.evaluation.results import Score

Role = Literal["teacher", "ensemble", "student", "control", "refit", "export"]


class HeadSummary(TypedDict):
    """One head of the data."""

    kind: Literal["single", "multi"]
    """Whether one class applies to an image, or any number."""
    classes: list[str]
    """In the order of the model's outputs."""


class DataSummary(TypedDict):
    """The data as a run read it."""

    images: dict[str, int]
    """How many images are in `train`, `val`, `test` and `unlabelled`."""
    heads: dict[str, HeadSummary]
    """By name."""
    digest: str
    """Stands for the images' content, labels, groups and splits."""


class TrainingHistory(TypedDict):
    """How one model's training went."""

    val_loss: list[float]
    """The calibrated validation loss by epoch. The starting weights count as epoch 0."""
    best_epoch: int
    """The epoch whose weights were kept."""


class ResultRow(TypedDict):
    """One row of the table of results: a teacher, the ensemble, a student or an exported file."""

    name: str
    """As the table shows it."""
    role: Role
    """Which kind of model it is."""
    split: Literal["test", "val"]
    """The images that it was scored on. That is `val` only where the data has no test images."""
    images: int
    """How many those are."""
    heads: dict[str, Score]
    """The score of each head."""
    coverage: dict[str, Score]
    """For each head whose score is its precision: the share of images that it answers, or its recall if multi-label."""
    bytes: int
    """The size of its weights or its file."""
    images_per_second: float | None
    """The speed of the model alone, on this machine."""
    note: str
    """How it was trained or run, and whether it shipped."""
    history: TrainingHistory | None
    """None for a model that was not trained by epochs."""
    model_labelled: int
    """How many of the images have labels that a model made."""
