"""Label Studio's exports: JSON, JSON-MIN, CSV and TSV. Each annotation becomes a row, and each control a column."""

import json
import unicodedata
from collections import defaultdict
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from potstill.data.image_names import is_image_name
from potstill.data.readers.grid import Grid, objects_grid
from potstill.data.readers.table import NO_CLASS, NOT_LABELLED
from potstill.errors import BadInput
from potstill.locations import Location, is_url

_ANNOTATION_ID = "annotation_id"
_ALWAYS_EXPORTED = frozenset((_ANNOTATION_ID, "annotator", "lead_time"))
_BOOKKEEPING = _ALWAYS_EXPORTED | {"id", "created_at", "updated_at", "agreement", "history"}
_LOCAL_FILES = "/data/local-files/?d="


def holds_tasks(document: Any) -> bool:
    """Whether a JSON document is the full export, a list of tasks."""
    task = document[0] if isinstance(document, list) and document else None
    return isinstance(task, dict) and isinstance(task.get("data"), dict) and bool(task.keys() - {"data", "id"})


def read_tasks(source: Location, tasks: list[Any]) -> Grid:
    """The full export in the shape of the flat ones. Skipped annotations, drafts and predictions are no labels."""
    rows, controls = [], set[str]()
    for number, task in enumerate(tasks, 1):
        try:
            made = task.get("annotations") or task.get("completions") or []
            made = [one for one in made if not one.get("was_cancelled") and not one.get("skipped")]
            for annotation in [one for one in made if one.get("ground_truth")] or made or [None]:
                values = defaultdict(list)
                for result in (annotation and annotation.get("result")) or []:
                    if "from_name" in result:  # A relation between two regions has none.
                        values[unicodedata.normalize("NFC", result["from_name"])].append(result["value"])
                controls.update(values)
                # A control may be named like a field of the task's data.
                data = {f"data.{name}" if name in values else name: cell for name, cell in task["data"].items()}
                flat = dict.fromkeys(_ALWAYS_EXPORTED) | {_ANNOTATION_ID: None if annotation is None else number}
                rows.append((number, data | flat | values))
        except (KeyError, TypeError, AttributeError) as error:
            raise BadInput(f"{source}, task {number} is not as Label Studio writes it. Export it again.") from error
    if not controls:
        raise BadInput(f"{source} holds no submitted annotation. Submit some in Label Studio, and export it again.")
    grid = objects_grid(source, rows, "task")
    return replace(grid, asides=frozenset(grid.header) - controls)


def is_flat_export(grid: Grid) -> bool:
    """Whether a grid has the columns that Label Studio adds to each annotation."""
    return _ALWAYS_EXPORTED.issubset(map(str.lower, grid.header))


def with_plain_labels(grid: Grid) -> Grid:
    """The flat export with class names in place of its JSON cells, and plain paths in place of its local URLs."""
    bookkeeping = {name.lower(): name for name in grid.header if name.lower() in _BOOKKEEPING}
    annotated = grid.cells(bookkeeping[_ANNOTATION_ID])
    columns, asides = {}, {*grid.asides, *bookkeeping.values()}
    for column in set(grid.header) - set(bookkeeping.values()):
        cells = grid.cells(column)
        if any(is_image_name(cell) or is_url(cell) or _LOCAL_FILES in cell for cell in cells):
            columns[column] = list(map(_plain_path, cells))
        elif column not in asides:
            labels = _plain_labels(cells)
            if labels is None:
                asides.add(column)
            else:
                columns[column] = [cell if done else NOT_LABELLED for cell, done in zip(labels, annotated, strict=True)]
    note = f"{grid.source.name} is read as a Label Studio export."
    return replace(grid.with_columns(columns), asides=frozenset(asides), literal=frozenset(columns), notes=(note,))


def _plain_path(cell: str) -> str:
    """A local file's path starts from a folder that only Label Studio knows, so it is found by its ending."""
    return "/" + unquote(cell.partition(_LOCAL_FILES)[2]).lstrip("/") if _LOCAL_FILES in cell else cell


def _plain_labels(cells: list[str]) -> list[str] | None:
    """A control's cells with `|` between their classes, or None if it gives no classes, as a text field does."""
    values = {cell: _values(cell) for cell in set(cells) - {""}}
    names = {cell: [name for value in found for name in _class_names(value)] for cell, found in values.items()}
    if not any(names.values()):
        return None
    has_regions = any(key.endswith("labels") for found in values.values() for value in found for key in value)
    if has_regions:
        # An annotation without a region says that there is nothing to mark.
        return ["|".join(dict.fromkeys(names[cell])) + "|" if names.get(cell) else NO_CLASS for cell in cells]
    return ["|".join(dict.fromkeys(names.get(cell, ()))) for cell in cells]


def _values(cell: str) -> list[dict[str, Any]]:
    """The results in a cell. The flat exports write a lone choice as its name."""
    try:
        parsed = json.loads(cell) if cell[0] in "[{" else cell.split("|")
    except (ValueError, RecursionError):
        parsed = cell
    items = parsed if isinstance(parsed, list) else [parsed]
    return [item if isinstance(item, dict) else {"choices": [item]} for item in items if item != ""]


def _class_names(value: dict[str, Any]) -> list[str]:
    names = [value["rating"]] if "rating" in value else []
    for key, found in value.items():
        if (key in ("choices", "taxonomy") or key.endswith("labels")) and isinstance(found, list):
            # A taxonomy gives the way from its root to each class.
            names += [" > ".join(map(str, name)) if isinstance(name, list) else name for name in found]
    return [str(name).replace("|", "/") for name in names]
