"""How a student would be served on this CPU, found before it is trained."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from potstill.artifact import onnx_file
from potstill.errors import CannotMeasure
from potstill.export.int8 import int8_attempts
from potstill.machine import usable_cores
from potstill.runtime.backends.table import DEFAULT_BACKEND, installed_cpu_backends
from potstill.runtime.opening import open_file
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.signature import Signature
from potstill.runtime.timing import median_throughputs
from potstill.spec import ModelSpec
from potstill.store import Store, file_sha256, make_key

INT8_VERSION = 1
"""Part of the store key. Raise it when the same FP32 file would be quantised differently."""

# Scales do not change a file's speed, so a few images are enough.
_CALIBRATION_IMAGES = 4
_ROUNDS = 3


def open_as_shipped(fp32: Path, spec: ModelSpec, pixels: np.ndarray, store: Store, *, int8: bool = True) -> Runner:
    """Open the fastest of this FP32 file and its INT8 form, on the fastest runtime that is installed for the CPU.

    The runner is for timing only, since nothing checks its answers. A trained student may be slower, if parity keeps
    some of its layers in float. `int8=False` is for a recipe that exports no INT8 file.
    """
    files = {"fp32": fp32} | ({"int8": _trial_int8(fp32, pixels, store)} if int8 else {})
    runners = {}
    for backend in installed_cpu_backends():
        for precision, path in files.items():
            setup = RuntimeConfig(backend.name, precision, "cpu", usable_cores())
            try:
                runners[str(setup)] = open_file(path, setup, Signature.of(spec))
            except CannotMeasure:
                if backend.name == DEFAULT_BACKEND:
                    raise
    speeds = median_throughputs(runners, pixels, _ROUNDS)
    return runners[max(speeds, key=lambda name: speeds[name])]


def _trial_int8(fp32: Path, pixels: np.ndarray, store: Store) -> Path:
    def quantise(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            attempts = int8_attempts(onnx.load(fp32), pixels[:_CALIBRATION_IMAGES], False, Path(scratch))
            onnx.save(next(attempts)[0], folder / onnx_file("int8"))

    return store.entry("candidates", make_key(file_sha256(fp32), INT8_VERSION), quantise) / onnx_file("int8")
