"""The table of a data set with class folders, to which a label file beside them can add columns, splits and labels."""

from collections.abc import Mapping
from dataclasses import replace

from potstill.data.readers.folders import Place, class_names, shared_subfolders
from potstill.data.readers.table import FOLDER_COLUMN, LABEL_COLUMN, NO_LABEL, NOT_LABELLED, SPLIT_COLUMN, Table
from potstill.data.split_names import UNLABELLED_SPLIT, split_called
from potstill.errors import BadInput, first_few
from potstill.locations import Location

_SUBFOLDER_COLUMN = "subfolder"


def class_table(
    source: Location, place_of: Mapping[Location, Place], listed: Table | None, failure: BadInput | None
) -> Table:
    """One row for each image. `listed` is what the folder's label files hold, and `failure` why they cannot be read."""
    table = _with_all_images(source, list(place_of), listed)
    places = [place_of[path] for path in table.paths]
    labels = [place.label for place in places]
    rivals = [name for name in table.columns if name != SPLIT_COLUMN and name not in table.asides]
    if filled := next(filter(None, (_filled_from(labels, table.columns[name]) for name in rivals)), None):
        table, labels, rivals = replace(table, asides=table.asides | set(rivals)), filled, []
    if "" in labels and not rivals:
        loose = [str(path) for path, label in zip(table.paths, labels, strict=True) if not label]
        raise failure or BadInput(
            f"{len(loose):,} images are in no class folder, and no table lists them: {first_few(loose, 3)}. "
            "Move each into the folder of its class, or give a label table."
        )
    if failure:
        columns, doubt = {FOLDER_COLUMN: labels}, f"{failure}\nOr take the labels from the class folders alone:"
    elif rivals:
        columns = {FOLDER_COLUMN: labels}
        doubt = f"{source} has both class folders and a table, and they differ. Say which holds the labels:"
    else:
        columns, doubt = _readings(source, places, labels)
    splits = [
        UNLABELLED_SPLIT if label == NOT_LABELLED else place.split or cell
        for place, label, cell in zip(places, labels, table.columns[SPLIT_COLUMN], strict=True)
    ]
    return replace(
        table,
        columns=table.columns | columns | {SPLIT_COLUMN: splits},
        asides=table.asides - columns.keys(),
        literal=table.literal | columns.keys(),
        doubt=doubt or None,
    )


def _readings(source: Location, places: list[Place], labels: list[str]) -> tuple[dict[str, list[str]], str]:
    """A column for each plausible reading of the folders, and the question if there are several."""
    classes = class_names(places)
    if shared := shared_subfolders(places):
        return {FOLDER_COLUMN: labels, _SUBFOLDER_COLUMN: [place.subfolder for place in places]}, (
            f"In {source}, the folders {first_few(classes)} hold the same subfolders: {first_few(shared)}. If they "
            "are splits, name them train, val and test. Otherwise say which level holds the classes:"
        )
    held_out = [name for name in classes if split_called(name) in ("val", "test")]
    if held_out and len(classes) - len(held_out) > 1:  # `valid` beside `invalid` is a class.
        without = [NOT_LABELLED if label in held_out else label for label in labels]
        return {FOLDER_COLUMN: labels, LABEL_COLUMN: without}, (
            f"In {source}, the folder {held_out[0]} can be a class, or hold unsorted images. Say which the classes are:"
        )
    return {LABEL_COLUMN: labels}, ""


def _with_all_images(source: Location, images: list[Location], listed: Table | None) -> Table:
    """The table's rows for these images, and a row without labels for each that it does not list."""
    if listed is None:
        return Table(source, images, {SPLIT_COLUMN: [""] * len(images)}, None)
    present = set(images)
    table = listed.take([row for row, path in enumerate(listed.paths) if path in present])
    if absent := len(listed.paths) - len(table.paths):
        table.notes.append(f"{absent:,} rows name no image in the class folders, and are left out.")
    in_table = set(table.paths)
    more = [image for image in images if image not in in_table]
    columns = {name: cells + [NOT_LABELLED] * len(more) for name, cells in table.columns.items() if table.paths}
    # That a file has no labels says nothing about images whose folders give them some.
    splits = ["" if cell == UNLABELLED_SPLIT else cell for cell in table.columns[SPLIT_COLUMN]]
    columns[SPLIT_COLUMN] = splits + [""] * len(more)
    lines, origins = [*(table.lines or ()), *[0] * len(more)], [*(table.origins or ()), *[""] * len(more)]
    return replace(table, paths=table.paths + more, columns=columns, lines=lines, origins=origins)


def _filled_from(labels: list[str], cells: list[str]) -> list[str] | None:
    """If a column says what the class folders say, their labels, with the column's for the unsorted images."""
    rows = list(zip(cells, labels, strict=True))
    pairs = {(cell, label) for cell, label in set(rows) if cell not in NO_LABEL and label not in NO_LABEL}
    class_of = dict(pairs) or {label: label for label in labels if label not in NO_LABEL}
    is_one_to_one = not pairs or len(pairs) == len(class_of) == len(set(class_of.values()))
    if not is_one_to_one or not set(cells) <= {*class_of, *NO_LABEL}:
        return None
    return [class_of.get(cell, label) if label in NO_LABEL else label for cell, label in rows]
