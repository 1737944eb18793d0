"""From a file's grid to a table: which column names the images, and which files those are."""

from collections.abc import Sequence

from potstill.data.cells import read_grid
from potstill.data.image_names import is_image_name
from potstill.data.matching import FileFinder
from potstill.data.readers.grid import Grid, ListsNoImages
from potstill.data.readers.headers import best_named
from potstill.data.readers.table import SPLIT_COLUMN, Table, are_flags
from potstill.data.split_names import split_called, split_within
from potstill.errors import BadInput, first_few
from potstill.locations import Location, is_url, locate_in
from potstill.spec import name_key

_SAMPLED_ROWS = 200


def read_file(source: Location, finder: FileFinder) -> Table:
    """Read one label file. Its paths start from its own folder, or from the finder's if the user named that."""
    return table_of(read_grid(source), finder, finder.top if finder.is_root else source.parent)


def table_of(grid: Grid, finder: FileFinder, start: Location) -> Table:
    """The table whose paths are the files that the grid names, from the folder `start`."""
    source, notes = grid.source, list(grid.notes)
    columns = named_columns(grid)
    path_column = choose_path_column(grid, columns, finder, start)
    cells = columns.pop(path_column)
    if "" in cells:
        place = f"{source}, {grid.unit} {grid.lines[cells.index('')]}"
        raise BadInput(f"{place}: the {path_column!r} cell is empty. Fill it or delete the row.")
    splits = [split_within(source.stem)] * len(cells)
    if column := _split_column(columns):
        if name_key(column) != SPLIT_COLUMN:
            notes.append(f"The column {column!r} gives the splits.")
            columns[SPLIT_COLUMN] = columns.pop(column)
            column = SPLIT_COLUMN
        named = {cell: split_called(cell) for cell in set(columns[column])}
        splits = [named[cell] for cell in columns[column]]
    found = finder.find(source, start, cells, splits)
    paths = [file or locate_in(start, cell) for file, cell in zip(found, cells, strict=True)]
    notes += _matching_notes(cells, found, start)
    origins = None if grid.unit == "line" else [f"{source}, {grid.unit}"] * len(cells)
    return Table(source, paths, columns, grid.lines, origins, grid.asides, grid.literal, notes=notes, written=cells)


def named_columns(grid: Grid) -> dict[str, list[str]]:
    """The columns, without those that only number the rows."""
    columns = {}
    for position, name in enumerate(grid.header):
        cells = [row[position] for row in grid.rows]
        if name in ("", "Unnamed: 0", "index") and all(cell.isdigit() or not cell for cell in cells):
            continue
        if not name and not is_image_name(cells[0]):
            raise BadInput(f"{grid.source}: column {position + 1} has values but no name. Name it in the header row.")
        columns[name or "path"] = cells
    return columns


def choose_path_column(grid: Grid, columns: dict[str, list[str]], finder: FileFinder, start: Location) -> str:
    """The column named `path`, or else the one of image names or URLs, or else the one whose ids are files' names."""
    step = max(1, len(grid.rows) // _SAMPLED_ROWS)
    samples = {name: set(cells[::step]) - {""} for name, cells in columns.items()}
    candidates = [name for name, sample in samples.items() if 2 * sum(map(is_image_name, sample)) > len(sample)]
    named = next((name for name in columns if name_key(name) == "path"), None)
    if named and not _holds_labels(samples[named], [samples[name] for name in candidates if name != named]):
        return named
    candidates = candidates or [name for name, sample in samples.items() if any(map(is_url, sample))]
    candidates = best_named(candidates or _id_columns(grid.source, samples, finder, start))
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise BadInput(
            f"{grid.source}: any of {first_few(candidates)} could hold the images. Name the right one 'path'."
        )
    raise ListsNoImages(
        f"{grid.source}: none of the columns ({first_few([name[:40] for name in columns])}) names image files in or "
        f"below {finder.top}. Name the column of images 'path', and give their folder with --root."
    )


def _holds_labels(sample: set[str], image_samples: list[set[str]]) -> bool:
    """Whether the column `path` is a class's 0/1 column, or repeats a few words beside a column of image names."""
    repeats_words = not any(map(is_image_name, sample)) and any(len(sample) < len(other) for other in image_samples)
    return bool(sample) and (repeats_words or are_flags(sample))


def _id_columns(source: Location, samples: dict[str, set[str]], finder: FileFinder, start: Location) -> list[str]:
    """The columns that name the most files. Numbered classes can be the names of a few, too."""
    counts: dict[str, int] = {}
    for name, sample in sorted(samples.items(), key=lambda item: -len(item[1])):
        if len(sample) >= max(counts.values(), default=1):
            found = finder.find(source, start, sorted(sample), [split_within(source.stem)] * len(sample))
            counts[name] = sum(file is not None for file in found)
    most = max(counts.values(), default=0)
    return [name for name, count in counts.items() if count and count == most]


def _split_column(columns: dict[str, list[str]]) -> str | None:
    """The column `split`, or else one that holds only the names of splits."""
    for name, cells in sorted(columns.items(), key=lambda item: name_key(item[0]) != SPLIT_COLUMN):
        if name_key(name) == SPLIT_COLUMN:
            return name
        if split_called(next(filter(None, cells), "")):
            splits = set(map(split_called, set(cells) - {""}))
            if None not in splits and "train" in splits and len(splits) > 1:
                return name
    return None


def _matching_notes(cells: Sequence[str], found: Sequence[Location | None], start: Location) -> list[str]:
    folders: dict[str, str] = {}

    def is_as_written(cell: str, file: Location) -> bool:
        folder, slash, name = cell.replace("\\", "/").rpartition("/")
        if folder not in folders:
            folders[folder] = "" if "://" in folder else str(locate_in(start, f"{folder}{slash}x"))[:-1]
        return folders[folder] + name == str(file)

    moved = [(cell, file) for cell, file in zip(cells, found, strict=True) if file and not is_as_written(cell, file)]
    if not moved:
        return []
    cell, file = moved[0]
    # A URL can hold credentials.
    written = f"the URL of {file.name}" if "://" in cell else cell
    return [f"{len(moved):,} files are not named exactly, and were matched. For example, {written} is {file}."]
