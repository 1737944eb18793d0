"""The same-room head: one more layer on the finished student, whose cosine similarity is calibrated."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from potstill.config import AugmentSettings
from potstill.data.catalog import Catalog, first_of_kind
from potstill.data.rooms import NO_ROOM
from potstill.models.classifier import Classifier, InferenceModel, save_weights
from potstill.models.embedding import EmbeddingHead, early_layers
from potstill.progress import progress
from potstill.spec import SameRoom, room_type_head
from potstill.store import make_key
from potstill.student.training import Student
from potstill.teachers.ensemble import Ensemble
from potstill.training.augmentation import view_parameters
from potstill.training.features import RunContext

_WIDTH, _TEACHERS_WIDTH = 256, 64
_PHOTOS, _VAL_PHOTOS, _PHOTOS_WITH_IDS = 800, 200, 2000
# A glimpse stands in for another viewpoint: one corner of the photo, tilted and lit otherwise.
_GLIMPSE = AugmentSettings(min_crop=0.5, flip=False, jitter=0.3, colour=0.1, rotation=5, perspective=0.15)
_CORNERS, _GLIMPSE_SIDE = ((-1, -1), (1, -1), (-1, 1), (1, 1)), 0.68
_SHRINKAGE = 0.3
# Teachers find all rooms of one type alike, so more of their similarity blurs the rooms together.
_TEACHERS_SHARE = 0.05
_LEAST_PAIRS = 10
_HEAD_FILE, _CALIBRATION_FILE = "head.safetensors", "calibration.json"


def with_same_room(student: Student, ensemble: Ensemble, train: Catalog, val: Catalog, context: RunContext) -> Student:
    known, classifier = len(_pairs(train.rooms)[0]) >= _LEAST_PAIRS, student.served.classifier
    layers = early_layers(classifier.backbone)

    def build(folder: Path) -> None:
        head = _fit(student, layers, ensemble, _sample(train, known, _PHOTOS), known, context)
        save_weights(head, folder / _HEAD_FILE)
        real_pairs = known and len(_pairs(val.rooms)[0]) >= _LEAST_PAIRS
        slope, offset = _calibration(student, head, _sample(val, real_pairs, _VAL_PHOTOS), real_pairs, context)
        width, source = head.projection.out_features, "room ids" if known else "teachers"
        found = {"layers": layers, "width": width, "slope": slope, "offset": offset, "learned_from": source}
        (folder / _CALIBRATION_FILE).write_text(SameRoom.model_validate(found).model_dump_json())

    places = [first_of_kind(column).tolist() for part in (train, val) for column in (part.rooms, part.listings)]
    key = make_key(student.key, layers, ensemble.key, train.digest(), val.digest(), places, room_type_head(train.heads))
    folder = context.store.entry("rooms", key, build)
    same_room, state = (
        SameRoom.model_validate_json((folder / _CALIBRATION_FILE).read_text()),
        load_file(folder / _HEAD_FILE),
    )
    head = EmbeddingHead(layers, len(state["centre"]), same_room.width)
    head.load_state_dict(state)
    served = InferenceModel(Classifier(classifier.backbone, classifier.heads, head), student.served.heads)
    return replace(student, key=make_key(student.key, context.store.digest(folder)), served=served, same_room=same_room)


def _fit(
    student: Student, layers: Sequence[str], ensemble: Ensemble, lessons: Catalog, by_ids: bool, context: RunContext
) -> EmbeddingHead:
    parts, rooms = _described(student, lessons, by_ids, context)
    # Each layer gets the same say, however many channels it has.
    scales = torch.cat([_spread(part).rsqrt().expand(part.shape[1]) for part in parts])
    centre = torch.cat(parts, dim=1).mean(dim=0)
    centred = ((torch.cat(parts, dim=1) - centre) * scales).double()
    weights = _whitened(centred, rooms)
    if not by_ids:
        taught = _like_teachers(centred, ensemble, lessons, context)
        weights = torch.cat([(1 - _TEACHERS_SHARE) ** 0.5 * weights, _TEACHERS_SHARE**0.5 * taught], dim=1)
    head = EmbeddingHead(layers, *weights.shape)
    head.load_state_dict({"centre": centre, "projection.weight": weights.T * scales})
    return head


def _spread(part: Tensor) -> Tensor:
    """Never so small that FP16's rounding of a layer that hardly varies would be blown up."""
    return part.var(dim=0).sum() + 1e-3 * (part.mean(dim=0).square().sum() + 1)


def _pairs(rooms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each photo with the next one of its room."""
    order = np.argsort(rooms, kind="stable")
    same = (rooms[order[1:]] == rooms[order[:-1]]) & (rooms[order[1:]] != NO_ROOM)
    return order[:-1][same], order[1:][same]


def _sample(catalog: Catalog, by_ids: bool, count: int) -> Catalog:
    if not by_ids:
        return catalog.take(np.arange(min(count, len(catalog))))
    order = np.lexsort((first_of_kind(catalog.rooms), first_of_kind(catalog.listings)))
    return catalog.take(order[catalog.rooms[order] != NO_ROOM][:_PHOTOS_WITH_IDS])


def _described(
    student: Student, catalog: Catalog, by_ids: bool, context: RunContext
) -> tuple[list[Tensor], np.ndarray]:
    """The photos, with their rooms. Without ids, glimpses of them, and each photo is a room of its own."""
    if by_ids:
        return student.parts(catalog.photos, context), catalog.rooms
    pixels = catalog.photos.pixels(2 * student.plan.embedder.size, context.store)

    def glimpses() -> Iterator[tuple[np.ndarray, Tensor]]:
        for number, corner in enumerate(_CORNERS, 1):
            views = torch.from_numpy(view_parameters(catalog.photos.ids, [number] * len(catalog), _GLIMPSE))
            views[:, :2] *= _GLIMPSE_SIDE
            views[:, 2:4] = (1 - views[:, :2]) * torch.tensor(corner)
            for batch in zip(pixels.batches(context.batch_size), views.split(context.batch_size), strict=True):
                yield batch
                advance(len(batch[0]))

    with progress("Learning to tell rooms apart", len(_CORNERS) * len(catalog)) as advance:
        return student.describe(glimpses(), context), np.tile(np.arange(len(catalog)), len(_CORNERS))


def _shrunk(scatter: Tensor) -> Tensor:
    return scatter + (_SHRINKAGE * scatter.diagonal().mean() + 1e-12) * torch.eye(len(scatter))


def _of_unit_length(weights: Tensor, centred: Tensor) -> Tensor:
    return (weights / (centred @ weights).norm(dim=1).mean().clamp(min=1e-12)).float()


def _whitened(centred: Tensor, rooms: np.ndarray) -> Tensor:
    """The directions in which rooms differ most, measured against how much one room's photos differ."""
    one, other = _pairs(rooms)
    gaps = centred[one] - centred[other]
    whiten = torch.linalg.inv(torch.linalg.cholesky(_shrunk(gaps.T @ gaps))).T
    spread = centred @ whiten
    return _of_unit_length(whiten @ torch.linalg.eigh(spread.T @ spread)[1][:, -_WIDTH:], centred)


def _like_teachers(centred: Tensor, ensemble: Ensemble, catalog: Catalog, context: RunContext) -> Tensor:
    """Ridge regression from each glimpse to the main directions of the teachers' embeddings of its whole photo."""
    each = (torch.from_numpy(teacher.features(catalog.photos, context)[:]) for teacher in ensemble.embedders)
    taught = torch.cat([functional.normalize(own - own.mean(dim=0)) for own in each], dim=1).double()
    wanted = taught @ torch.linalg.svd(taught, full_matrices=False).Vh[:_TEACHERS_WIDTH].T
    weights = torch.linalg.solve(_shrunk(centred.T @ centred), centred.T @ wanted.repeat(len(_CORNERS), 1))
    return _of_unit_length(weights, centred)


@torch.no_grad()
def _calibration(
    student: Student, head: EmbeddingHead, val: Catalog, by_ids: bool, context: RunContext
) -> tuple[float, float]:
    """On pairs of the kind that a tour has to decide: of one predicted type and, given ids, of one listing."""
    parts, rooms = _described(student, val, by_ids, context)
    heads = student.served.heads
    embeddings, scores = head(parts), student.served.from_parts(parts)[heads.index(room_type_head(heads))]
    one, other = np.triu_indices(len(rooms), 1)
    similarity, same = (embeddings @ embeddings.T).numpy()[one, other], rooms[one] == rooms[other]
    kinds, wanted = scores.argmax(dim=1).numpy(), np.ones(len(same), bool)
    for column in (kinds, val.listings) if by_ids else (kinds,):
        narrower = wanted & (same | (column[one] == column[other]))
        wanted = narrower if (narrower & ~same).sum() >= _LEAST_PAIRS else wanted
    # Two made-up pairs at the ends of the scale keep the fit defined, and rising, on very few photos.
    similarity, same = np.append(similarity[wanted], [-1, 1]), np.append(same[wanted], [False, True])
    fitted = LogisticRegression(C=100, class_weight="balanced").fit(similarity[:, None], same)
    return max(1e-3, float(fitted.coef_[0, 0])), float(fitted.intercept_[0])
