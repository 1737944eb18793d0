"""A fixed network's output per image and view, computed once and kept in the store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from potstill.config import TrainingSettings
from potstill.data.photos import Photos
from potstill.errors import CannotMeasure
from potstill.models.backbones import Backbone
from potstill.models.blocks import FrozenPrefix, run_from_block
from potstill.models.devices import autocast, quick_backward_pass, reusing_memory
from potstill.models.patch_dropout import dropping_patches
from potstill.models.sources import Source
from potstill.predictions import Scores, join_scores
from potstill.spec import Architecture
from potstill.store import Rows, make_key
from potstill.training.augmentation import WHOLE_PHOTO, Views, apply_augmentation, crop_source_size, draw_views
from potstill.training.context import RunContext

FEATURE_BATCH = 4096
EmbedFunction = Callable[[Tensor, Views | None], Tensor]
"""From an embedder's `inputs`, and optionally views of them, to features."""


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
        """The same features, by way of the stored tokens that enter this block."""
        prefix = replace(
            self,
            name=f"{self.name}'s first {block} blocks",
            key=make_key(self.key, "prefix", block),
            load=lambda: FrozenPrefix(self.load_backbone(), block),
            dtype=torch.float16,
        )
        return replace(self, frozen_prefix=prefix, first_block=block)

    def from_pixels(self) -> "Embedder":
        """The same features, without stored activations."""
        return replace(self, frozen_prefix=None)

    def loaded_once(self) -> "Embedder":
        """A copy for several passes, such as one per view. Its network stays loaded for as long as the copy lives."""
        prefix = self.frozen_prefix.loaded_once() if self.frozen_prefix else None
        return replace(self, load=cache(self.load), frozen_prefix=prefix)

    def load_backbone(self) -> Backbone:
        """The network of an embedder that is a plain backbone."""
        backbone = self.load()
        assert isinstance(backbone, Backbone)
        return backbone

    def inputs(self, photos: Photos, context: RunContext, view: int = WHOLE_PHOTO) -> Rows:
        """What this view is computed from: stored activations, or pixels of a size that suits it."""
        if self.frozen_prefix:
            return self.frozen_prefix.features(photos, context, view)
        return photos.pixels(self.size if view == WHOLE_PHOTO else crop_source_size(self.size), context.store)

    def apply(self, net: nn.Module, inputs: Tensor, views: Views | None) -> Tensor:
        """The features of a batch of `inputs`. `net` is this network, or one that is being tuned from it."""
        if self.frozen_prefix:
            return run_from_block(net, self.first_block, inputs.float(), self.size)
        return net(apply_augmentation(inputs, views, self.size))

    def apply_in_training(
        self, net: nn.Module, inputs: Tensor, views: Views | None, settings: TrainingSettings
    ) -> Tensor:
        """As `apply`, for the forward pass of a training step."""
        with (
            quick_backward_pass(self.size, settings.checkpointing),
            dropping_patches(net, settings.patch_dropout, self.first_block if self.frozen_prefix else 0),
        ):
            return self.apply(net, inputs, views)

    def start(self, context: RunContext) -> EmbedFunction:
        """Load the network onto the run's device, in the run's precision."""
        device = context.device
        net = self.load().eval().requires_grad_(False).to(device)
        dtype = context.dtype(net)
        for backbone in (part for part in net.modules() if isinstance(part, Backbone)):
            backbone.keep_linear_layers_in(dtype)

        @torch.no_grad()
        def embed(inputs: Tensor, views: Views | None) -> Tensor:
            with autocast(device, dtype):
                return self.apply(net, inputs.to(device), views.to(device) if views else None).to(self.dtype)

        return embed

    def features(self, photos: Photos, context: RunContext, view: int = WHOLE_PHOTO) -> Rows:
        """The network's output for this view of each photo, computed where the store lacks it."""
        is_whole = view == WHOLE_PHOTO

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            wanted = photos.take(missing)
            batches = self.inputs(wanted, context, view).batches(context.batch_size)
            views = draw_views(wanted.ids, [view] * len(wanted), context.augment).batches(context.batch_size)
            embed = self.start(context)
            with reusing_memory():
                for batch, batch_views in zip(context.read_ahead(batches), views, strict=True):
                    features = embed(torch.from_numpy(batch), None if is_whole else batch_views).cpu().numpy()
                    self._require_finite(features, context.device)
                    yield features

        key = make_key(self.key, photos.decoding, view, None if is_whole else context.augment, context.precision)
        label = f"{self.name} on photos" if is_whole else f"{self.name} on view {view}"
        return context.store.rows("features", key, photos.ids, compute, label)

    def logits(self, heads: nn.Module, photos: Photos, context: RunContext) -> Scores:
        """What these heads make of each whole photo's features."""
        return run_batches(heads.cpu(), self.features(photos, context).batches(FEATURE_BATCH))

    def _require_finite(self, features: np.ndarray, device: torch.device) -> None:
        if not np.isfinite(features).all():
            is_stored_activation = features.dtype == np.float16
            cure = "Turn off `store_activations`" if is_stored_activation else "Add --set training_precision=fp32"
            raise CannotMeasure(f"{self.name} gives NaN or infinity on {device}. {cure}.")


def weight_bytes(net: nn.Module) -> int:
    """The size of a network's weights."""
    return sum(weight.nbytes for weight in net.parameters())


def pretrained_embedder(
    name: str, source: Source, architecture: Architecture, keep_classifier: bool = False
) -> Embedder:
    """The source's backbone as it is. Building it once finds a model or size that does not work before any training."""

    def load() -> Backbone:
        return source.backbone(architecture, keep_classifier)

    built = load()
    size = built.input.size
    key = make_key(source.key_of(built), architecture.of_backbone.model_copy(update={"size": size}), keep_classifier)
    return Embedder(name, key, size, built.width, weight_bytes(built), load)


@torch.no_grad()
def run_batches(model: Callable[[Tensor], dict[str, Tensor]], batches: Iterator[np.ndarray]) -> Scores:
    """A model's outputs by name for all batches, as FP32 arrays."""
    outputs = (model(torch.from_numpy(batch)) for batch in batches)
    return join_scores({name: values.float().cpu().numpy() for name, values in output.items()} for output in outputs)
