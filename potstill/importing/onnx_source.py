"""Someone else's ONNX file: opened, and run to find out what it takes and gives."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from potstill.errors import BadInput, first_few, first_line, suggest
from potstill.importing.description import MOST_SIDE
from potstill.runtime.backends.onnxruntime_cpu import cpu_session
from potstill.runtime.signature import inspect_file
from potstill.runtime.timing import filled
from potstill.spec import InputSpec

GREY_SHARES = np.array([0.299, 0.587, 0.114], np.float32)
"""Of red, green and blue, as Pillow and OpenCV have them."""
_QUANTISED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
# Protobuf's limit is 2 GB, and a model folder holds no weights outside the file.
_MOST_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Layout:
    """The shape and type of a model's input."""

    size: int
    channels: int
    channels_first: bool
    is_uint8: bool
    fixed_batch: int | None

    def tensor(self, pixels: np.ndarray, wanted: InputSpec) -> np.ndarray:
        """uint8 RGB images as the model takes them."""
        values = pixels[..., ::-1] if wanted.channels == "bgr" else pixels
        if self.channels == 1:
            values = (pixels @ GREY_SHARES)[..., None]
        if not self.is_uint8:
            values = (values / 255 - wanted.mean[: self.channels]) / wanted.std[: self.channels]
        values = values.transpose(0, 3, 1, 2) if self.channels_first else values
        return np.ascontiguousarray(values, np.uint8 if self.is_uint8 else np.float32)


class OnnxSource:
    """An FP32 ONNX file with one input."""

    def __init__(self, path: Path) -> None:
        self.path = path
        signature, self.spec, precision = inspect_file(path)
        self.model = _load(path)
        if precision != "fp32" or any(node.op_type in _QUANTISED for node in self.model.graph.node):
            raise BadInput(
                f"{path} is already in {'FP16' if precision == 'fp16' else 'INT8'}. Import the FP32 file that it was "
                "made from: `potstill export` then makes and checks the others."
            )
        self.input = next(value for value in self.model.graph.input if value.name == signature.input.name)
        self._session = cpu_session(path)

    def layout(self, given_size: int | None, stated_size: int | None) -> Layout:
        """The axis order follows from the input's shape, or where that is open, from which order runs."""
        tensor = self.input.type.tensor_type
        lengths = [dimension.dim_value if dimension.dim_value > 0 else None for dimension in tensor.shape.dim]
        shape = f"({', '.join(str(length or '?') for length in lengths)})"
        if len(lengths) != 4 or tensor.elem_type not in (TensorProto.FLOAT, TensorProto.UINT8):
            kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            raise BadInput(
                f"{self.path} takes {kind} of the shape {shape}. Export it for float32 or uint8 images, shaped "
                "(batch, channels, height, width) or (batch, height, width, channels)."
            )
        cause = "no axis has 3 or 1 channels"
        for channels, first in ((3, True), (3, False), (1, True), (1, False)):
            if lengths[1 if first else 3] in (channels, None):
                size = self._size(set(lengths[2:] if first else lengths[1:3]) - {None}, given_size, stated_size)
                layout = Layout(size, channels, first, tensor.elem_type == TensorProto.UINT8, lengths[0])
                plain = InputSpec(size=size, mean=(0, 0, 0), std=(1, 1, 1))
                try:
                    self.run(np.zeros((1, size, size, 3), np.uint8), layout, plain)
                except Exception as error:  # ONNX Runtime's errors share no base class.
                    cause = f"at {size} px, {first_line(error)}"
                else:
                    return layout
        raise BadInput(f"{self.path}, whose input is {shape}, does not run on images: {cause}. Check it, and --size.")

    def run(self, pixels: np.ndarray, layout: Layout, wanted: InputSpec) -> dict[str, np.ndarray]:
        """Each output that has one row of scores for each image."""
        batch, names = layout.fixed_batch or 1, [output.name for output in self._session.get_outputs()]
        calls = math.ceil(len(pixels) / batch)
        runs = [
            self._session.run(names, {self.input.name: layout.tensor(images, wanted)})
            for images in np.split(filled(pixels, calls * batch), calls)
        ]
        return {
            name: np.concatenate([part.reshape(batch, -1) for part in parts])[: len(pixels)]
            for name, parts in zip(names, zip(*runs, strict=True), strict=True)
            if _is_scores(parts[0], batch)
        }

    def choose_output(self, outputs: dict[str, np.ndarray], given: str | None, classes: int) -> str:
        """The output that was named, or the only one that can hold the scores of so many classes."""
        if not outputs:
            raise BadInput(
                f"{self.path} has no output with one float32 score for each class, so it is not an image classifier."
            )
        if given and given not in outputs:
            raise BadInput(f"{self.path} has no output of scores called {given!r}. {suggest(given, outputs)}")
        fitting = [name for name, scores in outputs.items() if scores.shape[1] == classes] or list(outputs)
        if not given and len(fitting) > 1:
            raise BadInput(f"{self.path} has several outputs: {first_few(fitting, 12)}. Name one with --output.")
        return given or fitting[0]

    def ends_in_sigmoid(self, output: str) -> bool:
        """Whether a sigmoid lies between this output and the last layer with weights."""
        makers = {name: node for node in self.model.graph.node for name in node.output}
        waiting = [output]
        while waiting:
            node = makers.pop(waiting.pop(), None)
            if node is not None and node.op_type == "Sigmoid":
                return True
            if node is not None and node.op_type not in ("Conv", "Gemm", "MatMul"):
                waiting += node.input
        return False

    def _size(self, sides: set[Any], given: int | None, stated: int | None) -> int:
        if len(sides) > 1 or max(sides, default=0) > MOST_SIDE:
            raise BadInput(
                f"{self.path} takes images of {'×'.join(map(str, sides))} pixels, and potstill needs square ones of up "
                f"to {MOST_SIDE}. Export it with such an input."
            )
        if sides and given and {given} != sides:
            raise BadInput(f"{self.path} takes only images of {sides.pop()} px. Leave out --size.")
        if size := (sides.pop() if sides else given or stated):
            return size
        raise BadInput(f"{self.path} does not say how large its images are. Give the side in pixels with --size.")


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except (onnx.checker.ValidationError, ValueError) as error:
        raise BadInput(
            f"{path} keeps its weights in another file, which cannot be read ({first_line(error)}). Put that beside it."
        ) from error
    if sum(len(weight.raw_data) for weight in model.graph.initializer) > _MOST_BYTES:
        raise BadInput(f"{path} has over 2 GB of weights, which is more than potstill imports. Use a smaller model.")
    return model


def _is_scores(values: Any, batch: int) -> bool:
    """Axes of length 1 do not matter, such as those that pooling leaves."""
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or not values.size:
        return False
    return values.shape[:1] == (batch,) and sum(length > 1 for length in values.shape[1:]) <= 1
