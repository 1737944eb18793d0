"""A gate's limits. Accuracy figures are shares from 0 to 1."""

from typing import Literal

from pydantic import Field

from potstill.config.base import Settings, Share

HeadMetric = Literal["main", "accuracy", "micro_f1", "macro_f1", "precision", "recall"]
ClassMetric = Literal["precision", "recall", "f1"]

DEFAULT_MAX_DROP = 0.02


class ClassLimits(Settings):
    min: dict[ClassMetric, Share] = {}
    """Floors for the class's `precision`, `recall` or `f1`."""
    max_drop: dict[ClassMetric, Share] = {}
    """The most that each may fall below the baseline's."""


class HeadLimits(Settings):
    min: dict[HeadMetric, Share] = {}
    """Floors. `main` is `accuracy` for a single-label head and `micro_f1` for a multi-label one. Both kinds have
    `macro_f1`; a multi-label head also has `precision` and `recall`."""
    max_drop: dict[HeadMetric, Share | None] = {}
    """The most that each may fall below the baseline's. `main` is 0.02 unless given; `null` lifts it."""
    max_calibration_error: Share | None = None
    """The largest expected calibration error, over 15 bins."""
    min_coverage: Share | None = None
    """The smallest share of images that must get a label."""
    allow_collapse: bool = False
    """Skip the check that no class has all but vanished from the answers."""
    every_class: ClassLimits = ClassLimits()
    """Limits for each class, new ones included."""
    classes: dict[str, ClassLimits] = {}
    """Limits for named classes, which take the place of those above."""


class SpeedLimits(Settings):
    max_slowdown: float | None = Field(0.1, ge=0)
    """How much longer than the baseline the model may take, in latency and in throughput. `null` lifts it."""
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
    max_error: Share | None = None
    """The largest share of photos that must be moved to correct the tours. The data needs `--rooms`."""
    max_rise: Share | None = None
    """The most that this share may exceed the baseline's."""


class Policy(Settings):
    every_head: HeadLimits = HeadLimits()
    heads: dict[str, HeadLimits] = {}
    """Limits for named heads, which take the place of those above."""
    max_changed: Share | None = None
    """The largest share of images whose decision may differ from the baseline's. For two exports of the same weights
    it is the precision's parity limit unless given."""
    speed: SpeedLimits = SpeedLimits()
    tour: TourLimits = TourLimits()
