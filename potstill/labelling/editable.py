"""A data set as a CSV file in which the review page can replace single cells, and leave every other byte as it is."""

import csv
import io
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from potstill.config import HeadSettings, TableSettings
from potstill.data.cells import cell_text
from potstill.data.columns import Choice, choose_columns
from potstill.data.labels import read_labels, run_command
from potstill.data.readers.table import Table
from potstill.data.repeats import first_rows
from potstill.labelling.notation import BARS, Notation, cell_for, find_notation
from potstill.locations import Location, is_url
from potstill.locations.secrets import without_secrets
from potstill.runtime.writing import csv_cell
from potstill.spec import Head, name_key

Span = tuple[int, int]
"""Where something starts and ends in a file, in bytes."""

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_SEPARATORS = ",;\t|"
_URL = re.compile(r"\b[a-z][a-z0-9]{1,9}://[^\s\"<>|]+", re.IGNORECASE)


@dataclass(frozen=True)
class CsvFile:
    """A file's bytes, and where a table's rows and columns are in them."""

    content: bytes
    separator: str
    rows: list[Span]
    positions: dict[str, int]
    """By column, which cell of a row holds it. Columns that the file does not hold as they were read are absent."""
    has_secrets: bool = False

    def cells(self, row: int) -> dict[str, Span]:
        """Where each column's cell of this row is, with its quotes."""
        plain = f"[^{re.escape(self.separator)}\r\n]*"
        cell = re.compile(f'(?:\ufeff)?( *"(?:[^"]|"")*"{plain}|{plain})'.encode())
        (start, end), spans = self.rows[row], []
        while start <= end and (found := cell.match(self.content, start, end)):
            spans.append(found.span(1))
            start = found.end() + 1
        return {column: spans[position] for column, position in self.positions.items()}


@dataclass(frozen=True)
class EditableTable:
    """All that the review page needs to make a corrected copy of a data set's labels."""

    table: Table
    names: list[str]
    """Each row's image as the data names it, without credentials."""
    file: CsvFile
    notations: dict[str, Notation]
    """By head, how the file gives its labels."""
    copy_name: str
    command: str
    """What trains on the corrected copy."""
    is_original: bool
    """Whether `file` is the user's own, rather than one that was made from another format."""

    def line(self, row: int) -> int | None:
        """The number of a row in the user's table, or None if the data is not one table."""
        return self.table.lines[row] if self.table.lines and self.table.written else None


def read_editable(
    table: Table, settings: TableSettings, rules: Mapping[str, HeadSettings] | None = None
) -> EditableTable:
    """The user's own file if it is a CSV whose labels can be replaced cell by cell, and otherwise a new one."""
    heads, targets, _ = read_labels(table, settings, rules=rules)
    choices = choose_columns(table, settings, ())
    is_alone = np.bincount(photos := first_rows(table))[photos] == 1
    notations = {
        head.name: notation
        for head, choice in zip(heads, choices, strict=True)
        if (notation := find_notation(table, choice, head, targets[head.name], is_alone))
    }
    source = settings.source
    root = _absolute(settings.root or (source if source.is_dir() else source.parent))
    paths = [str(_absolute(path)).removeprefix(f"{root}/") for path in table.paths]
    names = list(map(_hiding_secrets, table.written)) if table.written else paths

    labels = settings.labels
    file = _own_file(table, {column for choice in choices for column in choice.columns})
    if file and len(notations) == len(heads):
        is_original, paths = True, names
    else:
        is_original, columns = False, dict(table.columns)
        for head, choice in zip(heads, choices, strict=True):
            if not choice.flags and (head.multi or head.name not in notations):
                columns[choice.columns[0]] = [cell_for(head, values) for values in targets[head.name]]
                notations[head.name] = Notation(column=choice.columns[0], joints=BARS)
        labels = [_label_option(choice, head) for head, choice in zip(heads, choices, strict=True)]
        file = new_file(paths, columns)
    copy_name = f"{_absolute(source).stem}-corrected{source.suffix if is_original else '.csv'}"
    needs_root = settings.root or not all(map(is_url, paths))
    changes = {"source": Path(copy_name), "root": root if needs_root else None, "labels": labels}
    command = shlex.join(run_command(settings.model_copy(update=changes)))
    return EditableTable(table, names, file, notations, copy_name, command, is_original)


def new_file(paths: Sequence[str], columns: Mapping[str, Sequence[str]]) -> CsvFile:
    """A CSV file of these images and columns, without credentials."""
    path_column = "image" if "path" in map(name_key, columns) else "path"
    lines = [_line(cells) for cells in ([path_column, *columns], *zip(paths, *columns.values(), strict=True))]
    ends = list(accumulate(map(len, lines)))
    positions = {column: position for position, column in enumerate(columns, 1)}
    return CsvFile(b"".join(lines), ",", list(pairwise(ends)), positions)


def _line(cells: Iterable[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(csv_cell(_hiding_secrets(cell)) for cell in cells)
    return text.getvalue().encode("utf-8", "surrogateescape")


def _own_file(table: Table, needed: set[str]) -> CsvFile | None:
    """The table's file, if it is delimited text in which the needed columns stand just as they were read."""
    if table.origins or not table.lines or table.source.suffix.lower() not in _TEXT_SUFFIXES or table.source.is_dir():
        return None
    content = table.source.read_bytes()
    lines = content.splitlines(keepends=True)
    offsets = [0, *accumulate(map(len, lines))]
    for separator in _SEPARATORS:
        reader = csv.reader((line.decode("utf-8-sig") for line in lines), delimiter=separator, skipinitialspace=True)
        records, spans, start = {}, {}, 0
        try:
            for cells in reader:
                records[reader.line_num] = list(map(cell_text, cells))
                spans[reader.line_num] = (start, start := offsets[reader.line_num])
        except csv.Error:
            continue
        above = [cells for line, cells in records.items() if line < table.lines[0]]
        positions = _positions(table, [records.get(line, []) for line in table.lines], above)
        if needed <= positions.keys():
            has_secrets = any(_hiding_secrets(cell) != cell for cells in records.values() for cell in cells)
            return CsvFile(content, separator, [spans[line] for line in table.lines], positions, has_secrets)
    return None


def _positions(table: Table, rows: list[list[str]], above: list[list[str]]) -> dict[str, int]:
    """Which cell of the rows holds each column. Of equal ones, it is the one under the column's name."""
    positions = {}
    for column, cells in table.columns.items():
        named = [header.index(column) for header in above if column in header]
        for position in named or range(len(rows[0])):
            if all(row[position : position + 1] == [cell] for row, cell in zip(rows, cells, strict=True)):
                positions[column] = position
    return positions


def _label_option(choice: Choice, head: Head) -> str:
    columns = ",".join(choice.columns)
    return f"{columns if columns == head.name else f'{head.name}={columns}'}:{head.kind}"


def _absolute(location: Location) -> Location:
    return location.absolute() if isinstance(location, Path) else location


def _hiding_secrets(text: str) -> str:
    if is_url(text) and "://" not in text.partition("://")[2]:
        return without_secrets(text)  # As a whole, since a password may hold any character.
    return _URL.sub(lambda url: without_secrets(url[0]), text) if "://" in text else text
