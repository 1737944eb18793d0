"""Folding the parallel branches that MobileOne, RepViT, FastViT and their kin need only while they train."""

import torch
from timm.utils import reparameterize_model
from torch import nn

from potstill.errors import first_line
from potstill.progress import say

_FOLDING_METHODS = ("fuse", "reparameterize", "switch_to_deploy")
_TOLERANCE = 1e-4


def fold_branches(model: nn.Module, size: int) -> nn.Module:
    """A copy of a model that takes uint8 pixels, with its branches folded. Without any, it is the model itself.

    A model whose folded form fails or gives other answers is also returned as it is, with a message.
    """
    if not any(hasattr(type(layer), method) for layer in model.modules() for method in _FOLDING_METHODS):
        return model
    pixels = torch.randint(256, (2, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    try:
        # The new layers draw weights before they are given theirs.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            folded = reparameterize_model(model).eval()
            torch.testing.assert_close(folded(pixels), model(pixels), atol=_TOLERANCE, rtol=0)
    except Exception as error:  # A user's own layer may mean anything by a method of such a name.
        say(f"  The student's training-time branches cannot be folded ({first_line(error)}), so they are kept.")
        return model
    return folded
