"""What an audit finds, as rows of `suspects.csv` and as questions for the review page."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from potstill.data.catalog import Catalog
from potstill.labelling.editable import EditableTable
from potstill.labelling.results import SuspectRow
from potstill.labelling.review import Doubt
from potstill.locations import Location

WRONG = "wrong_label"
NO_CLASS = "no_class"
MISSING = "missing_tag"
SPURIOUS = "spurious_tag"
CONFLICT = "conflicting_copy"
LEAK = "leak"
UNREADABLE = "unreadable"
SEVERAL = "several_classes"
EXACT = "exact_copy"
NEAR = "near_copy"

KINDS = {
    WRONG: "The label is probably wrong",
    NO_CLASS: "The photo seems to fit no class",
    MISSING: "A tag seems to be missing",
    SPURIOUS: "A tag seems not to apply",
    CONFLICT: "Copies of one photo have different labels",
    LEAK: "A copy, or a photo of the same group, is in a later split",
    UNREADABLE: "The file cannot be read",
    SEVERAL: "The photo seems to show two classes; such photos are worth keeping",
    EXACT: "Byte-identical copies",
    NEAR: "Resized or re-saved copies",
}
"""What an audit finds, the most harmful first."""

_OF_THE_WHOLE_PHOTO = (LEAK, EXACT, NEAR)


@dataclass(frozen=True)
class Suspect:
    """One finding about the image in one row of a catalog."""

    row: int
    kind: str
    head: str
    label: str
    suggestion: str
    score: float
    """From 0 to 1. It ranks the suspects of one kind."""
    detail: str = ""
    related: int | None = None
    """The row of the image that this one copies."""
    likeliest: tuple[int, ...] = ()
    """The columns of the classes that the teachers find likeliest, if they were asked."""


class Findings:
    """An audit's suspects and unreadable files, tied to the rows of the user's table."""

    def __init__(
        self,
        catalog: Catalog,
        editable: EditableTable,
        suspects: Sequence[Suspect],
        unreadable: Sequence[tuple[Location, str]],
    ) -> None:
        self._catalog = catalog
        self._editable = editable
        first_rows = {path: row for row, path in reversed(list(enumerate(editable.table.paths)))}
        self._table_rows = [first_rows[path] for path in catalog.photos.paths]
        self._catalog_rows = {row: at for at, row in enumerate(self._table_rows)}
        # From here on, a suspect's rows are those of the table.
        self._suspects = [
            replace(
                suspect,
                row=self._table_rows[suspect.row],
                related=None if suspect.related is None else self._table_rows[suspect.related],
            )
            for suspect in suspects
        ]
        self._suspects += [Suspect(first_rows[path], UNREADABLE, "", "", "", 1.0, cause) for path, cause in unreadable]
        self._suspects.sort(key=_rank)

    def rows(self) -> list[SuspectRow]:
        """Every finding, with the most harmful kind first."""
        editable = self._editable
        return [
            SuspectRow(
                path=editable.names[suspect.row],
                kind=suspect.kind,
                label=suspect.label,
                suggestion=suspect.suggestion,
                score=suspect.score,
                head=suspect.head,
                detail=suspect.detail,
                related="" if suspect.related is None else editable.names[suspect.related],
                row=editable.line(suspect.row),
                file=str(editable.table.paths[suspect.row]),
            )
            for suspect in self._suspects
        ]

    def doubts(self) -> list[Doubt]:
        """One question for each photo and head, under the most harmful of its findings."""
        questions: dict[int, dict[str, Doubt]] = defaultdict(dict)
        doubts = []
        copies = self._copies()
        for suspect in self._suspects:
            of_photo = questions[suspect.row]
            doubt = (
                next(iter(of_photo.values()), None)
                if suspect.kind in _OF_THE_WHOLE_PHOTO
                else of_photo.get(suspect.head)
            )
            if doubt is None:
                doubt = of_photo[suspect.head] = self._doubt(suspect)
                doubts.append(doubt)
            for row in (suspect.related, *copies.get(suspect.row, ())):
                if row is not None and row != suspect.row and not doubt.is_crowded:
                    doubt.copies[row] = self._targets(row, doubt.head.name)
            _add_advice(doubt, suspect)
        return doubts

    def _doubt(self, suspect: Suspect) -> Doubt:
        if suspect.kind == UNREADABLE:
            return Doubt(suspect.row, self._catalog.heads[0], KINDS[UNREADABLE], None)
        head = next(head for head in self._catalog.heads if head.name == suspect.head)
        targets = self._targets(suspect.row, head.name)
        return Doubt(suspect.row, head, KINDS[suspect.kind], targets, likeliest=suspect.likeliest)

    def _targets(self, row: int, head: str) -> np.ndarray:
        return self._catalog.targets[head][self._catalog_rows[row]]

    def _copies(self) -> dict[int, list[int]]:
        """For each photo, the first few files of the same picture."""
        members: dict[int, list[int]] = defaultdict(list)
        copy_sets = self._catalog.photos.copy_sets().tolist()
        for row, copy_set in zip(self._table_rows, copy_sets, strict=True):
            if len(members[copy_set]) <= Doubt.MOST_COPIES:
                members[copy_set].append(row)
        return {row: members[copy_set] for row, copy_set in zip(self._table_rows, copy_sets, strict=True)}


def _rank(suspect: Suspect) -> tuple[int, float, int, int]:
    """Copies all score 1, and sorting them by their first row keeps each set together."""
    first_row = suspect.row if suspect.related is None else min(suspect.row, suspect.related)
    return list(KINDS).index(suspect.kind), -suspect.score, first_row, suspect.row


def _add_advice(doubt: Doubt, suspect: Suspect) -> None:
    """Add what one finding says and suggests. The changes that several findings suggest to a photo's tags add up."""
    if suspect.detail:
        doubt.remarks.append(f"{suspect.detail[0].upper()}{suspect.detail[1:].rstrip('.')}.")
    if suspect.kind == WRONG:
        doubt.suggestion = [suspect.suggestion]
    elif suspect.kind == SEVERAL:
        doubt.remarks.append(f"It looks like both {suspect.suggestion.replace('|', ' and ')}.")
    elif suspect.kind in (MISSING, SPURIOUS):
        given = set(suspect.label.split("|"))
        tags = (
            (given if doubt.suggestion is None else set(doubt.suggestion)) ^ given ^ set(suspect.suggestion.split("|"))
        )
        doubt.suggestion = [name for name in doubt.head.classes if name in tags]
