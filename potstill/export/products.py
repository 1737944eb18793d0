"""Convolutions and linear layers in an ONNX graph, behind one interface."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from potstill.export.editing import Editor, only_reader, operand, weight


@dataclass(frozen=True)
class Product:
    """A `Conv`, `Gemm` or `MatMul` with constant weights, and its bias. That of a `MatMul` is the `Add` after it."""

    editor: Editor
    node: ir.Node

    @property
    def name(self) -> str:
        """The node's name."""
        return str(self.node.name)

    @property
    def input(self) -> ir.Value:
        """The activations that it reads."""
        return operand(self.node)

    @property
    def output(self) -> ir.Value:
        """Its result, with the bias."""
        return self._bias_input()[0].outputs[0]

    @property
    def is_convolution(self) -> bool:
        """Whether its channels are on axis 1, and not on the last."""
        return self.node.op_type == "Conv"

    @property
    def is_depthwise(self) -> bool:
        """Whether each channel is filtered by itself."""
        groups, outputs, inputs, _ = self.weights.shape
        return groups > 1 and outputs == inputs == 1

    @property
    def weights(self) -> np.ndarray:
        """Shaped (groups, outputs of a group, inputs of a group, positions in the kernel)."""
        stored = self._stored_weights()
        stored = stored.T if self.node.op_type == "MatMul" else stored
        groups = self.node.attributes.get_int("group", 1)
        return stored.reshape(groups, len(stored) // groups, stored.shape[1], -1)

    @property
    def bias(self) -> np.ndarray:
        """One value for each output, which is zero where the layer has no bias."""
        stored = weight(*self._bias_input())
        groups, outputs = self.weights.shape[:2]
        return np.zeros(groups * outputs, np.float32) if stored is None else stored

    def as_stored(self, weights: np.ndarray) -> np.ndarray:
        """An array of the shape of `weights`, in the shape that the node takes."""
        return weights[0, :, :, 0].T if self.node.op_type == "MatMul" else weights.reshape(self._stored_weights().shape)

    def by_input(self, values: np.ndarray) -> np.ndarray:
        """One value for each input channel, shaped to multiply `weights`."""
        return values.reshape(len(self.weights), 1, -1, 1)

    def along_channels(self, values: np.ndarray) -> np.ndarray:
        """One value for each channel, shaped to multiply the node's input or output."""
        return values.reshape(-1, *[1] * (self._stored_weights().ndim - 2))

    def set_bias(self, bias: np.ndarray | ir.Value) -> None:
        """Replace the bias, or add one."""
        node, at = self._bias_input()
        if node.op_type != "MatMul":
            self.editor.set_input(node, at, bias)
            return
        readers = list(self.output.uses())
        result = self.editor.add(node, "Add", self.output, bias)
        for reader, position in readers:
            self.editor.set_input(reader, position, result)

    def scale_outputs(self, scale: np.ndarray) -> None:
        """Multiply each output channel by its scale."""
        weights = self.weights
        self.editor.set_input(self.node, 1, self.as_stored(weights * scale.reshape(*weights.shape[:2], 1, 1)))
        if self.bias.any():
            self.set_bias(self.bias * scale)

    def undo_on_inputs(self, shift: np.ndarray, scale: np.ndarray) -> None:
        """Keep the result the same when the input becomes (input - shift) / scale. Padding allows no shift."""
        weights = self.weights
        if shift.any():
            self.set_bias(self.bias + (weights * self.by_input(shift)).sum(axis=(2, 3)).ravel())
        self.editor.set_input(self.node, 1, self.as_stored(weights * self.by_input(scale)))

    def _stored_weights(self) -> np.ndarray:
        stored = weight(self.node, 1)
        assert stored is not None
        return stored

    def _bias_input(self) -> tuple[ir.Node, int]:
        adding = only_reader(self.node.outputs[0], "Add") if self.node.op_type == "MatMul" else None
        for at in (0, 1):
            if adding and (bias := weight(adding, at)) is not None and bias.shape == self._stored_weights().shape[1:]:
                return adding, at
        return self.node, 2


def find_products(editor: Editor) -> list[Product]:
    """The layers with weights, in the order in which they run. Attention's own products have none."""
    return [Product(editor, node) for node in editor.nodes("Conv", "Gemm", "MatMul") if _is_usual(node)]


def weight_steps(weights: np.ndarray) -> np.ndarray:
    """The finest step for each output's 8-bit weights with which every CPU computes the same sums.

    Without VNNI, an x86 CPU multiplies two neighbouring input channels of up to 255 by their weights, and adds the
    two products in 16 bits. That saturates unless the two weights add up to no more than 128.
    """
    groups, outputs, inputs, _ = weights.shape
    reach = np.abs(weights).max(axis=(2, 3), keepdims=True)
    if inputs % 4 == 0:
        pairs = weights[:, :, 0::2] + weights[:, :, 1::2]
        reach = np.maximum(reach, np.abs(pairs).max(axis=(2, 3), keepdims=True))
    elif not (groups > 1 and outputs == inputs == 1):
        reach = 2 * reach  # Any two may be neighbours. Depthwise kernels alone add in 32 bits.
    return reach / 127


def _is_usual(node: ir.Node) -> bool:
    weights, bias, attributes = weight(node, 1), weight(node, 2), node.attributes
    if weights is None or weights.dtype != np.float32 or not weights.size or node.outputs[0].is_graph_output():
        return False
    if any(node.inputs[2:]) and (bias is None or bias.shape != weights.shape[:1]):
        return False
    if node.op_type == "Gemm":
        is_unscaled = attributes.get_float("alpha", 1) == attributes.get_float("beta", 1) == 1
        return is_unscaled and bool(attributes.get_int("transB")) and not attributes.get_int("transA")
    return node.op_type == "Conv" or weights.ndim == 2
