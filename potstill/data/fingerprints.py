"""Recognising a photo again, also after it was resized or saved anew."""

from collections.abc import Iterator

import numpy as np

from potstill.data.images import ImageSource, decode

FINGERPRINT = np.dtype([("id", "S32"), ("structure", "<u2", 16), ("colour", "u1", 48)])
"""`id` is the start of the file's SHA-256, `structure` a 256-bit DCT hash and `colour` a 4×4 thumbnail.

Model folders hold these, so the layout is fixed. The hash's first bit stands for the mean brightness, and is set in
every picture that is not all black. `mark_look_alikes` clears it.
"""

FINGERPRINT_SIZE = 64

_COSINES = np.cos(np.pi * np.arange(16)[:, None] * (np.arange(FINGERPRINT_SIZE) + 0.5) / FINGERPRINT_SIZE).astype("f4")
_DISTINCTIVE = np.uint16(0x80)
_MOST_DIFFERENT_BITS = 24
_MOST_COLOUR_DIFFERENCE = 8
_MOST_TINT = 24
_NEIGHBOURS = 32
# A match singles an image out if it is less than half as far as the image's nearest neighbour, by this margin.
_CLEAR_LEAD_BITS = 6
_NO_MATCH = 256
# Resizing to an odd size can take a copy just past the limits. Where nothing else is near, they may be wider.
_SLACK = 1.5
# Root mean square differences of the 4×4 thumbnails.
_SAME_COLOURS = 1.5
_OTHER_COLOURS = 6.0
_MOST_WITH_SAME_COLOURS = 12
_MOST_NOISY_BITS = 80


def fingerprint(source: ImageSource, image_id: str) -> np.ndarray:
    """The `FINGERPRINT` of one image."""
    pixels = decode(source, FINGERPRINT_SIZE).astype(np.float32)
    frequencies = _COSINES @ pixels.mean(axis=2) @ _COSINES.T
    structure = np.packbits(frequencies > np.median(frequencies)).view("<u2")
    colour = pixels.reshape(4, FINGERPRINT_SIZE // 4, 4, FINGERPRINT_SIZE // 4, 3).mean(axis=(1, 3)).round().ravel()
    return np.array((image_id, structure, colour), FINGERPRINT)


def mark_look_alikes(fingerprints: np.ndarray, rows: np.ndarray) -> None:
    """Record that many different pictures resemble these, so that a near match does not prove a copy."""
    fingerprints["structure"][rows, 0] &= ~_DISTINCTIVE


def is_look_alike(fingerprints: np.ndarray) -> np.ndarray:
    """Which of them `mark_look_alikes` has marked."""
    return fingerprints["structure"][:, 0] & _DISTINCTIVE == 0


def copy_sets(fingerprints: np.ndarray) -> np.ndarray:
    """A number for each image, which copies of one photo share. Of look-alikes, only equal files share one."""
    _, first, file_of = np.unique(fingerprints["id"], return_index=True, return_inverse=True)
    distinctive = np.setdiff1d(file_of, file_of[is_look_alike(fingerprints)])
    return connect(len(first), distinctive[near_pairs(fingerprints[first[distinctive]])])[file_of]


def copies_any(fingerprints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `fingerprints` copy one of `others`."""
    sets = copy_sets(np.concatenate([fingerprints, others]))
    copies = np.isin(sets[: len(fingerprints)], sets[len(fingerprints) :])
    copies[~copies] = _singles_one_out(fingerprints[~copies], others)
    copies[~copies] = _has_colours_of_one(fingerprints[~copies], others)
    return copies


def connect(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each of `count` items, shared by those that a chain of `pairs` links."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return connected_components(links, directed=False)[1]


def near_pairs(fingerprints: np.ndarray) -> np.ndarray:
    """Enough pairs of near matches to link all of them."""
    sets = np.arange(len(fingerprints))
    pairs = np.empty((0, 2), np.int64)
    likeness = _Likeness(fingerprints)
    for word in range(likeness.words):
        matches = likeness.matches(word, sets)
        sets = connect(len(fingerprints), np.concatenate([pairs, *(np.stack(batch[:2], axis=1) for batch in matches)]))
        pairs = np.stack([np.unique(sets, return_index=True)[1][sets], np.arange(len(sets))], axis=1)
    return pairs


def have_like_colours(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each pair of fingerprints, whether the colours are near enough to rule out a recoloured picture."""
    return np.abs(left["colour"].astype(np.int16) - right["colour"]).max(axis=1) <= _MOST_TINT


def distinct_pairs(pairs: np.ndarray) -> np.ndarray:
    """Each pair of two different numbers once, the lower first."""
    left, right = pairs[pairs[:, 0] != pairs[:, 1]].astype(np.int64).T
    codes = np.sort(np.minimum(left, right) << 32 | np.maximum(left, right))
    return np.stack(np.divmod(codes[np.diff(codes, prepend=-1) > 0], 2**32), axis=1)


class _Likeness:
    """Near hashes almost surely agree in one of their 16 words, so only neighbours in a word's order are compared."""

    words = 16

    def __init__(self, fingerprints: np.ndarray, slack: float = 1) -> None:
        self.most_bits = int(slack * _MOST_DIFFERENT_BITS)
        self.most_shift = slack * _MOST_COLOUR_DIFFERENCE
        self.structure = fingerprints["structure"].copy()
        self.structure[:, 0] |= _DISTINCTIVE
        self.colour = fingerprints["colour"].astype(np.int16)
        self.brightness = self.colour.sum(axis=1)

    def matches(self, word: int, kinds: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Batches of near matches between images of different `kinds`, and in how many bits they differ."""
        order = np.lexsort((self.brightness, self.structure[:, word]))
        wide = self.structure.view(np.uint64)
        values, kinds = self.structure[order, word], kinds[order]
        for gap in range(1, min(_NEIGHBOURS, len(order))):
            same = values[:-gap] == values[gap:]
            if not same.any():
                break
            same &= kinds[:-gap] != kinds[gap:]
            left, right = order[:-gap][same], order[gap:][same]
            bits = np.bitwise_count(wide[left] ^ wide[right]).sum(axis=1, dtype=np.int64)
            near = np.flatnonzero(bits <= self.most_bits)
            shift = np.abs(self.colour[left[near]] - self.colour[right[near]]).max(axis=1, initial=0)
            near = near[shift <= self.most_shift]
            yield left[near], right[near], bits[near]


def _singles_one_out(fingerprints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `fingerprints` are far nearer to one of `others` than any of its look-alikes is."""
    looks = np.concatenate([others["structure"], others["colour"]], axis=1)
    others = others[np.unique(looks, axis=0, return_index=True)[1]]
    spacing = np.full(len(others), _NO_MATCH)
    likeness = _Likeness(others, _SLACK)
    for word in range(likeness.words):
        # Two images that both have a very near match already cannot be singled out, and need no comparison.
        kinds = np.where(spacing < _CLEAR_LEAD_BITS, -1, np.arange(len(others)))
        for left, right, bits in likeness.matches(word, kinds):
            np.minimum.at(spacing, left, bits)
            np.minimum.at(spacing, right, bits)
    # A look-alike without any match stands for others with the very same hash.
    usable = (spacing >= _CLEAR_LEAD_BITS) & ((spacing < _NO_MATCH) | ~is_look_alike(others))
    count = len(fingerprints)
    reach = (spacing[usable] - _CLEAR_LEAD_BITS) // 2
    is_copy = np.zeros(count, bool)
    likeness = _Likeness(np.concatenate([fingerprints, others[usable]]), _SLACK)
    for word in range(likeness.words):
        for left, right, bits in likeness.matches(word, np.arange(count + len(reach)) < count):
            is_copy[np.minimum(left, right)[bits <= reach[np.maximum(left, right) - count]]] = True
    return is_copy


def _has_colours_of_one(fingerprints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which have the very colours of one of `others`, and of few more. A smooth picture's hash is too noisy to tell."""
    from scipy.spatial import KDTree

    is_copy = np.zeros(len(fingerprints), bool)
    rows = np.flatnonzero(~is_look_alike(fingerprints))
    if not len(rows) or not len(others):
        return is_copy
    scale = others["colour"].shape[1] ** -0.5  # Distances are then root mean squares.
    tree = KDTree(others["colour"] * scale)
    colours = fingerprints["colour"] * scale
    distances, nearest = tree.query(colours[rows], distance_upper_bound=_SAME_COLOURS)
    has_match = np.isfinite(distances)
    rows = rows[has_match]
    nearest = others[nearest[has_match]]
    is_rare = np.isinf(
        tree.query(colours[rows], [_MOST_WITH_SAME_COLOURS], distance_upper_bound=_OTHER_COLOURS)[0][:, 0]
    )
    bits = np.bitwise_count(fingerprints["structure"][rows] ^ nearest["structure"]).sum(axis=1)
    is_copy[rows] = is_rare & (bits <= _MOST_NOISY_BITS) & ~is_look_alike(nearest)
    return is_copy
