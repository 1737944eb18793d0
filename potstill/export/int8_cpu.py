"""Making the INT8 file for CPUs: which tensors are rounded, and to which steps."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir

from potstill.export.calibration import TINY, Channels, measure_channels
from potstill.export.editing import Editor, only_reader
from potstill.export.equalising import equalise
from potstill.export.graphs import constant
from potstill.export.products import Product, find_products, weight_steps
from potstill.export.simplifying import simplified
from potstill.spec import EXTRA_OUTPUTS

_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class Calibrated:
    """A float model that is ready to be rounded in one layout."""

    model: onnx.ModelProto
    channels: Mapping[str, Channels]
    """By the tensor's name."""
    layers: Sequence[str]
    """The names of the nodes that may compute in INT8."""
    rounds_outputs: bool

    def quantised(self, keep: Collection[str] = ()) -> onnx.ModelProto:
        """The INT8 model, with the nodes in `keep` left in float."""
        editor = Editor(self.model)
        chosen = [
            product for product in find_products(editor) if product.name in self.layers and product.name not in keep
        ]
        readers = _readers_by_input(chosen)
        outputs = _integer_outputs(editor, chosen) if self.rounds_outputs else []
        for value in dict.fromkeys([*readers, *outputs]):
            channels, products = self.channels[str(value.name)], readers.get(value, [])
            uses = list(value.uses()) if value in outputs else [(product.node, 0) for product in products]
            beside, grid = uses[0][0], channels.grid()
            rounded = editor.add(beside, "DequantizeLinear", editor.add(beside, "QuantizeLinear", value, *grid), *grid)
            for node, at in uses:
                editor.set_input(node, at, rounded)
        for value, products in readers.items():
            for product in products:
                _round_weights(product, self.channels[str(value.name)])
        return editor.finished()

    def rounding(self, node: onnx.NodeProto, at: int, result: str) -> list[onnx.NodeProto]:
        """The `Rounding` with which the layers are ranked by how much INT8 harms them."""
        product = self._products[node.name]
        if at == 1:
            steps = weight_steps(product.weights).clip(TINY)
            return [constant(result, product.as_stored((product.weights / steps).round() * steps))]
        if at > 1:
            return []
        grid = dict(zip((f"{result}/step", f"{result}/zero"), self.channels[node.input[0]].grid(), strict=True))
        return [
            *(constant(name, np.array(value)) for name, value in grid.items()),
            onnx.helper.make_node("QuantizeLinear", [node.input[0], *grid], [f"{result}/whole"]),
            onnx.helper.make_node("DequantizeLinear", [f"{result}/whole", *grid], [result]),
        ]

    @cached_property
    def _products(self) -> dict[str, Product]:
        return {product.name: product for product in find_products(Editor(self.model))}


def calibrate(model: onnx.ModelProto, pixels: np.ndarray) -> list[Calibrated]:
    """The model in each layout that some runtime is fastest with. One without convolutions has only one.

    In the first, convolutions also give integers, as ONNX Runtime needs. In the second they give floats, and depthwise
    ones stay in float altogether, which OpenVINO can fuse better and which loses less accuracy.
    """
    editor = Editor(simplified(model, pixels[0]))
    products = _roundable(editor)
    axes = {value: 1 if readers[0].is_convolution else -1 for value, readers in _readers_by_input(products).items()}
    axes = dict.fromkeys(_integer_outputs(editor, products), 1) | axes
    channels, plain = measure_channels(editor, axes, pixels), editor.finished()
    layouts = (True, False) if any(product.is_convolution for product in products) else (False,)
    return [_equalised(plain, dict(channels), rounds_outputs) for rounds_outputs in layouts]


def _equalised(model: onnx.ModelProto, channels: dict[str, Channels], rounds_outputs: bool) -> Calibrated:
    editor = Editor(model)
    makers = {product.output: product for product in find_products(editor)}
    products = [product for product in _roundable(editor) if rounds_outputs or not product.is_depthwise]
    outputs = _integer_outputs(editor, products) if rounds_outputs else []
    for value, readers in _readers_by_input(products).items():
        # A tensor that is rounded where it is made would be rounded again after a multiplication.
        evened = equalise(editor, readers, channels[str(value.name)], makers, may_add_node=value not in outputs)
        channels[str(readers[0].input.name)] = evened
    return Calibrated(editor.finished(), channels, [product.name for product in products], rounds_outputs)


def _roundable(editor: Editor) -> list[Product]:
    """The heads and the first layer are a sliver of the work, and the most sensitive."""
    products = [p for p in find_products(editor)[1:] if p.name.partition(".")[0] not in ("heads", *EXTRA_OUTPUTS)]
    # A tensor is measured along one axis, so a linear layer stays in float where a convolution reads the same one.
    images = {product.input for product in products if product.is_convolution}
    return [product for product in products if product.is_convolution or product.input not in images]


def _readers_by_input(products: Sequence[Product]) -> dict[ir.Value, list[Product]]:
    readers: dict[ir.Value, list[Product]] = defaultdict(list)
    for product in products:
        readers[product.input].append(product)
    return dict(readers)


def _integer_outputs(editor: Editor, products: Sequence[Product]) -> list[ir.Value]:
    """What convolutions give, and the sums and pools of that. Left in float, each would cost two conversions."""
    convolutions = {product.node for product in products if product.is_convolution}
    outputs: list[ir.Value] = []
    for node in editor.graph:
        if node in convolutions or (node.op_type in ("Add", "MaxPool") and set(node.inputs) <= set(outputs)):
            result = (only_reader(node.outputs[0], "Relu", "Clip") or node).outputs[0]
            if result.uses():
                outputs.append(result)
    return outputs


def _round_weights(product: Product, inputs: Channels) -> None:
    editor, node, weights, bias = product.editor, product.node, product.weights, product.bias
    input_step = inputs.grid()[0]
    steps = weight_steps(weights).ravel()
    steps = np.maximum(steps, np.abs(bias) / input_step / _LARGEST_BIAS).clip(TINY)
    by_output = steps.reshape(*weights.shape[:2], 1, 1)
    whole = (weights / by_output).round()
    # What rounding the weights takes from the average output goes into the bias.
    bias = bias + ((weights - whole * by_output) * product.by_input(inputs.mean)).sum(axis=(2, 3)).ravel()
    if node.op_type == "MatMul":
        product.set_bias(bias)
    else:
        bias_steps = steps * input_step
        product.set_bias(
            editor.add(node, "DequantizeLinear", np.int32((bias / bias_steps).round()), bias_steps, axis=0)
        )
    stored, zeros = product.as_stored(whole).astype(np.int8), np.zeros(len(steps), np.int8)
    axis = 1 if node.op_type == "MatMul" else 0
    editor.set_input(node, 1, editor.add(node, "DequantizeLinear", stored, steps, zeros, axis=axis))
