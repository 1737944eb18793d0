"""One array per id, kept in shards: `.npy` files that never change, each with an `.ids` file that lists its rows."""

import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from potstill.progress import say
from potstill.store.files import replacing

# A shard is closed at either limit, which bounds both the memory held and the work that a crash can lose.
_SHARD_BYTES = 64 * 2**20
_SHARD_SECONDS = 30.0


@dataclass(frozen=True)
class Rows:
    """One stored array per image, in the order asked for. Indexing reads only the rows that it names."""

    shards: Sequence[Path]
    shard_of_row: np.ndarray
    offset_of_row: np.ndarray

    def __len__(self) -> int:
        return len(self.shard_of_row)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        """Select rows without reading them."""
        return Rows(self.shards, self.shard_of_row[rows], self.offset_of_row[rows])

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        shards = self.shard_of_row[rows]
        offsets = self.offset_of_row[rows]
        values = np.empty(0)
        for number, shard in enumerate(np.unique(shards)):
            # Mapped only for this read, so that neither open files nor resident pages pile up with the data set.
            stored = np.load(self.shards[shard], mmap_mode="r")
            if number == 0:
                values = np.empty((len(shards), *stored.shape[1:]), stored.dtype)
            values[shards == shard] = stored[offsets[shards == shard]]
        return values

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """Read all rows in order, `size` at a time."""
        return (self[start : start + size] for start in range(0, len(self), size))


@dataclass(frozen=True)
class ShardIndex:
    """Where the rows of some ids are stored."""

    shards: list[Path]
    places: dict[str, tuple[int, int]]
    """For each id that is stored, its shard's position in `shards` and its row there."""

    def rows(self, ids: Iterable[str]) -> Rows:
        """The rows of these ids, all of which must be stored."""
        places = np.array([self.places[row_id] for row_id in ids], np.int64).reshape(-1, 2)
        return Rows(self.shards, places[:, 0], places[:, 1])


def index_shards(folder: Path, wanted: set[str]) -> ShardIndex:
    """Find the wanted ids in a folder of shards. A damaged shard is deleted, so that its rows are computed again."""
    shards: list[Path] = []
    places: dict[str, tuple[int, int]] = {}
    for listing in sorted(folder.glob("*.ids")):
        shard = listing.with_suffix(".npy")
        try:
            ids = listing.read_text().split()
            if wanted.isdisjoint(ids):
                continue
            is_whole = _is_whole(shard, "\n".join(ids), shard.stat().st_mtime_ns)
        except (OSError, ValueError, EOFError):
            is_whole = False
        if is_whole:
            places |= {row_id: (len(shards), offset) for offset, row_id in enumerate(ids) if row_id in wanted}
            shards.append(shard)
        else:
            say(f"A store entry is damaged, and is computed again: {shard}")
            listing.unlink(missing_ok=True)
            shard.unlink(missing_ok=True)
    return ShardIndex(shards, places)


def write_shards(folder: Path, ids: list[str], batches: Iterable[np.ndarray], advance: Callable[[int], None]) -> None:
    """Store batches of rows, one row per id. The finished batches are kept even if a later one raises."""
    pending: list[np.ndarray] = []
    written = 0
    opened_at = time.monotonic()

    def close_shard() -> None:
        nonlocal written, opened_at
        rows = np.concatenate(pending)
        pending.clear()
        write_shard(folder, ids[written : written + len(rows)], rows)
        written += len(rows)
        opened_at = time.monotonic()

    try:
        for batch in batches:
            pending.append(batch)
            advance(len(batch))
            if len(pending) * batch.nbytes >= _SHARD_BYTES or time.monotonic() - opened_at >= _SHARD_SECONDS:
                close_shard()
    finally:
        if pending:
            close_shard()


def write_shard(folder: Path, ids: list[str], rows: np.ndarray) -> None:
    """Store one row per id in a new shard, whose name ends in the checksum of both."""
    listing = "\n".join(ids)
    shard = folder / f"{uuid.uuid4().hex}-{_checksum(rows, listing)}.npy"
    with replacing(shard) as partial, partial.open("wb") as file:
        np.save(file, rows)
    # A shard counts only once its list of ids is there.
    with replacing(shard.with_suffix(".ids")) as partial:
        partial.write_text(listing)


@cache
def _is_whole(shard: Path, listing: str, _modified_ns: int) -> bool:
    """The modification time is an argument so that a changed shard is checked again."""
    rows = np.load(shard, mmap_mode="r")
    return len(rows) == len(listing.split()) and shard.stem.endswith(f"-{_checksum(rows, listing)}")


def _checksum(rows: np.ndarray, listing: str) -> str:
    return f"{zlib.crc32(rows.tobytes(), zlib.crc32(listing.encode())):08x}"
