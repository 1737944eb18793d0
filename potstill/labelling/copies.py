"""Copies of one photo, copies whose labels differ, and leaks between the splits that the data gives."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np

from potstill.data.catalog import Catalog
from potstill.data.labels import label_text
from potstill.data.splits import NOT_GIVEN, SPLITS
from potstill.labelling.suspects import Suspect

EXACT, NEAR, CONFLICT, LEAK = "exact_copy", "near_copy", "conflicting_copy", "leak"


def find_copies(catalog: Catalog) -> Iterator[Suspect]:
    ids = catalog.photos.ids

    def suspect(row: int, kind: str, others: list[int], detail: str, head: int = 0) -> Suspect:
        own, other = catalog.heads[head], next(at for at in others if at != row)
        label = label_text(own, catalog.targets[own.name][row])
        return Suspect(row, kind, own.name, label, "", 1.0, f"{detail} {catalog.photos.paths[other].name}", other)

    for rows in _sets(catalog.photos.copy_sets()):
        by_id = defaultdict(list)
        for row in rows:
            by_id[ids[row]].append(row)
        for row in rows:
            if len(twins := by_id[ids[row]]) > 1:
                yield suspect(row, EXACT, twins, "the same bytes as")
            if others := [files[0] for image, files in islice(by_id.items(), 2) if image != ids[row]]:
                yield suspect(row, NEAR, others, "the same picture as")
        for at, head in enumerate(catalog.heads):
            targets = catalog.targets[head.name][rows]
            disputed = targets[:, (targets == 1).any(axis=0) & (targets == 0).any(axis=0)]
            for row, own in zip(rows, disputed, strict=True) if disputed.size else ():
                if others := [rows[other] for other in np.flatnonzero((disputed + own == 1).any(axis=1))[:1]]:
                    yield suspect(row, CONFLICT, others, "labelled otherwise than its copy", at)
    for rows in _sets(catalog.groups):
        latest = rows[catalog.splits[rows].argmax()]
        for row in rows:
            if NOT_GIVEN != catalog.splits[row] < catalog.splits[latest]:
                own, theirs = (list(SPLITS)[catalog.splits[at]] for at in (row, latest))
                yield suspect(row, LEAK, [latest], f"in {own}, and tied to the {theirs} image")


def _sets(numbers: np.ndarray) -> list[list[int]]:
    """The rows of each number that occurs more than once."""
    rows = defaultdict(list)
    for row, number in enumerate(numbers.tolist()):
        rows[number].append(row)
    return [own for own in rows.values() if len(own) > 1]
