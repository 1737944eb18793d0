"""INT8 files from real calibration images. CPUs and TensorRT each need their own.

Both are static: with scales computed per batch, an image's answer would depend on the images beside it.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from potstill.errors import first_line
from potstill.export.cpu_timing import rivals_of, time_files
from potstill.export.graphs import Attempts, fallback_schedule
from potstill.export.int8_cpu import Calibrated, calibrate
from potstill.export.int8_tensorrt import tensorrt_attempts
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.signature import inspect_file

INT8_VERSION = 2
"""Part of the store key of a trial file. Raise it when the same FP32 file would be quantised differently."""

_ROUNDS = 3
# A layout that rounds more must gain this much to be worth its loss of accuracy.
_FASTER_LAYOUT = 1.05


class CannotQuantise(Exception):
    """The graph has no INT8 form that runs."""


def int8_attempts(model: onnx.ModelProto, pixels: np.ndarray, for_tensorrt: bool, scratch: Path) -> Attempts:
    """INT8 versions, each with the nodes that it keeps in float: none at first, then ever more sensitive ones."""
    return tensorrt_attempts(model, pixels, scratch) if for_tensorrt else _cpu_attempts(model, pixels, scratch)


def _cpu_attempts(model: onnx.ModelProto, pixels: np.ndarray, scratch: Path) -> Attempts:
    try:
        layout, quantised = _fastest_layout(calibrate(model, pixels), pixels, scratch)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A user's network may hold any operator, and must still ship in float.
        raise CannotQuantise(f"the graph cannot be quantised ({first_line(error)})") from error
    for keep in fallback_schedule(layout.model, {name: [name] for name in layout.layers}, layout.rounding, pixels):
        yield layout.quantised(keep) if keep else quantised, keep


def _fastest_layout(
    layouts: Sequence[Calibrated], pixels: np.ndarray, scratch: Path
) -> tuple[Calibrated, onnx.ModelProto]:
    """The layout that some installed runtime is fastest with on this CPU, and its wholly rounded model.

    The first is the default runtime's own.
    """
    first = layouts[0].quantised()
    rivals = rivals_of(OnnxCpuRunner(first.SerializeToString(), "int8"), pixels)
    if len(layouts) == 1 or not rivals:
        return layouts[0], first
    models = [first, *(layout.quantised() for layout in layouts[1:])]
    files = [scratch / f"layout-{number}.onnx" for number in range(len(layouts))]
    for model, file in zip(models, files, strict=True):
        onnx.save(model, file)
    timings, _ = time_files(dict.fromkeys(files, "int8"), inspect_file(files[0])[0], pixels, _ROUNDS)
    speeds = [
        max(timing.images_per_second for timing in timings if timing.file == file)
        / (_FASTER_LAYOUT if layout.rounds_outputs else 1)
        for layout, file in zip(layouts, files, strict=True)
    ]
    best = int(np.argmax(speeds))
    return layouts[best], models[best]
