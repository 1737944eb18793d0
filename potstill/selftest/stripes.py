"""The self-test's images: stripes that run in one of three directions."""

from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 32
_ANGLES = {"across": 90, "down": 0, "diagonal": 45}


def draw_stripes(count: int) -> tuple[np.ndarray, list[str]]:
    """uint8 (count, SIZE, SIZE, 3) and each image's direction, from a fixed seed."""
    random = np.random.default_rng(0)
    directions = [list(_ANGLES)[number % len(_ANGLES)] for number in range(count)]
    return np.stack([_draw(_ANGLES[direction], random) for direction in directions]), directions


def write_stripes(folder: Path, count: int) -> Path:
    """Write them as class folders."""
    for number, (pixels, direction) in enumerate(zip(*draw_stripes(count), strict=True)):
        (folder / direction).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / direction / f"{number}.png")
    return folder


def _draw(degrees: float, random: np.random.Generator) -> np.ndarray:
    angle = np.radians(degrees + random.uniform(-8, 8))
    rows, columns = np.indices((SIZE, SIZE))
    distance = np.cos(angle) * columns + np.sin(angle) * rows
    wave = np.sin(2 * np.pi * (distance / random.uniform(4, 8) + random.uniform()))
    # Blotches make each image unlike the others, so that none is taken for a copy.
    blotches = np.kron(random.normal(0, 15, (SIZE // 4, SIZE // 4, 1)), np.ones((4, 4, 1)))
    image = random.uniform(90, 165, 3) + random.uniform(30, 70) * wave[..., None] + blotches
    return image.clip(0, 255).astype(np.uint8)
