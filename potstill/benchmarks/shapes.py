"""The shape and type of every tensor in an ONNX graph."""

from dataclasses import dataclass

import numpy as np
import onnx

from potstill.progress import say
from potstill.runtime.backends.onnxruntime_cpu import cpu_session
from potstill.runtime.signature import Signature


@dataclass(frozen=True)
class Shape:
    """A tensor's lengths and element type."""

    lengths: tuple[int, ...]
    dtype: np.dtype


def read_shapes(model: onnx.ModelProto, signature: Signature) -> dict[str, Shape]:
    """Each tensor's shape for a batch of one, or of the size that the file fixes. Changes `model`."""
    lengths = (signature.fixed_batch or 1, *signature.input.shape)
    model.graph.ClearField("value_info")
    feed = next(value for value in model.graph.input if value.name == signature.input.name)
    for dimension, length in zip(feed.type.tensor_type.shape.dim, lengths, strict=True):
        dimension.dim_value = length
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    to_dtype = onnx.helper.tensor_dtype_to_np_dtype
    shapes = {weight.name: Shape(tuple(weight.dims), to_dtype(weight.data_type)) for weight in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and all(dimension.HasField("dim_value") for dimension in tensor.shape.dim):
            shapes[value.name] = Shape(tuple(each.dim_value for each in tensor.shape.dim), to_dtype(tensor.elem_type))
    # Inference stops at a runtime's own operators, and at shapes that the graph computes.
    if unknown := [name for node in graph.node for name in node.output if name and name not in shapes]:
        shapes |= _shapes_in_a_call(model, unknown, {feed.name: np.zeros(lengths, signature.input.dtype)})
    return shapes


def _shapes_in_a_call(model: onnx.ModelProto, names: list[str], feed: dict[str, np.ndarray]) -> dict[str, Shape]:
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    try:
        results = cpu_session(model.SerializeToString()).run(names, feed)
    except Exception:  # ONNX Runtime is not installed, or lacks an operator on the CPU. Its errors share no base class.
        say(f"The shapes of {len(names)} tensors are unknown without ONNX Runtime, so their layers show too few FLOPs.")
        return {}
    found = zip(names, results, strict=True)
    return {name: Shape(result.shape, result.dtype) for name, result in found if isinstance(result, np.ndarray)}
