"""Label tables and class folders, read into one shape: paths, and columns of text."""

from potstill.data.matching import FileFinder
from potstill.data.packed import read_shards
from potstill.data.readers.files import read_file
from potstill.data.readers.layouts import read_folder
from potstill.data.readers.table import Table
from potstill.errors import BadInput
from potstill.locations import Location

__all__ = ["Table", "read_table"]


def read_table(source: Location, root: Location | None = None) -> Table:
    """Read a label table, shards or a data set's folder. A table's paths start from `root`, or from its own folder."""
    if packed := read_shards(source, root):
        return packed
    if source.is_dir():
        return read_folder(source, root)
    if not source.is_file():
        raise BadInput(f"{source} does not exist. Give a folder of class folders or a label table.")
    return read_file(source, FileFinder(root or source.parent, is_root=root is not None))
