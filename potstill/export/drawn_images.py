"""Images of random shapes, with which a model can check itself without carrying any of its user's photos."""

import numpy as np
from PIL import Image, ImageDraw

_PALETTE_COLOURS = 5
_MOST_SHAPES = 300


def draw_images(count: int, size: int) -> np.ndarray:
    """uint8 (count, size, size, 3), from a fixed seed.

    Shapes of all sizes that hide each other have the edges and contrasts of real photos, so they drive a network's
    layers about as hard. Each image has its own few colours, and its own amount of detail.
    """
    random = np.random.default_rng(0)
    return np.stack([_draw(random, size) for _ in range(count)])


def _draw(random: np.random.Generator, size: int) -> np.ndarray:
    tint, spread = random.uniform(0, 255, 3), random.uniform(10, 120)
    saturation = random.uniform(0, 1)
    palette = tint + spread * random.normal(size=(_PALETTE_COLOURS, 3))
    palette = saturation**0.5 * palette + (1 - saturation**0.5) * palette.mean(axis=1, keepdims=True)

    def colour() -> tuple[int, ...]:
        shade = palette[random.integers(_PALETTE_COLOURS)] + random.normal(0, spread / 3)
        return tuple(shade.clip(0, 255).astype(int).tolist())

    image = Image.new("RGB", (size, size), colour())
    pen = ImageDraw.Draw(image)
    for number in range(1, 2 + int(_MOST_SHAPES ** random.uniform(0, 1))):
        centre, reach = random.uniform(0, size, 2), size / number**0.5 * random.uniform(0.05, 0.6, 2)
        shape = random.integers(3)
        if shape == 0:
            pen.ellipse([*(centre - reach), *(centre + reach)], colour())
        elif shape == 1:
            pen.rectangle([*(centre - reach), *(centre + reach)], colour())
        else:
            pen.polygon((centre + reach * random.normal(size=(3, 2))).ravel().tolist(), colour())
    return np.asarray(image)
