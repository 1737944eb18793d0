"""Classify, then cluster within each room type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import cut_tree, fcluster, linkage
from scipy.spatial.distance import pdist
from scipy.special import softmax

from potstill.data.rooms import NO_ROOM, UNASSIGNED
from potstill.errors import BadInput, suggest
from potstill.runtime.predictor import ADD_EMBEDDING, Row
from potstill.spec import EMBEDDING_NAME, SAME_ROOM_NAME, Embedding, Head, ModelSpec, SameRoom, name_key, room_type_head
from potstill.tours.results import Room, Tour, TourPhoto

OTHER = "Other"
MAX_PHOTOS = 5000
MIN_CONFIDENCE = 0.5

_SURE_OF_TYPE = 0.7
_NO_ROOM_CLASSES = ("other", "others", "none", "-")


@dataclass(frozen=True)
class RoomGrouper:
    """Makes tours with one model."""

    head: Head
    output: str
    """The name of the embedding that tells rooms apart."""
    embedding: Embedding | SameRoom
    other: frozenset[int]
    """The columns of the classes that are no room."""
    counts: Mapping[int, int]
    """The known number of rooms, by the column of their type."""
    min_confidence: float

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        head: str | None = None,
        other: Sequence[str] = (),
        counts: Mapping[str, int] | None = None,
        min_confidence: float = MIN_CONFIDENCE,
    ) -> "RoomGrouper":
        """The grouper for a model. Raises `BadInput` if the model makes no tours, or the options do not fit it.

        `head` names the head of room types, `other` the classes that are no room, and `counts` gives the known number
        of rooms of some types.
        """
        room_head = _room_head(spec, head)
        counts = counts or {}
        if (output := tour_embedding(spec)) is None:
            raise BadInput(f"The model has no embedding, so it makes no tours. {ADD_EMBEDDING}")
        for name in (*other, *counts):
            if name_key(name) not in room_head.positions():
                raise BadInput(f"{name!r} is not a class of {room_head.name!r}. {suggest(name, room_head.classes)}")
        if min(counts.values(), default=0) < 0 or not 0 <= min_confidence <= 1:
            raise BadInput("A count of rooms is 0 or more, and the least confidence from 0 to 1. Correct the option.")
        no_rooms = [*other, *(name for name in room_head.classes if name_key(name) in _NO_ROOM_CLASSES)]
        counts_by_column = dict(zip(room_head.columns(counts), counts.values(), strict=True))
        other_columns = frozenset(room_head.columns(no_rooms))
        return cls(room_head, output, spec.embeddings[output], other_columns, counts_by_column, min_confidence)

    def rooms(self, scores: np.ndarray, embeddings: np.ndarray) -> tuple[np.ndarray, list[tuple[str, str | None]]]:
        """Each photo's room number or `NO_ROOM`, and each room's name and type."""
        check_size(len(scores))
        types = self._types(scores, embeddings)
        numbers = np.full(len(types), NO_ROOM)
        rooms: list[tuple[str, str | None]] = []
        for column in sorted(set(types.tolist()) - self.other - {NO_ROOM}):
            clusters = self._cluster(embeddings[types == column], self.counts.get(column))
            numbers[types == column] = len(rooms) + clusters
            room_type = self.head.classes[column]
            rooms += [(name, room_type) for name in _room_names(room_type, clusters.max() + 1)]
        of_no_room = np.isin(types, list(self.other))
        if of_no_room.any():
            numbers[of_no_room] = len(rooms)
            rooms.append((OTHER, None))
        return numbers, rooms

    def tour(self, rows: Sequence[Row]) -> Tour:
        """The tour of one listing, from its photos' predictions with embeddings."""
        columns = [f"{self.head.name}.{name}" for name in self.head.classes]
        scored = [at for at, row in enumerate(rows) if row[columns[0]] is not None]
        scores = np.array([[rows[at][column] for column in columns] for at in scored]).reshape(-1, len(columns))
        embeddings = np.array([rows[at][self.output] for at in scored]).reshape(-1, self.embedding.width)
        numbers = np.full(len(rows), NO_ROOM)
        numbers[scored], names = self.rooms(scores, embeddings)
        rooms = {number: Room(name=name, type=room_type, photos=[]) for number, (name, room_type) in enumerate(names)}
        rooms[NO_ROOM] = Room(name=UNASSIGNED, type=None, photos=[])
        scores_by_photo = dict(zip(scored, scores, strict=True))
        photos = []
        for at, (row, number) in enumerate(zip(rows, numbers.tolist(), strict=True)):
            room = rooms[number]
            room["photos"].append(row["path"])
            photo = TourPhoto(
                path=row["path"],
                room=room["name"],
                type=room["type"],
                confidence=None if number == NO_ROOM else self._confidence(scores_by_photo[at], room["type"]),
                error=row["error"],
            )
            photos.append(photo)
        return Tour(rooms=[room for room in rooms.values() if room["photos"]], photos=photos)

    def _confidence(self, scores: np.ndarray, room_type: str | None) -> float:
        """A photo's own probability of the type that it was given, or without one, of showing no room."""
        columns = list(self.other) if room_type is None else self.head.columns([room_type])
        return float(scores[columns].sum())

    def _types(self, scores: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """The column of each photo's room type, or `NO_ROOM` where the model is not sure enough."""
        # A close-up that shows little takes its type from all photos like it. A sure photo keeps its own, since the
        # rooms of one house also look alike.
        alike = self._cluster(embeddings, None)
        pooled = softmax((alike[:, None] == alike) @ np.log(scores + 1e-6), axis=1)
        scores = np.where(scores.max(axis=1, keepdims=True) < _SURE_OF_TYPE, pooled, scores)
        is_possible = [self.counts.get(column) != 0 for column in range(scores.shape[1])]
        scores = scores * is_possible
        is_sure = scores.max(axis=1) >= max(self.min_confidence, self.head.cut)
        return np.where(is_sure, scores.argmax(axis=1), NO_ROOM)

    def _cluster(self, embeddings: np.ndarray, count: int | None) -> np.ndarray:
        """Each photo's cluster, numbered from the largest.

        Without a `count`, clusters merge while the mean similarity of their photos is at least `close_from`.
        """
        if len(embeddings) < 2:
            return np.zeros(len(embeddings), int)
        tree = linkage(pdist(embeddings, "sqeuclidean") / 2, "average")
        if count:
            clusters = cut_tree(tree, min(count, len(embeddings))).ravel()
        else:
            clusters = fcluster(tree, 1 - self.embedding.close_from, "distance")
        _, first_photos, clusters, sizes = np.unique(
            clusters, return_index=True, return_inverse=True, return_counts=True
        )
        ranks = np.argsort(np.lexsort((first_photos, -sizes)))
        return ranks[clusters]


def tour_embedding(spec: ModelSpec) -> str | None:
    """The output that the model's tours are made from, or None if it makes none."""
    if room_type_head(spec.heads) is None:
        return None
    return next((name for name in (SAME_ROOM_NAME, EMBEDDING_NAME) if name in spec.embeddings), None)


def _room_names(room_type: str, count: int) -> list[str]:
    """Such as `Living room` for the only one of its type, and `Bedroom 1` and `Bedroom 2` for two."""
    title = room_type.replace("_", " ")
    title = title[:1].upper() + title[1:]
    if count == 1:
        return [title]
    return [f"{title} {number}" for number in range(1, count + 1)]


def check_size(photos: int) -> None:
    """Raise `BadInput` for a listing too large to cluster, which compares every pair of photos."""
    if photos > MAX_PHOTOS:
        raise BadInput(
            f"{photos:,} photos are over the limit of {MAX_PHOTOS:,} per listing. If the photos are of several "
            "listings, give a table, and name its column of listings with --group."
        )


def parse_counts(texts: Sequence[str]) -> dict[str, int]:
    """The number of rooms by type, from texts such as `bedroom=3`."""
    counts = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        if not (name and number.strip().isdecimal() and len(number) < 10):
            raise BadInput(f"The count {text!r} is not TYPE=N. Write it as in bedroom=3.")
        counts[name] = int(number)
    return counts


def _room_head(spec: ModelSpec, name: str | None) -> Head:
    single_label = {name_key(head.name): head for head in spec.heads if not head.multi}
    if (usual := room_type_head(spec.heads)) is None:
        raise BadInput("A tour needs a single-label head of room types, and the model has none. Use another model.")
    if name and name_key(name) not in single_label:
        choices = [head.name for head in single_label.values()]
        raise BadInput(f"The model has no single-label head {name!r}. {suggest(name, choices)}")
    return single_label[name_key(name)] if name else usual
