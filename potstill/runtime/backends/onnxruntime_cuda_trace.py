"""Timing ONNX Runtime's operators on a GPU.

Its wheels cannot time GPU kernels, and the time that they give for an operator is only that of its launch. With
`CUDA_LAUNCH_BLOCKING`, each launch waits for its kernel. CUDA reads that setting once, so it takes a new process.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from potstill.errors import CannotMeasure
from potstill.runtime.backends.onnxruntime_cpu import trace_session
from potstill.runtime.backends.onnxruntime_cuda import cuda_session
from potstill.runtime.runner import Kernel

_PIXELS_FILE, _REQUEST_FILE, _RESULT_FILE = "pixels.npy", "request.json", "result.json"


def trace_in_own_process(
    model: Path, options: dict[str, Any], pixels: np.ndarray, calls: int
) -> tuple[list[Kernel], float]:
    """Do `Runner.trace` for an ONNX file, with these options for the CUDA provider."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.save(folder / _PIXELS_FILE, pixels)
        (folder / _REQUEST_FILE).write_text(json.dumps([str(model), options, calls]))
        environment = os.environ | {"CUDA_LAUNCH_BLOCKING": "1"}
        process = subprocess.run([sys.executable, "-m", __name__, scratch], env=environment, capture_output=True)
        if process.returncode:
            cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise CannotMeasure(f"ONNX Runtime could not profile {model}: {cause}. Try --backend tensorrt or torch.")
        kernels, seconds = json.loads((folder / _RESULT_FILE).read_text())
    return [Kernel(*kernel) for kernel in kernels], seconds


def _trace(folder: Path) -> None:
    model, options, calls = json.loads((folder / _REQUEST_FILE).read_text())
    pixels = np.load(folder / _PIXELS_FILE)
    kernels, seconds = trace_session(partial(cuda_session, Path(model), options, len(pixels)), pixels, calls)
    (folder / _RESULT_FILE).write_text(json.dumps([[astuple(kernel) for kernel in kernels], seconds]))


if __name__ == "__main__":
    _trace(Path(sys.argv[1]))
