"""Rows as CSV or JSON Lines."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from potstill.data.cells import FORMULA
from potstill.runtime.predictor import Row
from potstill.store import replacing


def csv_writer(file: TextIO, columns: Sequence[str], header: bool = True) -> Callable[[Row], object]:
    writer = csv.writer(file, lineterminator="\n")
    if header:
        writer.writerow(map(csv_cell, columns))
    return lambda row: writer.writerow([csv_cell(_flat(row[column])) for column in columns])


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        write = csv_writer(file, columns)
        for row in rows:
            write(row)


def json_lines_writer(file: TextIO) -> Callable[[Row], object]:
    return lambda row: file.write(json.dumps({key: _flat(value) for key, value in row.items()}) + "\n")


def _flat(value: Any) -> Any:
    if isinstance(value, list):
        return "|".join(str(_flat(item)) for item in value)
    return round(value, 6) if isinstance(value, float) else value


def csv_cell(value: Any) -> Any:
    """A spreadsheet would run a name such as `=A1` as a formula."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
