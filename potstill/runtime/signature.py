"""The shapes and types that a model takes and gives for one image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from potstill.errors import BadInput
from potstill.spec import INPUT_NAME, METADATA_KEY, ModelSpec

_USUAL_SIZE = 224


@dataclass(frozen=True)
class Port:
    """One input or output of a model."""

    name: str
    shape: tuple[int, ...]
    """Without the batch dimension. In an output, 0 stands for a length that the file leaves open."""
    dtype: np.dtype


@dataclass(frozen=True)
class Signature:
    """A model's input and outputs, and its batch size if the file fixes one."""

    input: Port
    outputs: tuple[Port, ...]
    fixed_batch: int | None = None

    @classmethod
    def of(cls, spec: ModelSpec) -> "Signature":
        """The signature of a model that potstill exported."""
        pixels = Port(INPUT_NAME, (spec.input.size, spec.input.size, 3), np.dtype(np.uint8))
        return cls(pixels, tuple(Port(name, (width,), np.dtype(np.float32)) for name, width in spec.outputs.items()))


def inspect_file(path: Path) -> tuple[Signature, ModelSpec | None, str]:
    """A lone ONNX file's signature, its `ModelSpec` if potstill wrote it, and its precision."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError) as error:
        raise BadInput(f"{path} cannot be read as an ONNX file ({error}). Check the path and the file.") from error
    weights = {weight.name: weight.data_type for weight in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1 or not inputs[0].type.tensor_type.shape.dim:
        raise BadInput(f"{path} has {len(inputs)} inputs. potstill runs models with one input, a batch of images.")

    def port(value: Any, open_length: int) -> Port:
        tensor = value.type.tensor_type
        shape = tuple(dimension.dim_value or open_length for dimension in tensor.shape.dim[1:])
        return Port(value.name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))

    batch = inputs[0].type.tensor_type.shape.dim[0].dim_value or None
    signature = Signature(port(inputs[0], _USUAL_SIZE), tuple(port(value, 0) for value in model.graph.output), batch)
    stored = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    kinds = {"int8": onnx.TensorProto.INT8, "fp16": onnx.TensorProto.FLOAT16}
    precision = next((name for name, kind in kinds.items() if kind in weights.values()), "fp32")
    return signature, ModelSpec.model_validate_json(stored) if stored else None, precision
