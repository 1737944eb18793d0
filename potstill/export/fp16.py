"""FP16 files that are safe on a GPU, and a way to see on a CPU what a GPU would compute from them."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx_ir.passes.common import RemoveUnusedNodesPass

from potstill.export.graphs import Attempts, copy_of, fallback_schedule, peaks, replace_nodes, tensor_types
from potstill.host import quiet_loggers
from potstill.spec import layer_of

FP16_MAX = float(np.finfo(np.float16).max)
# Photos that the check has not seen may drive a layer harder than those that it has.
_HEADROOM = 4
_IMAGES_FOR_OVERFLOW = 128


def fp16_attempts(model: onnx.ModelProto, pixels: np.ndarray, in_fp32: Collection[str] = ()) -> Attempts:
    """FP16 versions, each with the nodes that it keeps in FP32: first `in_fp32` and those near overflow, then more."""
    always_kept = nodes_near_overflow(model, pixels).union(in_fp32)
    types = tensor_types(model)
    layers = defaultdict(list)
    for node in model.graph.node:
        if node.name not in always_kept:
            layers[layer_of(node.name)].append(node.name)

    def rounding(node: NodeProto, at: int, result: str) -> list[NodeProto]:
        return _round_trip(node.input[at], result) if types.get(node.input[at]) == TensorProto.FLOAT else []

    for sensitive in fallback_schedule(model, layers, rounding, pixels):
        yield to_fp16(model, always_kept | sensitive), always_kept | sensitive


def nodes_near_overflow(model: onnx.ModelProto, pixels: np.ndarray) -> set[str]:
    """The nodes that read or write a value close to the largest that FP16 can hold, on these images."""
    largest = peaks(model, pixels[:_IMAGES_FOR_OVERFLOW])
    large = {name for name, peak in largest.items() if FP16_MAX / _HEADROOM < peak < np.inf}
    return {node.name for node in model.graph.node if large.intersection((*node.input, *node.output))}


def attention_nodes(model: onnx.ModelProto) -> set[str]:
    """The products of two activations, and the nodes from those to their softmax. Fused, they may sum in FP16."""
    weights = {weight.name for weight in model.graph.initializer}
    products = [node for node in model.graph.node if node.op_type == "MatMul" and weights.isdisjoint(node.input)]
    names, scores = {node.name for node in products}, {node.output[0] for node in products}
    for node in model.graph.node:
        if node.op_type in ("Mul", "Div", "Add", "Softmax") and scores.intersection(node.input):
            names.add(node.name)
            if node.op_type != "Softmax":
                scores.update(node.output)
    return names


def to_fp16(model: onnx.ModelProto, keep: set[str]) -> onnx.ModelProto:
    """The model in FP16, except for the nodes in `keep`, the inputs and the outputs."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    outputs = {output.name for output in model.graph.output}
    # The last softmax or sigmoid stays FP32 too: in FP16, probabilities near 1 move in steps of 0.0005.
    last = {node.name for node in model.graph.node if outputs.intersection(node.output)}
    with quiet_loggers("onnxruntime.transformers.float16"):
        halved = convert_float_to_float16(copy_of(model), keep_io_types=True, node_block_list=keep | last)
    # Where two FP32 nodes read one tensor, the converter may add the same cast for each.
    replace_nodes(halved, list({tuple(node.output): node for node in halved.graph.node}.values()))
    converted = ir.from_proto(halved)
    converted.graph.sort()
    # The converter casts down and up again between two FP32 nodes, which would overflow all the same.
    for node in converted.graph:
        down = node.inputs[0].producer() if _is_cast(node, ir.DataType.FLOAT) and node.inputs[0] else None
        if down and _is_cast(down, ir.DataType.FLOAT16):
            node.replace_input_with(0, down.inputs[0])
    result = ir.to_proto(RemoveUnusedNodesPass()(converted).model)
    result.graph.ClearField("value_info")  # The converter marks tensors of the nodes that it skipped as FP16 too.
    return result


def rounded_like_a_gpu(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP32 graph that rounds wherever `model` holds FP16.

    ONNX Runtime computes most FP16 operators in FP32 on a CPU, which hides overflow. This shows it, though not the
    effect of summing in FP16 or of a runtime's fusions.
    """
    half = {name for name, kind in tensor_types(model).items() if kind == TensorProto.FLOAT16}
    twin, nodes = copy_of(model), []
    twin.graph.ClearField("value_info")
    for tensor in (*twin.graph.initializer, *(attribute.t for node in twin.graph.node for attribute in node.attribute)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in twin.graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
        nodes.append(node)
        for at, name in enumerate(node.output):
            if name in half:
                node.output[at] = f"{name}/exact"
                nodes += _round_trip(node.output[at], name)
    replace_nodes(twin, nodes)
    return twin


def _round_trip(source: str, result: str) -> list[NodeProto]:
    return [
        helper.make_node("Cast", [source], [f"{result}/half"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [f"{result}/half"], [result], to=TensorProto.FLOAT),
    ]


def _is_cast(node: ir.Node, to: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes["to"].value == to
