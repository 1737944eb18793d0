"""A vision transformer as a stack of blocks, which can be frozen, run or given learning rates in parts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from potstill.errors import BadInput
from potstill.models.backbones import Backbone, has_attention

# A network without one stack of blocks is cut into this many, by the order of its weights.
_DEPTHS = 12
# Searching a model anew would cost a few milliseconds of every training step.
_STACKS: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def find_blocks(model: nn.Module) -> tuple[str, list[nn.Module]]:
    """The path of the one stack of attention blocks, and the blocks. Both are empty if there is none, or several."""
    if model not in _STACKS:
        stacks = [
            path
            for path, module in model.named_modules()
            if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) and all(map(has_attention, module))
        ]
        _STACKS[model] = stacks[0] if len(stacks) == 1 else ""
    path = _STACKS[model]
    return path, list(model.get_submodule(path).children()) if path else []


def first_tuned_block(name: str, backbone: nn.Module, tuned_blocks: int | None) -> int:
    count = len(find_blocks(backbone)[1])
    if not count:
        raise BadInput(f"{name} is no plain stack of blocks. Leave out `tuned_blocks` and `store_activations`.")
    return max(0, count - (tuned_blocks or count))


def depths(model: nn.Module) -> dict[nn.Parameter, int]:
    """0 for the weights before the first block, 1 for those in it, and so on."""
    weights, blocks = list(model.parameters()), find_blocks(model)[1]
    if not blocks:
        return {weight: _DEPTHS * at // len(weights) for at, weight in enumerate(weights)}
    inside = {weight: depth for depth, block in enumerate(blocks, 1) for weight in block.parameters()}
    first = next(at for at, weight in enumerate(weights) if weight in inside)
    return {weight: inside.get(weight, 0 if at < first else len(blocks) + 1) for at, weight in enumerate(weights)}


def freeze_below(backbone: Backbone, block: int) -> None:
    for weight, depth in depths(backbone).items():
        if depth <= block:
            weight.requires_grad_(False)


class _Reached(Exception):
    """Carries the tokens out of the middle of a forward pass."""


class _Stop(nn.Module):
    def forward(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        raise _Reached(tokens)


class _Replay(nn.Module):
    def __init__(self, tokens: Tensor) -> None:
        super().__init__()
        self.tokens = tokens

    def forward(self, *_: object, **__: object) -> Tensor:
        return self.tokens


class Below(nn.Module):
    """From pixels to the tokens that enter a block."""

    def __init__(self, backbone: nn.Module, block: int) -> None:
        super().__init__()
        self.backbone, self.block = backbone, block

    def forward(self, pixels: Tensor) -> Tensor:
        path, blocks = find_blocks(self.backbone)
        try:
            with _stack(self.backbone, path, [*blocks[: self.block], _Stop()]):
                return self.backbone(pixels)
        except _Reached as reached:
            return reached.args[0]


def run_from(backbone: nn.Module, block: int, tokens: Tensor, size: int) -> Tensor:
    """From the tokens that enter a block to features. The model's own forward pass runs, on one blank image."""
    path, blocks = find_blocks(backbone)
    with _stack(backbone, path, [_Replay(tokens), *blocks[block:]]):
        return backbone(torch.zeros(1, 3, size, size, device=tokens.device))


@contextmanager
def _stack(backbone: nn.Module, path: str, blocks: Sequence[nn.Module]) -> Iterator[None]:
    whole = backbone.get_submodule(path)
    backbone.set_submodule(path, nn.Sequential(*blocks))
    try:
        yield
    finally:
        backbone.set_submodule(path, whole)
