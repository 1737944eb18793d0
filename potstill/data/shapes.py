"""The demo's data: drawn shapes in any colour, size and turn, of which only a few have labels to learn from."""

import colorsys
import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from potstill.progress import progress
from potstill.store import Store, make_key

LABELLED = {"train": 60, "val": 60, "test": 450}
UNLABELLED = 1500
_FILLS = ("solid", "outline", "striped")
# Drawn at twice the size that is saved, which smooths the edges.
_SIDE, _STROKE, _STRIPE_GAP = 192, 8, 22


def shapes_folder() -> Path:
    """The store's folder with `labels.csv`, `images` and `unlabelled`. They are drawn on first use."""
    return Store().entry("demo", make_key("shapes", LABELLED, UNLABELLED), write_shapes)


def write_shapes(folder: Path) -> None:
    """Write the images and their table, with each shape and each fill equally often."""
    random, outlines = np.random.default_rng(1), list(_outlines().items())
    rows = [["path", "split", "shape", "fill"]]
    with progress("Drawing shapes", sum(LABELLED.values()) + UNLABELLED) as advance:
        for split, count in (LABELLED | {"unlabelled": UNLABELLED}).items():
            subfolder = "images" if split in LABELLED else "unlabelled"
            (folder / subfolder).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                shape, outline = outlines[number % len(outlines)]
                fill = _FILLS[number // len(outlines) % len(_FILLS)]
                path = f"{subfolder}/{split}-{number:04}.png"
                _picture(outline, fill, random).save(folder / path, compress_level=1)
                if split in LABELLED:
                    rows.append([path, split, shape, fill])
                advance(1)
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def _outlines() -> dict[str, np.ndarray]:
    """The corners of each shape, at most about 1 from its centre."""
    turn = np.linspace(0, 2 * np.pi, 80)
    heart_height = 13 * np.cos(turn) - 5 * np.cos(2 * turn) - 2 * np.cos(3 * turn) - np.cos(4 * turn)
    return {
        "circle": _around(120, lambda _: 0.85),
        "triangle": _around(3, lambda _: 1.05),
        "square": _around(4, lambda _: 1),
        "star": _around(10, lambda _: np.tile([1.05, 0.45], 5)),
        "flower": _around(120, lambda angles: 0.5 + 0.5 * np.abs(np.cos(3 * angles)) ** 0.7),
        "heart": np.stack([16 * np.sin(turn) ** 3, -heart_height - 2], axis=1) / 17,
        "cross": _mirrored([(0.3, -0.95), (0.3, -0.3), (0.95, -0.3), (0.95, 0.3), (0.3, 0.3), (0.3, 0.95)]),
        "arrow": _mirrored([(0, -1), (0.7, -0.1), (0.28, -0.1), (0.28, 0.95)]),
        "moon": np.concatenate([_arc(0.95, -2.4, 2.4), _arc(0.7, 2, -2) + np.array([0.41, 0])]),
        "bolt": np.array([(0.45, -1), (-0.65, 0.2), (-0.08, 0.2), (-0.45, 1), (0.65, -0.2), (0.08, -0.2)]),
    }


def _around(corners: int, radius: Callable[[np.ndarray], np.ndarray | float]) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    return np.stack([radius(angles) * np.sin(angles), -radius(angles) * np.cos(angles)], axis=1)


def _arc(radius: float, start: float, end: float) -> np.ndarray:
    angles = np.linspace(start, end, 30)
    return radius * np.stack([-np.cos(angles), np.sin(angles)], axis=1)


def _mirrored(right_half: list[tuple[float, float]]) -> np.ndarray:
    return np.array([*right_half, *((-x, y) for x, y in reversed(right_half))])


def _picture(outline: np.ndarray, fill: str, random: np.random.Generator) -> Image.Image:
    """The shape, a little squashed, light on dark or dark on light, on a mottled background."""
    angle, radius = random.uniform(0, 2 * np.pi), random.uniform(0.55, 0.85)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    centre = random.uniform(-1, 1, 2) * (0.95 - radius)
    corners = radius * (outline * random.uniform(0.85, 1, 2)) @ rotation + centre
    lightnesses = random.permutation([random.uniform(0.1, 0.35), random.uniform(0.65, 0.9)])
    ink, paper = (
        255 * np.array(colorsys.hls_to_rgb(random.random(), lightness, random.uniform(0.3, 1)))
        for lightness in lightnesses
    )
    mottles = (paper + random.normal(0, 12, (6, 6, 3))).clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(mottles).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    picture.paste(tuple(ink.astype(int).tolist()), mask=_mask((corners + 1) * _SIDE / 2, fill))
    return picture.reduce(2)


def _mask(corners: np.ndarray, fill: str) -> Image.Image:
    mask, points = Image.new("L", (_SIDE, _SIDE)), [(x, y) for x, y in corners.tolist()]
    draw = ImageDraw.Draw(mask)
    if fill != "outline":
        draw.polygon(points, 255)
    if fill == "striped":
        for left in range(-_SIDE, _SIDE, _STRIPE_GAP):
            draw.line([(left, 0), (left + _SIDE, _SIDE)], 0, _STROKE)
    draw.line(points + points[:2], 255, _STROKE, "curve")
    return mask
