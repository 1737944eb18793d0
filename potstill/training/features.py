"""A fixed network's output per image and view, computed once and kept in the store."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potstill.config import AugmentSettings, BackboneSettings, HeadFitting
from potstill.data.photos import Photos
from potstill.errors import CannotMeasure
from potstill.models.backbones import Backbone, build_backbone
from potstill.models.blocks import Below, run_from
from potstill.models.devices import autocast, fast_dtype, reusing_memory
from potstill.models.sources import Source
from potstill.predictions import Scores, join_scores
from potstill.store import Rows, Store, make_key
from potstill.training.augmentation import WHOLE_PHOTO, apply_augmentation, crop_source_size, view_parameters
from potstill.training.distributed import DistributedContext

FEATURE_BATCH = 4096


@dataclass(frozen=True)
class RunContext:
    """What every training stage works with."""

    store: Store
    device: torch.device
    augment: AugmentSettings
    distributed: DistributedContext = field(default_factory=DistributedContext)
    costs: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Per head, what the transport loss charges for answering with a row's class in place of a column's."""
    loggers: Callable[[str], Sequence[Any]] = lambda _: ()
    """Lightning loggers for the model of this name."""
    uneven: tuple[str, ...] = ()
    """The heads whose classes are clearly uneven. In every choice between models, their classes count equally."""

    @property
    def batch_size(self) -> int:
        """For passes without gradients."""
        return 64 if self.device.type == "cuda" else 16

    def costs_key(self, settings: HeadFitting) -> str:
        used = self.costs if settings.transport_weight else {}
        return make_key({name: costs.round(3).tolist() for name, costs in used.items()})


@dataclass(frozen=True)
class Embedder:
    """A network that no longer changes. It is loaded only when the store lacks one of its answers."""

    name: str
    key: str
    size: int
    width: int
    bytes: int
    load: Callable[[], nn.Module]
    dtype: torch.dtype = torch.float32
    frozen_prefix: "Embedder | None" = None
    """The blocks before `first_block`. Their stored output then takes the place of pixels."""
    first_block: int = 0

    def from_block(self, block: int) -> "Embedder":
        """The same features, by way of stored activations."""
        key = make_key(self.key, "below", block)
        below = replace(self, key=key, load=lambda: Below(self.load(), block), dtype=torch.float16)
        return replace(
            self, frozen_prefix=replace(below, name=f"{self.name}'s first {block} blocks"), first_block=block
        )

    def inputs(self, photos: Photos, context: RunContext, view: int = WHOLE_PHOTO) -> Rows:
        if self.frozen_prefix:
            return self.frozen_prefix.features(photos, context, view)
        return photos.pixels(self.size if view == WHOLE_PHOTO else crop_source_size(self.size), context.store)

    def apply(self, net: nn.Module, inputs: Tensor, views: Tensor | None) -> Tensor:
        """`net` is this network or one being tuned from it."""
        if self.frozen_prefix:
            return run_from(net, self.first_block, inputs.float(), self.size)
        return net(apply_augmentation(inputs, views, self.size))

    def start(self, device: torch.device) -> Callable[[Tensor, Tensor | None], Tensor]:
        """A function from `inputs`, and optionally views of them, to features."""
        net = self.load().eval().requires_grad_(False).to(device)
        dtype = fast_dtype(net, device)
        for layer in (layer for part in net.modules() if isinstance(part, Backbone) for layer in part.modules()):
            if isinstance(layer, nn.Linear):
                layer.to(dtype)  # Or autocast would convert these weights again for every batch.

        @torch.no_grad()
        def embed(inputs: Tensor, views: Tensor | None) -> Tensor:
            with autocast(device, dtype):
                return self.apply(net, inputs.to(device), None if views is None else views.to(device)).to(self.dtype)

        return embed

    def features(self, photos: Photos, context: RunContext, view: int = WHOLE_PHOTO) -> Rows:
        whole = view == WHOLE_PHOTO

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            wanted = photos.take(missing)
            batches = self.inputs(wanted, context, view).batches(context.batch_size)
            views = torch.from_numpy(view_parameters(wanted.ids, [view] * len(wanted), context.augment))
            embed = self.start(context.device)
            with reusing_memory():
                for batch, its_views in zip(batches, views.split(context.batch_size), strict=True):
                    features = embed(torch.from_numpy(batch), None if whole else its_views).cpu().numpy()
                    if not np.isfinite(features).all():
                        cure = (
                            "Turn off `store_activations`" if features.dtype == np.float16 else "Use another backbone"
                        )
                        raise CannotMeasure(f"{self.name} gives NaN or infinity on {context.device}. {cure}.")
                    yield features

        key = make_key(self.key, *photos.decoding, None if whole else (view, context.augment))
        label = f"{self.name} on {'photos' if whole else f'view {view}'}"
        return context.store.rows("features", key, photos.ids, compute, label)

    def logits(self, heads: nn.Module, photos: Photos, context: RunContext) -> Scores:
        return run_batches(heads.cpu(), self.features(photos, context).batches(FEATURE_BATCH))


def weight_bytes(net: nn.Module) -> int:
    return sum(weight.nbytes for weight in net.parameters())


def pretrained_backbone(source: Source, settings: BackboneSettings) -> Backbone:
    return build_backbone(source.folder, settings.size, settings.blocks, settings.pooling)


def pretrained_embedder(name: str, source: Source, settings: BackboneSettings) -> Embedder:
    """Builds the backbone once, so that a model or size that does not work is found before any training."""
    built = pretrained_backbone(source, settings)
    size = built.input.size
    key = make_key(source.key, size, settings.blocks, *([] if settings.pooling == "own" else [settings.pooling]))
    return Embedder(name, key, size, built.width, weight_bytes(built), lambda: pretrained_backbone(source, settings))


@torch.no_grad()
def run_batches(model: Callable[[Tensor], dict[str, Tensor]], batches: Iterator[np.ndarray]) -> Scores:
    outputs = (model(torch.from_numpy(batch)) for batch in batches)
    return join_scores({name: values.float().cpu().numpy() for name, values in output.items()} for output in outputs)
