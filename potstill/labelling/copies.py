"""Copies of one photo, copies whose labels differ, and leaks between the splits that the data gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from potstill.data.catalog import Catalog
from potstill.data.labels import label_text
from potstill.data.splits import NOT_GIVEN, SPLITS
from potstill.labelling.findings import CONFLICT, EXACT, LEAK, NEAR, Suspect
from potstill.spec import Head


def find_copies(catalog: Catalog) -> Iterator[Suspect]:
    """Each image that is a copy of another, is labelled otherwise than its copy, or leaks into a later split."""
    ids = catalog.photos.ids
    for rows in _sets(catalog.photos.copy_sets()):
        yield from _copies(catalog, rows, ids)
        for head in catalog.heads:
            yield from _conflicts(catalog, rows, head)
    for rows in _sets(catalog.groups):
        yield from _leaks(catalog, rows)


def _copies(catalog: Catalog, rows: list[int], ids: Sequence[str]) -> Iterator[Suspect]:
    """Among the files of one picture, those that have a byte-identical copy, and those that have another kind."""
    by_id = defaultdict(list)
    for row in rows:
        by_id[ids[row]].append(row)
    for row in rows:
        twin = next((other for other in by_id[ids[row]] if other != row), None)
        if twin is not None:
            yield _suspect(catalog, row, EXACT, twin, "the same bytes as")
        near_copy = next((files[0] for image, files in by_id.items() if image != ids[row]), None)
        if near_copy is not None:
            yield _suspect(catalog, row, NEAR, near_copy, "the same picture as")


def _conflicts(catalog: Catalog, rows: list[int], head: Head) -> Iterator[Suspect]:
    """Among the files of one picture, those whose label another contradicts."""
    targets = catalog.targets[head.name][rows]
    disputed = targets[:, (targets == 1).any(axis=0) & (targets == 0).any(axis=0)]
    if not disputed.size:
        return
    for row, labels in zip(rows, disputed, strict=True):
        # Only a 1 beside a 0 adds up to 1, since an unknown label is negative.
        contradicting = np.flatnonzero((disputed + labels == 1).any(axis=1))
        if len(contradicting):
            yield _suspect(catalog, row, CONFLICT, rows[contradicting[0]], "labelled otherwise than its copy", head)


def _leaks(catalog: Catalog, rows: list[int]) -> Iterator[Suspect]:
    """Among the images of one group, those that the data puts in an earlier split than another."""
    latest = rows[catalog.splits[rows].argmax()]
    for row in rows:
        if NOT_GIVEN < catalog.splits[row] < catalog.splits[latest]:
            split, later_split = (list(SPLITS)[catalog.splits[at]] for at in (row, latest))
            yield _suspect(catalog, row, LEAK, latest, f"in {split}, and tied to the {later_split} image")


def _suspect(catalog: Catalog, row: int, kind: str, related: int, relation: str, head: Head | None = None) -> Suspect:
    """A finding about two files, shown with the label of `head`, or else of the first head."""
    head = head or catalog.heads[0]
    label = label_text(head, catalog.targets[head.name][row])
    detail = f"{relation} {catalog.photos.paths[related].name}"
    return Suspect(row, kind, head.name, label, suggestion="", score=1.0, detail=detail, related=related)


def _sets(numbers: np.ndarray) -> list[list[int]]:
    """The rows of each number that occurs more than once."""
    rows = defaultdict(list)
    for row, number in enumerate(numbers.tolist()):
        rows[number].append(row)
    return [members for members in rows.values() if len(members) > 1]
