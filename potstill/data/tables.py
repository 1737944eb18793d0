"""Label tables and class folders, read into one shape: paths, and columns of text."""

from dataclasses import dataclass

from potstill.data.cells import TABLE_SUFFIXES, is_image_name, read_cells
from potstill.data.images import find_images
from potstill.errors import BadInput, first_few, suggest
from potstill.locations import Location, is_hidden, locate_in, names_below
from potstill.spec import name_key

FOLDER_COLUMN = "label"
SPLIT_COLUMN = "split"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Table:
    """One row per image: its path, and its other cells as text, by column."""

    source: Location
    paths: list[Location]
    columns: dict[str, list[str]]
    lines: list[int] | None
    """The line of the file that each row ends on. Class folders have none."""

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its letter case and spacing, or None."""
        return next((column for column in self.columns if name_key(column) == name_key(name)), None)

    def require(self, name: str) -> str:
        """The column of this name, as for `find`. Raises `BadInput` if there is none."""
        column = self.find(name)
        if column is None:
            raise BadInput(f"{self.source} has no column {name!r}. {suggest(name, self.columns)}")
        return column

    def where(self, row: int) -> str:
        """The place of a row, for messages: its file and line, or its image in a class folder."""
        return f"{self.source}, line {self.lines[row]}" if self.lines else str(self.paths[row])


def read_table(source: Location, root: Location | None = None) -> Table:
    """Read a label table or a folder of class folders. A table's paths start from `root`, or from its own folder."""
    if source.is_dir():
        return _read_folders(source)
    if not source.is_file():
        raise BadInput(f"{source} does not exist. Give a folder of class folders or a label table.")
    header, rows, lines = read_cells(source)
    path_column = _path_column(source, header, rows)
    columns = {}
    for position, name in enumerate(header):
        cells = [row[position] for row in rows]
        is_index = name in ("", "Unnamed: 0", "index") and all(cell.isdigit() or not cell for cell in cells)
        if position == path_column or is_index:
            continue
        if not name:
            raise BadInput(f"{source}: column {position + 1} has values but no name. Name it in the header row.")
        columns[name] = cells
    base = root or source.parent
    paths = []
    for row, line in zip(rows, lines, strict=True):
        if not row[path_column]:
            raise BadInput(
                f"{source}, line {line}: the {header[path_column]!r} cell is empty. Fill it or delete the row."
            )
        paths.append(locate_in(base, row[path_column]))
    return Table(source, paths, columns, lines)


def _path_column(source: Location, header: list[str], rows: list[list[str]]) -> int:
    named = [at for at, name in enumerate(header) if name_key(name) == "path"]
    candidates = named or [at for at in range(len(header)) if is_image_name(rows[0][at])]
    if len(candidates) != 1:
        names = first_few([header[at] for at in candidates] or header)
        raise BadInput(f"{source}: it is not clear which of {names} holds the images. Name that column 'path'.")
    return candidates[0]


def _read_folders(source: Location) -> Table:
    parts = {path: names_below(source, path) for path in find_images(source)}
    tops = {names[0] for names in parts.values() if len(names) > 1}
    splits = {top for top in tops if name_key(top) in SPLIT_NAMES}
    has_splits = any(len(names) > 2 and names[0] in splits for names in parts.values())
    tables = [
        path.name for path in source.iterdir() if path.suffix.lower() in TABLE_SUFFIXES and not is_hidden(path.name)
    ]
    tables.sort()
    hint = f" If {tables[0]} holds the labels, give {source / tables[0]} instead." if tables else ""
    if not parts:
        raise BadInput(f"{source} holds no images. Put them in one folder per class.{hint}")
    if has_splits and tops != splits:
        raise BadInput(
            f"{source} mixes split folders with {first_few(sorted(tops - splits))}. Move those elsewhere.{hint}"
        )
    class_level = 1 if has_splits else 0
    loose = [str(path) for path, names in parts.items() if len(names) < class_level + 2]
    if loose:
        raise BadInput(f"These images are in no class folder: {first_few(loose, 3)}. Move each into one.{hint}")
    if tables and tops <= {"images", "unlabelled", "unlabeled"}:
        raise BadInput(f"{source} has no class folders.{hint}")
    columns = {FOLDER_COLUMN: [names[class_level].strip() for names in parts.values()]}
    if has_splits:
        columns[SPLIT_COLUMN] = [names[0] for names in parts.values()]
    return Table(source, list(parts), columns, None)
