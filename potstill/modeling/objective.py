"""What a model is trained on: its batches and its loss. This one uses labels alone, and distillation extends it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potstill.data.catalog import Catalog
from potstill.data.labels import UNKNOWN
from potstill.data.photos import Photos
from potstill.modeling.features import Workbench
from potstill.modeling.losses import hard_loss
from potstill.modeling.views import crop_source_size, view_parameters

Batch = dict[str, Any]

_VIEWS_PER_SEED = 2**20


class Objective(nn.Module):
    def __init__(self, train: Catalog, extra: Photos | None, size: int, seed: int, bench: Workbench) -> None:
        """`extra` are images without labels, which follow the training images."""
        super().__init__()
        self.catalog = train
        self.photos = train.photos + extra if extra else train.photos
        self.pixels = self.photos.pixels(crop_source_size(size), bench.store)
        self.seed = seed
        self.bench = bench

    def view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """A view that no earlier epoch, and no other seed, has shown."""
        return np.full(len(rows), (1 + self.seed) * _VIEWS_PER_SEED + epoch)

    def batch(self, rows: np.ndarray, epoch: int) -> Batch:
        """Depends on nothing but its arguments, so a resumed run sees what an unbroken one would."""
        views = view_parameters(
            [self.photos.ids[row] for row in rows], self.view_numbers(rows, epoch), self.bench.augment
        )
        labelled = (rows < len(self.catalog))[:, None]
        targets = {
            name: torch.from_numpy(np.where(labelled, values.take(rows, axis=0, mode="clip"), UNKNOWN))
            for name, values in self.catalog.targets.items()
        }
        return {"pixels": torch.from_numpy(self.pixels[rows]), "views": torch.from_numpy(views), "targets": targets}

    def forward(self, features: Tensor, logits: dict[str, Tensor], batch: Batch) -> Tensor:
        losses = [hard_loss(head, logits[head.name], batch["targets"][head.name]) for head in self.catalog.heads]
        return torch.stack(losses).sum()
