"""A backbone's early layers, which see colours, edges and textures."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from potstill.models.backbones import Backbone
from potstill.models.blocks import find_blocks

_STRIDES = range(4, 17)


def early_layers(backbone: Backbone) -> tuple[str, ...]:
    """The paths of those layers. A convolutional network that is not timm's has none."""
    path, blocks = find_blocks(backbone)
    if blocks:
        return tuple(f"{path}.{at}" for at in (0, 2) if at < len(blocks))
    stages = getattr(backbone.net, "feature_info", ())
    paths = [f"net.{stage.get('module')}" for stage in stages if stage["reduction"] in _STRIDES]
    return tuple(path for path, _ in backbone.named_modules() if path in paths)


def with_early_layers(backbone: nn.Module, layers: Sequence[str], pixels: Tensor) -> list[Tensor]:
    """The features, and each layer's mean and mean deviation by channel.

    No model is trained on these. PyTorch needs them to run the `same_room` output of one that potstill 0.2 made.
    """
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
