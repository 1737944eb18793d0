"""Images with their splits, groups and per-head targets."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from potstill.config import DataSettings, HeadSettings, TableSettings
from potstill.data.cells import READERS
from potstill.data.columns import NO_REGRESSION
from potstill.data.fingerprints import copies_any
from potstill.data.images import find_images
from potstill.data.labels import BY_MODEL, LABELLED_BY_COLUMN, UNKNOWN, read_labelled
from potstill.data.packed import images_in_shards
from potstill.data.photos import Photos, White, fetch_all, scan
from potstill.data.rooms import NO_ROOM, read_rooms
from potstill.data.splits import LEFT_OUT, SPLITS, TEST, TRAIN, assign_splits, given_splits, tie_together
from potstill.data.tables import Table, read_table
from potstill.errors import BadInput, first_few
from potstill.locations import Location
from potstill.locations.remote import is_missing
from potstill.spec import Head, name_key
from potstill.store import Store, make_key

_MOST_UNREADABLE_SHARE = 0.5
_ROW_ARRAYS = ("groups", "splits", "listings", "rooms", "model_labelled")


@dataclass(frozen=True)
class Catalog:
    """A data set's readable photos. Each array has one row per photo."""

    photos: Photos
    heads: tuple[Head, ...]
    targets: dict[str, np.ndarray]
    """Per head, an (images, classes) array of 0, 1 and `UNKNOWN`."""
    groups: np.ndarray
    """Images that share a number are not independent: one listing, or copies of one photo."""
    splits: np.ndarray
    listings: np.ndarray
    """A number per value of the group column. Unlike groups, listings are not tied together by copies."""
    rooms: np.ndarray
    """A number that the photos of one room share, or `NO_ROOM`."""
    model_labelled: np.ndarray
    notes: list[str] = field(default_factory=list)
    """What was left out or looks odd, for the user to read."""

    def __len__(self) -> int:
        return len(self.photos)

    def take(self, rows: np.ndarray) -> "Catalog":
        """The images at these positions."""
        targets = {name: values[rows] for name, values in self.targets.items()}
        columns: dict[str, Any] = {name: getattr(self, name)[rows] for name in _ROW_ARRAYS}
        return replace(self, photos=self.photos.take(rows), targets=targets, **columns)

    def followed_by(self, other: "Catalog") -> "Catalog":
        """These images and then the other's. Both must be parts of one catalog."""
        targets = {name: np.concatenate([values, other.targets[name]]) for name, values in self.targets.items()}
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in _ROW_ARRAYS
        }
        return replace(self, photos=self.photos + other.photos, targets=targets, **columns)

    def in_content_order(self) -> "Catalog":
        """Sort by content hash, so that sorting the table or renaming files changes no result and no store key."""
        return self.take(np.argsort(self.photos.fingerprints["id"], kind="stable"))

    def split(self, name: str) -> "Catalog":
        """The images of the split `train`, `val` or `test`."""
        return self.take(np.flatnonzero(self.splits == SPLITS[name]))

    def with_heads(self, names: Sequence[str]) -> "Catalog":
        """The same images with only the named heads."""
        heads = tuple(head for head in self.heads if head.name in names)
        return replace(self, heads=heads, targets={head.name: self.targets[head.name] for head in heads})

    def with_head(self, head: Head, targets: np.ndarray) -> "Catalog":
        """The same images with one more head and its targets."""
        return replace(self, heads=(*self.heads, head), targets=self.targets | {head.name: targets})

    def labelled(self) -> "Catalog":
        """The images that have a label for at least one head."""
        known = [(targets != UNKNOWN).any(axis=1) for targets in self.targets.values()]
        return self.take(np.flatnonzero(np.any(known, axis=0)))

    def digest(self) -> str:
        """A hash of image content and decoding, labels, groups and splits, but of no file name or date."""
        arrays = [self.photos.fingerprints["id"], self.splits, first_of_kind(self.groups), *self.targets.values()]
        digests = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
        white = self.photos.white if len(self.photos.deep) else None  # It changes no 8-bit image.
        return make_key(self.heads, self.photos.pad, white, digests)


def first_of_kind(numbers: np.ndarray) -> np.ndarray:
    """For each number, where it first occurs: the same grouping gives the same array, however it was numbered."""
    _, first, kind = np.unique(numbers, return_index=True, return_inverse=True)
    return first[kind]


def split_catalog(
    settings: DataSettings,
    store: Store,
    model_heads: Sequence[Head] = (),
    rules: Mapping[str, HeadSettings] | None = None,
    table: Table | None = None,
) -> Catalog:
    """Read a data set and give each image its split. Images that leak between given splits are left out."""
    catalog, group_names, _ = read_catalog(settings, store, model_heads, rules, settings.pad, table)
    # Named groups lead, and then the largest file, so that a smaller copy that arrives later moves nothing.
    unnamed = np.array([name == image for name, image in zip(group_names, catalog.photos.ids, strict=True)])
    precedence = [np.where(unnamed, catalog.photos.traits[measure], np.inf) for measure in ("area", "bytes")]
    splits = assign_splits(
        group_names, catalog.groups, catalog.splits, settings.val_share, settings.test_share, precedence
    )
    if leaks := [str(catalog.photos.paths[row]) for row in np.flatnonzero(splits == LEFT_OUT).tolist()]:
        catalog.notes.append(
            f"The given splits leak: {len(leaks)} images copy, or share a group with, an image in a later split, "
            f"and are left out: {first_few(leaks, 3)}"
        )
    return replace(catalog, splits=splits).take(np.flatnonzero(splits != LEFT_OUT)).in_content_order()


def folder_photos(folders: Sequence[Location], store: Store, notes: list[str], white: White = "auto") -> Photos:
    """The readable images in these folders, shards or tables. What the user should know is added to `notes`."""
    paths: list[Location] = []
    for folder in folders:
        if not (images := _images_in(folder)):
            raise BadInput(f"{folder} is not a folder with images. Give a folder of photos.")
        paths += images
    photos, problems = scan(paths, store, white)
    _note_unreadable(paths, problems, notes)
    notes += photos.notes()
    return photos


def _images_in(source: Location) -> list[Location]:
    if packed := images_in_shards(source):
        return packed
    if source.is_dir():
        return list(find_images(source))
    return read_table(source).paths if source.suffix.lower() in READERS else []


def unlabelled_photos(folders: Sequence[Location], catalog: Catalog, store: Store) -> Photos:
    """More images for the student, without copies of the catalog's own."""
    photos = folder_photos(folders, store, catalog.notes, catalog.photos.white or "auto")
    held_out = copies_any(photos.fingerprints, catalog.photos.fingerprints[catalog.splits != TRAIN])
    if held_out.any():
        catalog.notes.append(f"{held_out.sum()} unlabelled images copy a held-out image, and are left out.")
    ids, first = np.unique(photos.fingerprints["id"], return_index=True)
    return replace(photos, pad=catalog.photos.pad).take(
        first[~held_out[first] & ~np.isin(ids, catalog.photos.fingerprints["id"])]
    )


def read_catalog(
    settings: TableSettings,
    store: Store,
    model_heads: Sequence[Head] = (),
    rules: Mapping[str, HeadSettings] | None = None,
    pad: bool = False,
    table: Table | None = None,
) -> tuple[Catalog, list[str], list[tuple[Location, str]]]:
    """The readable images with the splits that the data gives, their groups by name, and why the others fail."""
    table, heads, targets = read_labelled(settings, model_heads, rules, table=table)
    catalog, group_names, problems = build_catalog(table, heads, targets, settings, store, pad)
    return catalog, group_names, [(table.paths[row], cause) for row, cause in sorted(problems.items())]


def build_catalog(
    table: Table,
    heads: tuple[Head, ...],
    targets: Mapping[str, np.ndarray],
    settings: TableSettings,
    store: Store,
    pad: bool,
) -> tuple[Catalog, list[str], dict[int, str]]:
    """As `read_catalog`, for a table whose labels are read already. Failures are given by their row in the table."""
    splits = given_splits(table)
    blank = [""] * len(table.paths)
    listing_names = list(map(name_key, table.columns[table.require(settings.group)])) if settings.group else blank
    rooms = read_rooms(table, settings, listing_names)
    labellers = table.columns.get(table.find(LABELLED_BY_COLUMN) or "", blank)
    by_model = np.array([name_key(cell).startswith(BY_MODEL) for cell in labellers])

    if not settings.skip_missing:
        _require_files(table)
    white = settings.white if isinstance(settings, DataSettings) else "auto"
    test_rows = [] if (splits == TEST).all() else np.flatnonzero(splits == TEST).tolist()
    photos, problems = scan(table.paths, store, white, test_rows, _label_numbers(targets, len(table.paths)))
    notes = list(table.notes)
    _note_unreadable(table.paths, problems, notes)
    notes += photos.notes()
    if by_model.any():
        notes.append(
            f"{by_model.sum():,} of {len(by_model):,} images are model-labelled. Scores on them measure agreement "
            "with that model, not accuracy."
        )

    rows = np.array([row for row in range(len(table.paths)) if row not in problems])
    rooms = rooms[rows]
    group_names = _group_names([listing_names[row] for row in rows], rooms, photos.ids)
    groups = tie_together(group_names, photos.copy_sets())
    groups = tie_together(groups, np.where(rooms == NO_ROOM, len(table.paths) + np.arange(len(rows)), rooms))
    catalog = Catalog(
        photos=replace(photos, pad=pad),
        heads=heads,
        targets={name: values[rows] for name, values in targets.items()},
        groups=groups,
        splits=splits[rows],
        listings=np.unique(listing_names, return_inverse=True)[1][rows],
        rooms=rooms,
        model_labelled=by_model[rows],
        notes=notes,
    )
    return catalog, group_names, problems


def _group_names(listing_names: list[str], rooms: np.ndarray, image_ids: list[str]) -> list[str]:
    """The name from which each image's split is drawn: its listing's, or else its room's, or else its own id."""
    by_id = sorted(zip(image_ids, rooms.tolist(), strict=True))
    room_names = {room: image_id for image_id, room in by_id if room != NO_ROOM}
    return [
        listing or room_names.get(room, image_id)
        for listing, room, image_id in zip(listing_names, rooms, image_ids, strict=True)
    ]


def _label_numbers(targets: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
    """A number per row, which rows with equal labels share."""
    return np.array([zlib.crc32(b"".join(values[row].tobytes() for values in targets.values())) for row in range(rows)])


def _require_files(table: Table) -> None:
    fetch_all(table.paths)
    missing = [row for row, path in enumerate(table.paths) if is_missing(path)]
    if missing:
        raise BadInput(
            f"{len(missing)} of {len(table.paths)} images do not exist:\n  "
            + first_few([f"{table.paths[row]} ({table.where(row)})" for row in missing], 5, "\n  ")
            + "\nPaths are relative to the table, or to --root. Correct or delete these rows, or add --skip-missing."
        )


def _note_unreadable(paths: Sequence[Location], problems: dict[int, str], notes: list[str]) -> None:
    named = [f"{paths[row]} ({cause})" for row, cause in sorted(problems.items())]
    if len(named) > _MOST_UNREADABLE_SHARE * len(paths):
        raise BadInput(
            f"{len(named)} of {len(paths)} images cannot be read: {first_few(named, 3)}. Replace or remove them."
        )
    if named:
        notes.append(f"{len(named)} of {len(paths)} images cannot be read, and are left out: {first_few(named, 50)}")


def check_classes(catalog: Catalog, source: Location) -> None:
    """Raise `BadInput` if a head has too few classes to learn, or so many that it must hold ids."""
    for head in catalog.heads:
        examples = (catalog.targets[head.name] == 1).sum(axis=0)
        present = [name for name, count in zip(head.classes, examples, strict=True) if count]
        if len(present) < (1 if head.multi else 2):
            what = f"only one class, {present[0]!r}" if present else "no labelled image"
            raise BadInput(f"{source}: {head.name!r} has {what}. A classifier needs images of two classes or more.")
        if not head.multi and len(present) >= max(10, examples.sum() / 2):
            raise BadInput(
                f"{source}: {head.name!r} has {len(present)} different values in {examples.sum()} rows, so it holds "
                f"ids or numbers rather than classes. {NO_REGRESSION} Name a column of classes with --label."
            )


def check_trainable(catalog: Catalog, source: Location) -> None:
    """Raise `BadInput` unless each head can be trained and validated. Classes with no training image get a note."""
    check_classes(catalog, source)
    train = catalog.split("train")
    val = catalog.split("val")
    for head in catalog.heads:
        for name, part in (("training", train), ("validation", val)):
            if not (part.targets[head.name] != UNKNOWN).any():
                raise BadInput(
                    f"{source}: no {name} image has a label for {head.name!r}. Add images (in more groups, if you "
                    "use --group; copies of one photo count as one), or give a split column with train and val rows."
                )
        trained = (train.targets[head.name] == 1).any(axis=0)
        if trained.sum() < (1 if head.multi else 2):
            raise BadInput(
                f"{source}: too few classes of {head.name!r} have a training image. Add more images of each class, "
                "or give a split column."
            )
        if untrained := [name for name, seen in zip(head.classes, trained, strict=True) if not seen]:
            catalog.notes.append(f"{head.name!r} has no training image of: {first_few(untrained, 10)}")
