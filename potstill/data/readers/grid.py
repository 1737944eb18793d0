"""A file's header and rows as text, and the limits on their size."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from potstill.errors import BadInput, first_few
from potstill.locations import Location
from potstill.spec import name_key

MAX_TABLE_BYTES = 512 * 2**20
MAX_ROWS = 5_000_000
MAX_CELLS = MAX_TABLE_BYTES // 2
"""Empty ones included. A full text file within the size limit has no more."""
HEADER_WITHIN_ROWS = 50
FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]*$))")
"""The start of a cell that a spreadsheet would run. Such a cell is written with an apostrophe before it."""

Record = tuple[int, list[str]]
"""A row that is not empty, with the line that it ends on."""


class ListsNoImages(BadInput):
    """A file is no table of images at all. In a folder it is one of the other files."""


@dataclass(frozen=True)
class Grid:
    """What each file format is read into. All rows are as long as the header."""

    source: Location
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    unit: str = "line"
    """What `lines` count."""
    asides: frozenset[str] = frozenset()
    literal: frozenset[str] = frozenset()
    """Both as in `Table`."""
    notes: tuple[str, ...] = ()

    def cells(self, column: str) -> list[str]:
        """One column's cells."""
        position = self.header.index(column)
        return [row[position] for row in self.rows]

    def with_columns(self, columns: Mapping[str, list[str]]) -> "Grid":
        """The same grid with other cells in these columns."""
        cells = [columns.get(name) or [row[at] for row in self.rows] for at, name in enumerate(self.header)]
        return replace(self, rows=[list(row) for row in zip(*cells, strict=True)])


def make_grid(source: Location, records: Iterable[Record], unit: str = "line") -> Grid:
    """The grid whose header is the first of these records."""
    (_, header), *body = islice(records, MAX_ROWS + 2)
    check_extent(source, len(body), len(header))
    repeated = [name for name, count in Counter(map(name_key, header)).items() if name and count > 1]
    if repeated:
        raise BadInput(f"{source} has more than one column named {first_few(repeated)}. Rename or delete one.")
    # Tables that were joined with `cat` repeat their header.
    body = [(line, row) for line, row in body if row != header]
    if not body:
        raise ListsNoImages(f"{source} has a header but no rows. Add one row per image.")
    width = len(header)
    for line, row in body:
        if any(row[width:]):
            raise BadInput(
                f"{source}, {unit} {line}: {len(row)} cells, but the header has {width}. "
                "Put quotes around a cell that holds the separator, and join several labels with '|'."
            )
    rows = [row if len(row) == width else row[:width] + [""] * (width - len(row)) for _, row in body]
    return Grid(source, header, rows, [line for line, _ in body], unit)


def objects_grid(source: Location, objects: Iterable[tuple[int, Mapping[str, Any]]], unit: str) -> Grid:
    """The grid of numbered objects, whose keys are the columns."""
    rows = [(line, {name.strip(): cell_text(value) for name, value in values.items()}) for line, values in objects]
    header = list(dict.fromkeys(name for _, row in rows for name in row))
    check_extent(source, len(rows), len(header))
    body = ((line, [row.get(name, "") for name in header]) for line, row in rows if any(row.values()))
    return make_grid(source, [(0, header), *body], unit)


def cell_text(value: Any) -> str:
    """A typed cell as a CSV file would hold it."""
    if isinstance(value, str):
        return (value[1:] if value[:1] == "'" and FORMULA.match(value) else value).strip().strip("\0")
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        return "|".join(map(cell_text, value)) + "|" if value else "-"
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=lambda other: type(other).__name__)
    if value is None or value != value:  # NaN is how pandas writes an empty cell.
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def typed_records(rows: Iterable[Iterable[Any]]) -> Iterator[Record]:
    """Those of these rows of typed cells that are not empty."""
    records = ((line, [cell_text(value) for value in row]) for line, row in enumerate(rows, 1))
    return (record for record in records if any(record[1]))


def read_text(source: Location, count_lines: bool = True) -> str:
    """A file's text. Lines are counted first, which takes neither the time nor the memory of reading them."""
    if count_lines:
        with source.open("rb") as file:
            lines = sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
        check_extent(source, lines - HEADER_WITHIN_ROWS)
    try:
        return source.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        advice = "Save it as UTF-8." if "json" in source.suffix.lower() else "Save it as 'CSV UTF-8'."
        raise BadInput(f"{source} is not UTF-8 text (byte {error.start}). {advice}") from error


def check_size(source: Location, size: int) -> None:
    """Raise `BadInput` if this many bytes are too many for a table."""
    if size > MAX_TABLE_BYTES:
        raise BadInput(f"{source} is over the limit of {MAX_TABLE_BYTES >> 20} MB. Drop columns that hold no labels.")


def check_extent(source: Location, rows: int, columns: int = 1) -> None:
    """Raise `BadInput` if a table has too many rows or cells."""
    if rows > MAX_ROWS:
        raise BadInput(f"{source} is over the limit of {MAX_ROWS:,} rows. Split it.")
    if rows * columns > MAX_CELLS:
        raise BadInput(
            f"{source} spans {rows:,} rows and {columns:,} columns, over the limit of {MAX_CELLS:,} cells. "
            "Delete stray cells, and columns that hold no labels."
        )
