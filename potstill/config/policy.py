"""A gate's limits. Accuracy figures are shares from 0 to 1, or texts such as `2%`."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from potstill.config.base import Settings, read_per_cent

HeadMetric = Literal["main", "accuracy", "balanced_accuracy", "micro_f1", "macro_f1", "precision", "recall"]
ClassMetric = Literal["precision", "recall", "f1"]

DEFAULT_MAX_DROP = 0.02


def _unmistakable(one_allowed: bool) -> BeforeValidator:
    """Reads `2%`, and refuses a bare number that was surely meant as per cent, since it would lift the limit."""

    def read(value: Any) -> Any:
        number = 0.0
        with suppress(TypeError, ValueError):
            number = float(value)
        if number > 1 or (number == 1 and not one_allowed):
            raise ValueError(
                f'{number:g} would mean {number:.0%}. For {number:g}%, write "{number:g}%" or {number / 100:g}'
            )
        return read_per_cent(value)

    return BeforeValidator(read)


Share = Annotated[float, Field(ge=0, le=1), _unmistakable(one_allowed=True)]
Loss = Annotated[float, Field(ge=0, le=1), _unmistakable(one_allowed=False)]
"""A share that may be lost or wrong. Nobody means to allow all of it."""
Slowdown = Annotated[float, Field(ge=0), _unmistakable(one_allowed=True)]
_BareNumberMeansMain = BeforeValidator(
    lambda value: {"main": value} if isinstance(value, str | int | float) and value != "" else value
)


class ClassLimits(Settings):
    """Limits on the precision, recall and F1 of one class."""

    min: dict[ClassMetric, Share] = {}
    """Floors for the class's `precision`, `recall` or `f1`."""
    max_drop: dict[ClassMetric, Loss] = {}
    """The most that each may fall below the baseline's."""


class HeadLimits(Settings):
    """Limits on the scores of one head and of its classes."""

    min: Annotated[dict[HeadMetric, Share], _BareNumberMeansMain] = {}
    """Floors. `main` is `accuracy` for a single-label head and `micro_f1` for a multi-label one. Both kinds have
    `macro_f1`. A single-label head also has `balanced_accuracy`, and a multi-label head `precision` and `recall`.
    A number alone is the floor of `main`."""
    max_drop: Annotated[dict[HeadMetric, Loss | None], _BareNumberMeansMain] = {}
    """The most that each may fall below the baseline's. `main` is 0.02 unless given; `null` lifts it."""
    max_calibration_error: Loss | None = None
    """The largest expected calibration error, over 15 bins."""
    min_coverage: Share | None = None
    """The smallest share of images that must get a label."""
    allow_collapse: bool = False
    """Skip the checks that no class has all but vanished from the answers, or clearly lost recall."""
    max_unjudged_classes: Share = 0.05
    """The largest share of the classes that may have too few judged images. Beyond it the gate is undecided."""
    trust_rule: bool = False
    """Without a baseline, judge a dependent head only on the rows that its own `when` picks. By default, a row outside
    them that has one of its classes counts as a lost answer."""
    every_class: ClassLimits = ClassLimits()
    """Limits for each class, new ones included."""
    classes: dict[str, ClassLimits] = {}
    """Limits for named classes, which take the place of those above."""


class SpeedLimits(Settings):
    """Limits on latency and throughput, and how both are measured."""

    max_slowdown: Slowdown | None = 0.1
    """How much longer than the baseline the model may take, in latency and in throughput. `null` lifts it. Write more
    than twice the time in per cent, as in `200%`."""
    max_latency_ms: float | None = Field(None, gt=0)
    """For one call of the model alone."""
    min_images_per_second: float | None = Field(None, gt=0)
    """For the model alone, on all threads."""
    latency_percentile: float = Field(50, ge=50, le=99)
    """The percentile that latency means."""
    latency_batch_size: int = Field(1, ge=1, le=1024)
    """Images per call when latency is measured."""
    max_seconds: float = Field(40, gt=0, le=3600)
    """How long to go on measuring while the result is undecided."""


class TourLimits(Settings):
    """Limits on the error of the model's photo tours."""

    max_error: Loss | None = None
    """The largest share of photos that must be moved to correct the tours. The data needs `--rooms`."""
    max_rise: Loss | None = None
    """The most that this share may exceed the baseline's."""


class Policy(Settings):
    """All that a model must meet to pass the gate."""

    every_head: HeadLimits = HeadLimits()
    heads: dict[str, HeadLimits] = {}
    """Limits for named heads, which take the place of those above."""
    max_changed: Loss | None = None
    """The largest share of images whose decision may differ from the baseline's. For two exports of the same weights
    it is the precision's parity limit unless given."""
    max_unreadable: Loss = 0.05
    """The largest share of the data's files that may be missing or unreadable. Beyond it the gate is undecided."""
    allow_lost_embedding: bool = False
    """Pass a model that lacks one of the baseline's outputs `embedding` and `same_room`."""
    speed: SpeedLimits = SpeedLimits()
    tour: TourLimits = TourLimits()
