"""Finished work, kept under keys made from settings and content digests, and shared by all of a user's runs."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from pydantic_core import to_jsonable_python

from potstill.progress import progress, say

# A shard is closed at either limit, which bounds both the memory held and the work that a crash can lose.
_SHARD_BYTES = 64 * 2**20
_SHARD_SECONDS = 30.0
_OPENING = threading.Lock()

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
    "rooms",
    "candidates",
    "onnx",
    "engines",
    "demo",
    "sources",
    PAID_KIND,
)

_ANNOUNCED: dict[Path, Any] = {}


def make_key(*parts: Any) -> str:
    text = json.dumps(to_jsonable_python(parts), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_hashes(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file below a folder, by its path in it. Hidden files are left out."""
    files = (path for path in sorted(folder.rglob("[!.]*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock that belongs to `path`. The system frees it when its holder dies."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f"{path.name}.lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        say(f"Waiting for another potstill process that is writing {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _mapped(shard: Path) -> np.ndarray:
    # NumPy reads the header with Python's parser, which in some 3.11 releases fails when two threads are in it.
    with _OPENING:
        return np.load(shard, mmap_mode="r")


@dataclass(frozen=True)
class Rows:
    """One stored array per image, in the order asked for. Indexing reads only the rows that it names."""

    shards: Sequence[Path]
    shard_of_row: np.ndarray
    offset_of_row: np.ndarray

    def __len__(self) -> int:
        return len(self.shard_of_row)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(self.shards, self.shard_of_row[rows], self.offset_of_row[rows])

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        shards, offsets = self.shard_of_row[rows], self.offset_of_row[rows]
        found = np.empty(0)
        for at, shard in enumerate(np.unique(shards)):
            # Mapped only for this read, so that neither open files nor resident pages pile up with the data set.
            stored = _mapped(self.shards[shard])
            found = found if at else np.empty((len(shards), *stored.shape[1:]), stored.dtype)
            found[shards == shard] = stored[offsets[shards == shard]]
        return found

    def batches(self, size: int) -> Iterator[np.ndarray]:
        return (self[start : start + size] for start in range(0, len(self), size))


class Store:
    def __init__(self, root: Path | None = None, rank: int = 0, processes: int = 1) -> None:
        """Processes that ask for the same rows share the work, if each has its own `rank`."""
        self.rank, self.processes = rank, processes
        self.root = root or Path(os.environ.get("POTSTILL_STORE") or platformdirs.user_cache_dir("potstill"))

    @classmethod
    def shared_or_temporary(cls) -> "Store":
        """The user's store, or a temporary one if that cannot be written. For commands that only use a model."""
        store = cls()
        try:
            store._join_users()
        except OSError:
            return cls(_temporary_root())
        return store

    def entry(self, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """The folder for `key`, made by `build` if it is missing or damaged.

        `build` may find what an interrupted build left in its folder, and go on from there.
        """
        folder = self._folder(kind, key)
        with locked(folder):
            if folder.exists() and not _is_intact(folder):
                say(f"Redoing a damaged store entry: {folder}")
                shutil.rmtree(folder)
            if not folder.exists():
                partial = folder.with_name(f"{key}.partial")
                partial.mkdir(exist_ok=True)
                build(partial)
                (partial / ".hashes").write_text(json.dumps(folder_hashes(partial)))
                partial.rename(folder)
        return folder

    def digest(self, entry: Path) -> str:
        """Of an entry's content. Its key only says how it was made, and a GPU does not repeat itself bit for bit."""
        return make_key((entry / ".hashes").read_text())

    def rows(
        self, kind: str, key: str, ids: Sequence[str], compute: Callable[[np.ndarray], Iterable[np.ndarray]], label: str
    ) -> Rows:
        """One array per id. `compute` gets the positions of the ids not yet stored, and yields batches of rows."""
        folder = self._folder(kind, key)
        # Shards never change, so a run that finds all its rows need not wait for one that is adding others.
        wanted = set(ids)
        shards, places = _index(folder, wanted)
        if len(places) < len(wanted):
            folder.mkdir(parents=True, exist_ok=True)
            # Each process starts with its own part, and then does any part that no other process has taken.
            for turn in range(self.processes):
                part = (self.rank + turn) % self.processes
                with locked(folder / f"part-{part}-of-{self.processes}"):
                    places = _index(folder, wanted)[1]
                    own = list(enumerate(ids))[part :: self.processes]
                    if missing := {image: position for position, image in own if image not in places}:
                        with progress(label, len(missing)) as advance:
                            _write_shards(folder, list(missing), compute(np.array(list(missing.values()))), advance)
            shards, places = _index(folder, wanted)
        found = np.array([places[image] for image in ids], np.int64).reshape(-1, 2)
        return Rows(shards, found[:, 0], found[:, 1])

    def find_rows(self, kind: str, key: str, ids: Sequence[str]) -> dict[str, np.ndarray]:
        """The stored arrays by id, for work that may leave some ids without one."""
        shards, places = _index(self._folder(kind, key), set(ids))
        found = np.array(list(places.values()), np.int64).reshape(-1, 2)
        return dict(zip(places, Rows(shards, found[:, 0], found[:, 1])[:], strict=True))

    def add_rows(self, kind: str, key: str, rows: dict[str, np.ndarray]) -> None:
        """Store one array per id."""
        if rows:
            (folder := self._folder(kind, key)).mkdir(parents=True, exist_ok=True)
            _write_shards(folder, list(rows), [np.stack(list(rows.values()))], lambda _: None)

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Yield whether no other process uses the store. None can start to meanwhile."""
        from filelock import FileLock, Timeout

        with locked(self.root / "users"):
            try:
                for path in set(self.root.glob("users/*.lock")) - {Path(_announce(self.root).lock_file)}:
                    with FileLock(path, timeout=0):
                        path.unlink()
            except Timeout:
                yield False
            else:
                yield True

    def _folder(self, kind: str, key: str) -> Path:
        """Marked as used now, for pruning."""
        assert kind in KINDS
        self._join_users()
        with suppress(OSError):
            os.utime(self.root / kind / key)
        return self.root / kind / key

    def _join_users(self) -> None:
        if self.root not in _ANNOUNCED:
            with locked(self.root / "users"):
                _announce(self.root)


@cache
def _temporary_root() -> Path:
    root = Path(tempfile.mkdtemp(prefix="potstill-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _announce(root: Path) -> Any:
    """The lock that says, for as long as this process lives, that it uses the store."""
    from filelock import FileLock

    if root not in _ANNOUNCED:
        path = root / "users" / f"{uuid.uuid4().hex}.lock"
        lock = FileLock(path, thread_local=False)
        lock.acquire()
        _ANNOUNCED[root] = lock
        atexit.register(path.unlink, missing_ok=True)
    return _ANNOUNCED[root]


def _is_intact(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / ".hashes").read_text()) == folder_hashes(folder))
    except (OSError, ValueError):
        return False


def _index(folder: Path, wanted: set[str]) -> tuple[list[Path], dict[str, tuple[int, int]]]:
    """The shards that hold wanted ids, and each such id's shard and row."""
    shards: list[Path] = []
    places: dict[str, tuple[int, int]] = {}
    for listing in sorted(folder.glob("*.ids")):
        shard = listing.with_suffix(".npy")
        try:
            ids = listing.read_text().split()
            if wanted.isdisjoint(ids):
                continue
            whole = _is_whole(shard, "\n".join(ids), shard.stat().st_mtime_ns)
        except (OSError, ValueError, EOFError):
            whole = False
        if whole:
            places |= {image: (len(shards), offset) for offset, image in enumerate(ids) if image in wanted}
            shards.append(shard)
        else:
            say(f"Redoing a damaged store entry: {shard}")
            listing.unlink(missing_ok=True)
            shard.unlink(missing_ok=True)
    return shards, places


@cache
def _is_whole(shard: Path, listing: str, _changed: int) -> bool:
    """A shard's name ends in the checksum of its rows and ids. Those of release 0.1 have none."""
    rows, checksum = _mapped(shard), shard.stem.partition("-")[2]
    return len(rows) == len(listing.split()) and (not checksum or checksum == _checksum(rows, listing))


def _checksum(rows: np.ndarray, listing: str) -> str:
    return f"{zlib.crc32(rows.tobytes(), zlib.crc32(listing.encode())):08x}"


def _write_shards(folder: Path, ids: list[str], batches: Iterable[np.ndarray], advance: Callable[[int], None]) -> None:
    pending: list[np.ndarray] = []
    written, opened = 0, time.monotonic()

    def close_shard() -> None:
        nonlocal written, opened
        rows = np.concatenate(pending)
        pending.clear()
        own_ids = "\n".join(ids[written : written + len(rows)])
        shard = folder / f"{uuid.uuid4().hex}-{_checksum(rows, own_ids)}.npy"
        with replacing(shard) as partial, partial.open("wb") as file:
            np.save(file, rows)
        # A shard counts only once its list of ids is there.
        with replacing(shard.with_suffix(".ids")) as listing:
            listing.write_text(own_ids)
        written, opened = written + len(rows), time.monotonic()

    try:
        for batch in batches:
            pending.append(batch)
            advance(len(batch))
            if len(pending) * batch.nbytes >= _SHARD_BYTES or time.monotonic() - opened >= _SHARD_SECONDS:
                close_shard()
    finally:
        if pending:
            close_shard()
