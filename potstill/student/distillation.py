"""The student's objective: labels, the ensemble's answers, and the teachers' embeddings."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from potstill.config import StudentSettings
from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.modeling.ensemble import Ensemble
from potstill.modeling.features import Embedder, Workbench
from potstill.modeling.losses import soft_loss
from potstill.modeling.objective import Batch, Objective
from potstill.modeling.views import WHOLE_PHOTO
from potstill.store import Rows


class Distillation(Objective):
    """Replays what the teachers said about each stored view, so that they never run during training."""

    def __init__(
        self,
        train: Catalog,
        extra: Photos | None,
        student: Embedder,
        ensemble: Ensemble,
        settings: StudentSettings,
        seed: int,
        bench: Workbench,
    ) -> None:
        super().__init__(train, extra, student.size, seed, bench)
        self.ensemble, self.settings = ensemble, settings
        self.embedders = [teacher.embedder for teacher in ensemble.teachers]
        views = range(1 if settings.online else 1 + settings.views)
        self.stored = [[embedder.features(self.photos, bench, view) for view in views] for embedder in self.embedders]
        # Dropped at export. Embeddings are centred because most of their length is common to all images.
        self.projections = nn.ModuleList(nn.Linear(student.width, embedder.width) for embedder in self.embedders)
        for projection, rows in zip(self.projections, self.stored, strict=True):
            total = np.sum([batch.sum(axis=0) for batch in rows[WHOLE_PHOTO].batches(4096)], axis=0)
            projection.register_buffer("centre", torch.from_numpy(total / len(self.photos)))

    def stored_views(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """Each image takes its stored answers in turn, from its own starting point."""
        return (rows + epoch) % len(self.stored[0])

    def view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """The answer for the whole photo goes with a fresh view; any other with exactly the view that it is for."""
        stored = self.stored_views(rows, epoch)
        return np.where(stored == WHOLE_PHOTO, super().view_numbers(rows, epoch), stored)

    def batch(self, rows: np.ndarray, epoch: int) -> Batch:
        return super().batch(rows, epoch) | {"teachers": self.teacher_inputs(rows, epoch)}

    def teacher_inputs(self, rows: np.ndarray, epoch: int) -> list[Tensor]:
        views = self.stored_views(rows, epoch)
        recalled = [np.empty((len(rows), embedder.width), np.float32) for embedder in self.embedders]
        for features, by_view in zip(recalled, self.stored, strict=True):
            for view in np.unique(views):
                features[views == view] = by_view[view][rows[views == view]]
        return [torch.from_numpy(features) for features in recalled]

    def teacher_features(self, batch: Batch) -> list[Tensor]:
        return batch["teachers"]

    def forward(self, features: Tensor, logits: dict[str, Tensor], batch: Batch) -> Tensor:
        settings = self.settings
        taught = self.teacher_features(batch)
        answers = self.ensemble(taught)
        loss = (1 - settings.alpha) * super().forward(features, logits, batch)
        # On every image and head, labelled or not: the ensemble fills in what the labels leave open.
        for head in self.catalog.heads:
            loss = loss + settings.alpha * soft_loss(head, logits[head.name], answers[head.name], settings.temperature)
        for projection, embedding in zip(self.projections, taught, strict=True):
            similarity = functional.cosine_similarity(
                projection(features).float(), embedding - projection.get_buffer("centre")
            )
            loss = loss + settings.embedding_weight / len(taught) * (1 - similarity.mean())
        return loss


class OnlineDistillation(Distillation):
    """Runs every teacher on every batch: no view is ever repeated, at many times the cost."""

    @cached_property
    def teacher_pixels(self) -> list[Rows]:
        return [embedder.pixels(self.photos, self.bench.store, whole=False) for embedder in self.embedders]

    @cached_property
    def running(self) -> list[Callable[[Tensor, Tensor | None], Tensor]]:
        return [embedder.start(self.bench.device) for embedder in self.embedders]

    def teacher_inputs(self, rows: np.ndarray, epoch: int) -> list[Tensor]:
        return [torch.from_numpy(pixels[rows]) for pixels in self.teacher_pixels]

    def teacher_features(self, batch: Batch) -> list[Tensor]:
        return [embed(pixels, batch["views"]) for embed, pixels in zip(self.running, batch["teachers"], strict=True)]
