"""Pages of thumbnails: an audit's suspects, and tours."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from potstill.report.pages import Thumbnail, write_page

_MOST_PER_KIND, _MOST_TOURED = 120, 1000

KINDS = {
    "wrong_label": "The label is probably wrong",
    "no_class": "The photo seems to fit no class",
    "missing_tag": "A tag seems to be missing",
    "spurious_tag": "A tag seems not to apply",
    "conflicting_copy": "Copies of one photo have different labels",
    "leak": "A copy, or a photo of the same group, is in a later split",
    "unreadable": "The file cannot be read",
    "several_classes": "The photo seems to show two classes; such photos are worth keeping",
    "exact_copy": "Byte-identical copies",
    "near_copy": "Resized or re-saved copies",
}
"""What an audit finds, the most harmful first."""


def write_audit(path: Path, result: Mapping[str, Any], white: float | None) -> None:
    galleries = {}
    for kind, found in groupby(result["suspects"], key=lambda suspect: suspect["kind"]):
        suspects = list(found)
        shown = f", the first {_MOST_PER_KIND} shown" * (len(suspects) > _MOST_PER_KIND)
        galleries[f"{KINDS[kind]} ({len(suspects):,}{shown})"] = [
            _suspect(one, white) for one in suspects[:_MOST_PER_KIND]
        ]
    lead = f"{len(result['suspects']):,} findings among {result['images']:,} images. The CSV beside this page has all."
    sections = [(None, galleries)]
    write_page(path, "galleries.html.jinja", title="Label audit", notes=[lead, *result["notes"]], sections=sections)


def _suspect(suspect: Mapping[str, Any], white: float | None) -> Thumbnail:
    lines = [f"{key}: {suspect[key].replace('|', ', ')}" for key in ("label", "suggestion") if suspect[key]]
    return Thumbnail(Path(suspect["path"]), [*lines, suspect["detail"] or f"score {suspect['score']:.2f}"], white)


def write_tours(path: Path, listings: Sequence[Mapping[str, Any]], white: float | None) -> None:
    sections, shown = [], 0
    for listing in listings:
        if shown >= _MOST_TOURED:
            break
        galleries: dict[str, list[Thumbnail]] = {room["name"]: [] for room in listing["rooms"]}
        for photo in listing["photos"]:
            sure = [] if photo["confidence"] is None else [f"{photo['confidence']:.0%} sure of the type"]
            galleries[photo["room"]].append(
                Thumbnail(Path(photo["path"]), [photo["error"]] if photo["error"] else sure, white)
            )
        sections.append((listing["listing"], galleries))
        shown += len(listing["photos"])
    notes = [f"The first {len(sections):,} of {len(listings):,} listings."] * (len(sections) < len(listings))
    write_page(path, "galleries.html.jinja", title="Photo tour", notes=notes, sections=sections)
