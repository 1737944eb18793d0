"""Augmented views. A view follows from the image's id and a number, so any model can replay it at its own size."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from potstill.config import AugmentSettings

WHOLE_PHOTO = 0
"""The number of the view that shows the photo unchanged."""

_UNCHANGED = (1, 1, 0, 0, 1, 1)
_SHARP_ENOUGH_SIZE = 160


def view_parameters(ids: Sequence[str], numbers: Iterable[int], settings: AugmentSettings) -> np.ndarray:
    """Per image: width (negative when mirrored), height, centre x and y, brightness and contrast."""
    numbers = np.fromiter(numbers, np.int64, len(ids))
    digests = b"".join(hashlib.sha256(f"{image}/{n}".encode()).digest() for image, n in zip(ids, numbers, strict=True))
    area, aspect, x, y, mirror, brightness, contrast, _ = np.frombuffer(digests, "<u4").reshape(-1, 8).T / 2**32
    area = settings.min_crop + (1 - settings.min_crop) * area
    aspect = ((4 / 3) ** (2 * aspect - 1)).clip(area, 1 / area)
    width, height = np.sqrt(area * aspect), np.sqrt(area / aspect)
    columns = [
        np.where(settings.flip & (mirror < 0.5), -width, width),
        height,
        (1 - width) * (2 * x - 1),
        (1 - height) * (2 * y - 1),
        1 + settings.jitter * (2 * brightness - 1),
        1 + settings.jitter * (2 * contrast - 1),
    ]
    return np.where(numbers[:, None] == WHOLE_PHOTO, _UNCHANGED, np.stack(columns, axis=1)).astype(np.float32)


def crop_source_size(size: int) -> int:
    """A small model crops from a larger copy. Enlarged crops would be blurrier than anything that it later serves."""
    return size if size >= _SHARP_ENOUGH_SIZE else size * 4 // 3


def render(pixels: Tensor, views: Tensor | None = None, size: int = 0) -> Tensor:
    """uint8 (batch, height, width, 3) as floats (batch, 3, size, size), in one call on the pixels' device."""
    # TensorRT needs the cast to come before the transpose.
    images = pixels.float().permute(0, 3, 1, 2)
    if views is None:
        return images
    width, height, x, y, brightness, contrast = views.T[:, :, None, None]
    steps = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1
    grid = torch.stack(torch.broadcast_tensors(x + width * steps, y + height * steps[:, None]), dim=3)
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    shift = images.mean(dim=(1, 2, 3), keepdim=True) * (brightness * (1 - contrast))[..., None]
    images = images.mul_((brightness * contrast)[..., None]).add_(shift).clamp_(0, 255)
    return images.contiguous(memory_format=torch.channels_last)
