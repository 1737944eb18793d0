"""The header and rows of a table as text, from CSV, Excel, JSON Lines or Parquet."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from potstill.data.images import SUFFIXES
from potstill.errors import BadInput, first_few, require_extra
from potstill.locations import Location, local_copy
from potstill.spec import name_key

MAX_TABLE_BYTES = 512 * 2**20
MAX_ROWS = 5_000_000
MAX_CELLS = MAX_TABLE_BYTES // 2
"""Empty ones included. A full text file within the size limit has no more."""
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".parquet")
FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]*$))")
"""The start of a cell that a spreadsheet would run. Such a cell is written with an apostrophe before it."""

_SEPARATORS = ",;\t"
_HEADER_WITHIN_ROWS = 50

Record = tuple[int, list[str]]
"""A row that is not empty, with the line that it ends on."""


def read_cells(source: Location, key: str = "path") -> tuple[list[str], list[list[str]], list[int]]:
    """The header, the rows and their lines. The header is the row that names the column `key`."""
    if not source.is_file():
        raise BadInput(f"{source} does not exist. Check the path.")
    _check_size(source, source.stat().st_size)
    readers = {".xlsx": _sheet, ".jsonl": _json_lines, ".ndjson": _json_lines, ".parquet": _parquet}
    try:
        records = list(islice(readers.get(source.suffix.lower(), _delimited)(source, key), MAX_ROWS + 2))
    except UnicodeDecodeError as error:
        raise BadInput(f"{source} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8'.") from error
    _check_extent(source, len(records) - 1, len(records[0][1]))
    (_, header), *body = records
    repeated = [name for name, count in Counter(map(name_key, header)).items() if name and count > 1]
    if repeated:
        raise BadInput(f"{source} has more than one column named {first_few(repeated)}. Rename or delete one.")
    # Tables that were joined with `cat` repeat their header.
    body = [(line, row) for line, row in body if row != header]
    if not body:
        raise BadInput(f"{source} has a header but no rows. Add one row per image.")
    for line, row in body:
        if any(row[len(header) :]):
            raise BadInput(
                f"{source}, line {line}: {len(row)} cells, but the header has {len(header)}. "
                "Put quotes around a cell that holds the separator, and join several labels with '|'."
            )
    return header, [row + [""] * (len(header) - len(row)) for _, row in body], [line for line, _ in body]


def is_image_name(cell: str) -> bool:
    """Whether a cell ends in the suffix of an image file."""
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def _check_size(source: Location, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise BadInput(f"{source} is over the limit of {MAX_TABLE_BYTES >> 20} MB. Drop columns that hold no labels.")


def _check_extent(source: Location, rows: int, columns: int = 1) -> None:
    if rows > MAX_ROWS:
        raise BadInput(f"{source} is over the limit of {MAX_ROWS:,} rows. Split it.")
    if rows * columns > MAX_CELLS:
        raise BadInput(
            f"{source} spans {rows:,} rows and {columns:,} columns, over the limit of {MAX_CELLS:,} cells. "
            "Delete stray cells, and columns that hold no labels."
        )


def _read_text(source: Location) -> str:
    """Lines are counted first, which takes neither the time nor the memory of reading them."""
    with source.open("rb") as file:
        lines = sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
    _check_extent(source, lines - _HEADER_WITHIN_ROWS)
    return source.read_text(encoding="utf-8-sig")


def _header_position(rows: list[list[str]], key: str) -> tuple[bool, int]:
    """Whether a row names the key column, and its position. Otherwise the row above the first image name, or -1."""
    named = [at for at, row in enumerate(rows) if key in map(name_key, row)]
    above = [at - 1 for at, row in enumerate(rows) if any(map(is_image_name, row))]
    return bool(named), (named or above or [-1])[0]


def _no_header(source: Location, key: str) -> BadInput:
    return BadInput(
        f"{source} has no header row with a {key!r} column. Start it with the columns' names, separated by commas, "
        "semicolons or tabs."
    )


def _delimited(source: Location, key: str) -> Iterator[Record]:
    text = _read_text(source)
    candidates = []
    for separator in _SEPARATORS:
        try:
            rows = [row for _, row in islice(_records(text[: 2**17 - 1], separator), _HEADER_WITHIN_ROWS)]
        except csv.Error:
            continue
        named, header_row = _header_position(rows, key)
        if header_row >= 0:
            candidates.append((named, len(rows[header_row]), separator, header_row))
    if not candidates:
        raise _no_header(source, key)
    # The separator that names the key column wins, and then the one that gives the most columns.
    separator, header_row = max(candidates)[2:]
    try:
        yield from islice(_records(text, separator, strict=True), header_row, None)
    except csv.Error as error:
        raise BadInput(f"{source} is not a valid table: {error}. Look for a quote that is never closed.") from error


def _records(text: str, separator: str, strict: bool = False) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    last_line = 0
    for row in reader:
        cells = [_text(cell) for cell in row]
        if strict and reader.line_num > last_line + 1 and any(map(_names_image_on_later_line, cells)):
            raise csv.Error(f"a cell that starts on line {last_line + 1} runs on into the next rows")
        last_line = reader.line_num
        if any(cells):
            yield reader.line_num, cells


def _names_image_on_later_line(cell: str) -> bool:
    later = cell.partition("\n")[2].lower()
    return any(suffix in later for suffix in SUFFIXES)


def _text(value: Any) -> str:
    """A typed cell as a CSV file would hold it."""
    if isinstance(value, str):
        return (value[1:] if value[:1] == "'" and FORMULA.match(value) else value).strip().strip("\0")
    if isinstance(value, list):
        return "|".join(map(_text, value)) + "|" if value else "-"
    if value is None or value != value:  # NaN is how pandas writes an empty cell.
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _typed(rows: Iterable[Iterable[Any]]) -> Iterator[Record]:
    records = ((line, [_text(value) for value in row]) for line, row in enumerate(rows, 1))
    return (record for record in records if any(record[1]))


def _sheet(source: Location, key: str) -> Iterator[Record]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    tables = {}
    try:
        with zipfile.ZipFile(local_copy(source)) as archive:
            _check_size(source, sum(part.file_size for part in archive.infolist()))
        with source.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            for sheet in (sheet for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible):
                records = list(_typed(_unmerged(source, book.get_sheet_by_name(sheet.name, load_merged_cells=True))))
                _, header_row = _header_position([row for _, row in records[:_HEADER_WITHIN_ROWS]], key)
                if header_row >= 0:
                    tables[sheet.name] = records[header_row:]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise BadInput(
            f"{source} cannot be opened as an Excel workbook ({error}). Delete any stray cells, and save it again."
        ) from error
    if not tables:
        raise _no_header(source, key)
    if len(tables) > 1:
        raise BadInput(
            f"{source} has a table on several sheets: {first_few(list(tables))}. Join them, or hide all but one."
        )
    return iter(*tables.values())


def _unmerged(source: Location, sheet: Any) -> list[list[Any]]:
    """A label in cells that are merged down a column holds for each of their rows."""
    _check_extent(source, *(1 + last for last in sheet.end or (0, 0)))
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _json_lines(source: Location, key: str) -> Iterator[Record]:
    rows = {}
    for line, text in enumerate(_read_text(source).split("\n"), 1):
        try:
            if text.strip():
                rows[line] = {name.strip(): _text(value) for name, value in json.loads(text).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise BadInput(
                f'{source}, line {line} is not a JSON object. Write one per line: {{"{key}": ...}}'
            ) from error
    header = list(dict.fromkeys(name for row in rows.values() for name in row))
    _check_extent(source, len(rows), len(header))
    yield 0, header
    yield from ((line, [row.get(name, "") for name in header]) for line, row in rows.items() if any(row.values()))


def _parquet(source: Location, _: str) -> Iterator[Record]:
    require_extra("parquet", "polars")
    import polars

    try:
        table = polars.scan_parquet(local_copy(source), glob=False).select(polars.exclude("^__index_level_.*$"))
        _check_extent(source, table.select(polars.len()).collect().item(), table.collect_schema().len())
        frame = table.collect()
    except polars.exceptions.PolarsError as error:
        raise BadInput(f"{source} is not a Parquet file that can be read ({error}). Save it again.") from error
    yield 0, frame.columns
    yield from _typed(frame.iter_rows())
