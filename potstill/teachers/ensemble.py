"""The weighted mix of the teachers' logits that the student learns from."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.predictions import Scores
from potstill.store import Rows, make_key
from potstill.teachers.stand_in import StandIn
from potstill.teachers.teacher import Teacher
from potstill.training.augmentation import WHOLE_PHOTO
from potstill.training.context import RunContext
from potstill.training.features import Embedder

ByHeadAndTeacher = dict[str, dict[str, float]]


class Ensemble(nn.Module):
    """Teachers, and for each head the members that answer and their weights."""

    def __init__(
        self, teachers: Sequence[Teacher], factors: ByHeadAndTeacher, shares: ByHeadAndTeacher | None = None
    ) -> None:
        super().__init__()
        self.teachers: tuple[Teacher, ...] = tuple(teachers)
        """All of them, also those that no head has as a member."""
        self.factors: ByHeadAndTeacher = factors
        """Each member's weight divided by its temperature."""
        self.shares: ByHeadAndTeacher = shares or {}
        """Each member's share of its head's weights."""
        self.repeats: tuple[Ensemble, ...] = ()
        """With a recipe's `seeds`, the ensemble of each further seed's teachers."""
        self.embedders: list[Embedder] = list({one.embedder.key: one.embedder for one in self.members}.values())
        """The networks that give the members' features. Untuned teachers on one backbone share one."""
        self.stand_in: StandIn | None = None
        """What answers for the `on_demand` members about the student's photos that are plain without them."""
        self.heads = nn.ModuleList(teacher.heads for teacher in self.members).requires_grad_(False)

    @property
    def key(self) -> str:
        """Stands for the teachers and their weights, rounded so that the last digits of a fit do not matter."""
        factors = [
            [round(members.get(teacher.name, 0), 4) for teacher in self.teachers] for members in self.factors.values()
        ]
        return make_key([teacher.key for teacher in self.teachers], factors, self.stand_in and self.stand_in.key)

    @property
    def members(self) -> list[Teacher]:
        """The teachers that some head uses."""
        names = {name for members in self.factors.values() for name in members}
        return [teacher for teacher in self.teachers if teacher.name in names]

    def of_repeat(self, repeat: int) -> "Ensemble":
        """The ensemble of the nth seed, counted from 0. Without a tuned teacher it is the same for all."""
        return self.repeats[repeat - 1] if repeat and self.repeats else self

    def mix(self, logits: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """From logits by teacher and head, the ensemble's by head."""
        return {
            head: torch.stack([factor * logits[name][head] for name, factor in members.items()]).sum(0)
            for head, members in self.factors.items()
        }

    def forward(self, features: Sequence[Tensor]) -> dict[str, Tensor]:
        """From the features of each of `embedders`, the ensemble's logits by head."""
        by_key = {embedder.key: values for embedder, values in zip(self.embedders, features, strict=True)}
        return self.mix({teacher.name: teacher.heads(by_key[teacher.embedder.key]) for teacher in self.members})

    def logits(self, photos: Photos, context: RunContext) -> Scores:
        """Its logits by head for whole photos."""
        return self._mixed({teacher.name: teacher.logits(photos, context) for teacher in self.members})

    def out_of_fold_logits(self, train: Catalog, rows: np.ndarray, context: RunContext) -> Scores:
        """Its logits for these rows of the run's training images, from heads that have not seen them."""
        return self._mixed({teacher.name: teacher.out_of_fold_logits(train, rows, context) for teacher in self.members})

    def features(self, embedder: Embedder, photos: Photos, context: RunContext, view: int = WHOLE_PHOTO) -> Rows:
        """What a student learns from: the features of one of `embedders`, with the stand-in's where it answers."""
        if self.stand_in:
            return self.stand_in.features(embedder, photos, context, view)
        return embedder.features(photos, context, view)

    @torch.no_grad()
    def logits_from(self, features: Sequence[np.ndarray]) -> Scores:
        """As `forward`, for arrays."""
        logits = self.cpu()([torch.from_numpy(values) for values in features])
        return {head: values.numpy() for head, values in logits.items()}

    def _mixed(self, by_teacher: Mapping[str, Scores]) -> Scores:
        tensors = {name: {h: torch.from_numpy(v) for h, v in logits.items()} for name, logits in by_teacher.items()}
        return {head: values.numpy() for head, values in self.mix(tensors).items()}
