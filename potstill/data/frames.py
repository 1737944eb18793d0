"""Tables that are Python objects: pandas, Polars and Arrow frames, and Hugging Face data sets."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from PIL import Image

from potstill.data.image_names import is_image_name
from potstill.data.images import ImageSource
from potstill.data.readers.headers import best_named
from potstill.errors import BadInput, first_few
from potstill.locations import Location, is_url, locate_in
from potstill.locations.parquet import bytes_and_path, is_image, only_image_column
from potstill.spec import name_key

Cells = dict[str, Any]

_KINDS = {
    "pandas": ("DataFrame",),
    "polars": ("DataFrame", "LazyFrame"),
    "pyarrow": ("Table",),
    "datasets": ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict"),
}
_ROWS_AT_ONCE = 64


def frame_library(value: Any) -> str | None:
    """The library of a frame or data set, or None for anything else. None of them is imported to find out."""
    for kind in type(value).__mro__:
        library = kind.__module__.partition(".")[0]
        if kind.__name__ in _KINDS.get(library, ()):
            return library
    return None


def frame_rows(frame: Any) -> Iterator[Cells]:
    """Each row, with None for what is missing, and with class names where a data set has numbered them."""
    match frame_library(frame):
        case "datasets" if isinstance(frame, Mapping):
            for split, part in frame.items():
                yield from (cells | {"split": str(split)} for cells in frame_rows(part))
        case "datasets":
            names = class_names(frame.features.to_dict() if frame.features else {})
            # As Arrow, images stay the files that they are. Decoding and saving them would change their pixels.
            for batch in frame.with_format("arrow").iter(_ROWS_AT_ONCE):
                yield from (with_class_names(cells, names) for cells in batch.to_pylist())
        case "pyarrow":
            for batch in frame.to_batches(_ROWS_AT_ONCE):
                yield from batch.to_pylist()
        case "polars":
            yield from frame.lazy().collect().iter_rows(named=True)
        case _:
            yield from _pandas_rows(frame)


def class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of each column of numbered classes, or of lists of them, from a Hugging Face data set's features."""
    names = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            names[column] = feature["names"]
    return names


def with_class_names(cells: Cells, names: Mapping[str, Sequence[str]]) -> Cells:
    """The row with names in place of class numbers. Hugging Face writes -1 for an image without a label."""

    def named(value: Any, classes: Sequence[str]) -> Any:
        if isinstance(value, list):
            return [named(item, classes) for item in value]
        if not isinstance(value, int) or value >= len(classes):
            return value
        return classes[value] if value >= 0 else None

    return cells | {column: named(cells[column], classes) for column, classes in names.items() if column in cells}


def with_image_column(rows: Iterator[Cells], shown: str) -> tuple[str, list[str], Iterator[Cells]]:
    """The column that holds the images or their paths, all columns, and the rows. The first rows decide."""
    first = list(islice(rows, _ROWS_AT_ONCE))
    if not first:
        raise BadInput(f"{shown} has no rows. Give one row per image.")
    columns = list(first[0])

    def holding(test: Any) -> list[str]:
        return [column for column in columns if any(test(cells.get(column)) for cells in first)]

    column = only_image_column(holding(is_picture), shown)
    if column is None:
        candidates = [name for name in columns if name_key(name) == "path"]
        candidates = candidates or holding(names_image) or holding(lambda cell: isinstance(cell, str) and is_url(cell))
        candidates = best_named(candidates)
        if len(candidates) != 1:
            names = first_few(candidates or columns)
            raise BadInput(f"{shown}: it is not clear which of {names} holds the images. Name that column 'path'.")
        (column,) = candidates
    return column, columns, chain(first, rows)


def image_in(cell: Any, folder: Location) -> ImageSource | None:
    """The image that a cell holds or names, or None if it is empty. A path starts from `folder`."""
    if isinstance(cell, dict):
        content, path = bytes_and_path(cell)
        cell = path if content is None else content
    if isinstance(cell, str | os.PathLike):
        return locate_in(folder, text) if (text := os.fspath(cell).strip()) else None
    return cell


def is_picture(cell: Any) -> bool:
    """Whether a cell holds an image itself, and not its path."""
    if isinstance(cell, dict):
        return "bytes" in cell
    if isinstance(cell, np.ndarray):
        return cell.ndim > 1 and cell.dtype == np.uint8
    return isinstance(cell, Image.Image) or (isinstance(cell, bytes) and is_image(cell))


def names_image(cell: Any) -> bool:
    """Whether a cell is the path or URL of an image file."""
    return isinstance(cell, str | os.PathLike) and is_image_name(os.fspath(cell))


def _pandas_rows(frame: Any) -> Iterator[Cells]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    columns = list(map(str, frame.columns))
    if len(set(columns)) < len(columns):
        raise BadInput(f"The frame has two columns of one name, among {first_few(columns, 12)}. Rename or drop one.")
    for values, gaps in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        yield {name: None if gap else _plain(value) for name, value, gap in zip(columns, values, gaps, strict=True)}


def _plain(value: Any) -> Any:
    """pandas holds numbers as NumPy's, and a list that came from Parquet as an array."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return value.tolist()
    return sorted(value, key=str) if isinstance(value, set) else list(value) if isinstance(value, tuple) else value
