"""Image files known by their content, and their decoded pixels in the store."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import Literal

import numpy as np

from potstill.data.decoding import inspect
from potstill.data.depth import choose_white, white_notes
from potstill.data.fingerprints import FINGERPRINT, FINGERPRINT_SIZE, connect, copy_sets, fingerprint, mark_look_alikes
from potstill.data.images import DECODER_VERSION, decode, read
from potstill.data.look_alikes import EVIDENCE, evidence_of, sort_out
from potstill.data.parallel import fetched_ahead, parallel_map
from potstill.errors import BadInput, UnreadableImage
from potstill.locations import Location
from potstill.locations.remote import Url
from potstill.progress import progress
from potstill.spec import Resizing
from potstill.store import Rows, Store, make_key

White = float | Literal["auto"] | None
"""A white level for images of more than 8 bits: a value, one inspection from the images, or none."""

TRAITS = np.dtype([("area", "<i8"), ("bytes", "<i8"), ("level", "<f4"), ("picture", "S32")])
"""What `scan` learns of a file. `level` is NaN for 8 bits, and `picture` is an id that all copies of a photo share."""

_SCANNED = np.dtype([("fingerprint", FINGERPRINT), ("traits", TRAITS), ("evidence", EVIDENCE)])
_CHUNK = 16


@dataclass(frozen=True)
class Photos:
    """Readable image files, and how they become pixels."""

    paths: Sequence[Location]
    fingerprints: np.ndarray
    pad: bool = False
    """Whether they are made square by padding instead of stretching."""
    white: float | None = None
    """The value that becomes 255 in those of more than 8 bits."""
    scanned_traits: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: "Photos") -> "Photos":
        fingerprints = np.concatenate([self.fingerprints, other.fingerprints])
        traits = np.concatenate([self.traits, other.traits])
        return Photos([*self.paths, *other.paths], fingerprints, self.pad, self.white or other.white, traits)

    @cached_property
    def ids(self) -> list[str]:
        """Each photo's content hash, as text."""
        return self.fingerprints["id"].astype(str).tolist()

    @cached_property
    def traits(self) -> np.ndarray:
        """`TRAITS` for each photo. Photos that were not scanned count as 8-bit pictures of their own."""
        if self.scanned_traits is not None:
            return self.scanned_traits
        traits = np.zeros(len(self), TRAITS)
        traits["level"], traits["picture"] = np.nan, self.fingerprints["id"]
        return traits

    @property
    def deep(self) -> np.ndarray:
        """The rows of the photos with more than 8 bits."""
        return np.flatnonzero(~np.isnan(self.traits["level"]))

    @property
    def decoding(self) -> tuple[int, bool, float | None]:
        """What their pixels depend on besides content and size, for store keys."""
        return DECODER_VERSION, self.pad, self.white

    def take(self, rows: np.ndarray) -> "Photos":
        """The photos at these positions."""
        paths = [self.paths[row] for row in rows]
        return Photos(paths, self.fingerprints[rows], self.pad, self.white, self.traits[rows])

    def copy_sets(self) -> np.ndarray:
        """A number for each photo, which its copies share, also among look-alikes."""
        sets = copy_sets(self.fingerprints)
        pictures = np.unique(self.traits["picture"], return_inverse=True)[1]
        return connect(2 * len(self), np.stack([sets, len(self) + pictures], axis=1))[sets]

    def notes(self) -> list[str]:
        """How those of more than 8 bits are scaled, for the user to read."""
        return white_notes(self.traits["level"][self.deep], self.white)

    def first_pixels(self, count: int, size: int, store: Store, resizing: Resizing | None = None) -> np.ndarray:
        """The pixels of the first `count` photos, without decoding the others."""
        return self.take(np.arange(min(len(self), count))).pixels(size, store, resizing)[:]

    def pixels(self, size: int, store: Store, resizing: Resizing | None = None) -> Rows:
        """Each photo as (size, size, 3) uint8, decoded once and then kept in the store."""
        key = make_key(*self.decoding, (size, resizing) if resizing else size)
        decoded = partial(decode, size=size, pad=self.pad, white=self.white, resizing=resizing)
        return _stored(self, "pixels", key, decoded, f"Decoding at {size} px", store)


def scan(
    paths: Sequence[Location],
    store: Store,
    white: White = "auto",
    test_rows: Sequence[int] = (),
    classes: np.ndarray | None = None,
) -> tuple[Photos, dict[int, str]]:
    """The readable photos, and the cause for each position whose file is not.

    Fingerprints of images of more than 8 bits depend on `white`. To compare them with a model's, give the model's.
    The images at the positions `test_rows` have no say in finding it. `classes` has a number per path, which
    equal labels share. It helps to tell copies from look-alikes.
    """
    problems: dict[int, str] = {}
    fetch_all(paths)
    ids = _content_ids(paths, problems)
    scanned, readable_rows = _scan_readable(paths, ids, store, problems)
    photos = _photos_of([paths[row] for row in readable_rows], scanned)
    deep = photos.take(photos.deep)
    if white == "auto":
        voters = deep.take(np.flatnonzero(~np.isin(readable_rows[photos.deep], test_rows)))
        white = choose_white(voters.traits["level"][np.unique(voters.fingerprints["id"], return_index=True)[1]])
    if white is not None and len(deep):
        scanned[photos.deep] = _described_at(white, deep, store)
    _find_copies(scanned, np.zeros(len(scanned), int) if classes is None else classes[readable_rows])
    return replace(_photos_of(photos.paths, scanned), white=white), problems


def fetch_all(paths: Sequence[Location]) -> None:
    """Bring the files behind URLs into the store, many at once. Those that it has are fetched only if they changed."""

    def fetch(url: Url) -> tuple[None, int]:
        url.fetch()
        return None, 0

    urls = [path for path in paths if isinstance(path, Url) and not path.was_tried]
    with progress("Fetching images", len(urls)) as advance:
        for _ in fetched_ahead(fetch, urls):
            advance(1)


def _content_ids(paths: Sequence[Location], problems: dict[int, str]) -> dict[int, str]:
    """The id of each file that can be read, by its position. Why the others cannot is added to `problems`."""

    def identify(rows: Sequence[int]) -> dict[int, str]:
        chunk_ids = {}
        for row in rows:
            try:
                chunk_ids[row] = _content_id(read(paths[row]))
            except UnreadableImage as error:
                problems[row] = str(error)
        return chunk_ids

    ids: dict[int, str] = {}
    with progress("Reading images", len(paths)) as advance:
        for chunk_ids in parallel_map(identify, batched(range(len(paths)), _CHUNK)):
            ids |= chunk_ids
            advance(len(chunk_ids))
    return ids


def _scan_readable(
    paths: Sequence[Location], ids: dict[int, str], store: Store, problems: dict[int, str]
) -> tuple[np.ndarray, np.ndarray]:
    """The descriptions and positions of the files that decode. Why the others do not is added to `problems`."""
    rows = list(ids)

    def try_describe(row: int) -> np.ndarray:
        try:
            return _describe(_read_unchanged(paths[row], ids[row]), ids[row])
        except UnreadableImage:
            return np.zeros((), _SCANNED)

    def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
        return parallel_map(lambda part: np.stack([try_describe(rows[at]) for at in part]), batched(missing, _CHUNK))

    stored = store.rows("fingerprints", _scan_key(None), list(ids.values()), compute, "Checking images")
    scanned = stored[:] if rows else np.empty(0, _SCANNED)
    # A failure is tried again on every run: it gives the cause, and an extra installed since may have cured it.
    for position in np.flatnonzero(scanned["fingerprint"]["id"] == b""):
        row = rows[position]
        try:
            scanned[position] = _describe(_read_unchanged(paths[row], ids[row]), ids[row])
        except UnreadableImage as error:
            problems[row] = str(error)
    readable = np.flatnonzero(scanned["fingerprint"]["id"] != b"")
    return scanned[readable], np.array(rows, int)[readable]


def _photos_of(paths: Sequence[Location], scanned: np.ndarray) -> Photos:
    return Photos(paths, scanned["fingerprint"].copy(), scanned_traits=scanned["traits"].copy())


def _describe(content: bytes, image_id: str, white: float | None = None) -> np.ndarray:
    inspection = inspect(content, FINGERPRINT_SIZE, white)
    level = np.nan if inspection.level is None else inspection.level
    traits = (inspection.area, len(content), level, image_id)
    return np.array((fingerprint(inspection.pixels, image_id), traits, evidence_of(inspection)), _SCANNED)


def _described_at(white: float, deep: Photos, store: Store) -> np.ndarray:
    """Describe deep images again at `white`. Over 16 bits' whole range, 12-bit images are all black, and alike."""

    def describe(content: bytes) -> np.ndarray:
        return _describe(content, _content_id(content), white)

    return _stored(deep, "fingerprints", _scan_key(white), describe, "Scaling images", store)[:]


def _scan_key(white: float | None) -> str:
    return make_key(DECODER_VERSION, _SCANNED.descr, white)


def _find_copies(scanned: np.ndarray, classes: np.ndarray) -> None:
    """Fill in each image's `picture`, and mark the look-alikes."""
    fingerprints = scanned["fingerprint"]
    _, first, file_of = np.unique(fingerprints["id"], return_index=True, return_inverse=True)
    leaders, look_alike = sort_out(fingerprints[first], scanned["evidence"][first], classes[first])
    leaders = first[leaders][file_of]
    rows = np.flatnonzero(look_alike[file_of])
    scanned["traits"]["picture"] = fingerprints["id"][leaders]
    # With one likeness for all its copies, a look-alike can still be singled out from the other pictures later.
    for part in ("structure", "colour"):
        fingerprints[part][rows] = fingerprints[part][leaders[rows]]
    mark_look_alikes(fingerprints, rows)


def _stored(photos: Photos, kind: str, key: str, work: Callable[[bytes], np.ndarray], label: str, store: Store) -> Rows:
    """What `work` makes of each file's content, computed only where the store lacks it."""
    ids = photos.ids

    def work_on(row: int) -> np.ndarray:
        try:
            return work(_read_unchanged(photos.paths[row], ids[row]))
        except UnreadableImage as error:
            raise BadInput(f"{photos.paths[row]} can no longer be read ({error}). Run the command again.") from error

    def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
        return parallel_map(lambda rows: np.stack([work_on(row) for row in rows]), batched(missing, _CHUNK))

    return store.rows(kind, key, ids, compute, label)


def _content_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read_unchanged(path: Location, image_id: str) -> bytes:
    """Other bytes must never be stored under this id: every later run would trust them."""
    content = read(path)
    if _content_id(content) != image_id:
        raise BadInput(f"{path} changed while potstill was working. Run the command again.")
    return content
