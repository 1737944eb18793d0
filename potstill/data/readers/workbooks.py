"""Excel workbooks."""

import zipfile
from typing import Any

from potstill.data.readers.grid import HEADER_WITHIN_ROWS, Grid, check_extent, check_size, make_grid, typed_records
from potstill.data.readers.headers import find_start, headed, no_header
from potstill.errors import BadInput, first_few
from potstill.locations import Location, local_copy

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")


def read_workbook(source: Location, key: str | None) -> Grid:
    """Read the one visible sheet that holds a table of images."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    try:
        if zipfile.is_zipfile(local_copy(source)):
            with zipfile.ZipFile(local_copy(source)) as archive:
                check_size(source, sum(part.file_size for part in archive.infolist()))
        with source.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            for sheet in (sheet for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible):
                rows = _unmerged(source, book.get_sheet_by_name(sheet.name, load_merged_cells=True))
                records = list(typed_records(rows))
                if start := find_start([row for _, row in records[:HEADER_WITHIN_ROWS]], key):
                    sheets[sheet.name] = records, start
    except (CalamineError, zipfile.BadZipFile) as error:
        raise BadInput(
            f"{source} cannot be opened as an Excel workbook ({error}). Delete any stray cells, and save it again."
        ) from error
    if not sheets:
        raise no_header(source, key)
    # Sheets of notes and totals have no image names, and no column that is named for them.
    names = [name for name, (_, start) in sheets.items() if start.has_images]
    names = names or [name for name, (_, start) in sheets.items() if start.is_named] or list(sheets)
    if len(names) > 1:
        raise BadInput(f"{source} has a table on several sheets: {first_few(names)}. Join them, or hide all but one.")
    records, start = sheets[names[0]]
    return make_grid(source, headed(iter(records), start))


def _unmerged(source: Location, sheet: Any) -> list[list[Any]]:
    """A label in cells that are merged down a column holds for each of their rows."""
    check_extent(source, *(1 + last for last in sheet.end or (0, 0)))
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows
