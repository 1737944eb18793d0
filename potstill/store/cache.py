"""The store's two kinds of content: folders that are built once, and arrays with one row per image."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

from potstill.progress import progress, say
from potstill.store.digests import folder_hashes, make_key
from potstill.store.files import locked
from potstill.store.shards import Rows, index_shards, write_shard, write_shards
from potstill.store.users import join_users

PAID_KIND = "answers"
"""What an endpoint answered. It cannot be computed again, so it is never pruned."""
KINDS = (
    "pixels",
    "fingerprints",
    "features",
    "texts",
    "probes",
    "teachers",
    "students",
    "embeddings",
    "rooms",
    "candidates",
    "onnx",
    "engines",
    "demo",
    "sources",
    "copies",
    PAID_KIND,
)


class Store:
    """A cache of finished work on disk, in `root`, or else in `POTSTILL_STORE` or the user's cache folder.

    Of several `processes` that ask for the same rows, each with its own `rank`, each computes a part.
    """

    def __init__(self, root: Path | None = None, rank: int = 0, processes: int = 1) -> None:
        self.rank = rank
        self.processes = processes
        self.root = root or Path(os.environ.get("POTSTILL_STORE") or platformdirs.user_cache_dir("potstill"))

    @classmethod
    def shared_or_temporary(cls) -> "Store":
        """The user's store, or a temporary one if that cannot be written. For commands that only use a model."""
        store = cls()
        try:
            join_users(store.root)
        except OSError:
            return cls(_temporary_root())
        return store

    def entry(self, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """The folder for `key`, made by `build` if it is missing or damaged.

        `build` may find what an interrupted build left in its folder, and go on from there.
        """
        folder = self.folder(kind, key)
        with locked(folder):
            if folder.exists() and not _is_intact(folder):
                say(f"A store entry is damaged, and is computed again: {folder}")
                shutil.rmtree(folder)
            if not folder.exists():
                partial = folder.with_name(f"{key}.partial")
                partial.mkdir(exist_ok=True)
                build(partial)
                (partial / ".hashes").write_text(json.dumps(folder_hashes(partial)))
                partial.rename(folder)
        return folder

    def digest(self, entry: Path) -> str:
        """A hash of an entry's content. Its key only says how it was made, and a GPU does not repeat itself exactly."""
        return make_key((entry / ".hashes").read_text())

    def rows(
        self, kind: str, key: str, ids: Sequence[str], compute: Callable[[np.ndarray], Iterable[np.ndarray]], label: str
    ) -> Rows:
        """One array per id. `compute` gets the positions of the ids not yet stored, and yields batches of rows."""
        folder = self.folder(kind, key)
        # Shards never change, so a run that finds all its rows need not wait for one that is adding others.
        wanted = set(ids)
        index = index_shards(folder, wanted)
        if len(index.places) == len(wanted):
            return index.rows(ids)
        folder.mkdir(parents=True, exist_ok=True)
        # Each process starts with its own part, and then does any part that no other process has taken.
        for turn in range(self.processes):
            part = (self.rank + turn) % self.processes
            with locked(folder / f"part-{part}-of-{self.processes}"):
                stored = index_shards(folder, wanted).places
                positions = range(part, len(ids), self.processes)
                missing = {ids[position]: position for position in positions if ids[position] not in stored}
                if missing:
                    with progress(label, len(missing)) as advance:
                        write_shards(folder, list(missing), compute(np.array(list(missing.values()))), advance)
        return index_shards(folder, wanted).rows(ids)

    def find_rows(self, kind: str, key: str, ids: Sequence[str]) -> dict[str, np.ndarray]:
        """The stored arrays by id, for work that may leave some ids without one."""
        index = index_shards(self.folder(kind, key), set(ids))
        return dict(zip(index.places, index.rows(index.places)[:], strict=True))

    def add_rows(self, kind: str, key: str, rows: dict[str, np.ndarray]) -> None:
        """Store one array per id."""
        if rows:
            folder = self.folder(kind, key)
            folder.mkdir(parents=True, exist_ok=True)
            write_shard(folder, list(rows), np.stack(list(rows.values())))

    def folder(self, kind: str, key: str) -> Path:
        """The folder for a key, which is marked as used now so that pruning keeps it."""
        assert kind in KINDS
        join_users(self.root)
        folder = self.root / kind / key
        with suppress(OSError):
            os.utime(folder)
        return folder


@cache
def _temporary_root() -> Path:
    root = Path(tempfile.mkdtemp(prefix="potstill-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _is_intact(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / ".hashes").read_text()) == folder_hashes(folder))
    except (OSError, ValueError):
        return False
