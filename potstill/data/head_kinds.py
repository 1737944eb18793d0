"""Whether a column holds classes, tags or measurements. Where only the user can tell, `AmbiguousData` asks."""

import numpy as np

from potstill.config import TableSettings
from potstill.data.columns import NO_REGRESSION, Choice
from potstill.data.readers.table import NO_LABEL, Table
from potstill.data.readings import AmbiguousData
from potstill.data.repeats import judge_repeats
from potstill.data.tags import SPACE, Kind, Spelling, are_measurements, holds_objects, read_spelling, split_at_bars
from potstill.errors import BadInput, first_few
from potstill.spec import Head, name_key


def column_spelling(
    table: Table, choice: Choice, cells: set[str], settings: TableSettings, model_head: Head | None
) -> Spelling:
    """How the column's different cells are read."""
    column = choice.columns[0]
    if column in table.literal and choice.kind != "words":
        return split_at_bars(cells)
    if nested := min(filter(holds_objects, cells), default=None):
        raise BadInput(
            f"{table.where(table.columns[column].index(nested))}: {column!r} holds objects, such as {nested[:60]}. "
            "Write the classes' names alone, or name another column with --label."
        )
    if model_head:
        return read_spelling(cells, choice.kind or model_head.kind, model_head.positions().keys())
    if not choice.kind and are_measurements(cells):
        readings = [choice.reading("The numbers are the names of classes", "single", settings)]
        if any("," in cell for cell in cells):
            readings.append(choice.reading("The commas join numbered tags", "multi", settings))
        raise AmbiguousData(
            f"{table.source}: {column!r} holds decimal numbers ({first_few(sorted(cells), 3)}). {NO_REGRESSION} "
            "Sort the numbers into a few named ranges, or say how to read them:",
            table.source,
            readings,
        )
    spelling = read_spelling(cells, choice.kind)
    if spelling.separator is None or choice.kind:
        return spelling
    joiner = "spaces" if spelling.separator == SPACE else repr(spelling.separator)
    if spelling.unclear:
        example = min((cell for cell in cells if len(spelling.names[cell]) > 1), default=min(cells))
        kind: Kind = "words" if spelling.separator == SPACE else "multi"
        raise AmbiguousData(
            f"{table.source}: in {column!r}, a cell such as {example[:80]!r} can be one class or several tags. "
            "Join tags with '|', or say which it is:",
            table.source,
            [
                choice.reading(f"The cells are {len(cells):,} classes", "single", settings),
                choice.reading(f"They are tags, joined by {joiner}", kind, settings),
            ],
        )
    table.notes.append(
        f"{column!r} is read as tags joined by {joiner}. If a cell is one class, give --label {choice.option}:single."
    )
    return spelling


def has_row_per_tag(table: Table, choice: Choice, settings: TableSettings, photos: np.ndarray) -> bool:
    """Whether photos have a row for each of their tags. `photos` are the table's `first_rows`."""
    column = choice.columns[0]
    if column in table.literal:
        return False
    keys = {cell: "" if cell in NO_LABEL else name_key(cell) for cell in set(table.columns[column])}
    verdict = judge_repeats(photos, [keys[cell] for cell in table.columns[column]], column)
    if verdict == "unclear":
        raise AmbiguousData(
            f"{table.source} lists photos in several rows, with different values of {column!r}. Say what that means:",
            table.source,
            [
                choice.reading("Each row adds a tag", "multi", settings),
                choice.reading("The rows conflict, and the majority decides", "single", settings),
            ],
        )
    if verdict == "tags":
        table.notes.append(
            f"{column!r} is read as one row per tag. If a photo has one class, give --label {choice.option}:single."
        )
    return verdict == "tags"
