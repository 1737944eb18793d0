"""Images per second in PyTorch on this machine, in the precision that a run uses."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from potstill.benchmarks.timing import call_times, filled
from potstill.config import TrainingSettings
from potstill.data.photos import Photos
from potstill.modeling.backbones import Backbone
from potstill.modeling.devices import autocast, fast_dtype, move_for_training, quick_backward_pass, reusing_memory
from potstill.modeling.features import Embedder, Workbench
from potstill.modeling.training import set_training

_TIMING_SECONDS = 0.5


def forward_rate(embedder: Embedder, photos: Photos, bench: Workbench) -> float:
    pixels = photos.first_pixels(bench.batch_size, embedder.size, bench.store)
    batch, embed = torch.from_numpy(filled(pixels, bench.batch_size)), replace(embedder, below=None).start(bench.device)
    return _rate(lambda: embed(batch, None).cpu(), len(batch))


def training_rate(backbone: Backbone, embedder: Embedder, settings: TrainingSettings, bench: Workbench) -> float:
    inputs = torch.zeros(settings.batch_size, embedder.size, embedder.size, 3, dtype=torch.uint8, device=bench.device)
    inputs = embedder.below.start(bench.device)(inputs, None) if embedder.below else inputs
    move_for_training(backbone, bench.device)
    set_training(backbone, update_batch_norm=False)

    def step() -> float:
        precision = autocast(bench.device, fast_dtype(backbone, bench.device))
        with precision, quick_backward_pass(embedder.size, settings.checkpointing):
            loss = embedder.apply(backbone, inputs, None).float().mean()
        loss.backward()
        return loss.item()

    return _rate(step, settings.batch_size) / (2 if settings.sam_radius else 1)


def _rate(call: Callable[[], object], images: int) -> float:
    with reusing_memory():
        call()
        return images / float(np.median(call_times(call, _TIMING_SECONDS, least=3)))
