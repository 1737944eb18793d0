"""Label tables and class folders, read into one shape: paths, and columns of text."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from potstill.data.images import SUFFIXES, find_images, is_hidden
from potstill.errors import BadInput, some, suggest
from potstill.spec import name_key

FOLDER_COLUMN = "label"
SPLIT_COLUMN = "split"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MAX_TABLE_BYTES = 512 * 2**20

_SEPARATORS = ",;\t"
_HEADER_WITHIN_ROWS = 50


@dataclass(frozen=True)
class Table:
    source: Path
    paths: list[Path]
    columns: dict[str, list[str]]
    lines: list[int] | None
    """The line of the file that each row ends on. Class folders have none."""

    def find(self, name: str) -> str | None:
        return next((column for column in self.columns if name_key(column) == name_key(name)), None)

    def require(self, name: str) -> str:
        column = self.find(name)
        if column is None:
            raise BadInput(f"{self.source} has no column {name!r}. {suggest(name, self.columns)}")
        return column

    def where(self, row: int) -> str:
        return f"{self.source}, line {self.lines[row]}" if self.lines else str(self.paths[row])


def read_table(source: Path, root: Path | None = None) -> Table:
    if source.is_dir():
        return _read_folders(source)
    if not source.is_file():
        raise BadInput(f"{source} does not exist. Give a folder of class folders or a label table (CSV).")
    header, rows, lines = _read_cells(source)
    path_at = _path_column(source, header, rows)
    columns = {}
    for at, name in enumerate(header):
        cells = [row[at] for row in rows]
        is_index = name in ("", "Unnamed: 0", "index") and all(cell.isdigit() or not cell for cell in cells)
        if at == path_at or is_index:
            continue
        if not name:
            raise BadInput(f"{source}: column {at + 1} has values but no name. Name it in the header row.")
        columns[name] = cells
    base = root or source.parent
    paths = []
    for row, line in zip(rows, lines, strict=True):
        if not row[path_at]:
            raise BadInput(f"{source}, line {line}: the {header[path_at]!r} cell is empty. Fill it or delete the row.")
        paths.append(base / row[path_at].replace("\\", "/"))
    return Table(source, paths, columns, lines)


def _read_cells(source: Path) -> tuple[list[str], list[list[str]], list[int]]:
    if source.stat().st_size > MAX_TABLE_BYTES:
        raise BadInput(
            f"{source} is over the limit of {MAX_TABLE_BYTES // 2**20} MB. Drop columns that hold no labels."
        )
    try:
        text = source.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{source} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8'.") from error
    separator, header_at = _find_header(source, text)
    try:
        (_, header), *body = islice(_records(text, separator, strict=True), header_at, None)
    except csv.Error as error:
        raise BadInput(f"{source} is not a valid table: {error}. Look for a quote that is never closed.") from error
    repeated = [name for name, count in Counter(map(name_key, header)).items() if name and count > 1]
    if repeated:
        raise BadInput(f"{source} has more than one column named {some(repeated)}. Rename or delete one.")
    # Tables that were joined with `cat` repeat their header.
    body = [(line, row) for line, row in body if row != header]
    if not body:
        raise BadInput(f"{source} has a header but no rows. Add one row per image.")
    for line, row in body:
        if any(row[len(header) :]):
            raise BadInput(
                f"{source}, line {line}: {len(row)} cells, but the header has {len(header)}. "
                f"Put quotes around a cell that holds {separator!r}, and join several labels with '|'."
            )
    return header, [row + [""] * (len(header) - len(row)) for _, row in body], [line for line, _ in body]


def _records(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    last_line = 0
    for row in reader:
        cells = [cell.strip() for cell in row]
        if strict and reader.line_num > last_line + 1 and any(map(_names_image_on_later_line, cells)):
            raise csv.Error(f"a cell that starts on line {last_line + 1} runs on into the next rows")
        last_line = reader.line_num
        if any(cells):
            yield reader.line_num, cells


def _names_image_on_later_line(cell: str) -> bool:
    later = cell.partition("\n")[2].lower()
    return any(suffix in later for suffix in SUFFIXES)


def _is_image_name(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def _find_header(source: Path, text: str) -> tuple[str, int]:
    """The separator and position of the row that names a `path` column, or else stands above the first image name."""
    found = []
    for separator in _SEPARATORS:
        try:
            rows = [row for _, row in islice(_records(text[: 2**17 - 1], separator), _HEADER_WITHIN_ROWS)]
        except csv.Error:
            continue
        named = [at for at, row in enumerate(rows) if "path" in map(name_key, row)]
        above = [at - 1 for at, row in enumerate(rows) if any(map(_is_image_name, row))]
        if (at := (named or above or [-1])[0]) >= 0:
            found.append((bool(named), len(rows[at]), separator, at))
    if not found:
        raise BadInput(
            f"{source} has no header row with a 'path' column. Start it with a line such as: path,label "
            "(cells separated by commas, semicolons or tabs)."
        )
    return max(found)[2:]


def _path_column(source: Path, header: list[str], rows: list[list[str]]) -> int:
    named = [at for at, name in enumerate(header) if name_key(name) == "path"]
    candidates = named or [at for at in range(len(header)) if _is_image_name(rows[0][at])]
    if len(candidates) != 1:
        names = some([header[at] for at in candidates] or header)
        raise BadInput(f"{source}: it is not clear which of {names} holds the images. Name that column 'path'.")
    return candidates[0]


def _read_folders(source: Path) -> Table:
    parts = {path: path.relative_to(source).parts for path in find_images(source)}
    tops = {names[0] for names in parts.values() if len(names) > 1}
    splits = {top for top in tops if name_key(top) in SPLIT_NAMES}
    has_splits = any(len(names) > 2 and names[0] in splits for names in parts.values())
    tables = [path.name for path in sorted(source.glob("*.csv")) if not is_hidden(path.name)]
    hint = f" If {tables[0]} holds the labels, give {source / tables[0]} instead." if tables else ""
    if not parts:
        raise BadInput(f"{source} holds no images. Put them in one folder per class.{hint}")
    if has_splits and tops != splits:
        raise BadInput(f"{source} mixes split folders with {some(sorted(tops - splits))}. Move those elsewhere.{hint}")
    loose = [str(path) for path, names in parts.items() if len(names) < 2 + has_splits]
    if loose:
        raise BadInput(f"These images are in no class folder: {some(loose, 3)}. Move each into one.{hint}")
    if tables and tops <= {"images", "unlabelled", "unlabeled"}:
        raise BadInput(f"{source} has no class folders.{hint}")
    columns = {FOLDER_COLUMN: [names[has_splits].strip() for names in parts.values()]}
    if has_splits:
        columns[SPLIT_COLUMN] = [names[0] for names in parts.values()]
    return Table(source, list(parts), columns, None)
