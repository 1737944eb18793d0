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
from potstill.spec import Head
from potstill.store import Rows
from potstill.teachers.ensemble import Ensemble
from potstill.training.augmentation import WHOLE_PHOTO
from potstill.training.features import FEATURE_BATCH, Embedder, RunContext
from potstill.training.losses import HeadLoss
from potstill.training.objective import Batch, Objective


class Distillation(Objective):
    """Replays what the teachers said about each stored view, so that they never run during training."""

    settings: StudentSettings

    def __init__(
        self,
        train: Catalog,
        extra: Photos | None,
        student: Embedder,
        ensemble: Ensemble,
        settings: StudentSettings,
        seed: int,
        context: RunContext,
    ) -> None:
        super().__init__(train, extra, student, settings, seed, context)
        self.ensemble, self.teachers = ensemble, ensemble.embedders
        views = range(1 if settings.online else 1 + settings.views)
        self.stored = [[teacher.features(self.photos, context, view) for view in views] for teacher in self.teachers]
        # Dropped at export. Embeddings are centred because most of their length is common to all images.
        self.projections = nn.ModuleList(nn.Linear(student.width, teacher.width) for teacher in self.teachers)
        for projection, rows in zip(self.projections, self.stored, strict=True):
            total = np.sum([batch.sum(axis=0) for batch in rows[WHOLE_PHOTO].batches(FEATURE_BATCH)], axis=0)
            projection.register_buffer("centre", torch.from_numpy(total / len(self.photos)))

    def view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """The answer for the whole photo goes with a fresh view; any other with exactly the view that it is for."""
        stored = self.stored_views(rows, epoch)
        return np.where(stored == WHOLE_PHOTO, super().view_numbers(rows, epoch), stored)

    def batch(self, rows: np.ndarray, epoch: int) -> Batch:
        return super().batch(rows, epoch) | {"teachers": self.teacher_inputs(rows, epoch)}

    def teacher_inputs(self, rows: np.ndarray, epoch: int) -> list[Tensor]:
        return [self.recall(by_view, rows, epoch) for by_view in self.stored]

    def teacher_features(self, batch: Batch) -> list[Tensor]:
        return batch["teachers"]

    def forward(self, features: Tensor, logits: dict[str, Tensor], batch: Batch) -> Tensor:
        settings = self.settings
        taught = self.teacher_features(batch)
        answers = self.ensemble(taught)
        loss = (1 - settings.alpha) * super().forward(features, logits, batch)
        # On every image and head, labelled or not: the ensemble fills in what the labels leave open.
        for own in self.losses:
            assert isinstance(own, HeadLoss)
            soft = own.soft(logits[own.head.name], answers[own.head.name], settings.temperature)
            soft = soft * own.image_weights(batch["targets"][own.head.name])
            loss = loss + settings.alpha * (soft * self._applies(own.head, answers, batch["targets"])).mean()
        for projection, embedding in zip(self.projections, taught, strict=True):
            similarity = functional.cosine_similarity(
                projection(features).float(), embedding - projection.get_buffer("centre")
            )
            loss = loss + settings.embedding_weight / len(taught) * (1 - similarity.mean())
        return loss

    def _applies(self, head: Head, answers: dict[str, Tensor], targets: dict[str, Tensor]) -> Tensor | float:
        """How likely a dependent head is to apply: by its parent's label, or else by the ensemble's answer."""
        if head.parent is None:
            return 1.0
        parent = next(other for other in self.catalog.heads if other.name == head.parent)
        guess = answers[parent.name].sigmoid() if parent.multi else answers[parent.name].softmax(dim=1)
        chances = torch.where(targets[parent.name] >= 0, targets[parent.name], guess)[:, parent.columns(head.when)]
        return chances.sum(dim=1).clamp(max=1) * self._applies(parent, answers, targets)


class OnlineDistillation(Distillation):
    """Runs every teacher on every batch: no view is ever repeated, at many times the cost."""

    @cached_property
    def teacher_pixels(self) -> list[Rows]:
        return [teacher.inputs(self.photos, self.context, view=1) for teacher in self.teachers]

    @cached_property
    def running(self) -> list[Callable[[Tensor, Tensor | None], Tensor]]:
        return [teacher.start(self.context.device) for teacher in self.teachers]

    def stored_views(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        return np.full(len(rows), WHOLE_PHOTO)

    def teacher_inputs(self, rows: np.ndarray, epoch: int) -> list[Tensor]:
        return [torch.from_numpy(pixels[rows]) for pixels in self.teacher_pixels]

    def teacher_features(self, batch: Batch) -> list[Tensor]:
        return [embed(pixels, batch["views"]) for embed, pixels in zip(self.running, batch["teachers"], strict=True)]
