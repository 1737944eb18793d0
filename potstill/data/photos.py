"""Image files known by their content, and their decoded pixels in the store."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from potstill.data.fingerprints import FINGERPRINT, fingerprint
from potstill.data.images import DECODER_VERSION, decode, read
from potstill.data.parallel import chunks, parallel_map
from potstill.errors import BadInput, UnreadableImage
from potstill.progress import progress
from potstill.store import Rows, Store, make_key

_CHUNK = 16


@dataclass(frozen=True)
class Photos:
    paths: Sequence[Path]
    fingerprints: np.ndarray
    pad: bool = False
    """Whether they are made square by padding instead of stretching."""

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: "Photos") -> "Photos":
        return Photos([*self.paths, *other.paths], np.concatenate([self.fingerprints, other.fingerprints]), self.pad)

    @cached_property
    def ids(self) -> list[str]:
        return self.fingerprints["id"].astype(str).tolist()

    @property
    def decoding(self) -> tuple[object, ...]:
        """What their pixels depend on besides content and size, for store keys."""
        return (DECODER_VERSION, "padded") if self.pad else (DECODER_VERSION,)

    def take(self, rows: np.ndarray) -> "Photos":
        return Photos([self.paths[row] for row in rows], self.fingerprints[rows], self.pad)

    def first_pixels(self, count: int, size: int, store: Store) -> np.ndarray:
        """Of at most `count` photos, without decoding the others."""
        return self.take(np.arange(min(len(self), count))).pixels(size, store)[:]

    def pixels(self, size: int, store: Store) -> Rows:
        ids = self.ids

        def decode_chunk(rows: list[int]) -> np.ndarray:
            return np.stack([decode(_read_unchanged(self.paths[row], ids[row]), size, self.pad) for row in rows])

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            return parallel_map(decode_chunk, chunks(missing, _CHUNK))

        return store.rows("pixels", make_key(*self.decoding, size), ids, compute, f"Decoding at {size} px")


def scan(paths: Sequence[Path], store: Store) -> tuple[Photos, dict[int, str]]:
    """The readable photos, and the cause for each position whose file is not."""
    problems: dict[int, str] = {}

    def identify(rows: list[int]) -> dict[int, str]:
        found = {}
        for row in rows:
            try:
                found[row] = _content_id(read(paths[row]))
            except UnreadableImage as error:
                problems[row] = str(error)
        return found

    ids: dict[int, str] = {}
    with progress("Reading images", len(paths)) as advance:
        for found in parallel_map(identify, chunks(range(len(paths)), _CHUNK)):
            ids |= found
            advance(len(found))
    rows = list(ids)

    def try_fingerprint(row: int) -> np.ndarray:
        try:
            return fingerprint(_read_unchanged(paths[row], ids[row]), ids[row])
        except UnreadableImage:
            return np.zeros((), FINGERPRINT)

    def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
        return parallel_map(lambda part: np.stack([try_fingerprint(rows[at]) for at in part]), chunks(missing, _CHUNK))

    stored = store.rows("fingerprints", make_key(DECODER_VERSION), list(ids.values()), compute, "Checking images")
    fingerprints = stored[:] if rows else np.empty(0, FINGERPRINT)
    # A failure is tried again on every run: it gives the cause, and an extra installed since may have cured it.
    for position in np.flatnonzero(fingerprints["id"] == b""):
        row = rows[position]
        try:
            fingerprints[position] = fingerprint(paths[row], ids[row])
        except UnreadableImage as error:
            problems[row] = str(error)
    readable = np.flatnonzero(fingerprints["id"] != b"")
    return Photos([paths[rows[position]] for position in readable], fingerprints[readable]), problems


def _content_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read_unchanged(path: Path, image_id: str) -> bytes:
    """Other bytes must never be stored under this id: every later run would trust them."""
    try:
        content = read(path)
    except UnreadableImage as error:
        raise BadInput(f"{path} can no longer be read ({error}). Run the command again.") from error
    if _content_id(content) != image_id:
        raise BadInput(f"{path} changed while potstill was working. Run the command again.")
    return content
