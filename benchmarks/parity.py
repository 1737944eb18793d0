"""Each exported file against the PyTorch student, on every image of a folder.

python benchmarks/parity.py runs/houses/model
"""

import argparse
from pathlib import Path

import onnx
from common import DATA, publish

from potstill.artifact import Artifact, onnx_file
from potstill.data.images import find_images
from potstill.data.photos import scan
from potstill.export.fp16 import rounded_like_a_gpu
from potstill.export.variants import HeldOut
from potstill.predictions import Predictions
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.opening import RuntimeOptions, open_unchecked
from potstill.store import Store


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--images", type=Path, default=DATA / "houses/images")
    arguments = parser.parse_args()
    artifact, photos = Artifact.open(arguments.model), scan(list(find_images(arguments.images)), Store())[0]
    spec, student = (
        artifact.manifest.spec,
        open_unchecked(artifact, RuntimeOptions("torch", "fp32", "cpu").resolve(artifact)),
    )
    pixels = photos.pixels(spec.input.size, Store())
    images = HeldOut(pixels, Predictions(photos.ids, spec.heads, student.run_all(pixels)), None)
    runners = {name: OnnxCpuRunner(artifact.file(onnx_file(name)), name) for name in ("fp32", "fp16")}
    rounded = rounded_like_a_gpu(onnx.load(artifact.file(onnx_file("fp16"))))
    runners["fp16, rounded as on a GPU"] = OnnxCpuRunner(rounded.SerializeToString(), "fp16")
    checks = {
        name: images.check(runner, artifact.parity_limits(runner.setup.precision))[0]
        for name, runner in runners.items()
    }
    rows = [[name, f"{check.max_score_difference:.6f}", f"{check.changed:.2%}"] for name, check in checks.items()]
    publish(
        f"Parity on {len(photos):,} images", ["file", "largest score change", "decisions changed, ties included"], rows
    )


if __name__ == "__main__":
    main()
