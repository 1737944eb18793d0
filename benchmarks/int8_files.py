"""The INT8 file as it is served now, beside the plain FP32 file and an earlier release's INT8 file, on one thread.

git worktree add /tmp/earlier 491cd43
python benchmarks/int8_files.py /tmp/earlier

Each student is a pretrained backbone with a linear head, fitted on `places16`. No layer is kept in float.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from common import DATA, RUNS, publish
from sklearn.linear_model import LogisticRegression

from potstill.data.images import decode
from potstill.export.int8 import int8_attempts
from potstill.export.tracing import export_fp32
from potstill.models.backbones import to_images
from potstill.models.classifier import InferenceModel, build_classifier
from potstill.models.sources import fetch
from potstill.runtime.opening import open_file
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.signature import inspect_file
from potstill.runtime.timing import quantile_interval, take_turns
from potstill.spec import Architecture, Head, ModelSpec

# The backbone, its size, and how many images its head is fitted on.
STUDENTS = {
    "dinov2-98": ("facebook/dinov2-small", 98, 640),
    "dinov2-168": ("facebook/dinov2-small", 168, 400),
    "mobilenetv3-144": ("mobilenetv3_large_100.ra_in1k", 144, 800),
    "vit-176": ("vit_small_patch16_224.augreg_in21k_ft_in1k", 176, 400),
    "efficientnet-160": ("efficientnet_b0.ra_in1k", 160, 800),
    "resnet18-128": ("resnet18.a1_in1k", 128, 800),
}
CALIBRATION_IMAGES, ROUNDS = 128, 11
EARLIER_QUANTISER = """
import sys, numpy, onnx, pathlib
from potstill.export.int8 import int8_attempts
source, scratch, result = map(pathlib.Path, sys.argv[1:])
onnx.save(next(int8_attempts(onnx.load(source), numpy.load(scratch / "pixels.npy"), False, scratch))[0], result)
"""


def images(split, count, size):
    """The pixels and class numbers of a seeded draw of `places16`, and the classes."""
    with (DATA / "places16/labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["scene"] for row in rows})
    rows = [row for row in rows if row["split"] == split]
    rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))[:count]]
    pixels = np.stack([decode(DATA / "places16" / row["path"], size) for row in rows])
    return pixels, np.array([classes.index(row["scene"]) for row in rows]), tuple(classes)


@torch.no_grad()
def write_student(backbone, size, count, path):
    pixels, labels, classes = images("train", count, size)
    heads = (Head(name="scene", kind="single", classes=classes),)
    classifier = build_classifier(fetch(backbone), Architecture(size=size), heads).eval()
    features = torch.cat([classifier.backbone(to_images(batch)) for batch in torch.from_numpy(pixels).split(8)]).numpy()
    mean, spread = features.mean(axis=0), features.std(axis=0).mean()
    probe = LogisticRegression(alpha=50, max_iter=300).fit((features - mean) / spread, labels)
    state = {"weight": probe.coef_ / spread, "bias": probe.intercept_ - probe.coef_ @ mean / spread}
    classifier.heads.layers[0].load_state_dict({name: torch.tensor(values) for name, values in state.items()})
    export_fp32(InferenceModel(classifier, heads), ModelSpec(input=classifier.backbone.input, heads=heads), path)


def write_files(name, earlier_checkout, folder):
    """The student's FP32 file, and both INT8 files from the same images. Those that `folder` has are kept."""
    backbone, size, count = STUDENTS[name]
    fp32, earlier, present = (folder / f"{name}.{kind}.onnx" for kind in ("fp32", "earlier", "int8"))
    if not fp32.exists():
        write_student(backbone, size, count, fp32)
    pixels = images("train", CALIBRATION_IMAGES, size)[0]
    with tempfile.TemporaryDirectory() as scratch:
        if not earlier.exists():
            np.save(Path(scratch) / "pixels.npy", pixels)
            command = [sys.executable, "-c", EARLIER_QUANTISER, fp32, scratch, earlier]
            subprocess.run(command, cwd=earlier_checkout, env=os.environ | {"PYTHONPATH": "."}, check=True)
        if not present.exists():
            onnx.save(next(int8_attempts(onnx.load(fp32), pixels, False, Path(scratch)))[0], present)
    return fp32, earlier, present


def opened(path, backend):
    signature, _, precision = inspect_file(path)
    return open_file(path, RuntimeConfig(backend, precision, "cpu", 1), signature)


def milliseconds(runner, pixels):
    """Of processor time for an image, which other programs on the machine disturb less than wall time."""
    batch, started = pixels[: runner.batch_size], time.process_time()
    runner.run(batch)
    return 1e3 * (time.process_time() - started) / len(batch)


def compare(name, files):
    """A row of the table of speeds, and one of the table of answers."""
    pixels, labels, _ = images("val", 400, STUDENTS[name][1])
    runners = {side: opened(path, "onnxruntime") for side, path in zip(("fp32", "earlier"), files[:2], strict=True)}
    runners |= {backend: opened(files[2], backend) for backend in ("onnxruntime", "openvino")}
    turns = take_turns({side: partial(milliseconds, runner, pixels) for side, runner in runners.items()})
    rounds = [next(turns) for _ in range(ROUNDS)]
    times = {side: np.array([turn[side] for turn in rounds]) for side in runners}
    served = min(("onnxruntime", "openvino"), key=lambda side: np.median(times[side]))
    ratios = [quantile_interval(times[side] / times[served], 0.5) for side in ("earlier", "fp32")]
    speeds = [f"{np.median(values):.2f}" for values in times.values()]
    speeds += ["{:.2f} ({:.2f}–{:.2f})".format(*ratio) for ratio in ratios]

    scores = [runners[side].run_all(pixels)["scene"] for side in ("fp32", "earlier", served)]
    answers = [f"{100 * (values.argmax(1) == labels).mean():.1f}" for values in scores]
    answers += [f"{100 * (values.argmax(1) != scores[0].argmax(1)).mean():.1f}" for values in scores[1:]]
    answers += [f"{np.abs(values - scores[0]).max():.2f}" for values in scores[1:]]
    print(name, *speeds, *answers, file=sys.stderr, flush=True)
    return [name, *speeds], [name, *answers]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("earlier", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--students", nargs="+", choices=STUDENTS, default=list(STUDENTS))
    parser.add_argument("--files", type=Path, default=RUNS / "int8-files", help="where the ONNX files are kept")
    arguments = parser.parse_args()
    (folder := arguments.files.resolve()).mkdir(parents=True, exist_ok=True)
    rows = [compare(name, write_files(name, arguments.earlier, folder)) for name in arguments.students]
    sides = ["FP32", "earlier INT8", "INT8, ONNX Runtime", "INT8, OpenVINO"]
    ratios = ["the faster's ratio to earlier INT8", "to FP32"]
    publish("Milliseconds an image", ["student", *sides, *ratios], [speeds for speeds, _ in rows])
    columns = ["FP32, %", "earlier INT8", "INT8", "changed earlier, %", "now", "largest score change earlier", "now"]
    publish("400 validation images", ["student", *columns], [answers for _, answers in rows])


if __name__ == "__main__":
    main()
