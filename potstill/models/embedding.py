"""The optional embedding head, which reads the features and the colours and textures of early layers."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from potstill.models.backbones import Backbone
from potstill.models.blocks import find_blocks

_STRIDES = range(4, 17)


def early_layers(backbone: Backbone) -> tuple[str, ...]:
    """The paths of the layers that see colours and textures. A convolutional network that is not timm's has none."""
    path, blocks = find_blocks(backbone)
    if blocks:
        return tuple(f"{path}.{at}" for at in (0, 2) if at < len(blocks))
    stages = getattr(backbone.net, "feature_info", ())
    paths = [f"net.{stage.get('module')}" for stage in stages if stage["reduction"] in _STRIDES]
    return tuple(path for path, _ in backbone.named_modules() if path in paths)


def with_early_layers(backbone: nn.Module, layers: Sequence[str], pixels: Tensor) -> list[Tensor]:
    """The features, and for each layer its channels' mean and mean deviation over the image, from one pass."""
    statistics, caller = {}, threading.get_ident()

    def keep(layer: nn.Module, _: object, output: object) -> None:
        if threading.get_ident() == caller and isinstance(output, Tensor) and output.ndim in (3, 4):
            places = (2, 3) if output.ndim == 4 else (1,)
            mean = output.mean(dim=places, keepdim=True)
            statistics[layer] = torch.cat([mean.flatten(1), (output - mean).abs().mean(dim=places)], dim=1)

    with ExitStack() as hooks:
        for path in layers:
            hooks.enter_context(backbone.get_submodule(path).register_forward_hook(keep))
        return [backbone(pixels), *statistics.values()]


class EmbeddingHead(nn.Module):
    """A linear projection of what `with_early_layers` gives for these `layers`."""

    def __init__(self, layers: Sequence[str], inputs: int, width: int) -> None:
        super().__init__()
        self.layers, self.projection = tuple(layers), nn.Linear(inputs, width, bias=False)
        self.register_buffer("centre", torch.zeros(inputs))

    def forward(self, activations: Sequence[Tensor]) -> Tensor:
        """An embedding of length 1 per image."""
        # Centred first: folded into the bias, the mean would cancel only after FP16 had rounded it.
        return nn.functional.normalize(self.projection(torch.cat(list(activations), dim=1) - self.get_buffer("centre")))
