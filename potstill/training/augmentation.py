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

_UNCHANGED = (1, 1, 0, 0, 1, 1, 0, 0, 0, 1, 1, 1)
_SHARP_ENOUGH_SIZE = 160


def view_parameters(ids: Sequence[str], numbers: Iterable[int], settings: AugmentSettings) -> np.ndarray:
    """Per image: width (negative when mirrored), height, centre x and y, brightness and contrast.

    If the settings ask for any of them, the angle, tilt along x and y, saturation, and gains of red and blue follow.
    """
    numbers = np.fromiter(numbers, np.int64, len(ids))
    names = [f"{image}/{number}" for image, number in zip(ids, numbers, strict=True)]
    area, aspect, x, y, mirror, brightness, contrast, _ = _draws(names)
    area = settings.min_crop + (1 - settings.min_crop) * area
    aspect = ((4 / 3) ** (2 * aspect - 1)).clip(area, 1 / area)
    width, height = np.sqrt(area * aspect), np.sqrt(area / aspect)
    columns = [
        np.where(bool(settings.flip) & (mirror < 0.5), -width, width),
        height,
        (1 - width) * (2 * x - 1),
        (1 - height) * (2 * y - 1),
        1 + settings.jitter * (2 * brightness - 1),
        1 + settings.jitter * (2 * contrast - 1),
    ]
    if settings.rotation or settings.perspective or settings.colour:
        angle, tilt_x, tilt_y, saturation, red, blue, *_ = 2 * _draws([f"{name}/more" for name in names]) - 1
        columns += [np.radians(settings.rotation) * angle, settings.perspective * tilt_x, settings.perspective * tilt_y]
        columns += [1 + settings.colour * saturation, 1 + settings.colour / 4 * red, 1 + settings.colour / 4 * blue]
    unchanged = _UNCHANGED[: len(columns)]
    return np.where(numbers[:, None] == WHOLE_PHOTO, unchanged, np.stack(columns, axis=1)).astype(np.float32)


def _draws(names: Sequence[str]) -> np.ndarray:
    """Eight numbers from 0 to 1 for each name."""
    digests = b"".join(hashlib.sha256(name.encode()).digest() for name in names)
    return np.frombuffer(digests, "<u4").reshape(-1, 8).T / 2**32


def crop_source_size(size: int) -> int:
    """A small model crops from a larger copy. Enlarged crops would be blurrier than anything that it later serves."""
    return size if size >= _SHARP_ENOUGH_SIZE else size * 4 // 3


def apply_augmentation(pixels: Tensor, views: Tensor | None = None, size: int = 0) -> Tensor:
    """uint8 (batch, height, width, 3) as floats (batch, 3, size, size), in one call on the pixels' device."""
    # TensorRT needs the cast to come before the transpose.
    images = pixels.float().permute(0, 3, 1, 2)
    if views is None:
        return images
    width, height, x, y, brightness, contrast, *more = views.T[:, :, None, None]
    steps = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1
    across, down = width * steps, height * steps[:, None]
    if more:
        angle, tilt_x, tilt_y, saturation, red, blue = more
        depth, cos, sin = 1 + tilt_x * steps + tilt_y * steps[:, None], angle.cos(), angle.sin()
        across, down = (cos * across - sin * down) / depth, (sin * across + cos * down) / depth
    grid = torch.stack(torch.broadcast_tensors(x + across, y + down), dim=3)
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    if more:
        gains = torch.stack([red, torch.ones_like(red), blue], dim=1)
        images = images.mean(dim=1, keepdim=True).lerp(images, saturation[..., None]).mul_(gains)
    shift = images.mean(dim=(1, 2, 3), keepdim=True) * (brightness * (1 - contrast))[..., None]
    images = images.mul_((brightness * contrast)[..., None]).add_(shift).clamp_(0, 255)
    return images.contiguous(memory_format=torch.channels_last)
