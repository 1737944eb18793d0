"""How much arithmetic the nodes of an ONNX graph do, in which precision, and how many bytes its layers move."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from potstill.benchmarks.shapes import Shape, read_shapes
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.signature import Signature
from potstill.spec import layer_of

# Each kind of product, with the position of its second factor among the inputs.
_CONVOLUTIONS = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}
_MATRIX_PRODUCTS = {"QLinearMatMul": 3, "QGemm": 3} | dict.fromkeys(
    ("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"), 1
)
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")


@dataclass(frozen=True)
class Tensor:
    """A graph's input, weight or intermediate result."""

    name: str
    bytes: float
    """For one image, unless it is constant."""
    is_constant: bool


@dataclass(frozen=True)
class Product:
    """One convolution or matrix product, for one image."""

    precision: str
    flops: float
    """Twice its multiply-adds."""
    needed_flops: float
    """Without those on a convolution's padding, which a runtime may skip."""


@dataclass(frozen=True, eq=False)
class Node:
    """One node of an ONNX graph that depends on the input."""

    name: str
    operator: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    products: tuple[Product, ...]

    @property
    def layer(self) -> str:
        """The model's layer that it belongs to."""
        return layer_of(self.name)

    @property
    def flops(self) -> float:
        """Its floating-point or integer operations for one image. Only products count."""
        return sum(product.flops for product in self.products)

    @property
    def has_weights(self) -> bool:
        """Whether it reads a constant."""
        return any(tensor.is_constant for tensor in self.inputs)


def read_nodes(path: Path, signature: Signature, setup: RuntimeConfig) -> list[Node]:
    """The nodes in the graph's order, without those that a runtime computes once from constants."""
    model = onnx.load(path)
    shapes = read_shapes(model, signature)
    batch = signature.fixed_batch or 1
    constants = {weight.name for weight in model.graph.initializer}
    # A quantised graph is written as float operators between conversions, and runs on the integers behind them.
    stored = {name: shape.dtype for name, shape in shapes.items()}

    def tensor(name: str) -> Tensor:
        size = math.prod(shapes[name].lengths) * stored[name].itemsize if name in shapes else 0
        return Tensor(name, size if name in constants else size / batch, name in constants)

    nodes = []
    for node in model.graph.node:
        inputs = [name for name in node.input if name]
        if node.op_type in ("DequantizeLinear", "Transpose", *_VIEWS) and inputs[0] in stored:
            stored[node.output[0]] = stored[inputs[0]]
        if constants.issuperset(inputs):
            constants.update(node.output)
            continue
        products = tuple(
            Product(_precision([stored[name] for name in factors]), flops / batch, needed * flops / batch)
            for factors, flops, needed in _products(node, shapes)
        )
        reads, writes = tuple(map(tensor, inputs)), tuple(tensor(name) for name in node.output if name)
        nodes.append(Node(node.name or node.output[0], node.op_type, reads, writes, products))
    if setup.precision == "fp16" and not setup.row.runs_onnx:
        return [node if node.name.startswith("heads.") else _in_fp16(node) for node in nodes]
    return nodes


def bytes_moved(nodes: Sequence[Node], layer_of_node: dict[Node, str], batch_size: int) -> dict[str, float]:
    """By layer, the least that one call must move: its weights, what it takes from other layers, and what it gives."""
    makers = {tensor.name: layer_of_node[node] for node in nodes for tensor in node.outputs}
    read = {tensor.name for node in nodes for tensor in node.inputs}
    crossing: dict[str, set[Tensor]] = defaultdict(set)
    for node in nodes:
        layer = layer_of_node[node]
        if node.operator == "Shape":
            continue
        for tensor in node.inputs:
            if makers.get(tensor.name) != layer:
                crossing[layer].add(tensor)
                crossing[makers.get(tensor.name, "")].add(tensor)
        crossing[layer].update(tensor for tensor in node.outputs if tensor.name not in read)
    working = {layer_of_node[node] for node in nodes if node.operator not in ("Shape", *_VIEWS)}
    return {
        layer: sum(tensor.bytes * (1 if tensor.is_constant else batch_size) for tensor in crossing[layer])
        for layer in working
    }


def _products(node: onnx.NodeProto, shapes: dict[str, Shape]) -> Iterable[tuple[list[str], float, float]]:
    """Each product of a node: the names of its factors, its operations, and the share of them that is needed."""
    operator, inputs = node.op_type, [*node.input, ""]
    second = inputs[(_CONVOLUTIONS | _MATRIX_PRODUCTS).get(operator, 1)]
    if inputs[0] not in shapes or node.output[0] not in shapes:
        return
    settings = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    source, result = shapes[inputs[0]].lengths, shapes[node.output[0]].lengths
    other = shapes[second].lengths if second in shapes else ()
    factors = [inputs[0], second]
    if operator in _CONVOLUTIONS and other:
        yield factors, 2 * math.prod(result) * math.prod(other[1:]), _inside_share(source, other, result, settings)
    elif operator == "ConvTranspose" and other:
        yield factors, 2 * math.prod(source) * math.prod(other[1:]), 1
    elif operator in _MATRIX_PRODUCTS and other:
        # This one operator takes floats, and rounds them to integers itself.
        factors = [second] if operator == "DynamicQuantizeMatMul" else factors
        yield factors, 2 * math.prod(result) * source[-2 if settings.get("transA") else -1], 1
    elif operator in ("Attention", "QAttention") and node.domain == "com.microsoft" and other:
        yield factors, 2 * math.prod(source) * other[1], 1
        yield [node.output[0]], 4 * math.prod(result) * source[1], 1
    elif operator in ("Attention", "MultiHeadAttention"):
        keys = other or source
        yield [node.output[0]], 4 * math.prod(result) * keys[2 if len(keys) == 4 else 1], 1


def _inside_share(
    source: Sequence[int], weights: Sequence[int], result: Sequence[int], settings: dict[str, Any]
) -> float:
    """The share of a convolution's multiplications that fall on the image, and not on its padding."""
    share, axes = 1.0, len(weights) - 2
    for axis, (length, taps, outputs) in enumerate(zip(source[2:], weights[2:], result[2:], strict=True)):
        stride, dilation = (settings.get(name, [1] * axes)[axis] for name in ("strides", "dilations"))
        places = np.add.outer(stride * np.arange(outputs), dilation * np.arange(taps))
        # Without `pads`, whatever padding there is lies evenly on both sides.
        places -= settings["pads"][axis] if "pads" in settings else max(0, places.max() + 1 - length) // 2
        share *= float(np.mean((places >= 0) & (places < length)))
    return share


def _precision(factors: Sequence[np.dtype]) -> str:
    return {1: "int8", 2: "fp16"}.get(max(dtype.itemsize for dtype in factors), "fp32")


def _in_fp16(node: Node) -> Node:
    """A node of the FP32 file, as a backend that builds the network from its weights runs it in FP16."""
    inputs, outputs = (tuple(replace(t, bytes=t.bytes / 2) for t in side) for side in (node.inputs, node.outputs))
    products = tuple(replace(product, precision="fp16") for product in node.products)
    return replace(node, inputs=inputs, outputs=outputs, products=products)
