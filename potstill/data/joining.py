"""Several labelled data sets as one catalog."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from potstill.config import DataSettings, HeadSettings, TableSettings
from potstill.data.catalog import Catalog, read_catalog, split_catalog
from potstill.data.fingerprints import copies_any
from potstill.data.labels import UNKNOWN
from potstill.data.rooms import NO_ROOM
from potstill.data.splits import SPLITS, TRAIN, tie_together
from potstill.errors import BadInput
from potstill.spec import Head, name_key
from potstill.store import Store


def joined_catalog(settings: DataSettings, rules: Mapping[str, HeadSettings], store: Store) -> Catalog:
    """The data set and its `others`, each split on its own, and all with one white level."""
    tables = [settings, *(settings.model_copy(update=dict(other)) for other in settings.others)]
    parts = [split_catalog(table, store, rules=rules) for table in tables]
    white = max((part.photos.white for part in parts if part.photos.white), default=None)
    for at, table in enumerate(tables):
        if parts[at].photos.white != white:
            parts[at] = split_catalog(table.model_copy(update={"white": white}), store, rules=rules)
    catalog = parts[0]
    for other, added in zip(settings.others, parts[1:], strict=True):
        clashes = [
            (added.splits != split) & copies_any(added.photos.fingerprints, catalog.split(name).photos.fingerprints)
            for name, split in SPLITS.items()
        ]
        catalog = join(catalog, _without(added, np.any(clashes, axis=0), other, "an image in another split"))
    return catalog


def stage_catalog(settings: TableSettings, clean: Catalog, store: Store) -> Catalog:
    """The images of an earlier training stage, all for training, with the heads of the `clean` data.

    Copies of held-out images are left out. Classes that the stage does not cover stay unknown in it.
    """
    scaled = DataSettings(**dict(settings), white=clean.photos.white or "auto")
    stage = read_catalog(scaled, store, clean.heads, pad=clean.photos.pad)[0]
    held_out = clean.photos.fingerprints[clean.splits != TRAIN]
    stage = _without(stage, copies_any(stage.photos.fingerprints, held_out), settings, "a held-out image")
    heads = tuple(head for head in clean.heads if head.name in stage.targets)
    targets = {}
    for head in heads:
        values = stage.targets[head.name][:, : len(head.classes)].copy()
        if not head.multi and (of_other_class := (values == 0).all(axis=1)).any():
            stage.notes.append(
                f"{of_other_class.sum()} images of {settings.source} have a class that {head.name!r} lacks."
            )
            values[of_other_class] = UNKNOWN
        values[:, ~(values == 1).any(axis=0)] = UNKNOWN
        targets[head.name] = values
    clean.notes.extend(stage.notes)
    stage = replace(stage, heads=heads, targets=targets).labelled().in_content_order()
    if len(stage) < 2:
        raise BadInput(f"{settings.source} has no labelled images beside the held-out ones. Give the stage other data.")
    return stage


def join(first: Catalog, second: Catalog) -> Catalog:
    """One catalog of both. Heads of one name are merged, and copies tie groups together across the two."""
    heads = _joined_heads(first.heads, second.heads)
    photos = first.photos + second.photos
    offset = first.groups.max() + 1

    def kept_apart(numbers: np.ndarray, later_numbers: np.ndarray) -> np.ndarray:
        return np.concatenate([numbers, np.where(later_numbers == NO_ROOM, NO_ROOM, later_numbers + numbers.max() + 1)])

    return Catalog(
        photos,
        heads,
        {head.name: np.concatenate([_targets_for(head, first), _targets_for(head, second)]) for head in heads},
        tie_together(np.concatenate([first.groups, second.groups + offset]), photos.copy_sets()),
        np.concatenate([first.splits, second.splits]),
        kept_apart(first.listings, second.listings),
        kept_apart(first.rooms, second.rooms),
        np.concatenate([first.model_labelled, second.model_labelled]),
        first.notes + second.notes,
    ).in_content_order()


def _without(catalog: Catalog, copies: np.ndarray, settings: TableSettings, what: str) -> Catalog:
    dropped = np.isin(catalog.groups, catalog.groups[copies])
    if dropped.any():
        catalog.notes.append(
            f"{dropped.sum()} images of {settings.source} copy {what}, or share a group with one, and are left out."
        )
    return catalog.take(np.flatnonzero(~dropped))


def _joined_heads(first: Sequence[Head], second: Sequence[Head]) -> tuple[Head, ...]:
    heads = {name_key(head.name): head for head in first}
    for head in second:
        joined = heads.setdefault(name_key(head.name), head)
        if joined.kind != head.kind:
            raise BadInput(
                f"The head {joined.name!r} is {joined.kind}-label in one data set and {head.kind}-label in another. "
                "Rename one with `labels: NEW=COLUMN`."
            )
        known = joined.positions()
        more = (name for name in head.classes if name_key(name) not in known)
        heads[name_key(head.name)] = joined.model_copy(update={"classes": (*joined.classes, *more)})
    return tuple(heads.values())


def _targets_for(head: Head, catalog: Catalog) -> np.ndarray:
    """A tag that a data set never uses may still be in its photos, whereas one class of a single-label head is all."""
    targets = np.full((len(catalog), len(head.classes)), UNKNOWN, np.int8)
    for source_head in catalog.heads:
        if name_key(source_head.name) != name_key(head.name):
            continue
        if not head.multi:
            targets[(catalog.targets[source_head.name] == 1).any(axis=1)] = 0
        targets[:, head.columns(source_head.classes)] = catalog.targets[source_head.name]
    return targets
