"""Patch dropout: a vision transformer trains on a random share of each image's patches, which takes less time."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from timm.layers import PatchDropout
from torch import Tensor, nn

from potstill.models.backbones import Backbone
from potstill.models.blocks import blocks_replaced, find_blocks


def dropping_patches(backbone: nn.Module, share: float | None, block: int = 0) -> AbstractContextManager[None]:
    """Meanwhile, this share of each image's patches is left out, from the block with this index on."""
    if not share:
        return nullcontext()
    return _changing_tokens(backbone, block, lambda tokens: PatchDropout(share, _leading_tokens(tokens))(tokens))


@torch.no_grad()
def can_drop_patches(backbone: Backbone) -> bool:
    """Whether its blocks take the patches in any order and number.

    That is not so where a block knows a patch by its place, as with rotary embeddings, relative positions or windows.
    """

    def reversed_patches(tokens: Tensor) -> Tensor:
        first = _leading_tokens(tokens)
        return torch.cat([tokens[:, :first], tokens[:, first:].flip(1)], dim=1)

    if not find_blocks(backbone).blocks:
        return False
    size = backbone.input.size
    pixels = 255 * torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        with dropping_patches(backbone, 0.5), torch.random.fork_rng(devices=[]):
            backbone(pixels)
        with _changing_tokens(backbone, 0, reversed_patches):
            reordered = backbone(pixels)
    except Exception:  # Each architecture would fail in its own way.
        return False
    return torch.allclose(reordered, backbone(pixels), rtol=1e-3, atol=1e-3)


def _leading_tokens(tokens: Tensor) -> int:
    """How many class and register tokens come before the square of patches."""
    count = tokens.shape[1]
    return count - math.isqrt(count) ** 2


def _changing_tokens(
    backbone: nn.Module, block: int, change: Callable[[Tensor], Tensor]
) -> AbstractContextManager[None]:
    # A step in the stack, since a hook would be gone when `checkpointing` repeats a block in the backward pass.
    path, blocks = find_blocks(backbone)
    return blocks_replaced(backbone, path, [*blocks[:block], _Step(change), *blocks[block:]])


class _Step(nn.Module):
    """Stands among the blocks, and changes their tokens."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.change = change

    def forward(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        return self.change(tokens)
