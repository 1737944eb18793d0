"""The header and rows of a file as text, by the reader for its format."""

from collections.abc import Callable

from potstill.data.readers import label_studio, roboflow
from potstill.data.readers.delimited import read_delimited
from potstill.data.readers.grid import FORMULA, Grid, cell_text, check_size
from potstill.data.readers.json_tables import read_json, read_json_lines
from potstill.data.readers.parquet import read_parquet
from potstill.data.readers.workbooks import WORKBOOK_SUFFIXES, read_workbook
from potstill.errors import BadInput
from potstill.locations import Location

__all__ = ["FORMULA", "READERS", "cell_text", "read_cells", "read_grid"]

READERS: dict[str, Callable[[Location, str | None], Grid]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".lst"), read_delimited),
    **dict.fromkeys(WORKBOOK_SUFFIXES, read_workbook),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    ".json": read_json,
    ".parquet": read_parquet,
}
"""By a file's suffix. A file with any other is read as text."""


def read_grid(source: Location, key: str | None = None) -> Grid:
    """Read a table of images, or with `key` any table whose header names that column."""
    if not source.is_file():
        raise BadInput(f"{source} does not exist. Check the path.")
    check_size(source, source.stat().st_size)
    suffix = source.suffix.lower()
    try:
        grid = READERS.get(suffix, read_delimited)(source, key)
    except BadInput as error:
        if suffix in READERS or not isinstance(error.__cause__, UnicodeError):
            raise
        raise BadInput(
            f"{source} is not a kind of table that potstill reads. Give one of these formats: {', '.join(READERS)}."
        ) from error
    if label_studio.is_flat_export(grid):
        return label_studio.with_plain_labels(grid)
    return roboflow.with_boxes_as_tags(roboflow.with_unlabelled_marked(grid))


def read_cells(source: Location, key: str) -> tuple[list[str], list[list[str]], list[int]]:
    """The header, the rows and their lines. The header is the row that names the column `key`."""
    grid = read_grid(source, key)
    return grid.header, grid.rows, grid.lines
