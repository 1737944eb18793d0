"""Parquet tables."""

from itertools import chain

from potstill.data.readers.grid import Grid, check_extent, make_grid, typed_records
from potstill.data.shards import label_columns, opened_parquet, parquet_cells
from potstill.locations import Location
from potstill.locations.archives import Archive


def read_parquet(source: Location, _: str | None) -> Grid:
    """Read all columns but pandas' index."""
    with opened_parquet(Archive(source)) as parquet:
        header = label_columns(parquet)
        check_extent(source, parquet.metadata.num_rows, len(header))
        rows = (cells.values() for cells in parquet_cells(parquet, header))
        return make_grid(source, chain([(0, header)], typed_records(rows)), "row")
