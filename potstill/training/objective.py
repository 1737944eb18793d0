"""What a model is trained on: its batches and its loss. This one uses labels alone, and distillation extends it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potstill.config import TrainingSettings
from potstill.config.models import AuxiliaryTask
from potstill.data.catalog import Catalog
from potstill.data.labels import UNKNOWN
from potstill.data.photos import Photos
from potstill.evaluation.balance import class_weights
from potstill.store import Rows
from potstill.training.augmentation import view_parameters
from potstill.training.features import Embedder, RunContext
from potstill.training.losses import HeadLoss

Batch = dict[str, Any]

_VIEWS_PER_SEED = 2**20


class Objective(nn.Module):
    def __init__(
        self,
        train: Catalog,
        extra: Photos | None,
        embedder: Embedder,
        settings: TrainingSettings,
        seed: int,
        context: RunContext,
        auxiliary: Mapping[str, AuxiliaryTask] | None = None,
    ) -> None:
        """`extra` are images without labels, which follow the training images. `embedder` is the untuned backbone."""
        super().__init__()
        self.catalog, self.embedder, self.settings, self.seed, self.context = train, embedder, settings, seed, context
        self.auxiliary = auxiliary or {}
        self.photos = train.photos + extra if extra else train.photos
        views = range(1 + settings.views) if embedder.frozen_prefix else [_VIEWS_PER_SEED]
        self.inputs = [embedder.inputs(self.photos, context, view) for view in views]
        self.losses = nn.ModuleList(
            HeadLoss(
                head,
                settings,
                class_weights(train.targets[head.name])
                if settings.balance == "loss" and settings.balances(head.name)
                else None,
                context.costs.get(head.name),
            )
            for head in train.heads
        )

    def order(self, epoch: int) -> np.ndarray:
        """The rows that an epoch shows. All epochs have as many."""
        random, targets = np.random.default_rng([self.seed, epoch]), self.catalog.targets
        labelled = {name: (values != UNKNOWN).any(axis=1) for name, values in targets.items()}
        own = [name for name in targets if name not in self.auxiliary]
        main = np.any([labelled[name] for name in own], axis=0)
        rows, others = np.flatnonzero(main), np.flatnonzero(~main)
        balanced = [name for name in own if self.settings.balances(name)]
        if self.settings.balance == "sampling" and balanced:
            weights = sum(((targets[name] == 1) * class_weights(targets[name])).max(axis=1) for name in balanced)
            weights = np.where(weights > 0, weights, 1)[rows].astype(np.float64)
            rows = random.choice(rows, len(rows), p=weights / weights.sum())
        drawn = [
            np.resize(random.permutation(pool), round(task.ratio * len(rows)))
            for name, task in self.auxiliary.items()
            if len(pool := others[labelled[name][others]])
        ]
        unlabelled = np.arange(len(self.catalog), len(self.photos))
        return random.permutation(np.concatenate([rows, *(drawn if self.auxiliary else [others]), unlabelled]))

    def stored_views(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """Each image takes its stored views in turn, from its own starting point."""
        return (rows + epoch) % (1 + self.settings.views)

    def view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """A view that no earlier epoch, and no other seed, has shown."""
        return np.full(len(rows), (1 + self.seed) * _VIEWS_PER_SEED + epoch)

    def batch(self, rows: np.ndarray, epoch: int) -> Batch:
        """Depends on nothing but its arguments, so a resumed run sees what an unbroken one would."""
        labelled = (rows < len(self.catalog))[:, None]
        targets = {
            name: torch.from_numpy(np.where(labelled, values.take(rows, axis=0, mode="clip"), UNKNOWN))
            for name, values in self.catalog.targets.items()
        }
        if self.embedder.frozen_prefix:
            return {"inputs": self.recall(self.inputs, rows, epoch), "views": None, "targets": targets}
        ids = [self.photos.ids[row] for row in rows]
        views = view_parameters(ids, self.view_numbers(rows, epoch), self.context.augment)
        return {"inputs": torch.from_numpy(self.inputs[0][rows]), "views": torch.from_numpy(views), "targets": targets}

    def recall(self, by_view: list[Rows], rows: np.ndarray, epoch: int) -> Tensor:
        """For each row, what is stored for its view of this epoch."""
        views = self.stored_views(rows, epoch)
        parts = np.concatenate([by_view[view][rows[views == view]] for view in np.unique(views)])
        return torch.from_numpy(parts[np.argsort(np.argsort(views, kind="stable"))])

    def forward(self, features: Tensor, logits: dict[str, Tensor], batch: Batch) -> Tensor:
        total = features.new_zeros((), dtype=torch.float32)
        for head, loss in zip(self.catalog.heads, self.losses, strict=True):
            weight = self.auxiliary[head.name].weight if head.name in self.auxiliary else 1
            total = total + weight * loss(logits[head.name], batch["targets"][head.name])
        return total
