"""What people read about tours: the page of each listing's rooms, and the table of a model's tour error."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from potstill.locations import Location
from potstill.report.pages import Thumbnail, short_names, write_page
from potstill.report.tables import Table, percent, with_interval
from potstill.tours.results import ListingTour, TourPhoto

_MOST_PHOTOS_SHOWN = 1000


def write_tours(
    path: Path, tours: Sequence[ListingTour], files: Iterable[Sequence[Location]], white: float | None
) -> None:
    """Write a page with a gallery for each room. Of very many listings, it shows only the first.

    `files` has each tour's photos in their order, since the paths in a tour lack what a signed URL needs.
    """
    sections = []
    photos_shown = 0
    for tour, paths in zip(tours, files, strict=True):
        if photos_shown >= _MOST_PHOTOS_SHOWN:
            break
        galleries: dict[str, list[Thumbnail]] = {room["name"]: [] for room in tour["rooms"]}
        for photo, file, name in zip(tour["photos"], paths, short_names(paths), strict=True):
            galleries[photo["room"]].append(Thumbnail(file, name, _caption(photo), white))
        sections.append((tour["listing"], galleries))
        photos_shown += len(tour["photos"])
    notes = []
    if len(sections) < len(tours):
        notes.append(f"The first {len(sections):,} of {len(tours):,} listings.")
    write_page(path, "galleries.html.jinja", title="Photo tour", notes=notes, sections=sections)


def _caption(photo: TourPhoto) -> list[str]:
    if photo["error"]:
        return [photo["error"]]
    if photo["confidence"] is None:
        return []
    return [f"{photo['confidence']:.0%} sure of this type"]


def tour_error_tables(evaluation: Mapping[str, Any]) -> Iterator[Table]:
    """The table of the tour error in a result of `evaluate`, if it has one."""
    if error := evaluation["tour"]:
        rows = [["the tour", with_interval(error)], ["room types alone", percent(error["by_type_alone"])]]
        title = f"Tours of {error['listings']:,} listings with {error['photos']:,} photos"
        yield Table(title, ["grouped by", "photos to move, %"], rows)
