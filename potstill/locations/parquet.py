"""Images inside a Parquet file. pyarrow reads them a page at a time, whereas Polars holds several row groups."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from potstill.errors import BadInput, first_few, require_extra

_ROWS_AT_ONCE = 16
_USUAL_COLUMNS = ("image", "img")


def open_parquet(path: Path) -> Any:
    """The file as a `pyarrow.parquet.ParquetFile`. Raises `ValueError` if it is none."""
    require_extra("parquet", "pyarrow")
    from pyarrow.parquet import ParquetFile

    return ParquetFile(path, buffer_size=2**20, pre_buffer=False)


def parquet_rows(parquet: Any, columns: list[str], at_once: int = _ROWS_AT_ONCE) -> Iterator[dict[str, Any]]:
    """These columns of each row, in constant memory."""
    for group in range(parquet.num_row_groups):
        for batch in parquet.iter_batches(at_once, [group], columns, use_threads=False):
            yield from batch.to_pylist()


def image_column(parquet: Any, shown: str) -> str | None:
    """The column that holds images: as plain bytes, or as Hugging Face's pair of `bytes` and `path`."""
    from pyarrow import types

    def holds_images(field: Any) -> bool:
        if types.is_struct(field.type):
            return field.type.get_field_index("bytes") >= 0
        if not (types.is_binary(field.type) or types.is_large_binary(field.type) or types.is_binary_view(field.type)):
            return False
        first_rows = zip(range(_ROWS_AT_ONCE), parquet_rows(parquet, [field.name]), strict=False)
        return any(is_image(row[field.name]) for _, row in first_rows)

    return only_image_column([field.name for field in parquet.schema_arrow if holds_images(field)], shown)


def only_image_column(candidates: list[str], shown: str) -> str | None:
    """The one column of images among these, or None. Raises `BadInput` if several are as likely."""
    candidates = [name for name in candidates if name.lower() in _USUAL_COLUMNS] or candidates
    if len(candidates) > 1:
        raise BadInput(f"{shown} has several columns of images: {first_few(candidates)}. Name the one to use 'image'.")
    return next(iter(candidates), None)


def is_image(content: bytes | None) -> bool:
    """Whether some bytes start as an image file does, unlike a hash or a binary id."""
    from PIL import Image

    try:
        Image.open(io.BytesIO(content or b""))
    except Image.UnidentifiedImageError:
        return bool(content) and content[4:8] == b"ftyp"  # type: ignore[index]  # HEIC needs a plug-in.
    except Exception:  # A damaged or oversized image is still one.
        return True
    return True


def bytes_and_path(cell: Any) -> tuple[bytes | None, str | None]:
    """What a cell of an image column holds: the image, its original path, or both."""
    return (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)


def row_name(row: int, path: str | None) -> str:
    """An image's path in its Parquet file: the row from 0, and then the file name that the row gives, if any."""
    path = path or ""
    name = re.split(r"[/\\]", path.partition("?")[0] if "://" in path else path)[-1]
    return f"{row}/{name}" if name.strip(".") else str(row)


def write_images(path: Path, shown: str, file: IO[bytes]) -> None:
    """Write a Parquet file's images one after another, and then a list of them for `read_sizes`."""
    sizes = {}
    with open_parquet(path) as parquet:
        column = image_column(parquet, shown)
        for row, cells in enumerate(parquet_rows(parquet, [column]) if column else ()):
            content, original = bytes_and_path(*cells.values())
            if content is not None:
                sizes[row_name(row, original)] = file.write(content)
    listing = json.dumps(sizes).encode()
    file.write(listing + len(listing).to_bytes(8))


def read_sizes(path: Path) -> dict[str, int]:
    """The size of each image that `write_images` wrote, by its name and in order."""
    with path.open("rb") as file:
        end = file.seek(-8, io.SEEK_END)
        length = int.from_bytes(file.read())
        file.seek(end - length)
        return json.loads(file.read(length))
