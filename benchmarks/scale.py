"""Every command's time and peak memory, with tiny models: python benchmarks/scale.py [IMAGES:CLASSES]...

The images are made up. Each class is a random pattern, and each image that pattern with noise, in listings of 20.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import yaml
from common import publish
from PIL import Image
from tables import write

SIZES = ("1000:10", "10000:10", "100000:10", "10000:1000", "100000:1000")
COMMANDS = {
    "--help": "--help",
    "run": "run tiny.yaml --out run",
    "run again": "run tiny.yaml --out run",
    "predict one": "predict run images/0.jpg",
    "predict": "predict run images --out tags.csv",
    "evaluate": "evaluate run labels.csv",
    "gate": "gate run --baseline run/previous --data labels.csv",
    "export": "export run --precision int8",
    "bench": "bench run --images images",
    "profile": "profile run --images images",
    "tour": "tour run labels.csv --out tour.csv",
    "audit": "audit tiny.yaml --out audit",
    "label": "label images --classes {classes} --set teachers=[siglip] --out made.csv",
    "sweep": "sweep tiny.yaml --out sweep",
    "store": "store",
    "doctor": "doctor",
}
# A rejected INT8 file and an undecided gate have taken their full time.
ALSO_FINE = {"export": 1, "gate": 3}


def write_job(folder, images, classes):
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support import write_whole_siglip

    random, rows = np.random.default_rng(0), []
    patterns = random.integers(60, 196, (classes, 8, 8, 3))
    (folder / "images").mkdir()
    for number in range(images):
        pixels = (patterns[label := random.integers(classes)] + random.integers(-60, 60, (8, 8, 3))).astype(np.uint8)
        rows.append({"path": f"images/{number}.jpg", "listing": number // 20, "label": f"c{label}"})
        Image.fromarray(pixels).resize((48, 48)).save(folder / rows[-1]["path"])
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_vit"), folder / "vit", safe_serialization=True)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    write_whole_siglip(folder / "siglip", shape | {"image_size": 32, "patch_size": 16})
    tiny = {"backbone": "vit", "size": 32}
    recipe = {
        "data": {"source": write("labels", rows, folder=folder).name, "group": "listing"},
        "teachers": [tiny],
        "student": tiny | {"epochs": 1, "batch_size": 128, "control_rates": [1]},
        "sweep": {"trials": 2, "search": {"student.alpha": {"low": 0.5, "high": 1}}},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(recipe))


def measure(folder, name, classes):
    arguments = COMMANDS[name].format(classes=",".join(f"c{at}" for at in range(classes))).split()
    # A child's peak memory starts from that of its parent, so a bare interpreter stands between the two.
    launcher = (
        "import resource, subprocess, sys, time; started = time.perf_counter();"
        "code = subprocess.call([sys.executable, '-m', 'potstill', *sys.argv[1:]], stdout=subprocess.DEVNULL);"
        "print(code, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    environment = os.environ | {"POTSTILL_STORE": str(folder / "store")}
    answer = subprocess.check_output([sys.executable, "-c", launcher, *arguments], cwd=folder, env=environment)
    code, seconds, kilobytes = map(float, answer.split())
    if code not in (0, ALSO_FINE.get(name)):
        sys.exit(f"potstill {name} ended with exit code {code:.0f}")
    cell = f"{seconds:.{(seconds < 1) + (seconds < 10)}f} s, {kilobytes * 1024 / 1e6:,.0f} MB"
    print(f"{name}: {cell}", flush=True)
    return cell


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS), help="most need `run`")
    arguments, columns = parser.parse_args(), {}
    for images, classes in (map(int, size.split(":")) for size in arguments.sizes):
        with tempfile.TemporaryDirectory() as scratch:
            write_job(Path(scratch), images, classes)
            cells = [measure(Path(scratch), name, classes) for name in arguments.only]
        columns[f"{images:,} images, {classes:,} classes"] = cells
    publish("Tiny models", ["command", *columns], zip(arguments.only, *columns.values(), strict=True))


if __name__ == "__main__":
    main()
