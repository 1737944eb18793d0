"""The demo's data: scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI), written as files and a table."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

# The auxiliary head: strokes that each digit has in print.
_STROKES = ["loop|curve", "straight", "curve|straight", "curve", "straight", "curve|straight"]
_STROKES += ["loop|curve", "straight", "loop|curve", "loop|curve"]


def write_digits(folder: Path) -> None:
    """Write the 1,797 digits to `folder/images`, and their labels to `folder/labels.csv`."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    (folder / "images").mkdir(parents=True, exist_ok=True)
    table = folder / "labels.csv"
    with table.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "digit", "strokes"])
        for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
            path = f"images/{number:04}.png"
            Image.fromarray((255 - ink * 255 / 16).astype(np.uint8)).save(folder / path)
            writer.writerow([path, digit, _STROKES[digit]])
