"""Whether a photo's mirror image has another label, in which case training must not mirror its views.

Each photo of a sample is described together with its mirror image. The sum of the two descriptions is what mirroring
keeps, and their difference is what it reverses. A linear probe learns the labels from the sums. If the differences
explain what that probe gets wrong, the labels depend on left and right.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from scipy.special import ndtri
from torch import Tensor, nn
from torch.nn import functional

from potstill.data.catalog import Catalog
from potstill.models.backbones import Backbone
from potstill.models.early_layers import early_layers
from potstill.spec import Head
from potstill.store import make_key
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.probes import folds_of

_OPPOSITES = [
    ("left", "right"),
    ("ltr", "rtl"),
    ("cw", "ccw"),
    ("clockwise", "anticlockwise"),
    ("clockwise", "counterclockwise"),
]
_IMAGES_PER_CLASS, _LEAST_IMAGES, _MOST_IMAGES = 32, 256, 1024
_MOST_CHANNELS, _GRID = 64, 8
_LAYOUT_WIDTH = 4 * _GRID**2
_FOLDS, _PENALTY = 8, 1.0
# A class with a mirror twin reaches 0.5 at most. Shoes that mostly point one way come near 1, and are still shoes.
_CLEAR_SEPARATION = 0.75
# Lenient: a false alarm costs a little augmentation, whereas mirroring one class into another ruins both.
_FALSE_ALARMS = 0.01
# Features and layout also pick up habits of the photographer, such as the side from which the light comes.
_WEAKER_EVIDENCE = 2 / 3


def named_twins(heads: Sequence[Head]) -> list[str]:
    """The classes whose names become another's when left and right change places, such as `turn_left`."""
    twins = []
    for names in (*(head.classes for head in heads), [head.name for head in heads]):
        by_words = {_words(name): name for name in names}
        for words, name in by_words.items():
            swapped = (_swap(words, first, second) for first, second in _OPPOSITES)
            if any(other != words and other in by_words for other in swapped):
                twins.append(name)
    return twins


def _words(name: str) -> tuple[str, ...]:
    """`TurnLeft`, `turn_left` and `turn left` have the same."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _swap(words: tuple[str, ...], first: str, second: str) -> tuple[str, ...]:
    return tuple({first: second, second: first}.get(word, word) for word in words)


def sided_classes(embedder: Embedder, catalog: Catalog, context: RunContext) -> list[str]:
    """The classes whose labels depend on left and right, as a pretrained backbone sees a sample of these images."""
    sample, key = _sample(catalog), make_key(embedder.key, "both sides", _MOST_CHANNELS, _GRID)
    describing = replace(
        embedder, name="Mirror check", key=key, load=lambda: _BothSides(embedder.load_backbone()), frozen_prefix=None
    )
    stored = describing.features(sample.photos, context)

    def decide() -> list[str]:
        features, shapes, layout = np.split(stored[:], [embedder.width, -_LAYOUT_WIDTH], axis=2)
        return _sided_classes(features, shapes, layout, sample)

    return context.distributed.broadcast(decide)


def _sample(catalog: Catalog) -> Catalog:
    """A bounded number of images, taken from each class in turn so that rare classes are among them."""
    turns, classes = np.full(len(catalog), len(catalog)), 0
    for targets in catalog.targets.values():
        present = targets == 1
        of_no_class = (targets == 0).any(axis=1) & ~present.any(axis=1)
        for rows in map(np.flatnonzero, [*present.T, of_no_class]):
            turns[rows] = np.minimum(turns[rows], np.arange(len(rows)))
        classes += targets.shape[1]
    count = np.clip(_IMAGES_PER_CLASS * classes, _LEAST_IMAGES, _MOST_IMAGES)
    return catalog.take(np.sort(np.argsort(turns, kind="stable")[:count]))


class _BothSides(nn.Module):
    """Describes each image and its mirror image, shaped (images, 2, features + shapes + layout).

    A backbone is pretrained to ignore mirroring, so its features may be blind to it. Which channels of its early
    layers fire together still tells which way a shape faces, and a coarse grid of the pixels tells where it is.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.layers = backbone, early_layers(backbone)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.stack([self._describe(pixels), self._describe(pixels.flip(3))], dim=1)

    def _describe(self, pixels: Tensor) -> Tensor:
        shapes = []

        def keep(_layer: nn.Module, _inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and output.ndim in (3, 4):
                shapes.append(_covariance_root(output.flatten(2) if output.ndim == 4 else output.mT))

        with ExitStack() as hooks:
            for path in self.layers:
                hooks.enter_context(self.backbone.get_submodule(path).register_forward_hook(keep))
            features = self.backbone(pixels)
        brightness = pixels.mean(dim=1, keepdim=True)
        edges = (brightness - functional.avg_pool2d(brightness, 3, 1, 1, count_include_pad=False)).abs()
        layout = functional.adaptive_avg_pool2d(torch.cat([pixels, edges], dim=1), _GRID).flatten(1)
        return torch.cat([part.float().cpu() for part in (features, *shapes, layout)], dim=1)


def _covariance_root(activations: Tensor) -> Tensor:
    """From (images, channels, places), the upper triangle of the square root of each image's channel covariance."""
    with torch.autocast(activations.device.type, enabled=False):
        centred = activations.float() - activations.float().mean(dim=2, keepdim=True)
        if centred.shape[1] > _MOST_CHANNELS:
            mixing = torch.randn(_MOST_CHANNELS, centred.shape[1], generator=torch.Generator().manual_seed(0))
            centred = mixing.to(centred.device) @ centred
        # A backbone that gives NaN is reported for its features. Here it would only crash the decomposition.
        covariance = (centred @ centred.mT / centred.shape[2]).nan_to_num(0, 0, 0).cpu().double()
        values, vectors = torch.linalg.eigh(covariance)
        root = vectors * values.clamp(min=0).sqrt()[:, None] @ vectors.mT
    rows, columns = torch.triu_indices(*root.shape[1:])
    return root[:, rows, columns]


def _sided_classes(features: np.ndarray, shapes: np.ndarray, layout: np.ndarray, sample: Catalog) -> list[str]:
    names = [name for head in sample.heads for name in head.classes]
    targets = np.hstack([sample.targets[head.name] for head in sample.heads])
    # A convolutional network that is not timm's has no early layers to read.
    parts = [(features, _WEAKER_EVIDENCE), (layout, _WEAKER_EVIDENCE), *([(shapes, 1.0)] if shapes.size else [])]
    sums = (part[:, 0] + part[:, 1] for part, _ in parts)
    kept = np.mean([_similarities(part - part.mean(axis=0)) for part in sums], axis=0)
    errors = _probe_errors(kept, targets, folds_of(sample.groups, _FOLDS))
    evidence = [
        weight * _agreement(_similarities(part[:, 0] - part[:, 1]), errors, sample.groups) for part, weight in parts
    ]
    sided = np.max(evidence, axis=0) > -ndtri(_FALSE_ALARMS / len(names))
    # The probe's mean probability of a class on images that have it, less that on images that do not.
    separation = 1 - _mean_where(errors, targets == 1) + _mean_where(errors, targets == 0)
    return [names[at] for at in np.flatnonzero(sided & (separation < _CLEAR_SEPARATION))]


def _mean_where(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    return (values * counted).sum(axis=0) / counted.sum(axis=0).clip(1)


def _similarities(vectors: np.ndarray) -> np.ndarray:
    """The cosines between all rows, once the columns are on about one scale."""
    spread = np.sqrt(np.square(vectors).mean(axis=0))
    scaled = vectors / (spread + 0.1 * spread.mean() + 1e-12)
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True) + 1e-12
    return (scaled @ scaled.T).astype(np.float64)


def _probe_errors(similarities: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each label less its probability, by kernel ridge regression on the other folds. Unknown cells give 0."""
    known = targets >= 0
    wanted = (targets - _mean_where(targets, known)) * known
    scores, errors = np.zeros(targets.shape), np.zeros(targets.shape)
    for fold in np.unique(folds):
        inside, others = folds == fold, folds != fold
        penalised = similarities[np.ix_(others, others)] + _PENALTY * np.eye(others.sum())
        scores[inside] = similarities[np.ix_(inside, others)] @ np.linalg.solve(penalised, wanted[others])
    for column in np.flatnonzero(known.any(axis=0)):
        rows = np.flatnonzero(known[:, column])
        rows = rows[np.argsort(scores[rows, column], kind="stable")]
        errors[rows, column] = targets[rows, column] - isotonic_regression(targets[rows, column]).x
    return errors


def _agreement(similarities: np.ndarray, errors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Per class, how far images that face the same way share the sign of their error, in standard deviations.

    This is a kernel score test. If left and right mean nothing, each pair's term is as likely negative as positive.
    """
    whitened = np.linalg.solve(similarities + _PENALTY * np.eye(len(groups)), similarities)
    pairs = whitened * (groups[:, None] != groups)
    variance = 2 * (np.square(pairs) @ np.square(errors) * np.square(errors)).sum(axis=0)
    return (pairs @ errors * errors).sum(axis=0) / np.sqrt(variance + 1e-12)
