"""Runs the cells of the T4 notebook on the CPU, with tiny backbones and made-up photos."""

import json
import os
import sys
import tempfile
from pathlib import Path

from tests import support

SPLITS = {"train": range(90), "validation": range(90, 120), "test": range(120, 150)}


def small_settings(folder: Path) -> dict[str, object]:
    for split, numbers in SPLITS.items():
        for number in numbers:
            colour = list(support.COLOURS)[number % 3]
            (folder / "data" / split / colour).mkdir(parents=True, exist_ok=True)
            support.photo(number, colour).save(folder / "data" / split / colour / f"{number}.jpg")
    backbones = support.write_backbones(folder / "backbones")
    student = f"{{backbone: {backbones / 'cnn'}, size: 32, epochs: 1}}"
    return {
        "ENVIRONMENT": sys.prefix,
        "DATA": "data",
        "RUN_OPTIONS": [
            "--preset",
            "fast",
            "--set",
            f"teachers=[{backbones / 'siglip'}]",
            "--set",
            f"student={student}",
        ],
        "BACKENDS": ["onnxruntime"],
        "SECONDS_PER_FIGURE": 0.1,
    }


def main() -> None:
    cells = json.loads((support.ROOT / "examples" / "t4.ipynb").read_text())["cells"]
    variables: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["POTSTILL_STORE"] = f"{scratch}/store"
        for cell in cells:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), variables)
            if "parameters" in cell["metadata"].get("tags", ()):
                variables |= small_settings(Path(scratch))


if __name__ == "__main__":
    main()
