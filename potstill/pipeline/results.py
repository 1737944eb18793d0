"""What `run` and `sweep` return."""

from typing import Any, Literal, NotRequired, TypedDict

from potstill.evaluation.results import Gap
from potstill.student.results import SearchSummary
from potstill.training.results import DataSummary, ResultRow


class Serving(TypedDict):
    """The speed of the model that ships, from image files to labels."""

    setup: str
    """The backend, precision, device and threads."""
    precision: str
    """The file that serves on this CPU."""
    files_per_second: float
    """With reading and decoding."""


class RunSummary(TypedDict):
    """What a run returns, and `summary.json` holds. The keys of stages that did not run are absent."""

    out: str
    """The run's folder."""
    model: str | None
    """The model's folder, if the run made one."""
    passed: bool
    """Whether the FP32 and FP16 files passed parity, and the model is within its speed budget."""
    results: list[ResultRow]
    """A row for each teacher, the ensemble, each student and each exported file."""
    seconds: dict[str, float]
    """The time of each stage."""
    data: DataSummary
    """The images and heads."""
    notes: list[str]
    """What the run left out, chose or found odd."""
    machine: dict[str, Any]
    """The hardware and the libraries' versions."""
    ensemble: NotRequired[dict[str, dict[str, float]]]
    """By head, each member's share of the weights."""
    lost_without_teacher: NotRequired[dict[str, dict[str, Gap]]]
    """By teacher and head, what the ensemble loses without that teacher."""
    learning_curve: NotRequired[dict[str, list[dict[str, Any]]]]
    """By head, the untuned teachers' validation error at each share of the labels."""
    search: NotRequired[SearchSummary]
    """The candidates for the student, and why one won. Absent if the recipe names it."""
    shipped: NotRequired[Literal["student", "control"]]
    """Which of the two was better on validation data."""
    validation: NotRequired[dict[str, float]]
    """The scores that decided it, for `student` and `control`: the mean over the heads. Absent without a control."""
    lost_to_ensemble: NotRequired[dict[str, Gap]]
    """By head, how far the model that ships is below the ensemble."""
    gained_over_control: NotRequired[dict[str, Gap]]
    """By head, how far the distilled student is above its control."""
    next_step: NotRequired[str]
    """What is most likely to give a better model."""
    missed_budget: NotRequired[str]
    """How the file that ships misses the speed budget, if it does."""
    variants: NotRequired[dict[str, dict[str, Any]]]
    """Each ONNX file with its size, parity and speed, and whether it `passed`."""
    serving: NotRequired[Serving]
    """The model's speed from image files."""
    model_id: NotRequired[str]
    """The model's short id."""
    report_seconds: NotRequired[float]
    """The time that the report took."""


class EstimatedStep(TypedDict):
    """One teacher or student in a dry run."""

    step: str
    """Its name."""
    what: str
    """Its backbone, size and way of training."""
    seconds: float
    """Its estimated time, from an empty store."""
    bytes: float
    """Its estimated disk space."""


class DryRun(TypedDict):
    """What `run` returns with `dry_run`."""

    recipe: dict[str, Any]
    """The resolved recipe."""
    data: DataSummary
    """The images and heads."""
    device: str
    """Where it would train."""
    store: str
    """The store's folder."""
    steps: list[EstimatedStep]
    """The estimates."""


class Trial(TypedDict):
    """One recipe that a sweep tried."""

    trial: int
    """Its number, from 1."""
    state: str
    """`complete`, `pruned` or `fail`."""
    val_loss: float | None
    """The judged model's calibrated validation loss."""
    values: dict[str, Any]
    """The searched keys' values."""
    error: str | None
    """Why it failed."""


class SweepResult(TypedDict):
    """What `sweep` returns."""

    recipe: str
    """The path of the best recipe."""
    best: Trial
    """The complete trial with the lowest loss."""
    trials: list[Trial]
    """All trials, also those of earlier calls."""
