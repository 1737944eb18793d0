"""Adding an exported file to a model: convert, check parity, and keep more in float until it holds."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from potstill.artifact import (
    TENSORRT_INT8,
    Artifact,
    Parity,
    Variant,
    on_runtime,
    onnx_file,
    record_file,
    self_check_file,
)
from potstill.config import ParityLimits
from potstill.data.photos import Photos
from potstill.export.fp16 import fp16_attempts, rounded_like_a_gpu
from potstill.export.graphs import Attempts
from potstill.export.int8 import CannotQuantise, int8_attempts
from potstill.export.parity_images import HeldOut, MorePhotos, int8_parity, too_few_for_int8, unchecked
from potstill.machine import describe
from potstill.predictions import Predictions
from potstill.progress import say
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.backends.table import backend_names
from potstill.spec import Precision, Resizing, layer_of
from potstill.store import Store

_CALIBRATION_IMAGES = 256


def calibration_pixels(photos: Photos, size: int, store: Store, resizing: Resizing | None = None) -> np.ndarray:
    """The images to calibrate with. A catalog is in the order of its images' hashes, so its first are a fair draw."""
    return photos.first_pixels(_CALIBRATION_IMAGES, size, store, resizing)


def add_variants(
    artifact: Artifact,
    precision: Precision,
    calibration: np.ndarray,
    splits: dict[str, HeldOut],
    limits: ParityLimits,
    more: MorePhotos | None = None,
    *,
    for_tensorrt: bool = True,
) -> Iterator[tuple[str, Variant, dict[str, Predictions]]]:
    """Make each file of this precision, and add it to the artifact if it passes. Yields its predictions by split too.

    A file that does not pass is recorded with the reason, unless the model already has a passing one of that name.
    Without `for_tensorrt`, INT8 is made for CPUs alone.
    """
    model = onnx.load(artifact.file(onnx_file("fp32")))
    undecided = too_few_for_int8(splits["val"], more, limits) if precision == "int8" else None
    with tempfile.TemporaryDirectory() as scratch:
        for name, attempts in _attempts(model, precision, calibration, Path(scratch)).items():
            if name == TENSORRT_INT8 and not for_tensorrt:
                continue
            if undecided:
                variant, content, predictions = _not_made(precision, undecided)
            else:
                say(f"  Writing {onnx_file(name)}")
                try:
                    variant, content, predictions = _first_to_pass(name, precision, attempts, splits, limits, more)
                except CannotQuantise as error:
                    variant, content, predictions = _not_made(precision, unchecked(0, str(error)))
            earlier = artifact.manifest.variants.get(name)
            if variant.passed:
                _add_files(artifact, name, content, predictions.get("test", predictions["val"]))
            if variant.passed or not (earlier and earlier.passed):
                artifact.manifest.variants[name] = variant
            yield name, variant, predictions


def replace_variant(
    artifact: Artifact, name: str, attempts: Attempts, splits: dict[str, HeldOut], more: MorePhotos | None
) -> bool:
    """Put the first of these versions that passes parity in the place of a file. Returns whether there was one."""
    precision = artifact.manifest.variants[name].precision
    limits = artifact.parity_limits(precision)
    for attempt in attempts:
        variant, content, predictions = _first_to_pass(name, precision, iter([attempt]), splits, limits, more)
        if variant.passed:
            _add_files(artifact, name, content, predictions.get("test", predictions["val"]))
            artifact.manifest.variants[name] = variant
            return True
    return False


def _not_made(precision: Precision, reason: Parity) -> tuple[Variant, bytes, dict[str, Predictions]]:
    return Variant(precision=precision, bytes=0, parity={"val": reason}, machine=describe()), b"", {}


def _first_to_pass(
    name: str,
    precision: Precision,
    attempts: Attempts,
    splits: dict[str, HeldOut],
    limits: ParityLimits,
    more: MorePhotos | None,
) -> tuple[Variant, bytes, dict[str, Predictions]]:
    """The first attempt that passes, or else the last."""
    for model, kept in attempts:
        onnx.checker.check_model(model)
        content = model.SerializeToString()
        forms = [] if name == TENSORRT_INT8 else [content]
        forms += [rounded_like_a_gpu(model).SerializeToString()] if name in ("fp16", TENSORRT_INT8) else []
        runners = [OnnxCpuRunner(form, precision) for form in forms]
        if precision == "int8":
            checks = {"val": int8_parity(splits["val"], more, runners[0], limits)}
        else:
            checks = {"val": _worst(splits["val"], runners, limits)}
        layers = sorted({layer_of(node) for node in kept})
        if not checks["val"][0].failures:
            break
        count = "1 layer" if len(layers) == 1 else f"{len(layers)} layers"
        say(f"  {name} with {count} kept in float: {'; '.join(checks['val'][0].failures)}")
    # The other images decide nothing, so the file alone is scored on them, without its stand-in for a GPU.
    checks |= {split: held_out.check(runners[0], limits) for split, held_out in splits.items() if split != "val"}
    parity = {split: check[0] for split, check in checks.items()}
    variant = Variant(precision=precision, bytes=len(content), kept_in_float=layers, parity=parity, machine=describe())
    return variant, content, {split: check[1] for split, check in checks.items()}


def _add_files(artifact: Artifact, name: str, content: bytes, recorded: Predictions) -> None:
    if name != "fp32":
        artifact.write(onnx_file(name), content)
        # These scores were those of the earlier file.
        for scored in (name, *(on_runtime(name, backend) for backend in backend_names())):
            artifact.remove(self_check_file(scored))
            artifact.remove(record_file(scored))
    artifact.write_record(name, recorded)


def _attempts(model: onnx.ModelProto, precision: Precision, pixels: np.ndarray, scratch: Path) -> dict[str, Attempts]:
    if precision == "int8":
        return {name: int8_attempts(model, pixels, name == TENSORRT_INT8, scratch) for name in ("int8", TENSORRT_INT8)}
    return {precision: fp16_attempts(model, pixels) if precision == "fp16" else iter([(model, set())])}


def _worst(held_out: HeldOut, runners: list[OnnxCpuRunner], limits: ParityLimits) -> tuple[Parity, Predictions]:
    checks = [held_out.check(runner, limits) for runner in runners]
    return max(checks, key=lambda check: (len(check[0].failures), check[0].changed, check[0].max_score_difference))
