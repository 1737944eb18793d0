"""Photos without any label, as the only data of a run or an export."""

from dataclasses import replace

import numpy as np

from potstill.config import DataSettings
from potstill.data.catalog import Catalog, folder_photos
from potstill.data.cells import READERS
from potstill.data.image_names import is_image_file
from potstill.data.rooms import NO_ROOM
from potstill.data.shards import LABEL_SUFFIXES
from potstill.data.splits import NOT_GIVEN, assign_splits
from potstill.locations import is_hidden
from potstill.store import Store


def is_unlabelled(settings: DataSettings) -> bool:
    """Whether the source is named as `unlabelled` too, or is a folder of photos with no subfolder and no table."""
    source = settings.source
    if source in settings.unlabelled:
        return True
    if not source.is_dir() or settings.labels:
        return False
    entries = [path for path in source.iterdir() if not is_hidden(path.name)]
    suffixes = {path.suffix.lower() for path in entries}
    could_hold_labels = suffixes & {*READERS, *(f".{suffix}" for suffix in LABEL_SUFFIXES)} or any(
        p.is_dir() for p in entries
    )
    return any(map(is_image_file, entries)) and not could_hold_labels


def unlabelled_catalog(settings: DataSettings, store: Store) -> Catalog:
    """The photos of the source and of the `unlabelled` folders, with splits but without heads."""
    notes: list[str] = []
    photos = folder_photos(list(dict.fromkeys([settings.source, *settings.unlabelled])), store, notes, settings.white)
    photos = replace(photos, pad=settings.pad).take(np.unique(photos.fingerprints["id"], return_index=True)[1])
    groups, count = photos.copy_sets(), len(photos)
    splits = assign_splits(photos.ids, groups, np.full(count, NOT_GIVEN), settings.val_share, settings.test_share)
    return Catalog(
        photos,
        heads=(),
        targets={},
        groups=groups,
        splits=splits,
        listings=np.zeros(count, int),
        rooms=np.full(count, NO_ROOM),
        model_labelled=np.zeros(count, bool),
        notes=notes,
    )
