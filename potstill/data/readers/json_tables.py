"""JSON and JSON Lines, in the shapes that scripts, pandas and labelling tools write."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from potstill.data.image_names import is_image_name
from potstill.data.readers import coco, label_studio
from potstill.data.readers.grid import (
    HEADER_WITHIN_ROWS,
    Grid,
    ListsNoImages,
    make_grid,
    objects_grid,
    read_text,
    typed_records,
)
from potstill.data.readers.headers import find_start, headed, path_rank
from potstill.data.readers.table import LABEL_COLUMN, SPLIT_COLUMN
from potstill.data.split_names import split_called
from potstill.errors import BadInput
from potstill.locations import Location

_Objects = list[dict[str, Any]]


def read_json_lines(source: Location, key: str | None) -> Grid:
    """Read one object from each line."""
    text = read_text(source)
    return read_json(source, key) if text.lstrip()[:1] == "[" else objects_grid(source, _lines(source, text), "line")


def read_json(source: Location, key: str | None) -> Grid:
    """Read a JSON document, whichever of the known shapes it has."""
    text = read_text(source, count_lines=False)
    try:
        document = json.loads(text, object_pairs_hook=_without_repeated_images)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # pandas and Hugging Face write JSON Lines under this suffix too.
            return objects_grid(source, _lines(source, read_text(source)), "line")
        raise BadInput(f"{source}, line {error.lineno} is not valid JSON: {error.msg}. Export it again.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} cannot be read as JSON: {error}. Correct it, or export it again.") from error
    if coco.is_coco(document):
        return coco.read_coco(source, document)
    if label_studio.holds_tasks(document):
        return label_studio.read_tasks(source, document)
    if _is_list_of(list, document):
        records = list(typed_records(document))
        if start := find_start([row for _, row in records[:HEADER_WITHIN_ROWS]], key):
            return make_grid(source, headed(iter(records), start), "entry")
    if objects := _objects(document):
        return objects_grid(source, enumerate(objects, 1), "entry")
    raise ListsNoImages(f'{source} lists no images. Write an array of objects: [{{"path": "1.jpg", "label": "cat"}}]')


def _lines(source: Location, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise BadInput(f'{source}, line {number} is not a JSON object. Write one per line: {{"path": ...}}')
        yield number, value


def _without_repeated_images(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON keeps only the last of equal keys, which would hide a photo's other labels."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for name, value in pairs:
            if value != values[name]:
                raise ValueError(f"the key {name[:80]!r} has two different values")
    return values


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _objects(document: Any) -> _Objects:
    """One object for each row, or none if the shape is unknown."""
    if not isinstance(document, dict):
        return document if _is_list_of(dict, document) else []
    if any(map(is_image_name, islice(document, HEADER_WITHIN_ROWS))):
        return [_row(name, value) for name, value in document.items()]
    if document and all(map(split_called, document)):
        return [row | {SPLIT_COLUMN: split} for split, part in document.items() for row in _objects(part)]
    if _is_list_of(str, document.get("columns")) and _is_list_of(list, document.get("data")):
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    wrapped = [value for value in document.values() if _is_list_of(dict, value)]
    if wrapped:
        return wrapped[0] if len(wrapped) == 1 else []
    if all(_is_list_of(str, value) and is_image_name(value[0]) for value in document.values()):
        return [_row(path, name) for name, paths in document.items() for path in paths]
    has_columns = any(path_rank(name) is not None for name in document)
    if all(isinstance(value, (list, dict) if has_columns else dict) for value in document.values()):
        return _transposed(document)
    return [{"id": name, LABEL_COLUMN: value} for name, value in document.items()]


def _row(path: str, labels: Any) -> dict[str, Any]:
    return {"path": path} | (labels if isinstance(labels, dict) else {LABEL_COLUMN: labels})


def _transposed(document: dict[str, Any]) -> _Objects:
    """The rows of an object of columns, as pandas writes by default, or of an object of rows."""
    if all(path_rank(name) is None for name in document) and all(isinstance(row, dict) for row in document.values()):
        rows = list(document.values())
        if any(path_rank(name) is not None for name in rows[0]):
            return rows
    by_index: dict[Any, dict[str, Any]] = {}
    for name, cells in document.items():
        for index, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            by_index.setdefault(index, {"path": index} if is_image_name(str(index)) else {})[name] = cell
    return list(by_index.values())
