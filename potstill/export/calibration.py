"""What each channel of a tensor holds on real images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from potstill.export.editing import Editor, observe, only_reader

TINY = 1e-12
_BATCH = 8
_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")
# HardSwish gives zero for everything below.
_HARD_SWISH_FOOT = -3


@dataclass(frozen=True)
class Channels:
    """One tensor's values."""

    low: np.ndarray
    """Shaped (batches, channels)."""
    high: np.ndarray
    mean: np.ndarray
    """Shaped (channels,)."""
    variance: np.ndarray

    def after(self, shift: np.ndarray | float, scale: np.ndarray | float) -> "Channels":
        """The same for (tensor - shift) / scale."""
        low, high, mean = ((values - shift) / scale for values in (self.low, self.high, self.mean))
        return Channels(low, high, mean, self.variance / scale**2)

    def grid(self) -> tuple[np.float32, np.uint8]:
        """The step and the zero point with which 8 bits cover the tensor."""
        # Each batch's extremes are averaged, so that one odd photo does not coarsen the step.
        low, high = min(self.low.min(axis=1).mean(), 0), max(self.high.max(axis=1).mean(), 0)
        step = (high - low) / 255 if high - low > TINY else 1
        return np.float32(step), np.uint8(round(-low / step))


def measure_channels(editor: Editor, axes: Mapping[ir.Value, int], pixels: np.ndarray) -> dict[str, Channels]:
    """Run the model on these images. `axes` gives the tensors to look at, each with the axis of its channels."""
    wanted: dict[tuple[ir.Value, str], ir.Value] = {}
    for value, axis in axes.items():
        beside = value.consumers()[0]
        rank = editor.add(beside, "Size", editor.add(beside, "Shape", value))
        end = rank if axis == 1 else editor.add(beside, "Sub", rank, np.int64(1))
        later = editor.add(beside, "Range", np.int64(2 if axis == 1 else 1), end, np.int64(1))
        others = editor.add(beside, "Concat", np.array([0]), later, axis=0)
        wanted |= {(value, name): editor.add(beside, name, value, others, keepdims=0) for name in _REDUCTIONS}
        squares = editor.add(beside, "Mul", value, value)
        wanted[value, "squares"] = editor.add(beside, "ReduceMean", squares, others, keepdims=0)
    seen = observe(editor, wanted, [pixels[at : at + _BATCH] for at in range(0, len(pixels), _BATCH)])
    result = {}
    for value in axes:
        low, high, means, mean_squares = (np.array(seen[value, name]) for name in (*_REDUCTIONS, "squares"))
        mean = means.mean(axis=0)
        channels = Channels(low, high, mean, (mean_squares.mean(axis=0) - mean**2).clip(0))
        if only_reader(value, "HardSwish"):
            channels = replace(channels, low=low.clip(_HARD_SWISH_FOOT))
        result[str(value.name)] = channels
    return result
