"""Losses for one head. Cells that nobody labelled add nothing, to the loss or to its gradient."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from potstill.config import HeadFitting
from potstill.spec import Head

_SINKHORN_ITERATIONS = 100
_RULED_OUT = -1e4


class HeadLoss(nn.Module):
    """One head's loss against labels and against a teacher. `weights` are by class, and `costs` by pair of classes."""

    weights: Tensor | None
    costs: Tensor | None

    def __init__(
        self, head: Head, settings: HeadFitting, weights: np.ndarray | None = None, costs: np.ndarray | None = None
    ) -> None:
        super().__init__()
        self.head, self.settings = head, settings
        costs = costs if settings.transport_weight and not head.multi else None
        for name, values in (("weights", weights), ("costs", costs)):
            self.register_buffer(name, None if values is None else torch.from_numpy(values), persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the images that have a label."""
        known, smoothing = targets >= 0, self.settings.label_smoothing
        labelled, wanted = known.any(dim=1), targets.clamp(min=0).to(logits.dtype)
        if self.head.multi:
            wanted = wanted * (1 - smoothing) + smoothing / 2
            cells = functional.binary_cross_entropy_with_logits(
                logits, wanted, pos_weight=self.weights, reduction="none"
            )
            losses = (cells * known).sum(dim=1)
        else:
            if smoothing:
                wanted = wanted * (1 - smoothing) + smoothing * known / known.sum(dim=1, keepdim=True).clamp(min=1)
            # A class that the data does not cover must not be pushed down for being absent.
            logs = logits.masked_fill(~known, _RULED_OUT).log_softmax(dim=1)
            losses = self._with_transport(-(wanted * logs).sum(dim=1), logs, wanted, one_hot=not smoothing)
            losses = losses * self.image_weights(targets)
        return self.head.loss_scale * (losses * labelled).sum() / labelled.sum().clamp(min=1)

    def soft(self, logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
        """Per image, T² times the KL divergence from the teacher's softened answer; by label for a multi-label head."""
        student, teacher = logits / temperature, teacher_logits / temperature
        if self.head.multi:
            pairs = [(functional.logsigmoid(sign * student), functional.logsigmoid(sign * teacher)) for sign in (1, -1)]
        else:
            pairs = [(student.log_softmax(dim=1), teacher.log_softmax(dim=1))]
        cells = torch.stack(
            [functional.kl_div(ours, taught, log_target=True, reduction="none") for ours, taught in pairs]
        )
        losses = self.head.loss_scale * temperature**2 * cells.sum(dim=(0, 2))
        return self._with_transport(losses, logits.log_softmax(dim=1), teacher_logits.softmax(dim=1), one_hot=False)

    def image_weights(self, targets: Tensor) -> Tensor | float:
        """The weight of each image's class in a single-label head. An image without a label weighs 1."""
        if self.weights is None or self.head.multi:
            return 1.0
        return torch.where((targets == 1).any(dim=1), ((targets == 1) * self.weights).sum(dim=1), 1)

    def _with_transport(self, losses: Tensor, logs: Tensor, wanted: Tensor, one_hot: bool) -> Tensor:
        if self.costs is None:
            return losses
        if one_hot:
            moved = (logs.exp() * self.costs.T[wanted.argmax(dim=1)]).sum(dim=1)
        else:
            moved = transport_cost(logs.exp(), wanted, self.costs, self.settings.transport_blur)
        return losses.lerp(moved, self.settings.transport_weight)


def transport_cost(answers: Tensor, wanted: Tensor, costs: Tensor, blur: float) -> Tensor:
    """Per row, the least ⟨P, costs⟩ + blur × KL(P ‖ answers ⊗ wanted) over plans P with these margins, by Sinkhorn."""
    with torch.no_grad():
        kernel = (-costs.double() / blur).exp()
        supply, demand = answers.double(), wanted.double().clamp(min=1e-12)
        demand /= demand.sum(dim=1, keepdim=True)  # A row without a label would otherwise overflow.
        right = torch.ones_like(demand)
        for _ in range(_SINKHORN_ITERATIONS):
            left = 1 / ((demand * right) @ kernel.T)
            right = 1 / ((supply * left) @ kernel)
    # At the optimum the potentials are the gradient, so the iterations need no backward pass.
    return blur * (answers * left.log() + wanted * right.log()).sum(dim=1).to(answers.dtype)
