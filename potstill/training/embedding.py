"""The `embedding` output: a projection of the finished student's features that follows the teachers' similarity."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.models.classifier import save_weights
from potstill.models.embedding import WIDTH, EmbeddingHead
from potstill.spec import EMBEDDING_NAME, Embedding, room_type_head
from potstill.store import make_key
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.plan import Plan
from potstill.training.trained import TrainedModel

_PHOTOS, _VAL_PHOTOS = 1000, 500
_PENALTIES = (0.1, 0.3, 1, 3, 10, 30)
"""Ridge penalties to choose from, as multiples of a feature's mean variance."""
_RAW_SHARES = (0.03, 0.1, 0.25, 0.5, 0.75, 1)
"""Shares of the embedding's variance to choose from, for the student's own features."""
_ROUNDING = 0.03
"""How far features that were stored in half precision may lie from fresh ones, as a share of their spread."""
_LEAST_PAIRS = 10
_HEAD_FILE, _SPEC_FILE = "head.safetensors", "embedding.json"


def with_embedding(student: TrainedModel, teachers: Sequence[Embedder], plan: Plan) -> TrainedModel:
    """The student with an embedding, fitted in closed form. The teachers are asked about labelled photos only."""
    context, val = plan.context, plan.student_val
    labelled, photos = fitting_photos(plan)
    held_out = val.take(np.arange(min(_VAL_PHOTOS, len(val))))

    def build(folder: Path) -> None:
        val_features = student.features(val.photos, context)[: len(held_out)]
        targets = _joined_features(teachers, labelled + held_out.photos, context).split([len(labelled), len(held_out)])
        head = fit_embedding(fitting_features(student, photos, context), targets[0], val_features, targets[1])
        save_weights(head, folder / _HEAD_FILE)
        close_from = _close_from(head(val_features).detach().numpy(), held_out)
        (folder / _SPEC_FILE).write_text(Embedding(width=head.width, close_from=close_from).model_dump_json())

    data = photos.ids, len(labelled), photos.decoding, val.digest()
    key = make_key(student.key, [teacher.key for teacher in teachers], data)
    folder = context.store.entry("embeddings", key, build)
    head = EmbeddingHead.from_state(load_file(folder / _HEAD_FILE))
    student = student.with_output(EMBEDDING_NAME, head, context.store.digest(folder))
    return replace(student, embedding=Embedding.model_validate_json((folder / _SPEC_FILE).read_text()))


def fitting_photos(plan: Plan) -> tuple[Photos, Photos]:
    """A bounded number of labelled training photos, and the same followed by unlabelled ones up to that number."""
    labelled = _first(plan.student_train.labelled().photos, _PHOTOS)
    return labelled, labelled + _first(plan.data.unlabelled, _PHOTOS - len(labelled))


def fit_embedding(features: Tensor, targets: Tensor, val_features: Tensor, val_targets: Tensor) -> EmbeddingHead:
    """The head whose dot products follow those of the targets, which are unit vectors for the first of `features`.

    It joins a ridge regression onto the targets with the features themselves, which keep what a regression on few
    photos misses. Validation photos choose the penalty and the mix, and the main directions of the result are kept.
    """
    centre, mean_target = features.mean(dim=0), targets.mean(dim=0)
    basis = torch.linalg.svd(features - centre, full_matrices=False).Vh.T
    points, val_points = (features - centre) @ basis, (val_features - centre) @ basis
    left, values, right = torch.linalg.svd(points[: len(targets)], full_matrices=False)
    deviations = targets - mean_target

    def with_spread_of_targets(weights: Tensor) -> Tensor:
        return weights * deviations.norm(dim=1).mean() / (points @ weights).norm(dim=1).mean().clamp(min=1e-12)

    def regression(penalty: float) -> Tensor:
        ridge = penalty * values.square().sum() / features.shape[1] + 1e-12
        return with_spread_of_targets(right.T * (values / (values.square() + ridge)) @ (left.T @ deviations))

    raw, wanted = with_spread_of_targets(torch.eye(basis.shape[1])), _centred_similarities(val_targets)
    bias = functional.pad(mean_target, (0, len(raw)))

    def correlation(weights: Tensor) -> float:
        return float(functional.cosine_similarity(_centred_similarities(val_points @ weights + bias), wanted, dim=0))

    mixes = (
        torch.cat([(1 - share) ** 0.5 * predicted, share**0.5 * raw], dim=1)
        for predicted, share in product(map(regression, _PENALTIES), _RAW_SHARES)
    )
    best = max(mixes, key=correlation)
    # The bias takes one direction beside those of the features.
    width = min(WIDTH, len(raw) + 1)
    main_directions = torch.linalg.svd(points @ best + bias, full_matrices=False).Vh[:width]
    return EmbeddingHead(centre, main_directions @ best.T @ basis.T, main_directions @ bias)


def _centred_similarities(vectors: Tensor) -> Tensor:
    """The cosine similarity of each pair of rows, less the mean of those."""
    one, other = torch.triu_indices(len(vectors), len(vectors), 1)
    unit = functional.normalize(vectors)
    similarities = (unit @ unit.T)[one, other]
    return similarities - similarities.mean()


def _first(photos: Photos, count: int) -> Photos:
    """A fair draw, since photos are in the order of their hashes."""
    return photos.take(np.arange(min(count, len(photos))))


def fitting_features(student: TrainedModel, photos: Photos, context: RunContext) -> Tensor:
    """The student's features, computed once for all callers.

    They are taken from the store if training has left the backbone as it was, which a few photos show.
    """
    pretrained, few = student.plan.embedder, _first(photos, context.batch_size)
    fresh, stored = student.features(few, context), torch.from_numpy(pretrained.features(few, context)[:])
    if (fresh - stored).norm() < _ROUNDING * (fresh - fresh.mean(dim=0)).norm():
        return torch.from_numpy(pretrained.features(photos, context)[:])
    return student.features(photos, context)


def _joined_features(teachers: Sequence[Embedder], photos: Photos, context: RunContext) -> Tensor:
    """The dot product of two rows is the mean of the teachers' cosine similarities."""
    by_key = {teacher.key: torch.from_numpy(teacher.features(photos, context)[:]) for teacher in teachers}
    return functional.normalize(torch.cat(list(map(functional.normalize, by_key.values())), dim=1))


def _close_from(embeddings: np.ndarray, val: Catalog) -> float:
    """The median similarity of pairs of one class and of different groups, as far as there are enough of those.

    A higher bar would break most groups of related photos into single ones, which costs more than joining two does.
    """
    one, other = np.triu_indices(len(val), 1)
    conditions = [val.groups[one] != val.groups[other]]
    if head := room_type_head(val.heads):
        is_of_class = val.targets[head.name] == 1
        conditions.append((is_of_class[one] & is_of_class[other]).any(axis=1))
    chosen = np.ones(len(one), bool)
    for condition in conditions:
        if (chosen & condition).sum() >= _LEAST_PAIRS:
            chosen &= condition
    similarities = (embeddings @ embeddings.T)[one, other][chosen]
    return float(np.median(similarities)) if len(similarities) else 1.0
