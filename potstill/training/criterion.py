"""The loss of one training step. This one uses labels alone, and distillation extends it."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from potstill.errors import BadInput
from potstill.evaluation.balance import class_weights
from potstill.training.customisation import Loss, TrainingStep
from potstill.training.dataset import Batch, TrainSet
from potstill.training.losses import HeadLoss


class Criterion(nn.Module):
    """The heads' losses, weighted and summed. A `custom_loss` has the last word."""

    def __init__(self, train_set: TrainSet, custom_loss: Loss | None = None) -> None:
        super().__init__()
        settings, catalog = train_set.settings, train_set.catalog
        self.head_losses = []
        for head in catalog.heads:
            is_weighted = settings.balance == "loss" and settings.balances(head.name)
            weights = class_weights(catalog.targets[head.name]) if is_weighted else None
            self.head_losses.append(HeadLoss(head, settings, weights, train_set.context.costs.get(head.name)))
        self.registered_losses = nn.ModuleList(self.head_losses)  # So that their tensors move to the device.
        self.task_weights = {name: task.weight for name, task in train_set.auxiliary.items()}
        # A copy, so that a loss with weights starts alike for each model that it trains.
        self.custom_loss = deepcopy(custom_loss) if isinstance(custom_loss, nn.Module) else custom_loss

    def forward(self, features: Tensor, logits: dict[str, Tensor], batch: Batch) -> Tensor:
        """The number to minimise."""
        step = self.step(features, logits, batch)
        if self.custom_loss is None:
            return step.default_loss
        loss = self.custom_loss(step)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            returned = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise BadInput(f"The `loss` returns {returned}, and must return a tensor of one number. Take its mean.")
        return loss

    def step(self, features: Tensor, logits: dict[str, Tensor], batch: Batch) -> TrainingStep:
        """The model's outputs, the labels and the losses."""
        label_loss = features.new_zeros((), dtype=torch.float32)
        for head_loss in self.head_losses:
            name = head_loss.head.name
            label_loss = label_loss + self.task_weights.get(name, 1) * head_loss(logits[name], batch["targets"][name])
        return TrainingStep(logits, batch["targets"], features, label_loss, default_loss=label_loss)
