"""Going on with a file of predictions that an interrupted call left."""

import csv
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from potstill.errors import BadInput
from potstill.outputs import Output
from potstill.runtime.inputs import Item, path_of
from potstill.runtime.predictor import Predictor
from potstill.runtime.writing import csv_cell, flat_value

_LONGEST_ROW = 2**22
_ROWS_REPEATED = 16
_SAME_CONFIDENCE = 1e-4


@dataclass(frozen=True)
class Kept:
    """The part of a file that stays: its whole rows, without a half-written last one."""

    rows: int = 0
    bytes: int = 0


def skip_written(
    output: Output, predictor: Predictor, sources: Iterator[Item], columns: Sequence[str], as_lines: bool
) -> Kept:
    """Advance `sources` past the images that the file holds. Raises `BadInput` if this model did not write them."""
    out = output.path
    writer_id = output.record.model_id if output.record else None
    advice = "Give --out another file, or delete this one."
    if writer_id not in (None, predictor.model_id):
        raise BadInput(
            f"{out} holds the answers of model {writer_id}, and this is model {predictor.model_id}. {advice}"
        )
    refusal = BadInput(
        f"{out} was not written by model {predictor.model_id}, with these options, for these images. {advice}"
    )
    last_rows: deque[tuple[Item, dict[str, Any]]] = deque(maxlen=_ROWS_REPEATED)
    count = 0
    try:
        for row in _written_rows(out, columns, as_lines):
            source = next(sources, None)
            if source is None or row["path"] != (path_of(source) if as_lines else csv_cell(path_of(source) or "")):
                raise refusal
            count += 1
            if not row["error"]:
                last_rows.append((source, row))
        # A file that was copied here has no record of its model, but its rows can be made again.
        if writer_id is None and not all(_gives(predictor, source, row) for source, row in last_rows):
            raise refusal
    except (ValueError, LookupError, TypeError, csv.Error) as error:
        raise refusal from error
    with out.open("rb") as file:
        start = file.seek(max(0, out.stat().st_size - _LONGEST_ROW))
        whole_bytes = start + file.read().rfind(b"\n") + 1
    if not whole_bytes and writer_id:
        output.path.write_bytes(b"")  # Not even its header is whole.
    return Kept(count, whole_bytes)


def _written_rows(out: Path, columns: Sequence[str], as_lines: bool) -> Iterator[dict[str, Any]]:
    """Raises `ValueError` if the file has other columns."""
    with out.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        lines = (line for line in file if line.endswith("\n"))
        if as_lines:
            for row in map(json.loads, lines):
                if list(row) != columns:
                    raise ValueError("other keys")
                yield row
            return
        reader = csv.reader(lines)
        header = list(map(csv_cell, columns))
        if next(reader, header) != header:
            raise ValueError("another header")
        yield from (dict(zip(columns, cells, strict=True)) for cells in reader)


def _gives(predictor: Predictor, source: Item, written: dict[str, Any]) -> bool:
    """Whether the model answers for this image as the row has it."""
    (fresh,) = predictor.predict([source])

    def numbers(cell: Any) -> np.ndarray:
        return np.array([float(part) for part in str(cell or "").split("|") if part])

    for head in predictor.spec.heads:
        label = flat_value(fresh[head.name]) or ""
        column = f"{head.name}_confidence"
        if (written[head.name] or "") not in (label, csv_cell(label)):
            return False
        if not np.allclose(numbers(written[column]), numbers(flat_value(fresh[column])), rtol=0, atol=_SAME_CONFIDENCE):
            return False
    return True
