"""Heads on an untuned backbone that follow the ensemble's answers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from potstill.config import HeadFitting
from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.models.classifier import Heads
from potstill.spec import Head
from potstill.teachers.ensemble import Ensemble
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.linear_probe import LinearProbe, Scaling
from potstill.training.losses import HeadLoss
from potstill.training.ridge import LinearMap

_LEAST_IMAGES, _IMAGES_PER_CLASS, _MOST_IMAGES = 1024, 8, 8192
# Over all images. An ensemble's probabilities hold far less noise than labels do, so a weak penalty serves.
_PENALTY = 10


def enough_for_heads(heads: Sequence[Head]) -> int:
    """How many images give heads that are good enough to compare backbones by, and to start tuning from."""
    classes = max((len(head.classes) for head in heads if not head.multi), default=0)
    return min(max(_LEAST_IMAGES, _IMAGES_PER_CLASS * classes), _MOST_IMAGES)


def images_for_heads(train: Catalog, are_final: bool) -> int:
    """On how many photos a student's heads are fitted, if there are that many.

    Heads that `are_final` get more, since no tuning follows. So does a multi-label head, whose rare labels need them.
    """
    count = enough_for_heads(train.heads)
    if are_final or any(head.multi for head in train.heads):
        return max(count, min(len(train), _MOST_IMAGES))
    return count


def first_photos(train: Catalog, unlabelled: Photos | None, are_final: bool) -> Photos:
    """The photos to fit a student's heads on. Unlabelled ones make up for too few training images."""
    count = images_for_heads(train, are_final)
    photos = train.photos + unlabelled if unlabelled and len(train) < count else train.photos
    return photos.take(np.arange(min(count, len(photos))))


def taught_heads(
    embedder: Embedder, ensemble: Ensemble, heads: Sequence[Head], photos: Photos, context: RunContext
) -> Heads:
    """Linear heads from the embedder's features of these photos to the ensemble's answers."""
    features = embedder.features(photos, context)[:]
    logits = ensemble.logits_from([ensemble.features(teacher, photos, context)[:] for teacher in ensemble.embedders])
    fitted = Heads(heads, embedder.width)
    for head, layer in zip(heads, fitted.layers, strict=True):
        ridge = LinearMap.fit(features, logits[head.name])
        layer.load_state_dict({"weight": torch.from_numpy(ridge.weight), "bias": torch.from_numpy(ridge.bias)})
        if head.multi:
            _refit_to_probabilities(layer, head, torch.from_numpy(features), torch.from_numpy(logits[head.name]))
    return fitted


def _refit_to_probabilities(layer: nn.Module, head: Head, features: Tensor, logits: Tensor) -> None:
    """Most labels are absent from a photo, and a fit to the logits spends itself on how very absent they are.

    The layer stays as it is where that fit is the closer one, as it is on the backbone of the only teacher.
    """
    scaling, loss, chances = Scaling.of(features), HeadLoss(head, HeadFitting()), logits.sigmoid()
    logistic = scaling.fold_into(LinearProbe(loss).fit(scaling(features), chances, _PENALTY / len(features)))
    if loss(logistic(features), chances) < loss(layer(features), chances):
        layer.load_state_dict(logistic.state_dict())
