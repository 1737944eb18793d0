"""Naming a graph's nodes after the model's layers, by which profiles and the INT8 export know them."""

import ast

import onnx
import onnx_ir as ir

from potstill.spec import layer_name

OPSET = 20


def name_after_layers(graph: ir.Graph) -> None:
    """Name nodes and tensors `layer/Operator_N`.

    Runtimes build their fused kernels' names from these, which lets a profile lead back to the model's layers. It
    also frees names such as `view` for heads, and drops the exporter's stack traces, which hold local paths.
    """
    for number, node in enumerate(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        # Other exporters write the layer into the node's name, as in `/blocks/blocks.0/attn/MatMul`.
        in_name = (node.name or "").rpartition("/")[0].strip("/").replace("/", ".")
        scope = next((scope for scope in reversed(scopes) if not scope.startswith("_")), in_name)
        # A convolution that has absorbed its batch norm gets the latter's scope, but its weight keeps its own name.
        weights = (value.name or "" for value in node.inputs if value is not None and value.is_initializer())
        owner = next((name.rpartition(".")[0] for name in weights if name.endswith(".weight")), "")
        node.name = f"{layer_name(owner or scope)}/{node.op_type}_{number}"
        node.metadata_props.clear()
        for at, value in enumerate(node.outputs):
            value.name = value.name and f"{node.name}:{at}"  # An optional output that is not wanted has no name.
            value.metadata_props.clear()
    for value in list(graph.initializers.values()):
        value.name = f"constant/{value.name}"
        value.metadata_props.clear()
    graph.metadata_props.clear()


def name_last_layer(model: onnx.ModelProto) -> None:
    """Count the last layer with weights as the heads, unless the graph names its heads. INT8 leaves those in float."""
    weights = {weight.name for weight in model.graph.initializer}
    products = [n for n in model.graph.node if n.op_type in ("Conv", "Gemm", "MatMul") and n.input[1] in weights]
    if products and not any(node.name.startswith("heads.") for node in products):
        products[-1].name = f"heads.{products[-1].name}"
