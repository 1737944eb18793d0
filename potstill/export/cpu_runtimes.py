"""Measuring a model's files on this CPU, and checking a faster runtime's parity so that it may serve by default."""

from collections.abc import Mapping

import numpy as np

from potstill.artifact import (
    TENSORRT_INT8,
    Artifact,
    RuntimeVerdict,
    on_runtime,
    onnx_file,
    record_file,
    self_check_file,
    speed_key,
)
from potstill.export.cpu_timing import time_files
from potstill.export.parity_images import HeldOut, MorePhotos, int8_parity
from potstill.export.self_check import drawn_pixels
from potstill.machine import cpu_name, describe
from potstill.predictions import Predictions
from potstill.progress import say
from potstill.runtime.backends.table import DEFAULT_BACKEND, Backend, other_cpu_backends
from potstill.runtime.opening import FASTER_RUNTIME
from potstill.runtime.runner import Runner
from potstill.runtime.self_check import self_check
from potstill.runtime.signature import Signature


def measure_on_cpu(
    artifact: Artifact, pixels: np.ndarray, splits: Mapping[str, HeldOut], more: MorePhotos | None = None
) -> dict[tuple[str, str], dict[str, Predictions]]:
    """Record each file's speed on each runtime, and the parity of each runtime that beats the default one.

    The speeds are measured side by side, since their ratios decide what serves. Returns the predictions of the
    runtimes that passed, by file and runtime, and then by split.
    """
    variants = {name: v for name, v in artifact.manifest.variants.items() if v.passed and name != TENSORRT_INT8}
    names = {artifact.file(onnx_file(name)): name for name in variants}
    precisions = {file: variants[name].precision for file, name in names.items()}
    timings, refusals = time_files(precisions, Signature.of(artifact.manifest.spec), pixels)
    for variant in variants.values():
        variant.machine = describe()
        for backend in other_cpu_backends():
            variant.images_per_second.pop(speed_key(backend.name, cpu_name()), None)
            variant.runtimes[speed_key(backend.name, cpu_name())] = RuntimeVerdict(version=backend.version())
    for (file, backend_name), cause in refusals.items():
        say(f"  {backend_name} is not used for the {names[file]} file: {cause}")
    predictions, fastest = {}, max(timings, key=lambda timing: timing.images_per_second)
    for timing in timings:
        name, setup = names[timing.file], timing.runner.setup
        speeds, key = variants[name].images_per_second, speed_key(setup.backend, cpu_name())
        speeds[key] = timing.images_per_second
        if speeds[key] > FASTER_RUNTIME * speeds[speed_key(DEFAULT_BACKEND, cpu_name())]:
            verdict = variants[name].runtimes[key]
            # An FP32 file that does not serve by default scores as it did on the default runtime, if it passes.
            is_spare = name == "fp32" and timing.file != fastest.file
            scored = {"val": splits["val"]} if is_spare else splits
            verdict.failures, by_split = _check(artifact, timing.runner, scored, more)
            if verdict.failures:
                say(f"  {setup.backend} fails parity with the {name} file: {'; '.join(verdict.failures)}")
                del speeds[key]
            else:
                _record_scores(artifact, timing.runner, by_split)
                predictions[name, setup.backend] = by_split
    return predictions


def is_measured_here(artifact: Artifact) -> bool:
    """Whether an export has measured the model on this kind of CPU, with the runtimes that are now installed."""
    variant = artifact.manifest.variants["fp32"]

    def was_tried(backend: Backend) -> bool:
        verdict = variant.runtimes.get(speed_key(backend.name, cpu_name()))
        return verdict is not None and verdict.version == backend.version()

    is_timed = speed_key(DEFAULT_BACKEND, cpu_name()) in variant.images_per_second
    return is_timed and all(map(was_tried, other_cpu_backends()))


def _check(
    artifact: Artifact, runner: Runner, splits: Mapping[str, HeldOut], more: MorePhotos | None
) -> tuple[list[str], dict[str, Predictions]]:
    """The same check that the file passed on the default runtime, or without photos the model's own self-check."""
    limits, val = artifact.parity_limits(runner.setup.precision), splits["val"]
    if val.catalog is None:
        parity = self_check(artifact, runner, limits)
        assert parity is not None
        return parity.failures, {}
    is_int8 = runner.setup.precision == "int8"
    parity, predictions = int8_parity(val, more, runner, limits) if is_int8 else val.check(runner, limits)
    others = {} if parity.failures else {name: part.predict(runner) for name, part in splits.items() if name != "val"}
    return parity.failures, {"val": predictions} | others


def _record_scores(artifact: Artifact, runner: Runner, by_split: Mapping[str, Predictions]) -> None:
    """Two runtimes round INT8 differently, so each is later held to its own scores."""
    name = on_runtime(runner.setup.variant, runner.setup.backend)
    if recorded := by_split.get("test", by_split.get("val")):
        artifact.write_record(name, recorded)
    else:
        artifact.remove(record_file(name))
    artifact.write_arrays(self_check_file(name), runner.run_all(drawn_pixels(artifact)))
