"""The store's size, and pruning it."""

import re
import shutil
import time
from collections import defaultdict
from pathlib import Path
from typing import TypedDict

from potstill.errors import BadInput, CannotMeasure
from potstill.store import KINDS, PAID_KIND, Store
from potstill.store.users import sole_use

# Only what potstill wrote is ever deleted, even if the store was pointed at a folder with other files.
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")


class KindUsage(TypedDict):
    """What one kind of stored work takes up."""

    entries: int
    """The number of entries."""
    bytes: int
    """Their size on disk."""


class StoreUsage(TypedDict):
    """What `potstill store` reports."""

    store: str
    """The store's folder."""
    bytes: int
    """The size of all entries."""
    kinds: dict[str, KindUsage]
    """The same by kind of work, such as `pixels` or `students`."""


def usage(store: Store) -> StoreUsage:
    """Count the store's entries and bytes."""
    kinds: dict[str, KindUsage] = defaultdict(lambda: {"entries": 0, "bytes": 0})
    for entry in _entries(store):
        kinds[entry.parent.name]["entries"] += 1
        kinds[entry.parent.name]["bytes"] += _size(entry)
    return {"store": str(store.root), "bytes": sum(kind["bytes"] for kind in kinds.values()), "kinds": dict(kinds)}


def prune(store: Store, keep_days: float = 0) -> int:
    """Delete the entries that were not used in the last `keep_days`. Returns the bytes freed."""
    if not keep_days >= 0:
        raise BadInput(f"--keep-days is {keep_days}. Give 0 or more.")
    freed = 0
    with sole_use(store.root) as is_sole_user:
        if not is_sole_user:
            raise CannotMeasure(f"Another potstill process is using {store.root}. Prune it when that one has finished.")
        for entry in _entries(store):
            if entry.parent.name != PAID_KIND and entry.stat().st_mtime <= time.time() - 86_400 * keep_days:
                freed += _size(entry)
                shutil.rmtree(entry)
                entry.with_suffix(".lock").unlink(missing_ok=True)
    return freed


def _entries(store: Store) -> list[Path]:
    paths = (entry for kind in KINDS for entry in store.root.glob(f"{kind}/*"))
    return [entry for entry in paths if _ENTRY.fullmatch(entry.name) and entry.is_dir()]


def _size(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
