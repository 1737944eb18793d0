"""A vision transformer as a stack of blocks, which can be frozen, run or given learning rates in parts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from timm.models import Eva, VisionTransformer
from torch import Tensor, nn

from potstill.models.backbones import Backbone, has_attention

# A network without one stack of blocks is cut into this many depths, by the order of its weights.
_DEPTHS = 12
# Searching a model anew would cost a few milliseconds of every training step.
_STACK_PATHS: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


class BlockStack(NamedTuple):
    """A model's one stack of attention blocks. Both fields are empty if it has none, or several as Swin does."""

    path: str
    blocks: list[nn.Module]


def find_blocks(model: nn.Module) -> BlockStack:
    """Find the list or sequence of modules of which each holds an attention layer."""
    if model not in _STACK_PATHS:
        paths = [path for path, module in model.named_modules() if _is_stack(module)]
        _STACK_PATHS[model] = paths[0] if len(paths) == 1 else ""
    path = _STACK_PATHS[model]
    return BlockStack(path, list(model.get_submodule(path).children()) if path else [])


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 0 and all(map(has_attention, module))


def first_tuned_block(backbone: nn.Module, tuned_blocks: int | None) -> int:
    """The index from which the last `tuned_blocks` blocks start. Without a stack, each depth counts as a block."""
    count = len(find_blocks(backbone).blocks) or _DEPTHS
    return max(0, count - (tuned_blocks or count))


def weight_depths(model: nn.Module) -> dict[nn.Parameter, int]:
    """Each weight's depth: 0 before the first block, 1 in it, and so on, and one more after the last block."""
    weights = list(model.parameters())
    blocks = find_blocks(model).blocks
    if not blocks:
        return {weight: _DEPTHS * position // len(weights) for position, weight in enumerate(weights)}
    in_blocks = {weight: depth for depth, block in enumerate(blocks, 1) for weight in block.parameters()}
    depths, outside_depth = {}, 0
    for weight in weights:
        if weight in in_blocks:
            outside_depth = len(blocks) + 1
        depths[weight] = in_blocks.get(weight, outside_depth)
    return depths


def freeze_below(backbone: Backbone, block: int) -> None:
    """Freeze all blocks before this one, and a transformer's embeddings."""
    depth_of_block = block + 1 if find_blocks(backbone).blocks else block
    for weight, depth in weight_depths(backbone).items():
        if depth < depth_of_block:
            weight.requires_grad_(False)


class FrozenPrefix(nn.Module):
    """The first part of a backbone: from pixels to the tokens that enter the block with the index `block`."""

    def __init__(self, backbone: Backbone, block: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.block = block

    def forward(self, pixels: Tensor) -> Tensor:
        """Tokens shaped (images, tokens, width)."""
        if self.block and type(self.backbone.net) in (VisionTransformer, Eva):
            return self._from_timm(pixels)
        # transformers' `output_hidden_states` would run all blocks, and for a shortened stack it normalises the last.
        stack, recorder = find_blocks(self.backbone), _Recorder()
        with blocks_replaced(self.backbone, stack.path, [*stack.blocks[: self.block], recorder]):
            self.backbone(pixels)
        return recorder.tokens

    def _from_timm(self, pixels: Tensor) -> Tensor:
        net = self.backbone.net
        (tokens,) = net.forward_intermediates(
            self.backbone.normalise(pixels),
            indices=[self.block - 1],
            stop_early=True,
            intermediates_only=True,
            output_fmt="NLC",
            return_prefix_tokens=net.num_prefix_tokens > 0,
        )
        if not net.num_prefix_tokens:
            return tokens
        patch_tokens, prefix_tokens = tokens
        return torch.cat([prefix_tokens, patch_tokens], dim=1)


def run_from_block(backbone: nn.Module, block: int, tokens: Tensor, size: int) -> Tensor:
    """The second part of a backbone: from the tokens that enter a block to the features.

    Neither library can start in the middle, and each architecture hands its blocks other arguments, such as rotary
    embeddings, and pools in its own way. So the model's own forward pass runs, on one blank image whose tokens are
    exchanged for these.
    """
    stack = find_blocks(backbone)
    blank_image = torch.zeros(1, 3, size, size, device=tokens.device)
    with blocks_replaced(backbone, stack.path, [_Replay(tokens), *stack.blocks[block:]]):
        return backbone(blank_image)


class _Recorder(nn.Module):
    """Stands in for a block, and keeps the tokens that it is given."""

    tokens: Tensor

    def forward(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        self.tokens = tokens
        return tokens


class _Replay(nn.Module):
    """Stands in for a block, and answers with stored tokens."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__()
        self.tokens = tokens

    def forward(self, *_: object, **__: object) -> Tensor:
        return self.tokens


@contextmanager
def blocks_replaced(backbone: nn.Module, path: str, blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Meanwhile, these modules run in place of the stack at `path`."""
    whole_stack = backbone.get_submodule(path)
    backbone.set_submodule(path, nn.Sequential(*blocks))
    try:
        yield
    finally:
        backbone.set_submodule(path, whole_stack)
