"""A frame as a table in the store, so that a run's recipe can name it like any other source."""

import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from potstill.data.frames import Cells, frame_library, frame_rows, image_in, is_picture, names_image, with_image_column
from potstill.errors import BadInput, first_line
from potstill.locations import VirtualPath, as_text
from potstill.progress import progress
from potstill.store import Store

Frame = Any
"""A pandas, Polars or Arrow frame, or a Hugging Face data set. None of those libraries is needed to name the type."""

_TABLE = Path("frame", "rows.jsonl")


def stored[Source](source: Source, options: Mapping[str, Any] | None = None) -> Source | Path:
    """The path of a table with the frame's rows. Anything but a frame stays as it is.

    The frame's paths start from the working folder, unless `options` have a `root`.
    """
    if not frame_library(source):
        return source
    store = Store.shared_or_temporary()
    scratch = store.folder("copies", "")
    scratch.mkdir(parents=True, exist_ok=True)
    staged = Path(tempfile.mkdtemp(".partial", dir=scratch))
    try:
        rows = frame_rows(source)
        folder = store.folder("copies", _write(rows, staged / _TABLE, has_root=bool(options and options.get("root"))))
        with suppress(OSError):  # An equal frame is there already.
            staged.rename(folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return folder / _TABLE


def with_frames_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """A call's data keys, with any frame of unlabelled images as `stored` gives it."""
    more = options.get("unlabelled")
    if more is None:
        return dict(options)
    return {**options, "unlabelled": [stored(one) for one in more] if isinstance(more, list | tuple) else stored(more)}


def _write(rows: Iterator[Cells], table: Path, has_root: bool) -> str:
    """Write the rows, and beside them the images that they hold. Returns a key for all of that."""
    (table.parent / "images").mkdir(parents=True)
    digest = hashlib.sha256()
    if not has_root:
        column, _, rows = with_image_column(rows, "The frame")
    else:
        column = None  # With a root, the table's reader can also find the images by ids.
    with table.open("wb") as file, progress("Reading the frame", None) as advance:
        for number, cells in enumerate(rows):
            column = column or next((name for name, cell in cells.items() if is_picture(cell)), None)
            if column:
                image = image_in(cells.pop(column), Path.cwd())
                if image is None:
                    raise BadInput(f"Row {number} of the frame has no image in {column!r}. Fill it or drop the row.")
                if isinstance(image, Path | VirtualPath):
                    path = as_text(image)
                else:
                    path, content = f"images/{number}.img", _file_of(image, number)
                    (table.parent / path).write_bytes(content)
                    digest.update(hashlib.sha256(content).digest())
                cells = {"path": path} | {name: cell for name, cell in cells.items() if _may_label(name, cell)}
            line = json.dumps(cells, default=_as_json).encode() + b"\n"
            file.write(line)
            digest.update(line)
            advance(1)
    return digest.hexdigest()[:32]


def _may_label(name: str, cell: Any) -> bool:
    return name.lower() != "path" and not names_image(cell)


def _as_json(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _file_of(image: Any, row: int) -> bytes:
    """An image file's own bytes where it has some, and else a PNG file."""
    if isinstance(image, bytes):
        return image
    try:
        if getattr(image, "tile", None) and image.fp and not image.tell():  # It is opened, but not loaded yet.
            image.fp.seek(0)
            return image.fp.read()
        picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        file = io.BytesIO()
        picture.save(file, "TIFF" if picture.mode in ("CMYK", "F", "I") else "PNG", exif=picture.getexif())
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise BadInput(f"Row {row} of the frame holds no image ({first_line(error)}). Correct or drop it.") from error
    return file.getvalue()
