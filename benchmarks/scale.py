"""Time and memory with tiny models on many images: python benchmarks/scale.py [IMAGES:CLASSES]..."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml
from common import publish
from PIL import Image
from tables import write

SIZES = ("10000:10", "100000:10", "10000:1000", "100000:1000")
# In a process of its own, since a child's peak memory starts from its parent's.
BACKBONE = """
import sys, timm
timm.models.save_for_hf(timm.create_model("test_vit"), sys.argv[1], safe_serialization=True)
"""


def write_job(folder, images, classes):
    """Each class is a random pattern, and each image that pattern with noise."""
    random, rows = np.random.default_rng(0), []
    patterns = random.integers(60, 196, (classes, 8, 8, 3))
    (folder / "images").mkdir()
    for number in range(images):
        pixels = (patterns[number % classes] + random.integers(-60, 60, (8, 8, 3))).astype(np.uint8)
        rows.append({"path": f"images/{number}.jpg", "label": f"c{number % classes}"})
        Image.fromarray(pixels).resize((48, 48)).save(folder / rows[-1]["path"])
    subprocess.run([sys.executable, "-c", BACKBONE, folder / "tiny"], check=True)
    tiny = {"backbone": "tiny", "size": 32}
    student = tiny | {"epochs": 1, "batch_size": 128, "control_rates": []}
    recipe = {"data": {"source": write("labels", rows, folder=folder).name}, "teachers": [tiny], "student": student}
    (folder / "tiny.yaml").write_text(yaml.safe_dump(recipe))


def measure(folder, *arguments):
    started, environment = time.perf_counter(), os.environ | {"POTSTILL_STORE": str(folder / "store")}
    process = subprocess.Popen([sys.executable, "-m", "potstill", *arguments], cwd=folder, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return [f"{time.perf_counter() - started:.0f}", f"{usage.ru_maxrss / 1e3:,.0f}"]


def main():
    rows = []
    for size in sys.argv[1:] or SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            folder, (images, classes) = Path(scratch), map(int, size.split(":"))
            write_job(folder, images, classes)
            training = measure(folder, "run", "tiny.yaml", "--out", "run")
            rows.append(
                [
                    f"{images:,}",
                    f"{classes:,}",
                    *training,
                    *measure(folder, "predict", "run", "images", "--out", "tags.csv"),
                ]
            )
    publish("Tiny models", ["images", "classes", "run, s", "MB", "predict, s", "MB"], rows)


if __name__ == "__main__":
    main()
