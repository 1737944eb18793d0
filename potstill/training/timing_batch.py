"""Batches that are just large enough to time a network by."""

import torch

from potstill.config import TrainingSettings
from potstill.training.context import RunContext


def small_batch(context: RunContext) -> int:
    """A few images keep a CPU's threads busy. A GPU needs its usual batch, and is done with it at once."""
    if context.device.type == "cpu":
        return min(context.batch_size, max(4, 2 * torch.get_num_threads()))
    return context.batch_size


def with_small_batch[Training: TrainingSettings](settings: Training, context: RunContext) -> Training:
    """The settings to time a training step with. On a GPU the real batch also shows whether the memory is enough."""
    if context.device.type == "cpu":
        return settings.model_copy(update={"batch_size": min(settings.batch_size, small_batch(context))})
    return settings
