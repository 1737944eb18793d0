"""The same-room head: a projection of the finished student's features, learned from photos whose rooms are known."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor

from potstill.data.catalog import Catalog, first_of_kind
from potstill.data.rooms import NO_ROOM
from potstill.models.classifier import save_weights
from potstill.models.embedding import WIDTH, EmbeddingHead
from potstill.spec import SAME_ROOM_NAME, SameRoom, room_type_head
from potstill.store import make_key
from potstill.training.plan import Plan
from potstill.training.trained import TrainedModel

_PHOTOS = 2000
_SHRINKAGES = (3, 0.3, 0.03, 0.003)
"""To choose from. The more there is, the closer the head stays to the plain features."""
_LEAST_PAIRS, _LEAST_VAL_PAIRS = 10, 3
_HEAD_FILE, _CALIBRATION_FILE = "head.safetensors", "calibration.json"


def with_same_room(student: TrainedModel, plan: Plan) -> TrainedModel:
    """The student with a `same_room` output if the data names enough rooms, and otherwise as it is."""
    context, room_head = plan.context, room_type_head(student.module.heads)
    if room_head is None or (plan.data.catalog.rooms == NO_ROOM).all():
        return student
    train, val = _with_known_rooms(plan.student_train), _with_known_rooms(plan.student_val)
    pairs, val_pairs = (len(_pairs(part.rooms)[0]) for part in (train, val))
    if pairs < _LEAST_PAIRS or val_pairs < _LEAST_VAL_PAIRS:
        plan.data.note(
            f"A same-room head needs {_LEAST_PAIRS} training and {_LEAST_VAL_PAIRS} validation pairs of photos of one "
            f"room, and the data has {pairs:,} and {val_pairs:,}. Tours use the general embedding until you add more."
        )
        return student

    def build(folder: Path) -> None:
        types = student.predict(val.photos, context).scores[room_head.name].argmax(axis=1)
        one, other = _pairs_to_decide(val, types)
        # Two made-up pairs at the ends of the scale keep the fit defined, and rising, on very few photos.
        same = np.append(val.rooms[one] == val.rooms[other], [False, True])

        def similarities(head: EmbeddingHead) -> np.ndarray:
            embeddings = head(student.features(val.photos, context)).detach().numpy()
            return np.append((embeddings @ embeddings.T)[one, other], [-1, 1])

        heads = _fitted_heads(student.features(train.photos, context), train.rooms)
        head = max(heads, key=lambda head: roc_auc_score(same, similarities(head)))
        save_weights(head, folder / _HEAD_FILE)
        odds = LogisticRegression(alpha=0.01, class_weight="balanced").fit(similarities(head)[:, None], same)
        slope, offset = max(1e-3, float(odds.coef_[0, 0])), float(odds.intercept_[0])
        same_room = SameRoom(width=head.width, slope=slope, offset=offset, learned_from="room ids")
        (folder / _CALIBRATION_FILE).write_text(same_room.model_dump_json())

    places = [first_of_kind(column).tolist() for part in (train, val) for column in (part.rooms, part.listings)]
    key = make_key(student.key, train.digest(), val.digest(), places, room_head.name)
    folder = context.store.entry("rooms", key, build)
    head = EmbeddingHead.from_state(load_file(folder / _HEAD_FILE))
    student = student.with_output(SAME_ROOM_NAME, head, context.store.digest(folder))
    return replace(student, same_room=SameRoom.model_validate_json((folder / _CALIBRATION_FILE).read_text()))


def _with_known_rooms(catalog: Catalog) -> Catalog:
    """A bounded number of photos whose rooms are known, listing by listing."""
    order = np.lexsort((first_of_kind(catalog.rooms), first_of_kind(catalog.listings)))
    return catalog.take(order[catalog.rooms[order] != NO_ROOM][:_PHOTOS])


def _pairs(rooms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each photo with the next one of its room."""
    order = np.argsort(rooms, kind="stable")
    same = rooms[order[1:]] == rooms[order[:-1]]
    return order[:-1][same], order[1:][same]


def _fitted_heads(features: Tensor, rooms: np.ndarray) -> Iterator[EmbeddingHead]:
    """For each shrinkage, the directions in which rooms differ most, against how much one room's photos differ."""
    centred = (features - features.mean(dim=0)).double()
    one, other = _pairs(rooms)
    gaps = centred[one] - centred[other]
    variances, axes = torch.linalg.eigh(gaps.T @ gaps)
    for shrinkage in _SHRINKAGES:
        whiten = axes * (variances + shrinkage * variances.mean() + 1e-12).rsqrt()
        spread = centred @ whiten
        directions = whiten @ torch.linalg.eigh(spread.T @ spread)[1][:, -WIDTH:]
        # With a usual length of 1 before normalising, the squares neither overflow nor vanish in FP16.
        directions /= (centred @ directions).norm(dim=1).mean().clamp(min=1e-12)
        yield EmbeddingHead(features.mean(dim=0), directions.T.float())


def _pairs_to_decide(val: Catalog, types: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of one room, and those that a tour could take for such: of one predicted type, and of one listing."""
    one, other = np.triu_indices(len(val), 1)
    same, wanted = val.rooms[one] == val.rooms[other], np.ones(len(one), bool)
    for column in (types, val.listings):
        narrower = wanted & (same | (column[one] == column[other]))
        wanted = narrower if (narrower & ~same).sum() >= _LEAST_PAIRS else wanted
    return one[wanted], other[wanted]
