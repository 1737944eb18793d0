"""The student's loss: the labels, the ensemble's answers, and the teachers' embeddings."""

from dataclasses import replace
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from potstill.spec import Head
from potstill.student.dataset import DistillationSet
from potstill.teachers.ensemble import Ensemble
from potstill.training.criterion import Criterion
from potstill.training.customisation import Loss, TrainingStep
from potstill.training.dataset import Batch


class DistillationCriterion(Criterion):
    """(1 - alpha) × the labels' loss + alpha × the soft-label loss + embedding_weight × the embedding loss."""

    def __init__(self, train_set: DistillationSet, ensemble: Ensemble, custom_loss: Loss | None = None) -> None:
        super().__init__(train_set, custom_loss)
        self.train_set = train_set
        self.ensemble = ensemble
        # From the student's features to each teacher's. They are trained along, and dropped at export.
        width = train_set.embedder.width
        self.projections = nn.ModuleList(nn.Linear(width, teacher.width) for teacher in train_set.teachers)
        for projection, mean in zip(self.projections, train_set.mean_features(), strict=True):
            projection.register_buffer("centre", mean)

    @override
    def step(self, features: Tensor, logits: dict[str, Tensor], batch: Batch) -> TrainingStep:
        settings = self.train_set.settings
        teacher_features = self.train_set.teacher_features(batch)
        teacher_logits = self.ensemble(teacher_features)
        step = super().step(features, logits, batch)
        soft_label_loss = self._soft_label_loss(logits, teacher_logits, batch["targets"])
        embedding_loss = self._embedding_loss(features, teacher_features)
        total = (1 - settings.alpha) * step.label_loss + settings.alpha * soft_label_loss
        return replace(
            step,
            teacher_logits=teacher_logits,
            teacher_features=teacher_features,
            soft_label_loss=soft_label_loss,
            embedding_loss=embedding_loss,
            default_loss=total + settings.embedding_weight * embedding_loss,
        )

    def _soft_label_loss(
        self, logits: dict[str, Tensor], teacher_logits: dict[str, Tensor], targets: dict[str, Tensor]
    ) -> Tensor:
        """On every image and head, labelled or not: the ensemble fills in what the labels leave open."""
        losses = []
        for head_loss in self.head_losses:
            head = head_loss.head
            by_image = head_loss.soft(logits[head.name], teacher_logits[head.name], self.train_set.settings.temperature)
            by_image = by_image * head_loss.image_weights(targets[head.name])
            losses.append((by_image * self._chance_of_applying(head, teacher_logits, targets)).mean())
        return torch.stack(losses).sum()

    def _embedding_loss(self, features: Tensor, teacher_features: list[Tensor]) -> Tensor:
        distances = []
        for projection, embedding in zip(self.projections, teacher_features, strict=True):
            # Centred, because most of an embedding's length is common to all images.
            centred = embedding - projection.get_buffer("centre")
            distances.append(1 - functional.cosine_similarity(projection(features).float(), centred).mean())
        return torch.stack(distances).mean()

    def _chance_of_applying(
        self, head: Head, teacher_logits: dict[str, Tensor], targets: dict[str, Tensor]
    ) -> Tensor | float:
        """For a dependent head: by its parent's label, or else by the ensemble's answer for the parent."""
        if head.parent is None:
            return 1.0
        parent = next(other for other in self.train_set.catalog.heads if other.name == head.parent)
        guess = teacher_logits[parent.name].sigmoid() if parent.multi else teacher_logits[parent.name].softmax(dim=1)
        chances = torch.where(targets[parent.name] >= 0, targets[parent.name], guess)[:, parent.columns(head.when)]
        return chances.sum(dim=1).clamp(max=1) * self._chance_of_applying(parent, teacher_logits, targets)
