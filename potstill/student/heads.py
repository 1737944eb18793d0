"""Heads on an untuned backbone that follow the ensemble's logits, in closed form."""

from collections.abc import Sequence

import numpy as np
import torch

from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.models.classifier import Heads
from potstill.spec import Head
from potstill.teachers.ensemble import Ensemble
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.ridge import LinearMap

_LEAST_IMAGES, _IMAGES_PER_CLASS, _MOST_IMAGES = 1024, 8, 8192


def enough_for_heads(heads: Sequence[Head]) -> int:
    """How many images give heads that are good enough to compare backbones by, and to start tuning from."""
    classes = max((len(head.classes) for head in heads if not head.multi), default=0)
    return min(max(_LEAST_IMAGES, _IMAGES_PER_CLASS * classes), _MOST_IMAGES)


def first_photos(train: Catalog, unlabelled: Photos | None, are_final: bool) -> Photos:
    """The photos to fit heads on. Heads that `are_final` get more, since no tuning follows."""
    count = enough_for_heads(train.heads)
    photos = train.photos + unlabelled if unlabelled and len(train) < count else train.photos
    if are_final:
        count = max(count, min(len(train), _MOST_IMAGES))
    return photos.take(np.arange(min(count, len(photos))))


def taught_heads(
    embedder: Embedder, ensemble: Ensemble, heads: Sequence[Head], photos: Photos, context: RunContext
) -> Heads:
    """Linear heads by ridge regression from the embedder's features of these photos to the ensemble's logits."""
    features = embedder.features(photos, context)[:]
    logits = ensemble.logits_from([ensemble.features(teacher, photos, context)[:] for teacher in ensemble.embedders])
    fitted = Heads(heads, embedder.width)
    for head, layer in zip(heads, fitted.layers, strict=True):
        ridge = LinearMap.fit(features, logits[head.name])
        layer.load_state_dict({"weight": torch.from_numpy(ridge.weight), "bias": torch.from_numpy(ridge.bias)})
    return fitted
