"""Training, validation and test splits that stay put as the data grows."""

import hashlib
from collections.abc import Sequence

import numpy as np

from potstill.data.fingerprints import connect
from potstill.data.readers.table import MISSING_MARKS, SPLIT_COLUMN, Table
from potstill.data.split_names import says_unlabelled, split_called
from potstill.errors import BadInput

TRAIN, VAL, TEST = range(3)
NOT_GIVEN = LEFT_OUT = -1
NEVER_HELD_OUT = -2
"""Given for an image without labels. It trains, unless it is tied to other images."""
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}

_OUTSIZED_SHARE = 0.05
_OUTSIZED_FACTOR = 5


def given_splits(table: Table) -> np.ndarray:
    """Per row, the split that the table gives, or `NOT_GIVEN` or `NEVER_HELD_OUT`."""
    cells = table.columns.get(table.find(SPLIT_COLUMN) or "", [""] * len(table.paths))
    meanings = dict.fromkeys(("", *MISSING_MARKS), NOT_GIVEN)
    for cell in dict.fromkeys(cells):
        if split := split_called(cell):
            meanings[cell] = SPLITS[split]
        elif says_unlabelled(cell):
            meanings[cell] = NEVER_HELD_OUT
        elif cell not in meanings:
            raise BadInput(f"{table.where(cells.index(cell))}: the split is {cell!r}. Write train, val or test.")
    return np.array([meanings[cell] for cell in cells], int)


def tie_together(group_names: Sequence[str] | np.ndarray, copies: np.ndarray) -> np.ndarray:
    """A number per image, shared by images that are linked through a group or through copies."""
    _, groups = np.unique(group_names, return_inverse=True)
    count = groups.max() + 1
    return connect(count + copies.max() + 1, np.stack([groups, count + copies], axis=1))[groups]


def assign_splits(
    group_names: Sequence[str],
    ties: np.ndarray,
    given: np.ndarray,
    val_share: float,
    test_share: float,
    precedence: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """A split per image, or `LEFT_OUT` for one that leaks into a later split that the user gave.

    Tied images follow the group of the one that is highest in `precedence`, whose first array counts most.
    """
    draws = np.where(_most_per_tie(given, ties) == NEVER_HELD_OUT, 1.0, _draws(group_names, ties, precedence))
    given = np.maximum(given, NOT_GIVEN)
    hashed = np.select([draws < test_share, draws < test_share + val_share], [TEST, VAL], TRAIN)
    latest_given = _most_per_tie(given, ties)
    splits = np.where(latest_given == NOT_GIVEN, hashed, latest_given)
    splits[(given != NOT_GIVEN) & (given < latest_given)] = LEFT_OUT
    if not (given == VAL).any():
        splits[(splits == TRAIN) & (latest_given == TRAIN) & (draws < val_share)] = VAL
    # Few groups can all miss a split by chance. It then takes the training group that came nearest.
    for split in (VAL, TEST) if test_share and (given == NOT_GIVEN).all() else (VAL,):
        training = splits == TRAIN
        if not (splits == split).any() and len(set(ties[training])) > 1:
            splits[training & (draws == draws[training].min())] = split
    return splits


def _draws(group_names: Sequence[str], ties: np.ndarray, precedence: Sequence[np.ndarray]) -> np.ndarray:
    """A number from 0 to 1 that tied images share, spread evenly however many are tied."""
    names, name_of = np.unique(np.array(group_names, object), return_inverse=True)
    draws = np.array([_stable_draw(name) for name in names])[name_of]
    # A leader is chosen without regard to its draw: the highest of several would nearly always mean training.
    lots = np.array([_stable_draw(f"leader {name}") for name in names])[name_of]
    order = np.lexsort((lots, *reversed(precedence)))
    leaders = order[_most_per_tie(np.argsort(order), ties)]
    # A placeholder picture can tie much of the data together, which would swamp a held-out split and starve training.
    sizes = np.bincount(ties)
    outsized = sizes > max(_OUTSIZED_SHARE * len(ties), _OUTSIZED_FACTOR * sizes[sizes > 0].mean())
    joins_groups = _most_per_tie(name_of != name_of[leaders], ties)
    return np.where(outsized[ties] & joins_groups, 1.0, draws[leaders])


def _stable_draw(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6]) / 2**48


def _most_per_tie(values: np.ndarray, ties: np.ndarray) -> np.ndarray:
    most = np.full(ties.max() + 1, values.min())
    np.maximum.at(most, ties, values)
    return most[ties]
