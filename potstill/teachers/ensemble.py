"""Finished teachers, and the weighted mix of their logits that the student learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from potstill.data.photos import Photos
from potstill.models.classifier import Heads
from potstill.predictions import Scores
from potstill.store import make_key
from potstill.training.features import Embedder, RunContext
from potstill.training.loop import History


@dataclass(frozen=True)
class Teacher:
    key: str
    embedder: Embedder
    heads: Heads
    out_of_fold: Scores
    """Of the heads on the untuned backbone. Empty for a finished classifier, which may have seen these images."""
    tuned: bool
    history: History | None = None

    @property
    def name(self) -> str:
        return self.embedder.name

    def logits(self, photos: Photos, context: RunContext) -> Scores:
        return self.embedder.logits(self.heads, photos, context)


class Ensemble(nn.Module):
    def __init__(self, teachers: Sequence[Teacher], factors: dict[str, dict[str, float]]) -> None:
        """`factors` holds, per head and member, the member's weight divided by its temperature."""
        super().__init__()
        self.teachers = tuple(teachers)
        self.embedders = list({teacher.embedder.key: teacher.embedder for teacher in teachers}.values())
        """Teachers may share one, as a probe and the zero-shot scores of one SigLIP model do."""
        self.factors = factors
        self.heads = nn.ModuleList(teacher.heads for teacher in teachers).requires_grad_(False)

    @property
    def key(self) -> str:
        rounded = [[round(by_name.get(t.name, 0), 4) for t in self.teachers] for by_name in self.factors.values()]
        return make_key([teacher.key for teacher in self.teachers], rounded)

    def mix(self, logits: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """From logits by teacher and head, the ensemble's by head."""
        return {
            head: torch.stack([factor * logits[name][head] for name, factor in members.items()]).sum(0)
            for head, members in self.factors.items()
        }

    def forward(self, features: Sequence[Tensor]) -> dict[str, Tensor]:
        """From the features of each of `embedders`."""
        by_key = {embedder.key: values for embedder, values in zip(self.embedders, features, strict=True)}
        return self.mix({teacher.name: teacher.heads(by_key[teacher.embedder.key]) for teacher in self.teachers})

    def logits(self, photos: Photos, context: RunContext) -> Scores:
        each = {t.name: {h: torch.from_numpy(v) for h, v in t.logits(photos, context).items()} for t in self.teachers}
        return {head: values.numpy() for head, values in self.mix(each).items()}
