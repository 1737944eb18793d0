"""The batches that a model is trained on. They depend only on the seed and the epoch, so a run can resume exactly."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from potstill.config import TrainingSettings
from potstill.config.models import AuxiliaryTask
from potstill.data.catalog import Catalog
from potstill.data.labels import UNKNOWN
from potstill.data.photos import Photos
from potstill.evaluation.balance import class_weights
from potstill.store import Rows
from potstill.training.augmentation import Views, draw_views
from potstill.training.context import RunContext
from potstill.training.customisation import Transform, apply_transform
from potstill.training.features import Embedder

_VIEWS_PER_SEED = 2**20


class Batch(TypedDict):
    """One step's images and labels."""

    inputs: Tensor
    """uint8 pixels, or stored activations."""
    views: Views | None
    """The views of the pixels to show. None where `inputs` already are a view."""
    targets: dict[str, Tensor]
    teachers: NotRequired[list[Tensor]]
    """In distillation, the stored features or the pixels for each of the teachers' backbones."""


class TrainSet:
    """Labelled images followed by unlabelled ones, as the inputs of one untuned backbone. A row is a place in these."""

    def __init__(
        self,
        labelled: Catalog,
        embedder: Embedder,
        settings: TrainingSettings,
        seed: int,
        context: RunContext,
        *,
        unlabelled: Photos | None = None,
        auxiliary: Mapping[str, AuxiliaryTask] | None = None,
        transform: Transform | None = None,
    ) -> None:
        self.catalog = labelled
        self.photos = labelled.photos + unlabelled if unlabelled else labelled.photos
        self.embedder = embedder
        self.settings = settings
        self.seed = seed
        self.context = context
        self.auxiliary = auxiliary or {}
        self.transform = transform
        # Activations are stored for each view. Fresh views are all cut from the same pixels.
        views = range(1 + settings.views) if embedder.frozen_prefix else [_VIEWS_PER_SEED]
        loaded = embedder.loaded_once()
        self.inputs = [loaded.inputs(self.photos, context, view) for view in views]

    def order(self, epoch: int) -> np.ndarray:
        """The rows that an epoch shows. All epochs have as many."""
        random = np.random.default_rng([self.seed, epoch])
        has_label = {name: (targets != UNKNOWN).any(axis=1) for name, targets in self.catalog.targets.items()}
        main_heads = [name for name in has_label if name not in self.auxiliary]
        has_main_label = np.any([has_label[name] for name in main_heads], axis=0)
        main_rows = self._sampled(np.flatnonzero(has_main_label), main_heads, random)
        other_rows = np.flatnonzero(~has_main_label)
        parts = [main_rows]
        if not self.auxiliary:
            parts.append(other_rows)
        for name, task in self.auxiliary.items():
            pool = other_rows[has_label[name][other_rows]]
            if len(pool):
                parts.append(np.resize(random.permutation(pool), round(task.ratio * len(main_rows))))
        parts.append(np.arange(len(self.catalog), len(self.photos)))
        return random.permutation(np.concatenate(parts))

    def batch(self, rows: np.ndarray, epoch: int) -> Batch:
        """These rows as this epoch shows them."""
        is_labelled = (rows < len(self.catalog))[:, None]
        targets = {
            name: torch.from_numpy(np.where(is_labelled, values.take(rows, axis=0, mode="clip"), UNKNOWN))
            for name, values in self.catalog.targets.items()
        }
        if self.embedder.frozen_prefix:
            return Batch(inputs=self.stored(self.inputs, rows, epoch), views=None, targets=targets)
        pixels = self.inputs[0][rows]
        if self.transform is not None:
            return Batch(
                inputs=apply_transform(self.transform, pixels, self.embedder.size), views=None, targets=targets
            )
        ids = [self.photos.ids[row] for row in rows]
        views = draw_views(ids, self.view_numbers(rows, epoch), self.context.augment)
        return Batch(inputs=torch.from_numpy(pixels), views=views, targets=targets)

    def view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """For each row, a view that no earlier epoch, and no other seed, has shown."""
        return np.full(len(rows), (1 + self.seed) * _VIEWS_PER_SEED + epoch)

    def stored_view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """For each row, one of its stored views. Each takes them in turn, from its own starting point."""
        return (rows + epoch) % (1 + self.settings.views)

    def stored(self, by_view: list[Rows], rows: np.ndarray, epoch: int) -> Tensor:
        """For each row, what is stored for its view of this epoch."""
        views = self.stored_view_numbers(rows, epoch)
        sorted_by_view = np.concatenate([by_view[view][rows[views == view]] for view in np.unique(views)])
        return torch.from_numpy(sorted_by_view[np.argsort(np.argsort(views, kind="stable"))])

    def _sampled(self, rows: np.ndarray, heads: list[str], random: np.random.Generator) -> np.ndarray:
        """With `balance: sampling`, as many rows drawn so that rare classes come as often as common ones."""
        balanced = [self.catalog.targets[name] for name in heads if self.settings.balances(name)]
        if self.settings.balance != "sampling" or not balanced:
            return rows
        weights = sum(((targets == 1) * class_weights(targets)).max(axis=1) for targets in balanced)
        weights = np.where(weights > 0, weights, 1)[rows].astype(np.float64)
        return random.choice(rows, len(rows), p=weights / weights.sum())
