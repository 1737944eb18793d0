"""The page of an audit: a gallery of thumbnails for each kind of finding."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from potstill.locations import Location
from potstill.report.pages import Thumbnail, write_page

_MOST_PER_KIND = 120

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


def write_audit(path: Path, result: Mapping[str, Any], white: float | None, photos: Mapping[str, Location]) -> None:
    """Write the page for a result of `audit`, whose suspects are sorted by kind. `photos` are by their `path`."""
    galleries = {}
    for kind, of_kind in groupby(result["suspects"], key=lambda suspect: suspect["kind"]):
        suspects = list(of_kind)
        count = f"{len(suspects):,}"
        if len(suspects) > _MOST_PER_KIND:
            count += f", the first {_MOST_PER_KIND} shown"
        galleries[f"{KINDS[kind]} ({count})"] = [
            _thumbnail(suspect, white, photos) for suspect in suspects[:_MOST_PER_KIND]
        ]
    lead = f"{len(result['suspects']):,} findings among {result['images']:,} images. The CSV beside this page has all."
    sections = [(None, galleries)]
    write_page(path, "galleries.html.jinja", title="Label audit", notes=[lead, *result["notes"]], sections=sections)


def _thumbnail(suspect: Mapping[str, Any], white: float | None, photos: Mapping[str, Location]) -> Thumbnail:
    lines = [f"{key}: {suspect[key].replace('|', ', ')}" for key in ("label", "suggestion") if suspect[key]]
    return Thumbnail(
        Path(suspect["path"]), suspect["path"], [*lines, suspect["detail"] or f"score {suspect['score']:.2f}"], white
    )
