"""Heads on an untuned backbone that follow the ensemble's answers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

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

HEADS_VERSION = 3
"""Part of a student's store key. Raise it when the same heads would be fitted differently."""
MOST_IMAGES_FOR_HEADS = 8192

_LEAST_IMAGES, _IMAGES_PER_CLASS = 1024, 8
# Over all images. An ensemble's probabilities hold far less noise than labels do, so a weak penalty serves.
_PENALTY = 30
# Large weights send large gradients into the backbone, and a convolutional one then ends its tuning with a higher loss.
_PENALTY_FOR_SMALL_WEIGHTS = 300
# The ensemble is so sure of its own training images that only softened answers say more than the labels.
_TEMPERATURE = 2


def enough_for_heads(heads: Sequence[Head]) -> int:
    """How many images give heads that are good enough to compare backbones by."""
    classes = max((len(head.classes) for head in heads if not head.multi), default=0)
    return min(max(_LEAST_IMAGES, _IMAGES_PER_CLASS * classes), MOST_IMAGES_FOR_HEADS)


def first_photos(train: Catalog, unlabelled: Photos | None, is_tuned: bool) -> Photos:
    """The photos to fit a student's heads on: all that it learns from, up to a limit.

    Unless it `is_tuned` afterwards, the teachers would have to label the unlabelled ones for this alone. Those then
    only make up for too few training images.
    """
    count = MOST_IMAGES_FOR_HEADS if is_tuned else max(enough_for_heads(train.heads), len(train))
    photos = train.photos + unlabelled if unlabelled else train.photos
    return photos.take(np.arange(min(count, MOST_IMAGES_FOR_HEADS, len(photos))))


def taught_heads(
    embedder: Embedder,
    ensemble: Ensemble,
    heads: Sequence[Head],
    photos: Photos,
    context: RunContext,
    *,
    small_weights: bool = False,
) -> Heads:
    """Linear heads from the embedder's features of these photos to the ensemble's answers.

    `small_weights` is for a convolutional backbone that is tuned afterwards.
    """
    features = embedder.features(photos, context)[:]
    logits = ensemble.logits_from([ensemble.features(teacher, photos, context)[:] for teacher in ensemble.embedders])
    fitted = Heads(heads, embedder.width)
    for head, layer in zip(heads, fitted.layers, strict=True):
        wanted = torch.from_numpy(logits[head.name])
        layer.load_state_dict(_following(head, torch.from_numpy(features), wanted, small_weights))
    return fitted


def _following(head: Head, features: Tensor, logits: Tensor, small_weights: bool) -> dict[str, Tensor]:
    """The weights of a logistic regression onto the softened probabilities, which stays near a ridge fit to the logits.

    The ridge fit is exact on the backbone of the only teacher. On any other, it spends itself on how very unlikely the
    wrong classes are. With `small_weights`, a single-label head stays near zero instead.
    """
    scaling, softened = Scaling.of(features), logits / _TEMPERATURE
    scaled, chances = scaling(features), softened.sigmoid() if head.multi else softened.softmax(dim=1)
    anchor, penalty = None, _PENALTY_FOR_SMALL_WEIGHTS
    if head.multi or not small_weights:
        ridge = LinearMap.fit(scaled.numpy(), softened.numpy())
        anchor, penalty = torch.from_numpy(ridge.weight).contiguous(), _PENALTY
    layer = LinearProbe(HeadLoss(head, HeadFitting()), anchor).fit(scaled, chances, penalty / len(features))
    return {name: _TEMPERATURE * values for name, values in scaling.fold_into(layer).state_dict().items()}
