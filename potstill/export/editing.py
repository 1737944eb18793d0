"""Small steps for rewriting an ONNX graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from potstill.runtime.backends.onnxruntime_cpu import cpu_session
from potstill.spec import INPUT_NAME

Input = ir.Value | np.ndarray | np.generic


class Editor:
    """A copy of a model, to be changed. A new node is named after the one that it serves, so it stays in its layer."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = ir.from_proto(model)
        self.graph = self.model.graph
        self._taken = {node.name for node in self.graph} | set(self.graph.initializers)

    def nodes(self, *operators: str) -> list[ir.Node]:
        """The nodes of these types, in the order in which they run."""
        return [node for node in self.graph if node.op_type in operators]

    def add(self, beside: ir.Node, operator: str, *inputs: Input, **attributes: Any) -> ir.Value:
        """Add a node to the layer of `beside`, and return its output. Arrays become weights."""
        name = self._new_name(f"{beside.name}_{operator}")
        node = ir.node(operator, [self._value(beside, given) for given in inputs], attributes, name=name)
        node.outputs[0].name = f"{name}:0"
        self.graph.insert_before(beside, node)
        return node.outputs[0]

    def set_input(self, node: ir.Node, at: int, given: Input) -> None:
        """Give a node another input, or one more."""
        node.resize_inputs(max(len(node.inputs), at + 1))
        node.replace_input_with(at, self._value(node, given))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let every node that reads `old` read `new`. An output of the model stays as it is."""
        for node, at in list(old.uses()):
            node.replace_input_with(at, new)

    def tidy(self) -> None:
        """Put the nodes in order, and drop what nothing reads."""
        self.graph.sort()
        RemoveUnusedNodesPass()(self.model)

    def finished(self) -> onnx.ModelProto:
        """The model as it now is."""
        self.tidy()
        result = ir.to_proto(self.model)
        result.graph.ClearField("value_info")
        return result

    def _value(self, beside: ir.Node, given: Input) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        tensor = ir.tensor(np.asarray(given, order="C"), name=self._new_name(f"constant/{beside.name}"))
        value = ir.val(tensor.name, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _new_name(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


def operand(node: ir.Node, at: int = 0) -> ir.Value:
    """An input that the node is known to have."""
    value = node.inputs[at]
    assert value is not None
    return value


def weight(node: ir.Node, at: int) -> np.ndarray | None:
    """The values of this input, if it is there and constant."""
    value = node.inputs[at] if at < len(node.inputs) else None
    return None if value is None or value.const_value is None else value.const_value.numpy()


def made_by(value: ir.Value, *operators: str) -> ir.Node | None:
    """The node that gives this value, if it is of one of these types."""
    node = value.producer()
    return node if node is not None and node.op_type in operators else None


def only_reader(value: ir.Value, *operators: str) -> ir.Node | None:
    """The node that reads this value, if nothing else does and it is of one of these types."""
    readers = value.consumers()
    is_alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_alone and readers[0].op_type in operators else None


def observe(
    editor: Editor, wanted: Mapping[Any, ir.Value], batches: Sequence[np.ndarray]
) -> dict[Any, list[np.ndarray]]:
    """What each of these values is for each batch. Nodes that were added only to compute them are then dropped."""
    editor.graph.sort()
    model = ir.to_proto(editor.model)
    names = list(dict.fromkeys(str(value.name) for value in wanted.values()))
    model.graph.ClearField("value_info")
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    editor.tidy()
    if not names:
        return {}
    session = cpu_session(model.SerializeToString())
    runs = [dict(zip(names, session.run(names, {INPUT_NAME: batch}), strict=True)) for batch in batches]
    return {key: [run[str(value.name)] for run in runs] for key, value in wanted.items()}
