"""A fixed network's output per image and view, computed once and kept in the store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from potstill.config import AugmentSettings, BackboneSettings
from potstill.data.images import DECODER_VERSION
from potstill.data.photos import Photos
from potstill.errors import CannotMeasure
from potstill.modeling.backbones import Backbone, build_backbone
from potstill.modeling.devices import autocast, fast_dtype, reusing_memory
from potstill.modeling.sources import Source
from potstill.modeling.views import WHOLE_PHOTO, crop_source_size, render, view_parameters
from potstill.predictions import Scores, join_scores
from potstill.store import Rows, Store, make_key


@dataclass(frozen=True)
class Workbench:
    """What every training stage works with."""

    store: Store
    device: torch.device
    augment: AugmentSettings

    @property
    def batch_size(self) -> int:
        """For passes without gradients."""
        return 64 if self.device.type == "cuda" else 16


@dataclass(frozen=True)
class Embedder:
    """A network that no longer changes. It is loaded only when the store lacks one of its answers."""

    name: str
    key: str
    size: int
    width: int
    bytes: int
    load: Callable[[], nn.Module]

    def start(self, device: torch.device) -> Callable[[Tensor, Tensor | None], Tensor]:
        """A function from uint8 pixels, and optionally views of them, to features."""
        net = self.load().eval().requires_grad_(False).to(device)
        dtype = fast_dtype(net, device)
        for layer in net.modules() if isinstance(net, Backbone) else ():
            if isinstance(layer, nn.Linear):
                layer.to(dtype)  # Or autocast would convert these weights again for every batch.

        @torch.no_grad()
        def embed(pixels: Tensor, views: Tensor | None) -> Tensor:
            images = render(pixels.to(device), None if views is None else views.to(device), self.size)
            with autocast(device, dtype):
                return net(images).float()

        return embed

    def pixels(self, photos: Photos, store: Store, whole: bool) -> Rows:
        return photos.pixels(self.size if whole else crop_source_size(self.size), store)

    def features(self, photos: Photos, bench: Workbench, view: int = WHOLE_PHOTO) -> Rows:
        whole = view == WHOLE_PHOTO

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            wanted = photos.take(missing)
            pixels = self.pixels(wanted, bench.store, whole)
            views = torch.from_numpy(view_parameters(wanted.ids, [view] * len(wanted), bench.augment))
            embed = self.start(bench.device)
            with reusing_memory():
                for batch, its_views in zip(
                    pixels.batches(bench.batch_size), views.split(bench.batch_size), strict=True
                ):
                    features = embed(torch.from_numpy(batch), None if whole else its_views).cpu().numpy()
                    if not np.isfinite(features).all():
                        raise CannotMeasure(
                            f"{self.name} gives NaN or infinity on {bench.device}. Use another backbone."
                        )
                    yield features

        key = make_key(self.key, DECODER_VERSION, None if whole else (view, bench.augment))
        label = f"{self.name} on {'photos' if whole else f'view {view}'}"
        return bench.store.rows("features", key, photos.ids, compute, label)


def weight_bytes(net: nn.Module) -> int:
    return sum(weight.nbytes for weight in net.parameters())


def pretrained_embedder(name: str, source: Source, settings: BackboneSettings) -> Embedder:
    """Builds the backbone once, so that a model or size that does not work is found before any training."""
    built = build_backbone(source.folder, settings.size, settings.blocks)
    size, blocks = built.input.size, settings.blocks
    key = make_key(source.key, size, blocks)
    return Embedder(
        name, key, size, built.width, weight_bytes(built), lambda: build_backbone(source.folder, size, blocks)
    )


@torch.no_grad()
def run_batches(model: Callable[[Tensor], dict[str, Tensor]], batches: Iterator[np.ndarray]) -> Scores:
    outputs = (model(torch.from_numpy(batch)) for batch in batches)
    return join_scores({name: values.float().cpu().numpy() for name, values in output.items()} for output in outputs)
