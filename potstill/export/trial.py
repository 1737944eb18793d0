"""How a student would be served on this CPU, found before it is trained."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from potstill.artifact import onnx_file
from potstill.export.cpu_timing import time_files
from potstill.export.int8 import INT8_VERSION, CannotQuantise, int8_attempts
from potstill.machine import cpu_name
from potstill.runtime.backends.table import other_cpu_backends
from potstill.runtime.runner import Runner
from potstill.runtime.signature import Signature
from potstill.spec import ModelSpec
from potstill.store import Store, file_sha256, make_key

# Scales hardly change a file's speed, so a few images are enough.
_CALIBRATION_IMAGES = 4
_ROUNDS = 3


def open_as_shipped(fp32: Path, spec: ModelSpec, pixels: np.ndarray, store: Store, *, int8: bool = True) -> Runner:
    """Open the fastest of this FP32 file and its INT8 form, on the fastest runtime that is installed for the CPU.

    The runner is for timing only, since nothing checks its answers. A trained student may be slower, if parity keeps
    some of its layers in float. `int8=False` is for a recipe that exports no INT8 file.
    """
    precisions = {fp32: "fp32"}
    if int8:
        with suppress(CannotQuantise):  # The export would ship FP32 too, and say why.
            precisions[_trial_int8(fp32, pixels, store)] = "int8"
    timings, _ = time_files(precisions, Signature.of(spec), pixels, _ROUNDS)
    return max(timings, key=lambda timing: timing.images_per_second).runner


def _trial_int8(fp32: Path, pixels: np.ndarray, store: Store) -> Path:
    def quantise(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            attempts = int8_attempts(onnx.load(fp32), pixels[:_CALIBRATION_IMAGES], False, Path(scratch))
            onnx.save(next(attempts)[0], folder / onnx_file("int8"))

    # The file's layout is the one that is fastest with this CPU and these runtimes.
    key = make_key(file_sha256(fp32), INT8_VERSION, cpu_name(), [backend.name for backend in other_cpu_backends()])
    return store.entry("candidates", key, quantise) / onnx_file("int8")
