"""Finding out how a library's transform resizes and crops, by running it. Each has its own options for that."""

from collections.abc import Callable, Sequence
from typing import get_args

import numpy as np
from PIL import Image

from potstill.data.resizing import resize_and_crop
from potstill.spec import Filter, Resizing

Transform = Callable[[Image.Image], np.ndarray]
"""From a photo to what the model sees of it: (height, width, 3) RGB values from 0 to 255."""

_ROUNDINGS = get_args(Resizing.model_fields["rounding"].annotation)
# In grey levels. Libraries round a little differently.
_TOLERANCE = 1.0


def measured_resizing(transform: Transform, size: int) -> Resizing | None:
    """The resizing that gives the same pixels as this transform, whose results have this size. None if none does."""
    random, most = np.random.default_rng(0), 3 * size // 2
    first = _blotches(random, most, 2 * size)
    examples = [(first, transform(first))]
    if examples[0][1].shape != (size, size, 3):
        return None
    rough = [
        Resizing(side=side, keep_aspect=keep_aspect, rounding=rounding)
        for side in range(size, most + 1)
        for keep_aspect in (False, True)
        for rounding in _ROUNDINGS
    ]
    nearest = min(rough, key=lambda resizing: _error(resizing, size, examples))
    # For one of four neighbouring widths, the two roundings differ.
    probes = [_blotches(random, 2 * (nearest.side + more), 2 * nearest.side) for more in range(4)]
    examples += [(probe, transform(probe)) for probe in probes]
    fine = [
        nearest.model_copy(update={"filter": name, "rounding": rounding})
        for name in get_args(Filter)
        for rounding in _ROUNDINGS
    ]
    best = min(fine, key=lambda resizing: _error(resizing, size, examples))
    return best if _error(best, size, examples) <= _TOLERANCE else None


def _blotches(random: np.random.Generator, width: int, height: int) -> Image.Image:
    """Broad blotches show the scale whatever the filter, and the fine grain shows the filter."""
    broad = Image.fromarray(random.integers(40, 216, (8, 8, 3), np.uint8)).resize((width, height))
    grain = random.integers(-20, 20, (height, width, 3))
    return Image.fromarray((np.asarray(broad) + grain).clip(0, 255).astype(np.uint8))


def _error(resizing: Resizing, size: int, examples: Sequence[tuple[Image.Image, np.ndarray]]) -> float:
    return max(float(np.abs(resize_and_crop(probe, size, resizing) - result).mean()) for probe, result in examples)
