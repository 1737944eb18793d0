"""How much arithmetic a model's layers do."""

import math
from dataclasses import dataclass
from pathlib import Path

import onnx

from potstill.runtime.signature import Signature


@dataclass(frozen=True)
class Node:
    """One node of an ONNX graph, with its arithmetic and the names of its inputs."""

    name: str
    flops: float
    """Per image: twice the multiply-adds of a convolution or matrix product, and zero for any other node."""
    fed_by: tuple[str, ...]


def read_nodes(path: Path, signature: Signature) -> dict[str, Node]:
    """Each node, under its own name and under those of its outputs, since runtimes name kernels after either."""
    model = onnx.load(path)
    batch = signature.fixed_batch or 1
    model.graph.ClearField("value_info")
    feed = next(value for value in model.graph.input if value.name == signature.input.name)
    for dimension, length in zip(feed.type.tensor_type.shape.dim, (batch, *signature.input.shape), strict=True):
        dimension.dim_value = length
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {weight.name: list(weight.dims) for weight in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes[value.name] = [dimension.dim_value or 1 for dimension in value.type.tensor_type.shape.dim]
    nodes: dict[str, Node] = {}
    for node in graph.node:
        result, *operands = (shapes.get(name) for name in (node.output[0], *node.input[:2]))
        per_result = 0
        if node.op_type in ("Conv", "MatMul", "Gemm") and result and operands[0] and operands[1]:
            per_result = math.prod(operands[1][1:]) if node.op_type == "Conv" else operands[0][-1]
        counted = Node(
            node.name or node.output[0], 2.0 * math.prod(result or []) * per_result / batch, tuple(node.input)
        )
        nodes |= dict.fromkeys((counted.name, *node.output), counted)
    return nodes
