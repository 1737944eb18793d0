"""Rows as Parquet, in which lists, numbers and embeddings keep their types."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from potstill.errors import BadInput, first_line, require_extra
from potstill.runtime.predictor import Row
from potstill.spec import ModelSpec

_CELLS_PER_GROUP = 2**18
_ROWS_PER_GROUP = range(64, 16_384)


def column_types(spec: ModelSpec, carried: Collection[str]) -> dict[str, Any]:
    """The Arrow type of each column that a model's rows can have, so that files agree whatever their rows hold.

    A column that is `carried` through from the input has none, even if one of these has its name.
    """
    require_extra("parquet", "pyarrow")
    import pyarrow as pa

    types = {"path": pa.string(), "error": pa.string(), "unfamiliar": pa.bool_()}
    types |= dict.fromkeys(spec.embeddings, pa.list_(pa.float32()))
    for head in spec.heads:
        types[head.name] = pa.list_(pa.string()) if head.multi else pa.string()
        types[f"{head.name}_confidence"] = pa.list_(pa.float32()) if head.multi else pa.float32()
        types |= {f"{head.name}.{name}": pa.float32() for name in head.classes}
    return {name: kind for name, kind in types.items() if name not in carried}


@contextmanager
def parquet_writer(path: Path, columns: Sequence[str], types: Mapping[str, Any]) -> Iterator[Callable[[Row], None]]:
    """Yield a function that adds a row, in constant memory. Columns that `types` lacks take that of their first rows.

    For a file of the user's, `path` comes from `Output.replacing`.
    """
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    rows_per_group = min(max(_CELLS_PER_GROUP // len(columns), _ROWS_PER_GROUP.start), _ROWS_PER_GROUP.stop)
    pending: list[Row] = []
    known = dict(types)
    writer = None

    def flush() -> None:
        nonlocal writer
        arrays = {name: _array(name, [row[name] for row in pending], known.get(name)) for name in columns}
        known.update({name: array.type for name, array in arrays.items()})
        table = pa.table(arrays)
        writer = writer or closing.enter_context(ParquetWriter(path, table.schema, compression="zstd"))
        writer.write_table(table)
        pending.clear()

    def write(row: Row) -> None:
        pending.append(row)
        if len(pending) >= rows_per_group:
            flush()

    with ExitStack() as closing:
        yield write
        if pending or writer is None:
            flush()


def _array(column: str, values: list[Any], kind: Any) -> Any:
    import pyarrow as pa

    try:
        array = pa.array(values, kind)
        if not pa.types.is_null(array.type):
            return array
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        if kind not in (None, pa.string()):
            raise BadInput(
                f"The column {column!r} starts as {kind}, and later holds something else ({first_line(error)}). "
                "Give it one type, or write CSV."
            ) from error
    # Parquet's text is UTF-8, which a file's name need not be.
    texts = [None if value is None else str(value).encode(errors="backslashreplace") for value in values]
    return pa.array(texts, pa.string())
