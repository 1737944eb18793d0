"""The plain table that every format is read into, and the marks that its cells can hold."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from potstill.errors import BadInput, suggest
from potstill.locations import Location
from potstill.spec import name_key

LABEL_COLUMN = "label"
"""The column, and so the head, of labels that come without a name."""
FOLDER_COLUMN = "folder"
"""The class folders' names, where the labels could also be something else."""
SPLIT_COLUMN = "split"
NO_CLASS = "-"
NOT_LABELLED = "?"
MISSING_MARKS = frozenset(("nan", "NaN", "NAN", "<NA>", "N/A", "n/a", "null", "Null", "NULL", "\\N", "(null)")) | {
    "#N/A",
    "#NV",
    "#NULL!",
    "#REF!",
    "#VALUE!",
    "#NAME?",
    "#DIV/0!",
    "#NUM!",
}
"""What pandas, databases and spreadsheets write for a missing value. `NA` and `None` are often real classes."""
NO_LABEL = frozenset(("", NOT_LABELLED, *MISSING_MARKS))
UNKNOWN = -1
"""In a target array: nobody said whether this class applies. Known cells are 0 or 1."""
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes"), 1),
    **dict.fromkeys(("0", "false", "no", NO_CLASS), 0),
    **dict.fromkeys(map(str.lower, NO_LABEL), UNKNOWN),
}
# As NumPy and spreadsheets write whole numbers.
_ZERO_EXPONENT = re.compile(r"e[-+]?0+$", re.IGNORECASE)


@lru_cache(maxsize=1024)
def flag_of(cell: str) -> int | None:
    """What a cell of a 0/1 column means: 0, 1 or `UNKNOWN`. None if it cannot stand in one."""
    return _FLAGS.get(name_key(_ZERO_EXPONENT.sub("", cell) or cell))


def are_flags(cells: Iterable[str]) -> bool:
    """Whether these cells can be those of a 0/1 column."""
    return all(flag_of(cell) is not None for cell in cells)


@dataclass(frozen=True)
class Table:
    """Rows that each name an image: its path, and its other cells as text, by column."""

    source: Location
    paths: list[Location]
    columns: dict[str, list[str]]
    lines: list[int] | None
    """The line of its file that each row ends on. An image that no file lists has none, or 0."""
    origins: list[str] | None = None
    """For messages, the words before each row's number, such as `train.json, entry`. By default the source's line."""
    asides: frozenset[str] = frozenset()
    """Columns that become a head only if the user names them, such as a tool's bookkeeping."""
    literal: frozenset[str] = frozenset()
    """Columns whose format leaves no doubt: a cell is all of an image's labels, and only `|` joins them."""
    doubt: str | None = None
    """Why the columns are rival readings of one set of labels, to be asked if the user names none."""
    notes: list[str] = field(default_factory=list)
    """How the data was read and what was left out, for the user."""
    written: list[str] | None = None
    """The cells that name the images, if the table is one file. A URL among them may hold credentials."""
    merged: list[int] | None = None
    """For each row, how many times the source lists its photo. None if no rows were merged."""

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its letter case and spacing, or None."""
        return next((column for column in self.columns if name_key(column) == name_key(name)), None)

    def require(self, name: str) -> str:
        """The column of this name, as for `find`. Raises `BadInput` if there is none."""
        column = self.find(name)
        if column is None:
            raise BadInput(f"{self.source} has no column {name!r}. {suggest(name, self.columns)}")
        return column

    def holds_flags(self, column: str) -> bool:
        """Whether this is a 0/1 column."""
        return column not in self.literal and are_flags(self.columns[column])

    def where(self, row: int) -> str:
        """The place of a row, for messages: its file and line, or its image in a class folder."""
        if not self.lines or not self.lines[row]:
            return str(self.paths[row])
        return f"{self.origins[row] if self.origins else f'{self.source}, line'} {self.lines[row]}"

    def take(self, rows: list[int]) -> "Table":
        """The rows at these positions."""
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            columns={name: [cells[row] for row in rows] for name, cells in self.columns.items()},
            lines=self.lines and [self.lines[row] for row in rows],
            written=self.written and [self.written[row] for row in rows],
            origins=self.origins and [self.origins[row] for row in rows],
            merged=self.merged and [self.merged[row] for row in rows],
        )
