"""What `tour` returns, and the tour error that `evaluate` reports."""

from typing import TypedDict


class Room(TypedDict):
    """One room of a listing."""

    name: str
    """A name such as `Bedroom 2`. `Other` holds photos of no room, and `Unassigned` unsure or unreadable ones."""
    type: str | None
    """The room's class. None for `Other` and `Unassigned`."""
    photos: list[str]
    """The paths of its photos."""


class TourPhoto(TypedDict):
    """Where one photo belongs in a tour."""

    path: str
    """The photo's file."""
    room: str
    """The name of its room."""
    type: str | None
    """The class of its room. None for `Other` and `Unassigned`."""
    confidence: float | None
    """The probability of that type, or of `Other`, from this photo alone. None for `Unassigned`."""
    error: str | None
    """Why the photo could not be read, if it could not."""


class Tour(TypedDict):
    """The photos of one listing, grouped into rooms."""

    rooms: list[Room]
    """The rooms that have photos."""
    photos: list[TourPhoto]
    """A row for each photo, in the order given."""


class ListingTour(Tour):
    """A tour, with the listing that it belongs to."""

    listing: str | None
    """The listing's name. None for a folder, or for a table without a column of listings."""


class TourResult(TypedDict):
    """What `tour` returns."""

    listings: list[ListingTour]
    """A tour for each listing."""


class TourError(TypedDict):
    """How far a model's tours are from the true ones."""

    value: float
    """The share of photos that must be moved to another room to correct the tours."""
    low: float
    """The lower end of its 95% interval, which resamples listings."""
    high: float
    """The upper end of that interval."""
    listings: int
    """How many listings have a photo whose room is known."""
    photos: int
    """How many photos have a known room."""
    by_type_alone: float
    """The same share if all photos of one room type were put in one room."""
