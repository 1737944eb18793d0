"""Finding the copies in a data set, and telling them from photos that look alike, such as parts on an inspection line.

A near match of fingerprints makes two images candidates. Where many are linked so, two kinds of evidence show them to
be different pictures: a visible difference anywhere, or other pixels in spite of the same size and encoder settings.
"""

import zlib

import numpy as np
from PIL import Image

from potstill.data.decoding import Inspection
from potstill.data.fingerprints import connect, distinct_pairs, have_like_colours, near_pairs

_DETAIL_SIZE = 24
EVIDENCE = np.dtype([("detail", "u1", _DETAIL_SIZE**2), ("encoding", "<u4"), ("checksum", "<u4")])
"""`detail` is a grey thumbnail. It can show the photo, and so must stay out of model folders."""

_MOST_GREY_DIFFERENCE = 16
# A small copy is also blurred, which takes it further from the original.
_MOST_CANDIDATE_DIFFERENCE = 32
_MOST_DIFFERENCE_BY_CONTRAST = 0.2
# A few unlike pictures that match are edits of one photo, or shots of one moment. Tying those together costs nothing.
_MOST_VERSIONS = 8
# Copies may also have been brought to one size and format. Only a series that fills the data or a class is shots.
_SERIES_SHARE_OF_ALL = 0.05
_SERIES_SHARE_OF_CLASS = 0.25
_AXES = 12
_AXES_SAMPLE = 256
_CANDIDATES = 6
_BLOCK = 4096
_LEAST_PROGRESS = 0.01


def evidence_of(image: Inspection) -> np.ndarray:
    """The `EVIDENCE` of one image."""
    detail = Image.fromarray(image.aligned).convert("L").resize((_DETAIL_SIZE,) * 2, Image.Resampling.BILINEAR)
    return np.array((np.asarray(detail).ravel(), zlib.crc32(image.encoding.encode()), image.checksum), EVIDENCE)


def sort_out(fingerprints: np.ndarray, evidence: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For distinct files: the row that stands for all copies of each one's photo, and whether that is a look-alike.

    `classes` has a number per file, which files with equal labels share.
    """
    count = len(fingerprints)
    leaders = np.arange(count)
    look_alike = np.zeros(count, bool)
    _, class_of, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    series_size = np.minimum(_SERIES_SHARE_OF_ALL * count, _SERIES_SHARE_OF_CLASS * class_sizes[class_of])
    for crowd in _members(_candidate_sets(fingerprints, evidence["detail"], evidence["encoding"])):
        leaders[crowd] = crowd[0]
        if len(crowd) > _MOST_VERSIONS:
            members = evidence[crowd]
            pictures = _same_pictures(members, by_encoding=False)
            if len(set(pictures)) > _MOST_VERSIONS or _has_series(pictures, members, series_size[crowd]):
                leaders[crowd] = crowd[_same_pictures(members, by_encoding=True)]
                look_alike[crowd] = True
    return leaders, look_alike


def _candidate_sets(fingerprints: np.ndarray, details: np.ndarray, encodings: np.ndarray) -> np.ndarray:
    """A number per image, shared by those that near matches link.

    The hash of a smooth picture is mostly noise, so images in other encodings also match by their thumbnails.
    """
    pairs = near_pairs(fingerprints)
    sets = connect(len(fingerprints), pairs)
    rows = np.arange(len(fingerprints))
    if len(np.unique(encodings)) < 2:
        return sets
    places = _main_axes(details)
    while len(rows) > 1:
        nearest = rows[_nearest_pairs(places[rows])]
        left, right = nearest.T
        nearest = nearest[(sets[left] != sets[right]) & (encodings[left] != encodings[right])]
        pairs = np.concatenate([pairs, *(block[_agree(block, fingerprints, details)] for block in _blocks(nearest))])
        sets = connect(len(fingerprints), pairs)
        searched = len(rows)
        # Among many copies an image's nearest ones are in its set already, so the search goes on with one of each set.
        rows = np.unique(sets, return_index=True)[1]
        if len(rows) > (1 - _LEAST_PROGRESS) * searched:
            break
    return sets


def _agree(pairs: np.ndarray, fingerprints: np.ndarray, details: np.ndarray) -> np.ndarray:
    """Which pairs differ only faintly, in relation to their contrast."""
    agree = have_like_colours(fingerprints[pairs[:, 0]], fingerprints[pairs[:, 1]])
    left, right = (details[rows].astype(np.float32) for rows in pairs[agree].T)
    difference = np.abs(left - right)
    is_faint = (left - right).std(axis=1) < _MOST_DIFFERENCE_BY_CONTRAST * left.std(axis=1)
    agree[agree] = is_faint & (difference.max(axis=1) <= _MOST_CANDIDATE_DIFFERENCE)
    return agree


def _has_series(pictures: np.ndarray, evidence: np.ndarray, series_size: np.ndarray) -> bool:
    """Whether one of the pictures is many shots of one camera that show no visible difference."""
    for members in _members(pictures):
        if len(members) > np.median(series_size[members]):
            distinct = members[np.unique(evidence["checksum"][members], return_index=True)[1]]
            if np.unique(evidence["encoding"][distinct], return_counts=True)[1].max() > _MOST_VERSIONS:
                return True
    return False


def _members(numbers: np.ndarray) -> list[np.ndarray]:
    """The positions of each number."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []


def _same_pictures(evidence: np.ndarray, by_encoding: bool) -> np.ndarray:
    """For each image, one of a set in which no two differ visibly, nor, with `by_encoding`, are encoded alike.

    The nearest sets are joined first. Since every two members must agree, no chain of small steps can link unlike ones.
    """
    details, encodings = evidence["detail"], evidence["encoding"]
    if not by_encoding and np.ptp(details, axis=0).max() <= _MOST_GREY_DIFFERENCE:
        return np.zeros(len(details), int)
    _, first, distinct_of = np.unique(evidence["checksum"], return_index=True, return_inverse=True)
    if by_encoding and (encodings == encodings[0]).all():
        return first[distinct_of]
    darkest = details[first]
    brightest = details[first]
    places = _main_axes(details[first])
    used = [{encodings[row]} if by_encoding else set() for row in first]
    leader = np.arange(len(first))
    while len(sets := np.unique(leader)) > 1:
        pairs = sets[_nearest_pairs(places[sets])]
        for pair in pairs[np.argsort(_distances(details, first[pairs]), kind="stable")].tolist():
            left, right = sorted(_leader_of(leader, member) for member in pair)
            if left != right and used[left].isdisjoint(used[right]):
                low, high = np.minimum(darkest[left], darkest[right]), np.maximum(brightest[left], brightest[right])
                if (high - low).max() <= _MOST_GREY_DIFFERENCE:
                    darkest[left], brightest[left] = low, high
                    leader[right] = left
                    used[left] |= used[right]
        leader = np.array([_leader_of(leader, member) for member in range(len(leader))])
        if len(np.unique(leader)) > (1 - _LEAST_PROGRESS) * len(sets):
            break
    return first[leader[distinct_of]]


def _leader_of(leader: np.ndarray, member: int) -> int:
    while leader[member] != member:
        leader[member] = leader[leader[member]]
        member = leader[member]
    return int(member)


def _main_axes(details: np.ndarray) -> np.ndarray:
    """The thumbnails along the few directions in which they differ most, where a tree can search them."""
    sample = details[:: 1 + len(details) // _AXES_SAMPLE].astype(np.float32)
    sample -= sample.mean(axis=0)
    axes = sample.T @ np.linalg.eigh(sample @ sample.T)[1][:, -_AXES:]
    axes /= np.maximum(np.linalg.norm(axes, axis=0), 1)
    return np.concatenate([part @ axes for part in _blocks(details)])


def _nearest_pairs(places: np.ndarray) -> np.ndarray:
    """Each place with its few nearest ones."""
    from scipy.spatial import KDTree

    # A tree cannot divide equal places, and would compare every two of them.
    places, first, place_of = np.unique(places, axis=0, return_index=True, return_inverse=True)
    nearest = KDTree(places).query(places, range(1, 1 + min(_CANDIDATES + 1, len(places))), eps=2)[1]
    near = np.stack([first.repeat(nearest.shape[1]), first[nearest.ravel()]], axis=1)
    return distinct_pairs(np.concatenate([near, np.stack([first[place_of], np.arange(len(place_of))], axis=1)]))


def _distances(details: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    differences = (details[block[:, 0]].astype(np.float32) - details[block[:, 1]] for block in _blocks(pairs))
    return np.concatenate([np.linalg.norm(difference, axis=1) for difference in differences])


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    """Parts that are small enough to work on as floats."""
    return np.array_split(rows, 1 + len(rows) // _BLOCK)
