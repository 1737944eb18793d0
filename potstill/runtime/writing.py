"""Prediction rows as CSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from potstill.runtime.predictor import Row

_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")


def csv_writer(file: TextIO, columns: Sequence[str]) -> Callable[[Row], object]:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    return lambda row: writer.writerow([_csv_cell(_flat(row[column])) for column in columns])


def json_lines_writer(file: TextIO) -> Callable[[Row], object]:
    return lambda row: file.write(json.dumps({key: _flat(value) for key, value in row.items()}) + "\n")


def _flat(value: Any) -> Any:
    if isinstance(value, list):
        return "|".join(str(_flat(item)) for item in value)
    return round(value, 6) if isinstance(value, float) else value


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run a name such as `=A1` as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
