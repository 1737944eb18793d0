"""Where a table starts below its title rows, and whether it has a header."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from potstill.data.image_names import is_image_name
from potstill.data.readers.grid import ListsNoImages, Record
from potstill.data.readers.table import LABEL_COLUMN
from potstill.locations import Location
from potstill.spec import name_key

_PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "imagefilename", "file", "imagefile", "fname"),
    *("image", "img", "photo", "picture", "imagename", "imgname", "imageurl", "url", "imageid", "imgid", "id", "name"),
)


@dataclass(frozen=True)
class Start:
    """The row at which a table starts, and how sure that is."""

    row: int
    is_header: bool
    width: int
    is_named: bool = False
    """Whether the header has a usual name for the column of images."""
    has_images: bool = False


def path_rank(name: str) -> int | None:
    """How usual this name is for the column of images, from 0 for `path` on, or None."""
    key = re.sub(r"[\s_-]", "", name.lower())
    return _PATH_NAMES.index(key) if key in _PATH_NAMES else None


def best_named(columns: list[str]) -> list[str]:
    """Of columns that may hold the images, the one with the most usual name, or all if none has a usual one."""
    ranked = [(rank, name) for name in columns if (rank := path_rank(name)) is not None]
    return [min(ranked)[1]] if ranked else columns


def find_start(rows: list[list[str]], key: str | None) -> Start | None:
    """The start among a table's first rows. With `key`, the header is the row that names such a column."""
    named = [at for at, row in enumerate(rows) if key and key in map(name_key, row)]
    if named:
        return Start(named[0], True, len(rows[named[0]]), is_named=True, has_images=True)
    for at, row in enumerate(rows):
        following = rows[min(at + 1, len(rows) - 1)]
        for column, cell in enumerate(row):
            # A title can mention a file too.
            if is_image_name(cell) and (_filled(row) > 1 or any(map(is_image_name, following))):
                return _start_above(rows, at, column)
    return None if key or not rows else _start_of_ids(rows)


def headed(records: Iterator[Record], start: Start) -> Iterator[Record]:
    """The header and the rows. A list without a header gets the names `path` and `label`, or `column2` and so on."""
    records = islice(records, start.row, None)
    if start.is_header:
        return records
    body = list(records)
    used = {max(at for at, cell in enumerate(row) if cell) + 1 for _, row in body}
    width = max(used)
    path = next((at for at, cell in enumerate(body[0][1]) if is_image_name(cell)), 0)
    if path == 0 and len(used - {1}) > 1:  # Rows of different lengths list tags.
        body, width = [(line, [row[0], "|".join(filter(None, row[1:]))]) for line, row in body], 2
    header = [LABEL_COLUMN if width == 2 else f"column{at + 1}" for at in range(width)]
    header[path] = "path"
    return iter([(0, header), *body])


def no_header(source: Location, key: str | None) -> ListsNoImages:
    """The error for a file in which no table starts."""
    return ListsNoImages(
        f"{source} has no header row with a {key or 'path'!r} column. Start it with the columns' names, separated by "
        "commas, semicolons or tabs."
    )


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _start_above(rows: list[list[str]], first: int, column: int) -> Start:
    """The start of a table whose first image name stands in this row and column."""
    least = min(2, max(map(_filled, rows[first:])))
    above = [at for at in range(first) if _filled(rows[at]) >= least and any(rows[at][column : column + 1])]
    named = [at for at in above if path_rank(rows[at][column]) is not None]
    named = named or [at for at in range(first) if "path" in map(name_key, rows[at][column : column + 1])]
    if named:
        return Start(named[-1], True, len(rows[named[-1]]), is_named=True, has_images=True)
    # Files without an extension may come first.
    while first - 1 in above and _is_data(rows, first - 1, rows[first - 1][column][:1]):
        first -= 1
    is_header = first > 0 and (first - 1 in above or _filled(rows[first - 1]) >= max(2, _filled(rows[first]) - 1))
    return Start(first - is_header, is_header, len(rows[first - is_header]), has_images=True)


def _start_of_ids(rows: list[list[str]]) -> Start:
    """The start of a table without image names: its first row that is about as full as the rest."""
    typical = sorted(map(_filled, rows))[len(rows) // 2]
    first = next(at for at, row in enumerate(rows) if _filled(row) >= min(typical, max(2, typical - 1)))
    for at in range(first, min(first + 10, len(rows))):
        is_named = any(path_rank(cell) is not None for cell in rows[at])
        # In or below a row of data, such a word is a class.
        is_below_data = at > first and any(_is_data(rows, above, rows[above][0]) for above in range(first, at + 1))
        if is_named and not is_below_data and (rows[at][0] == "Unnamed: 0" or not _has_digit(rows[at][0])):
            return Start(at, True, len(rows[at]), is_named=True)
    return Start(first, not _is_data(rows, first, rows[first][0]), len(rows[first]))


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _is_data(rows: list[list[str]], at: int, image_id: str) -> bool:
    """Unlike a header, a row of data has a number in its id, or a cell that stands in its column again."""
    later = (row for row in rows[at + 1 :] if row != rows[at])
    recurs = any(cell and cell == other for row in later for cell, other in zip(rows[at], row, strict=False))
    return (recurs or _has_digit(image_id)) and not _is_numbering(rows[at], rows[at + 1 : at + 2])


def _is_numbering(row: list[str], following: list[list[str]]) -> bool:
    """pandas numbers the columns that have no names. Above a row of numbers, though, `0,1` is an id and a label."""
    if all(cell.isdigit() for other in following for cell in other):
        return False
    cells = [cell for cell in row if cell]
    return len(cells) > 1 and cells == list(map(str, range(len(cells))))
