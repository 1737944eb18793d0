"""Which images of a data set may judge finished models. `evaluate` and `gate` both settle that here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from potstill.artifact import SEEN_FILE, Artifact
from potstill.config import DataSettings
from potstill.data.catalog import Catalog, build_catalog
from potstill.data.fingerprints import copies_any
from potstill.data.labels import UNKNOWN, read_labelled
from potstill.data.photos import scan
from potstill.data.rooms import NO_ROOM
from potstill.data.splits import TEST, given_splits, tie_together
from potstill.data.tables import Table
from potstill.errors import CannotMeasure
from potstill.spec import Head, name_key
from potstill.store import Store

# Enough to show whether the left-out images are harder than the judged ones.
_MOST_SEEN_KEPT = 1000


@dataclass(frozen=True)
class Holdout:
    """The images that judge, and an account of those that cannot."""

    judged: Catalog
    class_counts: dict[str, np.ndarray]
    """Per head, each class's images in the whole holdout, seen and unreadable ones included."""
    seen_count: int
    """How many images a model has seen, or share a group with one that it has."""
    unreadable_count: int
    """How many files are missing or cannot be decoded."""
    seen: Catalog
    """A fair sample of the seen images."""
    seen_by: list[np.ndarray]
    """Per model, which images of that sample it has seen."""

    @classmethod
    def of(cls, catalog: Catalog, seen_by: Sequence[np.ndarray] = ()) -> "Holdout":
        """Sort a holdout's readable images into judged and seen. `seen_by` says per model which ones it has seen."""
        seen = np.any([np.zeros(len(catalog), bool), *seen_by], axis=0)
        by_hash = np.argsort(catalog.photos.fingerprints["id"], kind="stable")
        sample = by_hash[seen[by_hash]][:_MOST_SEEN_KEPT]
        return cls(
            judged=catalog.take(np.flatnonzero(~seen)),
            class_counts={name: (targets == 1).sum(axis=0) for name, targets in catalog.targets.items()},
            seen_count=int(seen.sum()),
            unreadable_count=0,
            seen=catalog.take(sample),
            seen_by=[has_seen[sample] for has_seen in seen_by],
        )

    def counts(self) -> dict[str, int]:
        """The numbers of judged, seen and unreadable images, under their keys in a result."""
        return {"images": len(self.judged), "left_out_as_seen": self.seen_count, "unreadable": self.unreadable_count}

    def __str__(self) -> str:
        return describe_counts(self.counts())


def describe_counts(counts: Mapping[str, Any]) -> str:
    """The words in which every output gives a holdout's counts."""
    return "{images:,} images judged, {left_out_as_seen:,} left out as seen, {unreadable:,} unreadable".format(**counts)


def read_holdout(
    table: Table,
    settings: DataSettings,
    store: Store,
    heads: Sequence[Head],
    models: Sequence[Artifact],
    more_groups: Sequence[str] = (),
    doubted_rules: Collection[str] = (),
) -> Holdout:
    """Read the table's test split, or all rows if there is none, to judge these models with.

    `more_groups` are further columns that tie images together. `doubted_rules` is as for `read_labels`.
    """
    table, table_heads, all_targets = read_labelled(settings, heads, doubted_rules=doubted_rules, table=table)
    catalog, _, problems = build_catalog(table, table_heads, all_targets, settings, store, settings.pad)
    readable = np.array([row not in problems for row in range(len(table.paths))])
    for column in more_groups:
        names = [name_key(cell) or f"row {row}" for row, cell in enumerate(table.columns[table.require(column)])]
        catalog = replace(catalog, groups=tie_together(np.array(names)[readable], catalog.groups))

    splits = given_splits(table)
    wanted = splits == TEST if (splits == TEST).any() else np.ones(len(splits), bool)
    seen_by = [_seen_by(model, catalog, store) for model in models]
    labelled = [(targets != UNKNOWN).any(axis=1) for targets in catalog.targets.values()]
    counts_for_something = np.any([catalog.rooms != NO_ROOM, *labelled, *seen_by], axis=0)
    rows = np.flatnonzero(wanted[readable] & counts_for_something)
    holdout = replace(
        Holdout.of(catalog.take(rows), [has_seen[rows] for has_seen in seen_by]),
        class_counts={name: (targets[wanted] == 1).sum(axis=0) for name, targets in all_targets.items()},
        # By rows, since one broken placeholder can stand for many photos.
        unreadable_count=int(np.sum((wanted & ~readable) * (table.merged or 1))),
    )
    if not len(holdout.judged):
        raise CannotMeasure(
            f"{settings.source} has no labelled image that is new to the model ({holdout}). An image counts as seen "
            "if it was used in training or tuning, or shares a group with one that was. Give other images."
        )
    return holdout


def _seen_by(model: Artifact, catalog: Catalog, store: Store) -> np.ndarray:
    """Per image, whether the model has seen it, a copy of it, or another image of its group."""
    photos = catalog.photos
    white = model.manifest.spec.input.white
    if len(photos.deep) and white != photos.white:
        photos = scan(photos.paths, store, white)[0]  # Their fingerprints depend on how they are scaled.
    return np.isin(catalog.groups, catalog.groups[copies_any(photos.fingerprints, np.load(model.file(SEEN_FILE)))])
