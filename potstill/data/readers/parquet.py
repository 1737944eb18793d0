"""Parquet tables."""

from itertools import chain

from potstill.data.readers.grid import Grid, check_extent, make_grid, typed_records
from potstill.errors import BadInput, first_line, require_extra
from potstill.locations import Location, local_copy


def read_parquet(source: Location, _: str | None) -> Grid:
    """Read all columns but pandas' index."""
    require_extra("parquet", "polars")
    import polars

    try:
        table = polars.scan_parquet(local_copy(source), glob=False).select(polars.exclude("^__index_level_.*$"))
        check_extent(source, table.select(polars.len()).collect().item(), table.collect_schema().len())
        frame = table.collect()
    except polars.exceptions.PolarsError as error:
        raise BadInput(
            f"{source} is not a Parquet file that can be read ({first_line(error)}). Save it again."
        ) from error
    return make_grid(source, chain([(0, frame.columns)], typed_records(frame.iter_rows())), "row")
