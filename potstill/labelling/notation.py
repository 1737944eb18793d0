"""How a table writes a head's labels, so that a corrected cell can look like its neighbours."""

from collections import Counter
from typing import NamedTuple, TypedDict

import numpy as np

from potstill.data.columns import Choice
from potstill.data.labels import label_text
from potstill.data.readers.table import NOT_LABELLED, UNKNOWN, Table, flag_of
from potstill.spec import Head, name_key


class Joints(NamedTuple):
    """What stands before, between and after the tags in a cell."""

    before: str
    between: str
    after: str


class Notation(TypedDict, total=False):
    """Either a `column` of class names with its `joints`, or `flags` with their `words`."""

    column: str
    joints: Joints
    flags: dict[str, str]
    """By class, its 0/1 column."""
    words: tuple[str, str]
    """What those columns write for 0 and for 1."""


BARS = Joints("", "|", "")
_USUAL_JOINTS = (
    BARS,
    *(Joints("", between, "") for between in ("; ", ";", ", ", ",", " ")),
    *(Joints(f"[{quote}", f"{quote}{comma}{quote}", f"{quote}]") for quote in "\"'" for comma in (", ", ",")),
)


def find_notation(
    table: Table, choice: Choice, head: Head, targets: np.ndarray, is_alone: np.ndarray
) -> Notation | None:
    """The notation that gives back the cells of all labelled rows, or None if there is none.

    `is_alone` marks the rows whose photo has no other row.
    """
    if choice.flags:
        counts = Counter(cell for column in choice.columns for cell in table.columns[column])
        words = {flag_of(cell): cell for cell, _ in reversed(counts.most_common())}
        flags = {head.classes[head.columns([column])[0]]: column for column in choice.columns}
        return Notation(flags=flags, words=(words.get(0, "0"), words.get(1, "1")))
    if head.multi and not is_alone.all():
        return None  # A row for each tag has no cell that could take all of a photo's tags.
    column = choice.columns[0]
    examples = {table.columns[column][row]: row for row in np.flatnonzero(is_alone & (targets == 1).any(axis=1))}
    meanings = {
        cell: {name_key(head.classes[at]) for at in np.flatnonzero(targets[row] == 1)} for cell, row in examples.items()
    }
    for joints in _USUAL_JOINTS if head.multi else [BARS]:
        if all(_names_in(cell, joints) == names for cell, names in meanings.items()):
            return Notation(column=column, joints=joints)
    return None


def cell_for(head: Head, targets: np.ndarray) -> str:
    """One image's targets as a cell, which also says if other tags than those named are unknown."""
    is_partial = (targets == 1).any() and (targets == UNKNOWN).any()
    return f"{label_text(head, targets)}|{NOT_LABELLED}" if is_partial else label_text(head, targets)


def _names_in(cell: str, joints: Joints) -> set[str]:
    parts = cell.removeprefix(joints.before).removesuffix(joints.after).split(joints.between)
    return {name_key(part) for part in parts if part.strip() not in ("", NOT_LABELLED)}
