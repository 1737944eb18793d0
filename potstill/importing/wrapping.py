"""Giving someone else's graph potstill's input and output, and the plain form that the exports expect."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper
from onnx.inliner import inline_local_functions
from onnx.version_converter import convert_version

from potstill.export.editing import Editor
from potstill.export.graphs import copy_of, replace_nodes
from potstill.export.naming import OPSET, name_after_layers
from potstill.importing.onnx_source import GREY_SHARES, Layout, OnnxSource
from potstill.spec import INPUT_NAME, METADATA_KEY, InputSpec, ModelSpec

_PREFIX = "potstill:"
_IR_VERSION = 10


class _Steps:
    """Nodes that are added to a graph, each of which reads the one before."""

    def __init__(self, graph: onnx.GraphProto, layer: str, value: str) -> None:
        self.graph, self.layer, self.value = graph, layer, value
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *weights: np.ndarray, **attributes: Any) -> None:
        name = f"{_PREFIX}{self.layer}_{len(self.nodes)}"
        tensors = [numpy_helper.from_array(weight, f"{name}_{at}") for at, weight in enumerate(weights)]
        self.graph.initializer.extend(tensors)
        inputs = [self.value, *(tensor.name for tensor in tensors)]
        self.nodes.append(helper.make_node(operator, inputs, [name], f"{self.layer}/{name}", **attributes))
        self.value = name


def wrapped(
    source: OnnxSource, layout: Layout, output: str, spec: ModelSpec, width: int, are_probabilities: bool
) -> onnx.ModelProto:
    """A graph from uint8 RGB to probabilities. `output` is the one of the source that has `width` scores."""
    model, (head,) = _at_opset(source.model), spec.heads
    graph = model.graph
    front = _front(_Steps(graph, "input", f"{_PREFIX}{INPUT_NAME}"), layout, spec.input)
    if layout.is_uint8 and any(node.op_type != "Cast" for node in graph.node if source.input.name in node.input):
        front.add("Cast", to=TensorProto.UINT8)
    front.nodes[-1].output[0] = source.input.name
    back = _Steps(graph, "output", output)
    back.add("Reshape", np.array([-1, width]))
    if not are_probabilities:
        back.add("Sigmoid" if head.multi or width == 1 else "Softmax")
    if len(head.classes) > width:
        back.add("Mul", np.array([-1, 1], np.float32))
        back.add("Add", np.array([1, 0], np.float32))
    replace_nodes(model, [*front.nodes, *graph.node, *back.nodes])
    for field in ("input", "output", "value_info"):
        graph.ClearField(field)
    shape = ("batch", layout.size, layout.size, 3)
    graph.input.append(helper.make_tensor_value_info(front.nodes[0].input[0], TensorProto.UINT8, shape))
    graph.output.append(helper.make_tensor_value_info(back.value, TensorProto.FLOAT, ["batch", len(head.classes)]))

    editor = Editor(_folded(Editor(model).finished()))
    name_after_layers(editor.graph)
    editor.graph.inputs[0].name, editor.graph.outputs[0].name = INPUT_NAME, head.name
    editor.graph.outputs[0].shape = ir.Shape(["batch", len(head.classes)])
    # The source's own notes may hold paths of the machine that exported it.
    editor.model.metadata_props.clear()
    editor.model.metadata_props[METADATA_KEY] = spec.model_dump_json()
    editor.model.doc_string = editor.graph.doc_string = None
    for node in editor.graph:
        node.doc_string = None
    return editor.finished()


def _front(steps: _Steps, layout: Layout, wanted: InputSpec) -> _Steps:
    # TensorRT takes uint8 only as an input that is cast at once.
    steps.add("Cast", to=TensorProto.FLOAT)
    if layout.channels == 1:
        steps.add("Mul", GREY_SHARES)
        steps.add("ReduceSum", np.array([3]))
    elif wanted.channels == "bgr":
        steps.add("Gather", np.array([2, 1, 0]), axis=3)
    if layout.channels_first:
        steps.add("Transpose", perm=[0, 3, 1, 2])
    if layout.is_uint8:
        return steps
    shape = (-1, 1, 1) if layout.channels_first else (-1,)
    mean, std = (255 * np.reshape(values[: layout.channels], shape) for values in (wanted.mean, wanted.std))
    steps.add("Sub", mean.astype(np.float32))
    steps.add("Mul", (1 / std).astype(np.float32))
    return steps


def _at_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without functions, and of at least the opset that the INT8 export writes its nodes for."""
    model = inline_local_functions(model) if model.functions else copy_of(model)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    version = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return convert_version(model, OPSET) if version < OPSET else model


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants and batch norms folded, by those of ONNX Runtime's rewrites that use only standard operators."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(scratch) / "folded.onnx")
        options.log_severity_level = 3
        # That fusion makes a kind of `Gemm` that the INT8 export leaves in float.
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        )
        folded = onnx.load(options.optimized_model_filepath)
    used = {node.domain for node in folded.graph.node} | {""}
    opsets = [entry for entry in folded.opset_import if entry.domain in used]
    folded.ClearField("opset_import")
    folded.opset_import.extend(opsets)
    return folded
