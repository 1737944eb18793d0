"""Which photos show one room, from a column of room ids or a table of pairs."""

import os
from pathlib import Path

import numpy as np

from potstill.config import TableSettings
from potstill.data.cells import read_cells
from potstill.data.fingerprints import connect
from potstill.data.image_names import is_image_name
from potstill.data.matching import FileFinder
from potstill.data.readers.table import NOT_LABELLED, Table, flag_of
from potstill.errors import BadInput
from potstill.locations import Location, locate_in
from potstill.spec import name_key

NO_ROOM = -1
UNASSIGNED = "Unassigned"

_SAME_COLUMN = "same"


def read_rooms(table: Table, settings: TableSettings, listings: list[str]) -> np.ndarray:
    """Per row, a number that the photos of one room share, or `NO_ROOM`."""
    count = len(table.paths)
    known = np.zeros(count, bool)
    links = []
    if settings.rooms:
        first: dict[tuple[str, str], int] = {}
        for row, cell in enumerate(table.columns[table.require(settings.rooms)]):
            if name_key(cell) not in ("", NOT_LABELLED, name_key(UNASSIGNED)):
                known[row] = True
                links.append((row, first.setdefault((listings[row], name_key(cell)), row)))
    pairs = _read_pairs(settings.pairs, table, settings.root) if settings.pairs else []
    links += [rows for rows, same, _ in pairs if same]
    rooms = connect(count, np.array(links, int).reshape(-1, 2))
    for (one, other), same, place in pairs:
        known[[one, other]] = True
        if not same and rooms[one] == rooms[other]:
            raise BadInput(
                f"{place}: other rows say that these photos show the same room, and this row says that they do not. "
                "Correct one of the rows."
            )
    return np.where(known, rooms, NO_ROOM)


def _read_pairs(source: Location, table: Table, root: Location | None) -> list[tuple[tuple[int, int], bool, str]]:
    header, rows, lines = read_cells(source, _SAME_COLUMN)
    keys = list(map(name_key, header))
    sides = [at for at, key in enumerate(keys) if key and key != _SAME_COLUMN]
    sides = [at for at in sides if len(sides) == 2 or is_image_name(rows[0][at])]
    if _SAME_COLUMN not in keys or len(sides) != 2:
        raise BadInput(f"{source} needs two path columns and a 0/1 column. Start it with: first,second,same")
    row_of = {_absolute(path): row for row, path in enumerate(table.paths)}
    start = root or source.parent
    finder = FileFinder(start, is_root=root is not None)
    found = [finder.find(source, start, [cells[at] for cells in rows], [None] * len(rows)) for at in sides]
    pairs = []
    for cells, line, *files in zip(rows, lines, *found, strict=True):
        place = f"{source}, line {line}"
        same = cells[keys.index(_SAME_COLUMN)]
        paths = [_absolute(file or locate_in(start, cells[at])) for file, at in zip(files, sides, strict=True)]
        if flag_of(same) not in (0, 1):
            raise BadInput(f"{place}: `same` is {same!r}. Write 0 or 1.")
        if unlisted := [path for path in paths if path not in row_of]:
            raise BadInput(f"{place}: {unlisted[0]} is not in {table.source}. Add it there, or delete the pair.")
        pairs.append(((row_of[paths[0]], row_of[paths[1]]), bool(flag_of(same)), place))
    return pairs


def _absolute(path: Location) -> Location:
    return Path(os.path.abspath(path)) if isinstance(path, Path) else path.resolve()  # noqa: PTH100
