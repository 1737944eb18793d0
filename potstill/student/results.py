"""What a search for the student reports."""

from typing import Any, Literal, NotRequired, TypedDict


class CandidateRow(TypedDict):
    """One candidate that the search tried."""

    name: str
    """Its backbone and size."""
    trial: Literal["heads", "tuned"]
    """Whether `drop` is that of heads on the pretrained backbone, or that after a short tuning."""
    drop: float
    """How far it was estimated to be below the ensemble, on the head that loses most. 0.01 is one point."""
    error: float
    """The standard error of `drop`."""
    images_per_second: float
    """The speed of the file that would ship, without decoding."""
    files_per_second: float
    """The same with decoding."""
    timed: bool
    """Whether that file was timed. Otherwise the speeds are scaled from a network of the same kind."""
    on_frontier: bool
    """Whether every faster candidate has a larger drop."""
    chosen: bool
    """Whether it won."""
    overrides: dict[str, Any]
    """The keys that turn the run's resolved recipe into one for this candidate."""
    command: NotRequired[str]
    """In a run's summary, the command that trains it."""


class SearchSummary(TypedDict):
    """How the student was found."""

    reason: str
    """Why the winner was chosen."""
    images: int
    """How many photos the candidates were judged on. None is a test image."""
    device: str
    """The kind of device that they were timed on."""
    candidates: list[CandidateRow]
    """From the fastest to the slowest."""
