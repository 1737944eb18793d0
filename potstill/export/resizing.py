"""Resizing weights at export, instead of in every call."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from potstill.runtime.backends.onnxruntime_cpu import cpu_session


def fold_resized_weights(model: ir.Model) -> None:
    """Put its result in the place of each `Resize` that does not depend on the images.

    A ViT that takes any image size resizes its position table, with antialiasing. The exporter leaves that in the
    graph, and OpenVINO then computes it without antialiasing, which changes the answers.
    """
    from_images = set(model.graph.inputs)
    resized = []
    for node in model.graph:
        if from_images.intersection(node.inputs):
            from_images.update(node.outputs)
        elif node.op_type == "Resize":
            resized.append(node.outputs[0])
    if not resized:
        return
    part = ir.Model(ir.convenience.extract(model.graph, [], resized), ir_version=model.ir_version)
    arrays = cpu_session(ir.to_proto(part).SerializeToString(), threads=1).run(None, {})
    for value, array in zip(resized, arrays, strict=True):
        weight = ir.val(f"{value.name}_resized", const_value=ir.tensor(array))
        model.graph.register_initializer(weight)
        ir.convenience.replace_all_uses_with(value, weight)
    RemoveUnusedNodesPass()(model)
