"""Augmented views. A view follows from the image's id and a number, so any model can replay it at its own size."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from potstill.config import AugmentSettings
from potstill.models.backbones import to_images

WHOLE_PHOTO = 0
"""The number of the view that shows the photo unchanged."""

_SHARP_ENOUGH_SIZE = 160
_WIDEST_ASPECT = 4 / 3
_DRAWS_PER_HASH = 8


class Views(NamedTuple):
    """One view per image. Each field has one value per image, and places run from -1 to 1 across the photo."""

    width: Tensor
    """The share of the photo's width that the view shows. Negative for a mirrored view."""
    height: Tensor
    centre_x: Tensor
    centre_y: Tensor
    brightness: Tensor
    contrast: Tensor
    # The rest cost time, so they are None unless the settings ask for rotation, perspective or colour.
    angle: Tensor | None = None
    tilt_x: Tensor | None = None
    tilt_y: Tensor | None = None
    saturation: Tensor | None = None
    red_gain: Tensor | None = None
    blue_gain: Tensor | None = None

    def to(self, device: torch.device) -> "Views":
        """The same views on a device."""
        return self._each(lambda values: values.to(device))

    def batches(self, size: int) -> list["Views"]:
        """The views of `size` images at a time."""
        return [self._rows(slice(start, start + size)) for start in range(0, len(self.width), size)]

    def _rows(self, rows: slice) -> "Views":
        return self._each(lambda values: values[rows])

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Views":
        return self._replace(**{name: change(values) for name, values in self._asdict().items() if values is not None})


def draw_views(ids: Sequence[str], numbers: Iterable[int], settings: AugmentSettings) -> Views:
    """For each image, the view that has its number."""
    numbers = np.fromiter(numbers, np.int64, len(ids))
    names = [f"{image}/{number}" for image, number in zip(ids, numbers, strict=True)]

    def field(values: np.ndarray, unchanged: float) -> Tensor:
        return torch.from_numpy(np.where(numbers == WHOLE_PHOTO, unchanged, values).astype(np.float32))

    area, aspect, x, y, mirror, brightness, contrast, _ = _uniform_draws(names)
    area = settings.min_crop + (1 - settings.min_crop) * area
    aspect = (_WIDEST_ASPECT ** (2 * aspect - 1)).clip(area, 1 / area)
    width, height = np.sqrt(area * aspect), np.sqrt(area / aspect)
    views = Views(
        width=field(np.where(bool(settings.flip) & (mirror < 0.5), -width, width), unchanged=1),
        height=field(height, unchanged=1),
        centre_x=field((1 - width) * (2 * x - 1), unchanged=0),
        centre_y=field((1 - height) * (2 * y - 1), unchanged=0),
        brightness=field(1 + settings.jitter * (2 * brightness - 1), unchanged=1),
        contrast=field(1 + settings.jitter * (2 * contrast - 1), unchanged=1),
    )
    if not (settings.rotation or settings.perspective or settings.colour):
        return views
    angle, tilt_x, tilt_y, saturation, red, blue, *_ = 2 * _uniform_draws([f"{name}/more" for name in names]) - 1
    return views._replace(
        angle=field(np.radians(settings.rotation) * angle, unchanged=0),
        tilt_x=field(settings.perspective * tilt_x, unchanged=0),
        tilt_y=field(settings.perspective * tilt_y, unchanged=0),
        saturation=field(1 + settings.colour * saturation, unchanged=1),
        red_gain=field(1 + settings.colour / 4 * red, unchanged=1),
        blue_gain=field(1 + settings.colour / 4 * blue, unchanged=1),
    )


def _uniform_draws(names: Sequence[str]) -> np.ndarray:
    """Numbers from 0 to 1 that follow from each name, shaped (draws, names)."""
    digests = b"".join(hashlib.sha256(name.encode()).digest() for name in names)
    return np.frombuffer(digests, "<u4").reshape(-1, _DRAWS_PER_HASH).T / 2**32


def crop_source_size(size: int) -> int:
    """A small model crops from a larger copy. Enlarged crops would be blurrier than anything that it later serves."""
    return size if size >= _SHARP_ENOUGH_SIZE else size * 4 // 3


def apply_augmentation(pixels: Tensor, views: Views | None, size: int) -> Tensor:
    """uint8 (batch, height, width, 3) as these views, in floats (batch, 3, size, size), on the pixels' device."""
    images = to_images(pixels)
    if views is None:
        return images
    images = functional.grid_sample(images, _sampling_grid(views, size), padding_mode="border", align_corners=False)
    return _recoloured(images, views).contiguous(memory_format=torch.channels_last)


def _sampling_grid(views: Views, size: int) -> Tensor:
    """For each pixel of each view, the place in the photo that it shows: (batch, size, size, 2)."""
    views = views._each(lambda values: values[:, None, None])
    columns = (2 * torch.arange(size, device=views.width.device) + 1) / size - 1
    rows = columns[:, None]
    across, down = views.width * columns, views.height * rows
    if views.angle is not None and views.tilt_x is not None and views.tilt_y is not None:
        depth = 1 + views.tilt_x * columns + views.tilt_y * rows
        cos, sin = views.angle.cos(), views.angle.sin()
        across, down = (cos * across - sin * down) / depth, (sin * across + cos * down) / depth
    return torch.stack(torch.broadcast_tensors(views.centre_x + across, views.centre_y + down), dim=3)


def _recoloured(images: Tensor, views: Views) -> Tensor:
    views = views._each(lambda values: values[:, None, None, None])
    if views.saturation is not None and views.red_gain is not None and views.blue_gain is not None:
        grey = images.mean(dim=1, keepdim=True)
        gains = torch.cat([views.red_gain, torch.ones_like(views.red_gain), views.blue_gain], dim=1)
        images = grey.lerp(images, views.saturation).mul_(gains)
    # Contrast spreads the values around their mean, and brightness then scales them. One pass does both.
    shift = images.mean(dim=(1, 2, 3), keepdim=True) * (views.brightness * (1 - views.contrast))
    return images.mul_(views.brightness * views.contrast).add_(shift).clamp_(0, 255)
