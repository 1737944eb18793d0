"""How much arithmetic a model's layers do, and a model that does nothing but arithmetic, to find a machine's peak."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from potstill.runtime.signature import Signature

PEAK_PRODUCTS = 8


@dataclass(frozen=True)
class Node:
    name: str
    flops: float
    """Per image: twice the multiply-adds of a convolution or matrix product, and zero for any other node."""
    fed_by: tuple[str, ...]


def read_nodes(path: Path, signature: Signature) -> dict[str, Node]:
    """Each node, under its own name and under those of its outputs, since runtimes name kernels after either."""
    model, batch = onnx.load(path), signature.fixed_batch or 1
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
        found = Node(node.name or node.output[0], 2.0 * math.prod(result or []) * per_result / batch, tuple(node.input))
        nodes |= dict.fromkeys((found.name, *node.output), found)
    return nodes


def write_peak_model(path: Path, width: int, half: bool) -> None:
    """A chain of square matrix products, with a tiny input and output so that copies do not count."""
    dtype, kind = (np.float16, TensorProto.FLOAT16) if half else (np.float32, TensorProto.FLOAT)
    matrix = np.random.default_rng(0).normal(0, width**-0.5, (width, width)).astype(dtype)
    nodes = [helper.make_node("Cast", ["x"], ["cast"], to=kind), helper.make_node("Add", ["cast", "matrix"], ["step0"])]
    for step in range(PEAK_PRODUCTS):
        nodes.append(helper.make_node("MatMul", [f"step{step}", "matrix"], [f"product{step}"]))
        # Without something between them, a runtime could multiply the constant matrices ahead of time.
        nodes.append(helper.make_node("Relu", [f"product{step}"], [f"step{step + 1}"]))
    nodes.append(helper.make_node("ReduceMax", [f"step{PEAK_PRODUCTS}", "axis"], ["largest"]))
    nodes.append(helper.make_node("Cast", ["largest"], ["y"], to=TensorProto.FLOAT))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1, width]) for name in "xy")
    constants = [numpy_helper.from_array(matrix, "matrix"), numpy_helper.from_array(np.array([1]), "axis")]
    graph = helper.make_graph(nodes, "peak", [x], [y], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)
