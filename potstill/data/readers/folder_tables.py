"""The label files inside a data set's folder, as one table: Hugging Face's, Roboflow's, Kaggle's and COCO's layouts."""

import re
from collections.abc import Collection, Sequence

from potstill.data.cells import READERS
from potstill.data.image_names import is_image_name
from potstill.data.matching import FileFinder
from potstill.data.readers.files import read_file
from potstill.data.readers.grid import ListsNoImages
from potstill.data.readers.table import NOT_LABELLED, SPLIT_COLUMN, Table
from potstill.data.readings import AmbiguousData, Reading
from potstill.data.split_names import UNLABELLED_SPLIT, split_called, split_within
from potstill.errors import BadInput, first_few
from potstill.locations import Location, is_url, names_below
from potstill.spec import name_key

_LABEL_NAME = re.compile(r"label|annot|metadata|class|truth", re.IGNORECASE)
_OTHER_NAME = re.compile(r"submission|predict|suspects|readme|license|person_keypoints", re.IGNORECASE)


def label_files(files: Sequence[Location], images: Sequence[Location], only_by_name: bool) -> list[Location]:
    """The files that may hold labels. With `only_by_name`, those whose names say so."""
    stems = {name for image in images for name in (image.stem, image.name)}
    return [
        file
        for file in files
        if file.suffix.lower() in READERS and file.stem not in stems and not _OTHER_NAME.search(file.name)
        if not only_by_name or _is_named_for_labels(file)
    ]


def read_label_files(
    source: Location, files: Sequence[Location], finder: FileFinder, images: Collection[Location]
) -> tuple[Table | None, list[Location]]:
    """The table of the files that list images, if any does, and those files."""
    tables, failures = [], []
    for file in files:
        try:
            table = read_file(file, finder)
        except ListsNoImages:
            continue
        except BadInput as error:
            # Any text can end in .txt, but a damaged table must not drop out unnoticed.
            if _is_named_for_labels(file) and file.suffix.lower() != ".txt":
                raise
            failures.append(error)
            continue
        if _lists_images(table, images) and (table.columns or _split_of(source, file)):
            tables.append(table)
    if failures and not tables:
        raise failures[0]
    with_split = [table for table in tables if _split_of(source, table.source)]
    if len({_split_of(source, table.source) for table in with_split if table.columns}) > 1:
        tables = with_split  # Any other table is the one that they were cut from.
    _refuse_rivals(source, tables)
    return _joined(source, tables) if tables else None, [table.source for table in tables]


def _lists_images(table: Table, images: Collection[Location]) -> bool:
    """Whether most rows name an image, found or not, or a URL. A list of classes or a README does not."""
    fitting = sum(
        is_image_name(path.name) or path in images or (is_url(path.parts[0]) and path.parts[0] != table.source.parts[0])
        for path in table.paths
    )
    return 2 * fitting > len(table.paths)


def _is_named_for_labels(file: Location) -> bool:
    return bool(_LABEL_NAME.search(file.stem) or split_within(file.stem))


def _split_of(source: Location, file: Location) -> str:
    folders = names_below(source, file)[:-1]
    return split_within(file.stem) or next(filter(None, map(split_called, folders)), "")


def _refuse_rivals(source: Location, tables: list[Table]) -> None:
    """Two tables for the same images are two readings. Those of different splits only leak."""
    listed_in: dict[Location, Table] = {}
    for table in (table for table in tables if table.columns):
        for path in table.paths:
            other = listed_in.setdefault(path, table)
            if other is not table and not _are_different_splits(source, other, table):
                raise AmbiguousData(
                    f"{source} has several tables for the same images. Give the one that holds the labels:",
                    source,
                    [
                        Reading(
                            f"The labels are in {rival.source.name}",
                            source=str(rival.source),
                            root=None if rival.source.parent == source else str(source),
                        )
                        for rival in tables
                    ],
                )


def _are_different_splits(source: Location, one: Table, other: Table) -> bool:
    return len({_split_of(source, table.source) for table in (one, other)} - {""}) == 2


def _joined(source: Location, tables: list[Table]) -> Table:
    labelled = [table for table in tables if _label_columns(table)]
    known = {path for table in labelled for path in table.paths}
    listed_splits = {
        path: _split_of(source, table.source) for table in tables if not table.columns for path in table.paths
    }
    # A bare list gives the splits of images that another table labels. Only its other images add rows.
    tables = [
        table if table.columns else table.take([row for row, path in enumerate(table.paths) if path not in known])
        for table in tables
    ]
    names = {name_key(name): name for table in reversed(tables) for name in table.columns}
    columns = {
        names[key]: [cell for table in tables for cell in _cells(table, names[key], labelled)]
        for key in dict.fromkeys(name_key(name) for table in tables for name in table.columns)
        if key != SPLIT_COLUMN
    }
    columns[SPLIT_COLUMN] = []
    for table in tables:
        has_labels = not labelled or bool(_label_columns(table))
        split = _split_of(source, table.source) if has_labels else UNLABELLED_SPLIT
        given = table.columns.get(table.find(SPLIT_COLUMN) or "", [""] * len(table.paths))
        columns[SPLIT_COLUMN] += [
            cell or split or listed_splits.get(path, "") for cell, path in zip(given, table.paths, strict=True)
        ]
    files = ["/".join(names_below(source, table.source)) for table in tables]
    return Table(
        source,
        [path for table in tables for path in table.paths],
        columns,
        [line for table in tables for line in table.lines or ()],
        [origin for table in tables for origin in table.origins or [f"{table.source}, line"] * len(table.paths)],
        asides=frozenset(name for table in tables for name in table.asides),
        literal=frozenset(name for table in tables for name in table.literal),
        notes=[f"Read {first_few(files, 6)}.", *list(dict.fromkeys(note for one in tables for note in one.notes))[:6]],
    )


def _label_columns(table: Table) -> list[str]:
    return [
        name
        for name, cells in table.columns.items()
        if name not in table.asides and name_key(name) != SPLIT_COLUMN and set(cells) - {"", NOT_LABELLED}
    ]


def _cells(table: Table, column: str, labelled: list[Table]) -> list[str]:
    """A table's part of a joined column. Among 0/1 columns, one that it lacks is a class that its split lacks."""
    if found := table.find(column):
        return table.columns[found]
    flags = _label_columns(table)
    if len(flags) > 1 and all(map(table.holds_flags, flags)):
        holders = [(other, found) for other in labelled if (found := other.find(column))]
        if all(other.holds_flags(found) for other, found in holders):
            return [NOT_LABELLED if cell == NOT_LABELLED else "0" for cell in table.columns[flags[0]]]
    return [NOT_LABELLED] * len(table.paths)
