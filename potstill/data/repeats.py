"""Photos that a table lists in several rows: once for each tag, or by mistake."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from potstill.data.readers.table import SPLIT_COLUMN, UNKNOWN, Table
from potstill.data.split_names import UNLABELLED_SPLIT
from potstill.spec import name_key

# Up to this many photos, or this share of them, differing labels are slips.
_MOST_SLIPS, _MOST_SLIPS_SHARE = 3, 0.05
_LEAST_TAGGED_SHARE = 1 / 3


def first_rows(table: Table) -> np.ndarray:
    """For each row, the first row that names the same file."""
    first: dict[object, int] = {}
    return np.array([first.setdefault(path, row) for row, path in enumerate(table.paths)])


def judge_repeats(photos: np.ndarray, labels: Sequence[str], column: str) -> Literal["tags", "slips", "unclear"]:
    """Why photos have rows with different labels. `photos` are the `first_rows`, and an empty label is none.

    A table with one row for each tag has many such photos, and no reason to say the same thing twice.
    """
    by_photo = defaultdict(list)
    for row in np.flatnonzero(np.bincount(photos)[photos] > 1).tolist():
        if labels[row]:
            by_photo[photos[row]].append(labels[row])
    counts = Counter(len(set(found)) > 1 for found in by_photo.values() if len(found) > 1)
    differing, agreeing, total = counts[True], counts[False], len(np.unique(photos))
    if differing > agreeing and name_key(column) in ("tag", "tags"):
        return "tags"
    if differing <= max(_MOST_SLIPS, _MOST_SLIPS_SHARE * total):
        return "slips"
    if differing < _LEAST_TAGGED_SHARE * total:
        return "slips" if agreeing >= differing else "unclear"
    return "tags" if 4 * agreeing <= differing else "unclear"


def settle(targets: np.ndarray, photos: np.ndarray, multi: bool, add_up: bool) -> np.ndarray:
    """Give all rows of a photo the same targets, in place. Returns the first rows of the photos with a conflict.

    With `add_up`, each row adds a tag. Otherwise the majority decides, and a tie is not labelled.
    """
    rows = np.flatnonzero(np.bincount(photos)[photos] > 1)
    rows = rows[np.argsort(photos[rows], kind="stable")]
    if not len(rows):
        return rows
    firsts, starts, photo_of = np.unique(photos[rows], return_index=True, return_inverse=True)
    if add_up:
        targets[rows] = np.maximum.reduceat(targets[rows], starts)[photo_of]
        return firsts[:0]
    votes_for, votes_against = (np.add.reduceat(targets[rows] == value, starts, dtype=np.int32) for value in (1, 0))
    settled = np.where(votes_for == votes_against, UNKNOWN, votes_for > votes_against).astype(np.int8)
    if not multi:
        settled[~(settled == 1).any(axis=1)] = UNKNOWN
    targets[rows] = settled[photo_of]
    return firsts[((votes_for > 0) & (votes_against > 0)).any(axis=1)]


def without_repeats(
    table: Table, targets: Mapping[str, np.ndarray], keep_apart: Sequence[str], tag_columns: Sequence[str]
) -> tuple[Table, dict[str, np.ndarray]]:
    """One row for each photo, once its targets are settled.

    Rows that differ in the split or in a column of `keep_apart` all stay: they tie groups together, or show a leak.
    In `tag_columns`, each of a photo's rows adds a tag.
    """
    photos = first_rows(table)
    repeated = np.bincount(photos)[photos] > 1
    if not repeated.any():
        return table, dict(targets)
    split_column = table.find(SPLIT_COLUMN) or SPLIT_COLUMN
    splits = list(table.columns.get(split_column, [""] * len(photos)))
    # A photo whose rows cancel out can judge nothing, but the ensemble can still label it.
    unlabelled = np.all([(values == UNKNOWN).all(axis=1) for values in targets.values()], axis=0)
    for row in np.flatnonzero(repeated & unlabelled).tolist():
        splits[row] = splits[row] or UNLABELLED_SPLIT
    table = replace(table, columns=table.columns | {split_column: splits})
    first: dict[tuple[object, ...], int] = {}
    keys = zip(photos.tolist(), splits, *(table.columns[name] for name in keep_apart), strict=True)
    kept_rows = [first.setdefault(key, row) for row, key in enumerate(keys)]
    # Rows that each add another tag list their photo once between them.
    merged = dict.fromkeys(kept_rows, 1)
    tags = [table.columns[name] for name in tag_columns]
    for (row, *_), count in Counter(zip(kept_rows, *tags, strict=True)).items():
        merged[row] = max(merged[row], count)
    rows = list(merged)
    if len(rows) < len(photos):
        table.notes.append(f"{len(photos):,} rows name {len(np.unique(photos)):,} photos. Each photo counts once.")
    table = replace(table.take(rows), merged=list(merged.values()))
    return table, {name: values[rows] for name, values in targets.items()}
