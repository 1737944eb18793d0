"""The page on which a person goes through doubtful labels, and gets a corrected copy of the table."""

import base64
import gzip
import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from potstill.data.cells import FORMULA
from potstill.data.columns import LABELLED_BY_COLUMN
from potstill.data.parallel import parallel_map
from potstill.data.readers.table import UNKNOWN
from potstill.labelling.editable import EditableTable
from potstill.locations import Location
from potstill.progress import progress
from potstill.report.pages import picture_address, write_page
from potstill.spec import Head

REVIEW_COLUMN = "review"
BY_PERSON = "person"

# Together these keep the page under about 50 MB.
_MOST_PER_SECTION = 500
_MOST_DOUBTS = 1000
_CLASSES_OFFERED = 9
_LARGE_SIZE, _SMALLER_SIZE, _MOST_LARGE_PICTURES = 720, 480, 400


@dataclass
class Doubt:
    """One question for the reviewer: one photo's label for one head. Photos are given by a row of the table."""

    MOST_COPIES: ClassVar = 3

    row: int
    head: Head
    section: str
    """The heading under which it is listed."""
    targets: np.ndarray | None
    """The label that it has. None if the photo cannot be read."""
    suggestion: list[str] | None = None
    remarks: list[str] = field(default_factory=list)
    likeliest: Sequence[int] = ()
    """The columns of the classes to offer first, where there are too many to offer all."""
    copies: dict[int, np.ndarray] = field(default_factory=dict)
    """The photos to show beside it, with their labels."""

    @property
    def is_crowded(self) -> bool:
        """Whether there is no room for another photo beside it."""
        return len(self.copies) >= self.MOST_COPIES


def likeliest(scores: np.ndarray) -> tuple[int, ...]:
    """The columns of one image's likeliest classes, as many as the page has keys for."""
    return tuple(np.argsort(-scores, kind="stable")[:_CLASSES_OFFERED].tolist())


def write_review(
    path: Path,
    title: str,
    notes: Sequence[str],
    doubts: Sequence[Doubt],
    editable: EditableTable,
    photos: Sequence[Location],
    white: float | None,
) -> None:
    """Write the page. `doubts` are in the order to review them in, and `photos` has each row's image."""
    totals = Counter(doubt.section for doubt in doubts)
    by_section = defaultdict(list)
    for doubt in doubts:
        by_section[doubt.section].append(doubt)
    shown = [doubt for section in by_section.values() for doubt in section[:_MOST_PER_SECTION]][:_MOST_DOUBTS]
    if len(shown) < len(doubts):
        room = f"This page has room for {len(shown):,} of {len(doubts):,} photos."
        notes = [*notes, f"{room} To see the others, audit the corrected table."]
    items = [_item(doubt) for doubt in shown]
    rows = sorted({row for item in items for row in (item["photo"], *(copy["photo"] for copy in item["copies"]))})
    file = editable.file
    review = {
        "items": items,
        "totals": totals,
        "photos": _photos(rows, editable, photos, white),
        "heads": {doubt.head.name: {"multi": doubt.head.multi, "classes": doubt.head.classes} for doubt in shown},
        "table": {
            "digest": hashlib.sha256(file.content).hexdigest(),
            # Signed URLs and passwords stay out of the page, which then asks for the original file.
            "gzip": None if file.has_secrets else base64.b64encode(gzip.compress(file.content, 6, mtime=0)).decode(),
            "separator": file.separator,
            "formula": FORMULA.pattern,
            "notations": editable.notations,
            "copyName": editable.copy_name,
            **_marks(editable),
        },
    }
    write_page(path, "review.html.jinja", title=title, notes=notes, review=review, editable=editable)


def _item(doubt: Doubt) -> dict[str, Any]:
    def labels(targets: np.ndarray | None) -> list[str]:
        return [] if targets is None else [doubt.head.classes[at] for at in np.flatnonzero(targets == 1)]

    return {
        "photo": doubt.row,
        "head": doubt.head.name,
        "section": doubt.section,
        "isReadable": doubt.targets is not None,
        "labels": labels(doubt.targets),
        "isPartial": doubt.targets is not None and bool((doubt.targets == UNKNOWN).any()),
        "suggestion": doubt.suggestion,
        "remarks": doubt.remarks,
        "likeliest": [doubt.head.classes[column] for column in doubt.likeliest],
        "copies": [{"photo": row, "labels": labels(targets)} for row, targets in doubt.copies.items()],
    }


def _photos(
    rows: Sequence[int], editable: EditableTable, photos: Sequence[Location], white: float | None
) -> dict[int, Any]:
    """The picture and name of each of these rows' photos, and where all rows that name it are in the file."""
    table, file = editable.table, editable.file
    rows_of: Mapping[Location, list[int]] = {table.paths[row]: [] for row in rows}
    for row, path in enumerate(table.paths):
        if path in rows_of:
            rows_of[path].append(row)
    size = _LARGE_SIZE if len(rows) <= _MOST_LARGE_PICTURES else _SMALLER_SIZE
    described = {}
    with progress("Making the page's pictures", len(rows)) as advance:
        pictures = parallel_map(lambda row: picture_address(photos[row], size, white), rows)
        for row, picture in zip(rows, pictures, strict=True):
            described[row] = {
                "name": editable.names[row],
                "line": editable.line(row),
                "picture": picture,
                "rows": [{"span": file.rows[at], "cells": file.cells(at)} for at in rows_of[table.paths[row]]],
            }
            advance(1)
    return described


def _marks(editable: EditableTable) -> dict[str, dict[str, str]]:
    """What a model-labelled table's other cells become once a row's label is checked, and once it is changed."""
    checked, changed = {}, {}
    table = editable.table
    # With several heads, one checked label does not make the whole row a person's.
    if table.find(LABELLED_BY_COLUMN) and len(editable.notations) == 1:
        (head,) = editable.notations
        checked = {table.find(LABELLED_BY_COLUMN): BY_PERSON, table.find(REVIEW_COLUMN): ""}
        changed = {table.find(f"{head}_confidence"): ""}
    return {
        when: {column: text for column, text in cells.items() if column and column in editable.file.positions}
        for when, cells in (("whenChecked", checked), ("whenChanged", changed))
    }
