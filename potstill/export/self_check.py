"""Giving a model the images and scores with which it checks itself on another backend, or after an upgrade."""

import numpy as np
import onnx

from potstill.artifact import SELF_CHECK_FILE, TENSORRT_INT8, Artifact, onnx_file, self_check_file
from potstill.export.drawn_images import draw_images
from potstill.export.fp16 import rounded_like_a_gpu
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner

_IMAGES_DRAWN, _IMAGES_KEPT = 128, 32


def drawn_pixels(artifact: Artifact) -> np.ndarray:
    """The model's drawn images, which are added if it has none."""
    if not artifact.has(SELF_CHECK_FILE):
        spec = artifact.manifest.spec
        drawn = draw_images(_IMAGES_DRAWN, spec.input.size)
        scores = OnnxCpuRunner(artifact.file(onnx_file("fp32")), "fp32").run_all(drawn)
        kept = _most_varied(np.hstack([scores[head.name] for head in spec.heads]), _IMAGES_KEPT)
        artifact.write_arrays(
            SELF_CHECK_FILE, {name: values[kept] for name, values in scores.items()}, pixels=drawn[kept]
        )
    return artifact.arrays(SELF_CHECK_FILE, "pixels")[0]


def add_self_check(artifact: Artifact) -> None:
    """Add the drawn images if the model has none, and their scores for each exported file that lacks them."""
    pixels = drawn_pixels(artifact)
    # INT8 was calibrated on photos and may answer otherwise for drawings, so each file is held to its own scores.
    for name, variant in artifact.manifest.variants.items():
        if variant.passed and not artifact.has(self_check_file(name)):
            path = artifact.file(onnx_file(name))
            model = rounded_like_a_gpu(onnx.load(path)).SerializeToString() if name == TENSORRT_INT8 else path
            artifact.write_arrays(self_check_file(name), OnnxCpuRunner(model, variant.precision).run_all(pixels))


def _most_varied(scores: np.ndarray, count: int) -> list[int]:
    """Rows whose scores lie far apart. With images of one class alone, a model that always gives it would pass."""
    scores = np.nan_to_num(scores)
    chosen, distance = [], np.linalg.norm(scores - scores.mean(axis=0), axis=1)
    for _ in range(count):
        chosen.append(row := int(distance.argmax()))
        distance = np.minimum(distance, np.linalg.norm(scores - scores[row], axis=1))
        distance[chosen] = -1
    return chosen
