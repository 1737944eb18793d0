"""Two habits of Roboflow's tables, which other tools share: a column for unlabelled images, and a row for each box."""

from dataclasses import replace

from potstill.data.readers.grid import Grid
from potstill.data.readers.table import NOT_LABELLED, are_flags, flag_of
from potstill.data.split_names import says_unlabelled

_CORNERS = frozenset(("xmin", "ymin", "xmax", "ymax"))
_GEOMETRY = _CORNERS | {"width", "height"}


def with_unlabelled_marked(grid: Grid) -> Grid:
    """A 0/1 column named `Unlabeled` is no class: it says that the row's other 0/1 cells mean nothing."""
    marker = next((name for name in grid.header if says_unlabelled(name)), None)
    flags = [name for name in grid.header if marker and any(grid.cells(name)) and are_flags(grid.cells(name))]
    if marker is None or marker not in flags:
        return grid
    unlabelled = [flag_of(cell) == 1 for cell in grid.cells(marker)]
    columns = {
        name: [NOT_LABELLED if out else cell for cell, out in zip(grid.cells(name), unlabelled, strict=True)]
        for name in flags
    }
    return replace(grid.with_columns(columns), asides=grid.asides | {marker})


def with_boxes_as_tags(grid: Grid) -> Grid:
    """In a table of boxes, each row adds its class to the tags of its image."""
    keys = {name: name.lower().replace("_", "") for name in grid.header}
    classes = [name for name, key in keys.items() if key in ("class", "classname", "label", "labelname")]
    if not classes or not _CORNERS.issubset(keys.values()):
        return grid
    columns = {name: [cell and f"{cell}|" for cell in grid.cells(name)] for name in classes}
    geometry = {name for name, key in keys.items() if key in _GEOMETRY}
    note = f"{grid.source.name} is read as boxes: an image's tags are the classes of its boxes."
    return replace(grid.with_columns(columns), asides=grid.asides | geometry, notes=(*grid.notes, note))
