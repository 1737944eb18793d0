"""Shards as one label table."""

from collections.abc import Iterator
from typing import cast

from potstill.data.frames import Cells, names_image
from potstill.data.parallel import fetched_ahead
from potstill.data.readers.grid import cell_text, check_extent
from potstill.data.readers.table import SPLIT_COLUMN, Table
from potstill.data.shards import (
    find_shards,
    holds_images,
    is_parquet,
    label_columns,
    opened_parquet,
    parquet_cells,
    tar_cells,
    tar_images,
)
from potstill.data.split_names import split_within
from potstill.errors import BadInput
from potstill.locations import Location, locate_in, names_below
from potstill.locations.archives import Archive, Member
from potstill.locations.parquet import bytes_and_path, image_column, parquet_rows
from potstill.progress import progress
from potstill.spec import name_key

_SHARDS_AT_ONCE = 8
_FOLDER_COLUMN = "folder"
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
    with progress("Reading shards", len(shards)) as advance:
        for shard in cast(Iterator[Archive], fetched_ahead(_opened, shards, most_ahead=_SHARDS_AT_ONCE)):
            for path, cells in _parquet_rows(shard, root) if is_parquet(shard) else _tar_rows(shard):
                for name, value in cells.items():
                    column = columns.setdefault(name, [])
                    column += [""] * (len(paths) - len(column))
                    column.append(cell_text(value))
                    if isinstance(value, list):
                        literal.add(name)
                paths.append(path)
            splits += [_split_of(shard.file, source)] * (len(paths) - len(splits))
            check_extent(source, len(paths), len(columns))
            advance(1)
    if not paths:
        raise BadInput(f"{source} holds no images. Check the path.")
    for column in columns.values():
        column += [""] * (len(paths) - len(column))
    notes = [f"The images lie in {len(shards):,} shards."] if len(shards) > 1 else []
    if len(set(splits) - {""}) > 1 and SPLIT_COLUMN not in map(name_key, columns):
        columns[SPLIT_COLUMN] = splits
        notes.append("The shards' names give the splits.")
    return Table(source, paths, columns, None, asides=_asides(columns), literal=frozenset(literal), notes=notes)


def _is_packed_folder(source: Location, shards: list[Archive]) -> bool:
    """Whether it is one tar file of class folders, or of a table and its images, and not of images with label files."""
    if not isinstance(source, Member) or shards[0] is not source.archive:
        return False
    images = tar_images(source.archive)
    return 2 * sum(map(bool, tar_cells(source.archive, images))) <= len(images)


def _opened(shard: Archive) -> tuple[Archive, int]:
    _ = shard.contents
    return shard, 0


def _tar_rows(shard: Archive) -> Iterator[tuple[Location, Cells]]:
    images = tar_images(shard)
    for image, cells in zip(images, tar_cells(shard, images), strict=True):
        folder = image.inner.split("/")[-2:-1]
        yield image, {_FOLDER_COLUMN: folder[0], **cells} if folder else cells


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
        return frozenset(columns) - {_NUMBERED_CLASS}
    return frozenset(name for name, cells in columns.items() if names_image(cells[0]))
