"""Recognising a photo again, also after it was resized or saved anew."""

import numpy as np

from potstill.data.images import ImageSource, decode

FINGERPRINT = np.dtype([("id", "S32"), ("structure", "<u2", 16), ("colour", "u1", 48)])
"""`id` is the start of the file's SHA-256, `structure` a 256-bit DCT hash and `colour` a 4×4 thumbnail."""

_SIZE = 64
_COSINES = np.cos(np.pi * np.arange(16)[:, None] * (np.arange(_SIZE) + 0.5) / _SIZE).astype(np.float32)
_MOST_DIFFERENT_BITS = 24
_MOST_COLOUR_DIFFERENCE = 8
_NEIGHBOURS = 32
# More near matches than this are look-alikes, such as parts on an inspection line, and not copies of one photo.
_MOST_COPIES = 8


def fingerprint(source: ImageSource, image_id: str) -> np.ndarray:
    pixels = decode(source, _SIZE).astype(np.float32)
    frequencies = _COSINES @ pixels.mean(axis=2) @ _COSINES.T
    structure = np.packbits(frequencies > np.median(frequencies)).view("<u2")
    colour = pixels.reshape(4, _SIZE // 4, 4, _SIZE // 4, 3).mean(axis=(1, 3)).round().ravel()
    return np.array((image_id, structure, colour), FINGERPRINT)


def copy_sets(fingerprints: np.ndarray) -> np.ndarray:
    """A number for each image, which copies of one photo share."""
    _, first, distinct_of = np.unique(fingerprints["id"], return_index=True, return_inverse=True)
    pairs = _near_pairs(fingerprints[first])
    matches = np.bincount(pairs.ravel(), minlength=len(first))
    return connect(len(first), pairs[(matches[pairs] <= _MOST_COPIES).all(axis=1)])[distinct_of]


def copies_any(fingerprints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `fingerprints` copy one of `others`."""
    sets = copy_sets(np.concatenate([fingerprints, others]))
    return np.isin(sets[: len(fingerprints)], sets[len(fingerprints) :])


def connect(count: int, pairs: np.ndarray) -> np.ndarray:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return connected_components(links, directed=False)[1]


def _near_pairs(fingerprints: np.ndarray) -> np.ndarray:
    """Near hashes almost surely agree in one of their 16 words, so only neighbours in a word's order are compared."""
    structure, colour = fingerprints["structure"], fingerprints["colour"].astype(np.int16)
    found = [np.empty((0, 2), np.int64)]
    for word in structure.T:
        order = np.lexsort((colour.sum(axis=1), word))
        for gap in range(1, min(_NEIGHBOURS, len(order))):
            same = word[order[:-gap]] == word[order[gap:]]
            if not same.any():
                break
            left, right = order[:-gap][same], order[gap:][same]
            near = np.bitwise_count(structure[left] ^ structure[right]).sum(axis=1) <= _MOST_DIFFERENT_BITS
            left, right = left[near], right[near]
            near = np.abs(colour[left] - colour[right]).max(axis=1, initial=0) <= _MOST_COLOUR_DIFFERENCE
            found.append(np.sort(np.stack([left[near], right[near]], axis=1), axis=1))
    return np.unique(np.concatenate(found), axis=0)
