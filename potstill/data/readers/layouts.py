"""A data set that is given by its folder: its class folders, its label files, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from potstill.data.image_names import is_image_file
from potstill.data.matching import FileFinder
from potstill.data.readers.class_folders import class_table
from potstill.data.readers.folder_tables import label_files, read_label_files
from potstill.data.readers.folders import Place, class_names, read_places
from potstill.data.readers.table import SPLIT_COLUMN, Table
from potstill.data.split_names import UNLABELLED_SPLIT
from potstill.errors import BadInput
from potstill.locations import Location, files_under, names_below

_EXAMPLES = 3


def read_folder(source: Location, root: Location | None = None) -> Table:
    """Read a folder. Each file in it ends up in the table, or is counted in a note."""
    files = list(files_under(source))
    folder_of = {file: names_below(source, file)[:-1] for file in files if is_image_file(file)}
    places = read_places(source, set(folder_of.values()))
    place_of = {image: places[folder] for image, folder in folder_of.items() if folder in places}
    others = [file for file in files if file not in folder_of]
    has_classes = len(class_names(places.values())) > 1

    finder = FileFinder(root, is_root=True) if root else FileFinder(source, files=files)
    candidates = label_files(others, list(folder_of), only_by_name=has_classes)
    try:
        listed, used = read_label_files(source, candidates, finder, folder_of.keys())
        failure = None
    except BadInput as error:
        if not has_classes:
            raise
        listed, used, failure = None, [], error
    if listed and not has_classes:
        table, reason = _with_folder_splits(listed, place_of), "are in no table"
    elif place_of:
        table, reason = class_table(source, place_of, listed, failure), "lie outside the split folders"
    else:
        raise BadInput(f"{source} holds no images. Put them in one folder per class, or give a label table.")

    in_table, splits = {*table.paths, *used}, table.columns[SPLIT_COLUMN]
    counted = {
        f"images {reason}, and are left out": [image for image in folder_of if image not in in_table],
        "images have no class, and count as unlabelled": [
            image for image, split in zip(table.paths, splits, strict=True) if split == UNLABELLED_SPLIT
        ],
        "files are not images, and are skipped": [file for file in others if file not in in_table],
    }
    table.notes.extend(f"{len(some):,} {what}: {_examples(source, some)}" for what, some in counted.items() if some)
    return table


def _examples(source: Location, files: Sequence[Location]) -> str:
    names = ", ".join("/".join(names_below(source, file)) or file.name for file in files[:_EXAMPLES])
    return f"{names} and others" if len(files) > _EXAMPLES else names


def _with_folder_splits(table: Table, place_of: Mapping[Location, Place]) -> Table:
    """A row that has no split yet takes that of its image's folder."""
    splits = [
        cell or place_of.get(path, Place()).split
        for cell, path in zip(table.columns[SPLIT_COLUMN], table.paths, strict=True)
    ]
    return replace(table, columns=table.columns | {SPLIT_COLUMN: splits})
