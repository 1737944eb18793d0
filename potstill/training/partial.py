"""Tuning a backbone in part: only its last blocks, from pixels or from stored activations, or on some patches."""

import torch

from potstill.config import TrainingSettings
from potstill.errors import BadInput
from potstill.models.backbones import Backbone
from potstill.models.blocks import FrozenPrefix, find_blocks, first_tuned_block, freeze_below, run_from_block
from potstill.models.patch_dropout import can_drop_patches
from potstill.training.features import Embedder


def freeze_untuned_blocks(backbone: Backbone, settings: TrainingSettings) -> None:
    """Freeze what `tuned_blocks` leaves out. With `store_activations`, that is at least the embeddings."""
    if settings.tuned_blocks or settings.store_activations:
        freeze_below(backbone, first_tuned_block(backbone, settings.tuned_blocks))


def check_patch_dropout(name: str, backbone: Backbone, settings: TrainingSettings) -> None:
    """Raise `BadInput` if the settings leave out patches, and the backbone cannot do without them."""
    if settings.patch_dropout and not can_drop_patches(backbone):
        raise BadInput(
            f"{name} needs all of an image's patches, since it is not a vision transformer with absolute position "
            "embeddings. Set its `patch_dropout` to 0."
        )


@torch.no_grad()
def training_embedder(embedder: Embedder, backbone: Backbone, tuned_blocks: int | None) -> Embedder:
    """The embedder that starts from stored activations, after checking that its backbone's blocks can be run apart."""
    if not find_blocks(backbone).blocks:
        raise BadInput(
            f"The backbone of {embedder.name} is not a plain stack of transformer blocks, so its activations cannot be "
            "stored. Leave out `store_activations`, or a candidate's `tuned_blocks`."
        )
    size, block = embedder.size, first_tuned_block(backbone, tuned_blocks)
    pixels = torch.linspace(0, 255, 6 * size**2).view(2, 3, size, size)
    try:
        in_two_parts = run_from_block(backbone, block, FrozenPrefix(backbone, block)(pixels), size)
        torch.testing.assert_close(in_two_parts, backbone(pixels), rtol=1e-3, atol=1e-3)
    except Exception as error:  # Each architecture would fail in its own way.
        raise BadInput(
            f"The blocks of {embedder.name} cannot be run separately. Turn off `store_activations`."
        ) from error
    return embedder.from_block(block)
