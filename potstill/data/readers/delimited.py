"""Text tables: CSV and its relatives, and lists with spaces between a file and its label."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from potstill.data.image_names import SUFFIXES, is_image_name
from potstill.data.readers.grid import HEADER_WITHIN_ROWS, Grid, Record, cell_text, make_grid, read_text
from potstill.data.readers.headers import find_start, headed, no_header, path_rank
from potstill.errors import BadInput
from potstill.locations import Location

_USUAL_SEPARATORS = (",", ";", "\t")
_SPACES = " "
_SAMPLE_CHARACTERS = 2**17 - 1
_IMAGE_THEN_REST = re.compile(rf"\"?(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\"?(?:\s+(.*))?", re.IGNORECASE)


def read_delimited(source: Location, key: str | None) -> Grid:
    """Read a text table, with the separator that sets its image names apart and then gives the most columns."""
    text = read_text(source)
    candidates = []
    for separator in (*_USUAL_SEPARATORS, "|", _SPACES):
        try:
            rows = [row for _, row in islice(_records(text[:_SAMPLE_CHARACTERS], separator), HEADER_WITHIN_ROWS)]
        except csv.Error:
            continue
        if start := find_start(rows, key):
            is_usual = separator in _USUAL_SEPARATORS
            is_even = 2 * sum(len(row) == start.width for row in rows[start.row + 1 :]) >= len(rows) - start.row - 1
            merit = (start.has_images, start.width > 1, start.is_named, is_usual, is_even, -start.row * start.is_named)
            candidates.append(((*merit, start.width), separator, start))
    if not candidates:
        raise no_header(source, key)
    _, separator, start = max(candidates, key=lambda candidate: candidate[0])
    try:
        return make_grid(source, headed(_records(text, separator, check_quotes=True), start))
    except csv.Error as error:
        raise BadInput(f"{source} is not a valid table: {error}. Look for a quote that is never closed.") from error


def _records(text: str, separator: str, check_quotes: bool = False) -> Iterator[Record]:
    if separator == _SPACES:
        yield from _spaced_records(text)
        return
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    last_line, previous = 0, list[str]()
    for row in reader:
        cells = [cell_text(cell) for cell in row]
        is_long = check_quotes and reader.line_num > last_line + 1
        if is_long and any(_swallows_rows(cell, separator, previous) for cell in cells):
            raise csv.Error(f"a cell that starts on line {last_line + 1} runs on into the next rows")
        last_line = reader.line_num
        if any(cells):
            previous = cells
            yield last_line, cells


def _swallows_rows(cell: str, separator: str, previous: list[str]) -> bool:
    """Whether a cell's later lines are rows like the previous one, rather than the rest of a note."""
    later = [line.split(separator) for line in cell.split("\n")[1:]]
    rows = [row for row in later if len(row) >= max(2, len(previous))]
    names_image = any(is_image_name(part.strip(' "')) for row in rows for part in row)
    return names_image or len(rows) > max(1, len(later) / 2)


def _spaced_records(text: str) -> Iterator[Record]:
    """File names and labels may hold spaces too, so a line is cut after the image's name."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        return
    first = next((at for at, (_, line) in enumerate(lines) if _IMAGE_THEN_REST.fullmatch(line)), None)
    header_at = 0 if first is None else first - 1
    header = lines[header_at][1].removeprefix("#").split() if header_at >= 0 else []
    if any(path_rank(name) is not None for name in header) and not re.search(r"\d", header[0]):
        yield lines[header_at][0], header
        lines = lines[header_at + 1 :]
    else:
        # What stands above the first image says nothing about the columns, whether it is a title or not.
        yield from ((number, line.split(None, 1)) for number, line in lines[: first or 0])
        header, lines = [], lines[first:]
    pairs = [_name_and_rest(line) for _, line in lines]
    if not any(rest for _, rest in pairs):
        label_is_first = len(header) > 1 or all(re.match(r"\d+\s", line) for _, line in lines)
        splits = max(1, len(header) - 1) if label_is_first else 0
        yield from ((number, line.split(None, splits)) for number, line in lines)
        return
    splits = len(header) - 2 if header else _columns_in([rest for _, rest in pairs]) - 1
    for (number, _), (name, rest) in zip(lines, pairs, strict=True):
        aligned = re.split(r"\s{2,}", rest)
        yield number, [name, *(aligned if len(aligned) == splits + 1 else rest.split(None, splits))]


def _name_and_rest(line: str) -> tuple[str, str]:
    if match := _IMAGE_THEN_REST.fullmatch(line):
        return match[1], match[2] or ""
    name, *rest = line.split(None, 1)
    return name, "".join(rest)


def _columns_in(rests: list[str]) -> int:
    """What follows the names is one label, such as `living room`, unless it is lined up or has numbers in step."""
    aligned = {len(re.split(r"\s{2,}", rest)) for rest in rests}
    if len(aligned) == 1 and aligned != {1}:
        return aligned.pop()
    words = [rest.split() for rest in rests]
    if len(set(map(len, words))) > 1:
        return 1
    has_numbers = any(all(re.fullmatch(r"[-+\d.]+", word) for word in column) for column in zip(*words, strict=True))
    return len(words[0]) if has_numbers else 1
