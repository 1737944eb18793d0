"""Heads fitted on a fixed backbone's stored features."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import numpy as numpy_files
from safetensors.torch import load_file

from potstill.config import HeadFitting
from potstill.data.catalog import Catalog, first_of_kind
from potstill.evaluation.balance import class_weights
from potstill.models.classifier import Heads, save_weights
from potstill.predictions import Scores
from potstill.progress import progress
from potstill.spec import Head
from potstill.store import make_key
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.linear_probe import LinearProbe, Scaling
from potstill.training.losses import HeadLoss

FOLDS = 4

# More labels than this change neither the choice of a penalty nor an ensemble's weights, and only cost time.
_MOST_IMAGES, _MOST_CELLS = 20_000, 5_000_000
_HEADS_FILE, _OUT_OF_FOLD_FILE = "heads.safetensors", "out-of-fold.safetensors"


@dataclass(frozen=True)
class Probe:
    """Heads for a fixed backbone."""

    key: str
    heads: Heads
    out_of_fold: Scores
    """Logits for `enough_rows` of the training images, each from a fit that saw nothing of its group."""


def labelled_rows(catalog: Catalog, head: Head) -> np.ndarray:
    """The rows that have a label for this head."""
    return np.flatnonzero((catalog.targets[head.name] >= 0).any(axis=1))


def enough_images(head: Head) -> int:
    """How many labelled images are enough to choose a penalty or an ensemble's weights by."""
    return min(_MOST_IMAGES, _MOST_CELLS // len(head.classes))


def enough_rows(catalog: Catalog, head: Head) -> np.ndarray:
    """That many labelled rows. A catalog is in the order of its images' hashes, so its first are a fair draw."""
    return labelled_rows(catalog, head)[: enough_images(head)]


def group_ranks(groups: np.ndarray) -> np.ndarray:
    """0 for the group that occurs first, 1 for the next, and so on."""
    return np.unique(first_of_kind(groups), return_inverse=True)[1]


def folds_of(groups: np.ndarray, count: int = FOLDS) -> np.ndarray:
    """A fold for each image, which the images of one group share."""
    return group_ranks(groups) % count


def fit_probe(
    embedder: Embedder,
    train: Catalog,
    val: Catalog,
    settings: HeadFitting,
    context: RunContext,
    out_of_fold: bool = False,
    anchors: Mapping[str, np.ndarray] | None = None,
) -> Probe:
    """Fit each of `train`'s heads, with the penalty that suits `val`, or take them from the store.

    `anchors` are, per head, weights for features of length 1 that the fit starts from and stays near.
    """
    train, val = train.labelled(), val.labelled()
    # Before the entry is locked, so that all processes share this pass.
    stored = embedder.features(train.photos + val.photos, context)
    heads = Heads(train.heads, embedder.width, settings.hidden)

    def build(folder: Path) -> None:
        train_features, val_features = torch.from_numpy(stored[:]).to(context.device).split([len(train), len(val)])
        scaling, out_of_fold_logits = Scaling.of(train_features), {}
        with progress(f"Fitting heads on {embedder.name}", (2 + out_of_fold) * len(train.heads)) as advance:
            for index, head in enumerate(train.heads):
                rows, sample_rows, val_rows = (
                    labelled_rows(train, head),
                    enough_rows(train, head),
                    enough_rows(val, head),
                )
                features = scaling(train_features[rows])
                targets = torch.from_numpy(train.targets[head.name][rows]).to(context.device)
                sample = features[: len(sample_rows)], targets[: len(sample_rows)]
                probe = _linear_probe(head, train, settings, context)
                if anchors:
                    probe = probe.anchored(scaling.of_unit_weights(anchors[head.name]), *sample)
                layer, penalty = probe.fit_best(
                    *sample, scaling(val_features[val_rows]), val.targets[head.name][val_rows]
                )
                advance(1)
                if out_of_fold:
                    folds = folds_of(train.groups[sample_rows])
                    out_of_fold_logits[head.name] = probe.out_of_fold(*sample, folds, penalty)
                    advance(1)
                if len(sample_rows) < len(rows):
                    layer = probe.fit(features, targets, penalty * len(sample_rows) / len(rows), layer)
                heads.layers[index].load_state_dict(scaling.fold_into(layer).state_dict())
                advance(1)
        save_weights(heads, folder / _HEADS_FILE)
        (folder / _OUT_OF_FOLD_FILE).write_bytes(numpy_files.save(out_of_fold_logits))

    started_from = {name: values.round(3).tolist() for name, values in (anchors or {}).items()}
    fitting = settings.only(HeadFitting), context.loss_key(settings), started_from
    key = make_key(embedder.key, train.digest(), val.digest(), fitting, out_of_fold)
    folder = context.store.entry("probes", key, build)
    heads.load_state_dict(load_file(folder / _HEADS_FILE))
    return Probe(key, heads, numpy_files.load_file(folder / _OUT_OF_FOLD_FILE))


def _linear_probe(head: Head, train: Catalog, settings: HeadFitting, context: RunContext) -> LinearProbe:
    weights = class_weights(train.targets[head.name]) if settings.balances(head.name) else None
    loss = HeadLoss(head, settings, weights, context.costs.get(head.name)).to(context.device)
    return LinearProbe(loss, uneven=head.name in context.uneven)
