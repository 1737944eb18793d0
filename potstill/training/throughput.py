"""Images per second in PyTorch on this machine, in the precision that a run uses."""

from collections.abc import Callable

import numpy as np
import torch

from potstill.config import TrainingSettings
from potstill.data.photos import Photos
from potstill.models.backbones import Backbone
from potstill.models.devices import autocast, move_for_training, reusing_memory
from potstill.runtime.timing import call_times, filled
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.lightning_module import set_training

_TIMING_SECONDS = 0.5


def forward_throughput(embedder: Embedder, photos: Photos, context: RunContext, batch_size: int | None = None) -> float:
    """Images per second from pixels to features, by default in the context's batches."""
    batch_size = batch_size or context.batch_size
    pixels = photos.first_pixels(batch_size, embedder.size, context.store)
    batch, embed = (
        torch.from_numpy(filled(pixels, batch_size)),
        embedder.from_pixels().start(context),
    )
    return _images_per_second(lambda: embed(batch, None).cpu(), len(batch))


def training_throughput(
    backbone: Backbone, embedder: Embedder, settings: TrainingSettings, context: RunContext
) -> float:
    """Images per second through the forward and the backward pass."""
    inputs = torch.zeros(settings.batch_size, embedder.size, embedder.size, 3, dtype=torch.uint8, device=context.device)
    inputs = embedder.frozen_prefix.start(context)(inputs, None) if embedder.frozen_prefix else inputs
    move_for_training(backbone, context.device)
    if settings.checkpointing:
        backbone.save_memory()
    set_training(backbone, update_batch_norm=False)

    def step() -> float:
        with autocast(context.device, context.dtype(backbone)):
            loss = embedder.apply_in_training(backbone, inputs, None, settings).float().mean()
        loss.backward()
        return loss.item()

    return _images_per_second(step, settings.batch_size) / (2 if settings.sam_radius else 1)


def _images_per_second(call: Callable[[], object], images: int) -> float:
    with reusing_memory():
        call()
        return images / float(np.median(call_times(call, _TIMING_SECONDS, least=3)))
