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
from potstill.models.classifier import InferenceModel, save_weights
from potstill.models.embedding import EmbeddingHead, early_layers
from potstill.progress import progress
from potstill.spec import SameRoom, room_type_head
from potstill.store import make_key
from potstill.training.augmentation import Views, draw_views
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.trained import TrainedModel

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


def with_same_room(
    student: TrainedModel, teachers: Sequence[Embedder], train: Catalog, val: Catalog, context: RunContext
) -> TrainedModel:
    """The student with an embedding that tells rooms apart, learned from room ids or else from glimpses of photos."""
    by_ids, classifier = len(_pairs(train.rooms)[0]) >= _LEAST_PAIRS, student.module.classifier
    layers = early_layers(classifier.backbone)

    def build(folder: Path) -> None:
        head = _fit(student, layers, teachers, _sample(train, by_ids, _PHOTOS), by_ids, context)
        save_weights(head, folder / _HEAD_FILE)
        val_by_ids = by_ids and len(_pairs(val.rooms)[0]) >= _LEAST_PAIRS
        slope, offset = _calibration(student, head, _sample(val, val_by_ids, _VAL_PHOTOS), val_by_ids, context)
        same_room = SameRoom(
            layers=layers,
            width=head.projection.out_features,
            slope=slope,
            offset=offset,
            learned_from="room ids" if by_ids else "teachers",
        )
        (folder / _CALIBRATION_FILE).write_text(same_room.model_dump_json())

    places = [first_of_kind(column).tolist() for part in (train, val) for column in (part.rooms, part.listings)]
    data = train.digest(), val.digest(), places, room_type_head(train.heads)
    folder = context.store.entry("rooms", make_key(student.key, [teacher.key for teacher in teachers], data), build)
    same_room = SameRoom.model_validate_json((folder / _CALIBRATION_FILE).read_text())
    state = load_file(folder / _HEAD_FILE)
    head = EmbeddingHead(layers, len(state["centre"]), same_room.width)
    head.load_state_dict(state)
    module = InferenceModel(classifier.with_embedding(head), student.module.heads)
    return replace(student, key=make_key(student.key, context.store.digest(folder)), module=module, same_room=same_room)


def _fit(
    student: TrainedModel,
    layers: Sequence[str],
    teachers: Sequence[Embedder],
    sample: Catalog,
    by_ids: bool,
    context: RunContext,
) -> EmbeddingHead:
    parts, rooms = _described(student, sample, by_ids, context)
    # Each layer gets the same say, however many channels it has.
    scales = torch.cat([_spread(part).rsqrt().expand(part.shape[1]) for part in parts])
    centre = torch.cat(parts, dim=1).mean(dim=0)
    centred = ((torch.cat(parts, dim=1) - centre) * scales).double()
    weights = _whitened(centred, rooms)
    if not by_ids:
        taught = _like_teachers(centred, teachers, sample, context)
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
    student: TrainedModel, catalog: Catalog, by_ids: bool, context: RunContext
) -> tuple[list[Tensor], np.ndarray]:
    """The photos, with their rooms. Without ids, glimpses of them, and each photo is a room of its own."""
    if by_ids:
        return student.activations(catalog.photos, context), catalog.rooms
    pixels = catalog.photos.pixels(2 * student.plan.embedder.size, context.store)

    def glimpses() -> Iterator[tuple[np.ndarray, Views]]:
        for number, (corner_x, corner_y) in enumerate(_CORNERS, 1):
            views = draw_views(catalog.photos.ids, [number] * len(catalog), _GLIMPSE)
            width, height = views.width * _GLIMPSE_SIDE, views.height * _GLIMPSE_SIDE
            views = views._replace(
                width=width, height=height, centre_x=(1 - width) * corner_x, centre_y=(1 - height) * corner_y
            )
            for batch in zip(pixels.batches(context.batch_size), views.batches(context.batch_size), strict=True):
                yield batch
                advance(len(batch[0]))

    with progress("Learning to tell rooms apart", len(_CORNERS) * len(catalog)) as advance:
        return student.activations_of_views(glimpses(), context), np.tile(np.arange(len(catalog)), len(_CORNERS))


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


def _like_teachers(centred: Tensor, teachers: Sequence[Embedder], catalog: Catalog, context: RunContext) -> Tensor:
    """Ridge regression from each glimpse to the main directions of the teachers' embeddings of its whole photo."""
    each = (torch.from_numpy(teacher.features(catalog.photos, context)[:]) for teacher in teachers)
    taught = torch.cat([functional.normalize(features - features.mean(dim=0)) for features in each], dim=1).double()
    wanted = taught @ torch.linalg.svd(taught, full_matrices=False).Vh[:_TEACHERS_WIDTH].T
    weights = torch.linalg.solve(_shrunk(centred.T @ centred), centred.T @ wanted.repeat(len(_CORNERS), 1))
    return _of_unit_length(weights, centred)


@torch.no_grad()
def _calibration(
    student: TrainedModel, head: EmbeddingHead, val: Catalog, by_ids: bool, context: RunContext
) -> tuple[float, float]:
    """On pairs of the kind that a tour has to decide: of one predicted type and, given ids, of one listing."""
    parts, rooms = _described(student, val, by_ids, context)
    heads = student.module.heads
    embeddings, scores = head(parts), student.module.from_activations(parts)[heads.index(room_type_head(heads))]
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
