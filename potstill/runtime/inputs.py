"""What `predict` takes, as one stream of images: files, folders, URLs, archives, shards, tables and frames."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from potstill.data.cells import READERS, read_grid
from potstill.data.frames import Cells, frame_library, frame_rows, image_in, with_image_column
from potstill.data.image_names import is_image_name
from potstill.data.images import ImageSource, find_images, read
from potstill.data.matching import FileFinder
from potstill.data.parallel import fetched_ahead
from potstill.data.readers.files import choose_path_column, named_columns
from potstill.data.shards import (
    find_shards,
    is_parquet,
    opened_parquet,
    parquet_cells,
    tar_cells,
    tar_images,
)
from potstill.data.split_names import split_within
from potstill.errors import BadInput, UnreadableImage, suggest
from potstill.locations import Location, VirtualPath, is_url, locate
from potstill.locations.archives import Archive, Member
from potstill.locations.buckets import BucketUrl
from potstill.locations.finding import is_plain_path
from potstill.locations.parquet import bytes_and_path, image_column, row_name
from potstill.locations.remote import Url
from potstill.locations.secrets import without_secrets
from potstill.spec import name_key

_ROWS_AT_ONCE = 16
_SHARDS_OPEN = 3


@dataclass(frozen=True, slots=True)
class Sample:
    """An image with more to its row than its own path."""

    source: ImageSource | UnreadableImage
    """The image, or why there is none."""
    path: str | None
    cells: Cells = field(default_factory=dict)
    """The columns that are carried through."""

    def image(self) -> ImageSource:
        """The image. Raises `UnreadableImage` if there is none."""
        if isinstance(self.source, UnreadableImage):
            raise UnreadableImage(str(self.source))
        return self.source


Item = ImageSource | Sample
Inputs = ImageSource | Iterable[Item]


@dataclass(frozen=True)
class TableOptions:
    """How tables are read."""

    keep: Mapping[str, str] = field(default_factory=dict)
    """The columns to carry through, by their names in the output."""
    root: Location | None = None
    """The folder that their paths start from."""

    @classmethod
    def of(cls, keep: str | Sequence[str], root: str | os.PathLike[str] | None) -> "TableOptions":
        """From the user's words, in which a column is `COLUMN` or `NEW=COLUMN`."""
        named = (text.partition("=") for text in ([keep] if isinstance(keep, str) else keep))
        return cls({new: column or new for new, _, column in named}, locate(root) if root else None)

    def among(self, columns: Sequence[str]) -> list[str]:
        """A model's columns, with the kept ones after `path`. Raises `BadInput` if a name would stand twice."""
        for name in self.keep.keys() & columns:
            raise BadInput(
                f"The rows have a column {name!r} already. Rename yours: --keep given_{name}={self.keep[name]}"
            )
        return [columns[0], *self.keep, *columns[1:]]

    def spelled_as(self, columns: Iterable[str], shown: object) -> dict[str, str]:
        """`keep`, spelled as in a table of these columns. Raises `BadInput` if it lacks one."""
        by_key = {name_key(column): column for column in columns}
        for column in self.keep.values():
            if name_key(column) not in by_key:
                advice = suggest(column, by_key.values()) if by_key else "Give a table, or leave out --keep."
                raise BadInput(f"{shown} has no column {column!r} to keep. {advice}")
        return {new: by_key[name_key(column)] for new, column in self.keep.items()}


_PLAIN = TableOptions()


def expand(inputs: Inputs, options: TableOptions = _PLAIN) -> Iterator[Item]:
    """The images in `inputs`, lazily: one image, a batch array, a frame, or any iterable of images and places."""
    if frame_library(inputs):
        yield from _table_samples(frame_rows(inputs), "The frame", options.root or Path(), options)
        return
    if hasattr(inputs, "ndim"):
        is_one = inputs.ndim in (2, 3)  # One dimension is a column of paths, and four are a batch.
    else:
        is_one = isinstance(inputs, str | bytes | bytearray | io.IOBase) or not isinstance(inputs, Iterable)
    items: Any = [inputs] if is_one else inputs
    for item in items:
        if isinstance(item, str | os.PathLike) and str(item):
            yield from images_at(item, options, may_ask=is_one)
        else:
            options.spelled_as((), "An image")
            yield item


def images_at(place: str | os.PathLike[str], options: TableOptions = _PLAIN, may_ask: bool = True) -> Iterable[Item]:
    """The images that one path or URL names. They can be gone through again, and `length_hint` counts them.

    Without `may_ask`, a web address is a folder only if it ends in a slash, which saves a request for each image.
    """
    text = os.fspath(place)
    if is_one_image(text, may_ask) and not options.keep:
        return [place if is_plain_path(text) else locate(text)]
    location = locate(text)
    shards = find_shards(location)
    if shards:
        return _Shards(shards, options)
    if location.suffix.lower() in READERS and not location.is_dir():
        return _Table(location, options)
    options.spelled_as((), location)
    if location.is_dir():
        return _Folder(location)
    if isinstance(location, Path):
        return [place]
    if isinstance(location, BucketUrl) and may_ask and not location.is_file():
        raise BadInput(f"{location} does not exist. Check the address.")
    return [location]


def path_of(item: Item) -> str | None:
    """What a row says of where its image lies."""
    if isinstance(item, Sample):
        return item.path
    if isinstance(item, VirtualPath):
        return str(item)
    return os.fspath(item) if isinstance(item, str | os.PathLike) else None


def fetched(items: Iterable[Item]) -> Iterator[Item]:
    """The same items, with the images behind URLs fetched many at once. They are not kept in the store."""

    def is_remote(item: Item) -> bool:
        return isinstance(item.source if isinstance(item, Sample) else item, Url)

    def fetch(item: Any) -> tuple[Item, int]:
        sample = item if isinstance(item, Sample) else Sample(item, str(item))
        try:
            content = read(sample.source, keep=False)  # type: ignore[arg-type]
        except UnreadableImage as error:
            return replace(sample, source=UnreadableImage(str(error))), 0
        return replace(sample, source=content), len(content)

    return fetched_ahead(fetch, items, is_remote)


@dataclass(frozen=True)
class _Folder:
    folder: Location

    def __iter__(self) -> Iterator[Item]:
        return find_images(self.folder)

    def __length_hint__(self) -> int:
        return sum(1 for _ in self)


class _Table:
    """A table's rows, whose images are found as in a label table. A row without one gets an error."""

    def __init__(self, source: Location, options: TableOptions) -> None:
        self._grid, self._start = read_grid(source), options.root or source.parent
        self._kept = options.spelled_as(self._grid.header, source)
        columns, finder = named_columns(self._grid), FileFinder(self._start, is_root=options.root is not None)
        self._names = columns[choose_path_column(self._grid, columns, finder, self._start)]
        self._found = finder.find(source, self._start, self._names, [split_within(source.stem)] * len(self._names))

    def __iter__(self) -> Iterator[Item]:
        for row, name, found in zip(self._grid.rows, self._names, self._found, strict=True):
            cells = _carried(dict(zip(self._grid.header, row, strict=True)), self._kept)
            yield Sample(found, str(found), cells) if found else _sample(name, self._start, cells)

    def __length_hint__(self) -> int:
        return len(self._names)


class _Shards:
    """Shards, one after another. Those that must be fetched or decompressed take up disk space only while in use."""

    def __init__(self, shards: list[Archive], options: TableOptions) -> None:
        self._files = [shard.file for shard in shards]
        self._options = options
        self._first: Archive | None = None

    def __iter__(self) -> Iterator[Item]:
        opened = fetched_ahead(lambda file: (self._open(file), 0), self._files, most_ahead=_SHARDS_OPEN)
        for shard in cast(Iterator[Archive], opened):
            yield from _parquet_samples(shard, self._options) if is_parquet(shard) else self._tar_samples(shard)

    def __length_hint__(self) -> int:
        """Exact for one shard. For more it is an estimate from the first, since counting would read them twice."""
        first = self._first = self._open(self._files[0])
        if is_parquet(first):
            with opened_parquet(first) as parquet:
                count = parquet.metadata.num_rows
        else:
            count = len(tar_images(first))
        sizes = [file.stat().st_size if isinstance(file, Path) else 1 for file in self._files]
        return max(round(count * sum(sizes) / sizes[0]), len(sizes) - 1)

    def _open(self, file: Location) -> Archive:
        if self._first is not None and file is self._files[0]:
            first, self._first = self._first, None
            return first
        shard = Archive(file, keep=False)
        _ = shard.path if is_parquet(shard) else shard.contents
        return shard

    def _tar_samples(self, shard: Archive) -> Iterable[Item]:
        images = tar_images(shard)
        if not self._options.keep:
            return images
        rows = list(tar_cells(shard, images))
        kept = self._options.spelled_as({column: None for cells in rows for column in cells}, shard.file)
        return (Sample(image, str(image), _carried(cells, kept)) for image, cells in zip(images, rows, strict=True))


def _parquet_samples(shard: Archive, options: TableOptions) -> Iterator[Sample]:
    folder, shown = options.root or shard.file.parent, str(shard.file)
    with opened_parquet(shard) as parquet:
        columns = parquet.schema_arrow.names
        column = image_column(parquet, shown)
        if column is None:
            yield from _table_samples(parquet_cells(parquet, columns), shown, folder, options)
            return
        kept = options.spelled_as((name for name in columns if name != column), shown)
        for row, cells in enumerate(parquet_cells(parquet, [column, *set(kept.values())], _ROWS_AT_ONCE)):
            name = str(Member(shard, row_name(row, bytes_and_path(cells[column])[1])))
            yield _sample(cells[column], folder, _carried(cells, kept), name)


def _table_samples(rows: Iterator[Cells], shown: str, folder: Location, options: TableOptions) -> Iterator[Sample]:
    column, columns, rows = with_image_column(rows, shown)
    kept = options.spelled_as(columns, shown)
    for cells in rows:
        yield _sample(cells.get(column), folder, _carried(cells, kept))


def _sample(cell: Any, folder: Location, cells: Cells, name: str | None = None) -> Sample:
    """`name` is the row's path if the cell holds the image itself."""
    try:
        image = image_in(cell, folder)
    except BadInput as error:
        return Sample(UnreadableImage(str(error)), name, cells)
    if image is None:
        return Sample(UnreadableImage("the row has no image"), name, cells)
    return Sample(image, path_of(image) or name, cells)


def _carried(cells: Cells, kept: Mapping[str, str]) -> Cells:
    values = {new: cells.get(column) for new, column in kept.items()}
    return {new: without_secrets(v) if isinstance(v, str) and is_url(v) else v for new, v in values.items()}


def is_one_image(text: str, may_ask: bool) -> bool:
    """Whether that is plain without a request, as it is for nearly every item of a long list."""
    if not is_url(text):
        return is_image_name(text) and not os.path.isdir(text)  # noqa: PTH112
    location = locate(text)
    if is_image_name(location.name):
        return True
    is_packed = isinstance(location, Member) or location.suffix.lower() in READERS
    return not (may_ask or is_packed or text.endswith("/")) and text.startswith("http")
