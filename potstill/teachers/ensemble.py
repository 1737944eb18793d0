"""The weighted mix of the teachers' logits that the student learns from."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from potstill.data.photos import Photos
from potstill.predictions import Scores
from potstill.store import make_key
from potstill.teachers.teacher import Teacher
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
        self.embedders: list[Embedder] = list({teacher.embedder.key: teacher.embedder for teacher in teachers}.values())
        """The networks that give the teachers' features. Untuned teachers on one backbone share one."""
        self.heads = nn.ModuleList(teacher.heads for teacher in teachers).requires_grad_(False)

    @property
    def key(self) -> str:
        """Stands for the teachers and their weights, rounded so that the last digits of a fit do not matter."""
        factors = [
            [round(members.get(teacher.name, 0), 4) for teacher in self.teachers] for members in self.factors.values()
        ]
        return make_key([teacher.key for teacher in self.teachers], factors)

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
        return self.mix({teacher.name: teacher.heads(by_key[teacher.embedder.key]) for teacher in self.teachers})

    def logits(self, photos: Photos, context: RunContext) -> Scores:
        """Its logits by head for whole photos."""
        by_teacher = {
            teacher.name: {head: torch.from_numpy(values) for head, values in teacher.logits(photos, context).items()}
            for teacher in self.teachers
        }
        return {head: values.numpy() for head, values in self.mix(by_teacher).items()}
