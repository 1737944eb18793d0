"""Going on with a file of predictions that an interrupted call left."""

import csv
import io
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from potstill.data.images import ImageSource
from potstill.errors import BadInput
from potstill.runtime.writing import csv_cell, csv_writer

_LONGEST_ROW = 2**22


def skip_written(out: Path, sources: Iterator[ImageSource], columns: Sequence[str], as_lines: bool) -> int:
    """Advance `sources` past the images that `out` holds, and cut off a half-written last row. Returns their number."""
    with out.open("rb") as file:
        start = file.seek(max(0, out.stat().st_size - _LONGEST_ROW))
        whole = start + file.read().rfind(b"\n") + 1
    refusal = f"{out} was not written by this model, with these options, for these images. Leave out --resume."
    with out.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        lines, count = (line for line in file if line.endswith("\n")), 0
        csv_writer(header := io.StringIO(), columns)
        if not as_lines and next(lines, header.getvalue()) != header.getvalue():
            raise BadInput(refusal)
        try:
            written = (row["path"] if list(row) == columns else None for row in map(json.loads, lines))
            for path in written if as_lines else (row[0] for row in csv.reader(lines)):
                wanted = str(next(sources, None))
                if path != (wanted if as_lines else csv_cell(wanted)):
                    raise BadInput(refusal)
                count += 1
        except (ValueError, LookupError, TypeError, csv.Error) as error:
            raise BadInput(refusal) from error
    os.truncate(out, whole)
    return count
