"""Classify, then cluster within each room type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import cut_tree, fcluster, linkage
from scipy.spatial.distance import pdist
from scipy.special import softmax

from potstill.data.rooms import NO_ROOM, UNASSIGNED
from potstill.errors import BadInput, suggest
from potstill.runtime.predictor import Row
from potstill.spec import EMBEDDING_NAME, Head, ModelSpec, SameRoom, name_key, room_type_head

OTHER = "Other"
MAX_PHOTOS = 5000
MIN_CONFIDENCE = 0.5

_SURE_OF_TYPE = 0.7
_NO_ROOM_CLASSES = ("other", "others", "none", "-")


@dataclass(frozen=True)
class RoomGrouper:
    """Makes tours with one model."""

    head: Head
    same_room: SameRoom
    other: frozenset[int]
    counts: Mapping[int, int]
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
        """`other` are classes that are no room, and `counts` the known number of rooms of some types."""
        chosen = _room_head(spec, head)
        if spec.same_room is None:
            raise BadInput("The model has no same-room embedding. Run its recipe with --set student.same_room=true.")
        for name in (*other, *(counts or {})):
            if name_key(name) not in chosen.positions():
                raise BadInput(f"{name!r} is no class of {chosen.name!r}. {suggest(name, chosen.classes)}")
        if min((counts or {}).values(), default=0) < 0 or not 0 <= min_confidence <= 1:
            raise BadInput("A count of rooms is 0 or more, and the least confidence from 0 to 1. Correct the option.")
        no_rooms = [*other, *(name for name in chosen.classes if name_key(name) in _NO_ROOM_CLASSES)]
        known = dict(zip(chosen.columns(counts or {}), (counts or {}).values(), strict=True))
        return cls(chosen, spec.same_room, frozenset(chosen.columns(no_rooms)), known, min_confidence)

    def rooms(self, scores: np.ndarray, embeddings: np.ndarray) -> tuple[np.ndarray, list[tuple[str, str | None]]]:
        """Each photo's room number or `NO_ROOM`, and each room's name and type."""
        check_size(len(scores))
        # A close-up that shows little takes its type from all photos like it. A sure photo keeps its own, since the
        # rooms of one house also look alike.
        alike = self._cluster(embeddings, None)
        pooled = softmax((alike[:, None] == alike) @ np.log(scores + 1e-6), axis=1)
        scores = np.where(scores.max(axis=1, keepdims=True) < _SURE_OF_TYPE, pooled, scores)
        scores = scores * [self.counts.get(kind) != 0 for kind in range(scores.shape[1])]
        kinds = np.where(scores.max(axis=1) >= max(self.min_confidence, self.head.cut), scores.argmax(axis=1), NO_ROOM)
        numbers, names = np.full(len(kinds), NO_ROOM), list[tuple[str, str | None]]()
        for kind in sorted(set(kinds.tolist()) - self.other - {NO_ROOM}):
            clusters, label = self._cluster(embeddings[kinds == kind], self.counts.get(kind)), self.head.classes[kind]
            title = label.replace("_", " ")
            title = title[:1].upper() + title[1:]
            numbers[kinds == kind] = len(names) + clusters
            names += [(f"{title} {at + 1}" if clusters.any() else title, label) for at in range(clusters.max() + 1)]
        if (rest := np.isin(kinds, list(self.other))).any():
            numbers[rest] = len(names)
            names.append((OTHER, None))
        return numbers, names

    def tour(self, rows: Sequence[Row]) -> dict[str, Any]:
        """From one listing's predictions with embeddings: its `rooms`, and a row for each of its `photos`."""
        columns = [f"{self.head.name}.{name}" for name in self.head.classes]
        seen = [at for at, row in enumerate(rows) if row[columns[0]] is not None]
        scores = np.array([[rows[at][column] for column in columns] for at in seen]).reshape(-1, len(columns))
        embeddings = np.array([rows[at][EMBEDDING_NAME] for at in seen]).reshape(-1, self.same_room.width)
        numbers = np.full(len(rows), NO_ROOM)
        numbers[seen], names = self.rooms(scores, embeddings)
        names.append((UNASSIGNED, None))
        photos = [
            {"path": row["path"], "room": names[number][0], "type": names[number][1]}
            | {"confidence": row[f"{self.head.name}_confidence"], "error": row["error"]}
            for row, number in zip(rows, numbers, strict=True)
        ]
        rooms = [
            {
                "name": name,
                "type": kind,
                "photos": [rows[at]["path"] for at in np.flatnonzero(numbers == number).tolist()],
            }
            for number, (name, kind) in zip([*range(len(names) - 1), NO_ROOM], names, strict=True)
        ]
        return {"rooms": [room for room in rooms if room["photos"]], "photos": photos}

    def _cluster(self, embeddings: np.ndarray, count: int | None) -> np.ndarray:
        """Merges while two clusters' photos are, on average, more likely of one room than not. The largest is 0."""
        if len(embeddings) < 2:
            return np.zeros(len(embeddings), int)
        tree = linkage(pdist(embeddings, "sqeuclidean") / 2, "average")
        if count:
            clusters = cut_tree(tree, min(count, len(embeddings))).ravel()
        else:
            clusters = fcluster(tree, 1 + self.same_room.offset / self.same_room.slope, "distance")
        _, first, own, sizes = np.unique(clusters, return_index=True, return_inverse=True, return_counts=True)
        return np.argsort(np.lexsort((first, -sizes)))[own]


def check_size(photos: int) -> None:
    if photos > MAX_PHOTOS:
        raise BadInput(
            f"{photos:,} photos are over the limit of {MAX_PHOTOS:,} per listing. Give a table, and name its column "
            "of listings with --group."
        )


def parse_counts(texts: Sequence[str]) -> dict[str, int]:
    counts = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        if not (name and number.strip().isdecimal() and len(number) < 10):
            raise BadInput(f"The count {text!r} is not TYPE=N. Write it as in bedroom=3.")
        counts[name] = int(number)
    return counts


def _room_head(spec: ModelSpec, name: str | None) -> Head:
    single = {name_key(head.name): head for head in spec.heads if not head.multi}
    if (usual := room_type_head(spec.heads)) is None:
        raise BadInput("A tour needs a single-label head of room types, and the model has none. Use another model.")
    if name and name_key(name) not in single:
        raise BadInput(
            f"The model has no single-label head {name!r}. {suggest(name, (h.name for h in single.values()))}"
        )
    return single[name_key(name)] if name else usual
