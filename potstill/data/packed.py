"""Shards as one label table."""

from collections.abc import Iterator
from typing import cast

from potstill.data.frames import Cells, names_image
from potstill.data.parallel import fetched_ahead
from potstill.data.readers.class_folders import class_table
from potstill.data.readers.folders import Folder, read_places
from potstill.data.readers.grid import cell_text, check_extent
from potstill.data.readers.table import FOLDER_COLUMN, SPLIT_COLUMN, Table
from potstill.data.shards import (
    find_shards,
    holds_images,
    is_parquet,
    label_columns,
    label_files,
    opened_parquet,
    parquet_cells,
    tar_cells,
    tar_images,
)
from potstill.data.split_names import split_called, split_within
from potstill.errors import BadInput
from potstill.locations import Location, locate_in, names_below
from potstill.locations.archives import Archive, Member
from potstill.locations.parquet import bytes_and_path, image_column, parquet_rows
from potstill.progress import progress
from potstill.spec import name_key

_SHARDS_AT_ONCE = 8
_NUMBERED_CLASS = "cls"


def read_shards(source: Location, root: Location | None = None) -> Table | None:
    """The images and labels of WebDataset shards or of Parquet files with images, or None if `source` is neither."""
    shards = find_shards(source)
    if not shards or not holds_images(shards[0]) or _is_packed_folder(source, shards):
        return None
    paths: list[Location] = []
    columns: dict[str, list[str]] = {}
    splits: list[str] = []
    literal: set[str] = set()
    for shard in _opened(shards):
        for path, cells in _rows(shard, root):
            for name, value in cells.items():
                column = columns.setdefault(name, [])
                column += [""] * (len(paths) - len(column))
                column.append(cell_text(value))
                if isinstance(value, list):
                    literal.add(name)
            paths.append(path)
        splits += [_split_of(shard.file, source)] * (len(paths) - len(splits))
        check_extent(source, len(paths), len(columns))
    if not paths:
        raise BadInput(f"{source} holds no images. Check the path.")
    for column in columns.values():
        column += [""] * (len(paths) - len(column))
    if len(set(splits) - {""}) < 2:
        splits = [""] * len(paths)
    if not is_parquet(shards[0]):
        folders = [tuple(cast(Member, path).inner.split("/")[:-1]) for path in paths]
        if not columns:
            return _class_folders(source, paths, folders, splits)
        columns, splits = _with_folders(columns, folders, splits)
    notes = [f"The images lie in {len(shards):,} shards."] if len(shards) > 1 else []
    if any(splits) and SPLIT_COLUMN not in map(name_key, columns):
        columns[SPLIT_COLUMN] = splits
        notes.append("The names of the shards, or of their folders, give the splits.")
    return Table(source, paths, columns, None, asides=_asides(columns), literal=frozenset(literal), notes=notes)


def images_in_shards(source: Location) -> list[Location]:
    """The images of the shards that `source` names, if it names any, whatever labels they have or lack."""
    shards = find_shards(source)
    if not shards or not holds_images(shards[0]):
        return []
    images: list[Location] = []
    for shard in _opened(shards):
        images += [path for path, _ in _parquet_rows(shard, None)] if is_parquet(shard) else tar_images(shard)
    return images


def _is_packed_folder(source: Location, shards: list[Archive]) -> bool:
    """Whether it is one tar file of class folders, or of a table and its images, and not of images with label files."""
    if not isinstance(source, Member) or shards[0] is not source.archive:
        return False
    images = tar_images(source.archive)
    return 2 * sum(map(bool, label_files(source.archive, images))) <= len(images)


def _opened(shards: list[Archive]) -> Iterator[Archive]:
    """The shards, of which several are fetched and unpacked at once."""

    def open_one(shard: Archive) -> tuple[Archive, int]:
        _ = shard.contents
        return shard, 0

    with progress("Reading shards", len(shards)) as advance:
        for shard in fetched_ahead(open_one, shards, most_ahead=_SHARDS_AT_ONCE):
            yield shard
            advance(1)


def _rows(shard: Archive, root: Location | None) -> Iterator[tuple[Location, Cells]]:
    if is_parquet(shard):
        return _parquet_rows(shard, root)
    images = tar_images(shard)
    return zip(images, tar_cells(shard, images), strict=True)


def _class_folders(source: Location, paths: list[Location], folders: list[Folder], splits: list[str]) -> Table:
    """Tar files without label files, read as if each were unpacked into the folder of its split."""
    folders = [
        (split, *folder) if split and not any(map(split_called, folder)) else folder
        for folder, split in zip(folders, splits, strict=True)
    ]
    places = read_places(source, set(folders))
    place_of = {path: places[folder] for path, folder in zip(paths, folders, strict=True) if folder in places}
    table = class_table(source, place_of, None, None)
    if outside := len(paths) - len(place_of):
        table.notes.append(f"{outside:,} images lie outside the split folders, and are left out.")
    return table


def _with_folders(
    columns: dict[str, list[str]], folders: list[Folder], splits: list[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """The columns and splits, with what the folders in tar files add to them. A folder may be an image's class."""
    split_of = {folder: next(filter(None, map(split_called, folder)), "") for folder in set(folders)}
    if len(set(split_of.values()) - {""}) > 1:
        splits = [split_of[folder] or split for folder, split in zip(folders, splits, strict=True)]
    names = {folder: folder[-1] if folder and not split_within(folder[-1]) else "" for folder in split_of}
    if len(set(names.values())) > 1:
        columns = {FOLDER_COLUMN: [names[folder] for folder in folders]} | columns
    return columns, splits


def _parquet_rows(shard: Archive, root: Location | None) -> Iterator[tuple[Location, Cells]]:
    names = {int(name.partition("/")[0]): name for name in shard.contents.sizes}
    with opened_parquet(shard) as parquet:
        column = image_column(parquet, str(shard.file))
        if column is None:
            raise BadInput(f"{shard.file} has no column of images, unlike the other shards. Move it elsewhere.")
        count = parquet.metadata.num_rows
        linked = {}
        if len(names) < count:  # A row may give a path in place of its image.
            cells = enumerate(parquet_rows(parquet, [column]))
            linked = {row: bytes_and_path(cell[column])[1] for row, cell in cells if row not in names}
        others = [name for name in label_columns(parquet) if name != column]
        rows = parquet_cells(parquet, others) if others else iter([{}] * count)
        for row, labels in enumerate(rows):
            link = linked.get(row)
            yield (
                locate_in(root or shard.file.parent, link) if link else Member(shard, names.get(row, str(row))),
                labels,
            )


def _split_of(file: Location, source: Location) -> str:
    """The split in a shard's own name, or else in that of its nearest folder below the source."""
    names = (*names_below(source, file), file.name)
    return next(filter(None, map(split_within, reversed(names))), "")


def _asides(columns: dict[str, list[str]]) -> frozenset[str]:
    """Columns that are labels only if the user says so: the images' old paths, and all but WebDataset's `cls`."""
    if _NUMBERED_CLASS in columns:
        return frozenset(columns) - {_NUMBERED_CLASS, SPLIT_COLUMN}
    return frozenset(name for name, cells in columns.items() if names_image(cells[0]))
