"""Rows as CSV or JSON Lines."""

import csv
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from potstill.data.cells import FORMULA
from potstill.runtime.predictor import Row

Append = Callable[[str], object]


def csv_writer(
    append: Append, columns: Sequence[str], header: bool = True, carried: Collection[str] = ()
) -> Callable[[Row], object]:
    """A function that passes one row on as a line of CSV. Numbers in the `carried` columns are not rounded."""
    writer = csv.writer(SimpleNamespace(write=append), lineterminator="\n")
    if header:
        writer.writerow(map(csv_cell, columns))
    return lambda row: writer.writerow([csv_cell(_written(row, column, carried)) for column in columns])


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write a whole table. For a file of the user's, `path` comes from `Output.replacing`."""
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        write = csv_writer(file.write, columns)
        for row in rows:
            write(row)


def json_lines_writer(append: Append, carried: Collection[str] = ()) -> Callable[[Row], object]:
    """A function that passes one row on as a line of JSON. `carried` is as for `csv_writer`."""
    return lambda row: append(json.dumps({key: _written(row, key, carried) for key in row}, default=str) + "\n")


def _written(row: Row, column: str, carried: Collection[str]) -> Any:
    return row[column] if column in carried else flat_value(row[column])


def flat_value(value: Any) -> Any:
    """A value as a file holds it: numbers rounded, a list joined with `|`, and an embedding as a list of numbers."""
    if isinstance(value, np.ndarray):
        return as_numbers(value)
    if isinstance(value, list):
        return "|".join(str(flat_value(item)) for item in value)
    return round(value, 6) if isinstance(value, float) else value


def as_numbers(embedding: np.ndarray) -> list[float]:
    """An embedding as a short list. JSON and CSV both write it as `[0.1, -0.2]`."""
    return embedding.astype(float).round(6).tolist()


def csv_cell(value: Any) -> Any:
    """Put an apostrophe before a text such as `=A1`, which a spreadsheet would run as a formula.

    A flag is written as in JSON.
    """
    if isinstance(value, bool):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
