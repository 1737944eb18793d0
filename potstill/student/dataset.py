"""The student's batches, which also hold what the teachers need to answer for the same images."""

from functools import cached_property
from typing import override

import numpy as np
import torch
from torch import Tensor

from potstill.config import StudentSettings
from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.store import Rows
from potstill.teachers.ensemble import Ensemble
from potstill.training.augmentation import WHOLE_PHOTO
from potstill.training.context import RunContext
from potstill.training.customisation import Transform
from potstill.training.dataset import Batch, TrainSet
from potstill.training.features import FEATURE_BATCH, Embedder, EmbedFunction


class DistillationSet(TrainSet):
    """Replays the teachers' stored features of each view, so that the teachers never run during training."""

    settings: StudentSettings

    def __init__(
        self,
        labelled: Catalog,
        student: Embedder,
        ensemble: Ensemble,
        settings: StudentSettings,
        seed: int,
        context: RunContext,
        *,
        unlabelled: Photos | None = None,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(labelled, student, settings, seed, context, unlabelled=unlabelled, transform=transform)
        self.teachers = ensemble.embedders
        views = range(1 if settings.online else 1 + settings.views)
        loaded = (teacher.loaded_once() for teacher in self.teachers)
        self.features = [[ensemble.features(one, self.photos, context, view) for view in views] for one in loaded]
        """By teacher and view."""

    def mean_features(self) -> list[Tensor]:
        """Each teacher's mean over all whole photos."""
        means = []
        for by_view in self.features:
            total = np.sum([batch.sum(axis=0) for batch in by_view[WHOLE_PHOTO].batches(FEATURE_BATCH)], axis=0)
            means.append(torch.from_numpy(total / len(self.photos)))
        return means

    @override
    def view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        # The teachers' answer for the whole photo goes with a fresh view, and any other with the view that it is for.
        stored = self.stored_view_numbers(rows, epoch)
        return np.where(stored == WHOLE_PHOTO, super().view_numbers(rows, epoch), stored)

    @override
    def batch(self, rows: np.ndarray, epoch: int) -> Batch:
        batch = super().batch(rows, epoch)
        batch["teachers"] = self.teacher_inputs(rows, epoch)
        return batch

    def teacher_inputs(self, rows: np.ndarray, epoch: int) -> list[Tensor]:
        """What a batch holds for each teacher."""
        return [self.stored(by_view, rows, epoch) for by_view in self.features]

    def teacher_features(self, batch: Batch) -> list[Tensor]:
        """Each teacher's features for a batch that is on the device."""
        return batch["teachers"]


class OnlineDistillationSet(DistillationSet):
    """Runs every teacher on every batch: no view is ever repeated, at many times the cost."""

    @override
    def stored_view_numbers(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        return np.full(len(rows), WHOLE_PHOTO)

    @override
    def teacher_inputs(self, rows: np.ndarray, epoch: int) -> list[Tensor]:
        return [torch.from_numpy(pixels[rows]) for pixels in self._teacher_pixels]

    @override
    def teacher_features(self, batch: Batch) -> list[Tensor]:
        return [embed(pixels, batch["views"]) for embed, pixels in zip(self._running, batch["teachers"], strict=True)]

    @cached_property
    def _teacher_pixels(self) -> list[Rows]:
        return [teacher.inputs(self.photos, self.context, view=1) for teacher in self.teachers]

    @cached_property
    def _running(self) -> list[EmbedFunction]:
        return [teacher.start(self.context) for teacher in self.teachers]
