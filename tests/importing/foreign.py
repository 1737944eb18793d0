"""ONNX files as other people export them: a small network that tells the colours of `support.photo` apart."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CLASSES = ["red", "green", "blue"]
SIZE = 16
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GIVEN = {"classes": CLASSES, "mean": MEAN, "std": STD}


def foreign(
    path, *, batch="N", size=SIZE, channels_last=False, uint8=False, ending=None, opset=13, width=3, **metadata
):
    """Its logits are those of `logits`. Like an old exporter's file, it has no node names, and reshapes by numbers."""
    nodes, weights = [], []

    def add(operator, *constants, **attributes):
        names = [f"w{len(weights) + at}" for at in range(len(constants))]
        weights.extend(map(numpy_helper.from_array, map(np.asarray, constants), names))
        inputs = [f"t{len(nodes)}" if nodes else "image", *names]
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes) + 1}"], **attributes))

    if uint8:
        add("Cast", to=TensorProto.FLOAT)
    if channels_last:
        add("Transpose", perm=[0, 3, 1, 2])
    if uint8:
        add("Sub", np.float32(MEAN).reshape(3, 1, 1) * 255)
        add("Div", np.float32(STD).reshape(3, 1, 1) * 255)
    add("Conv", np.eye(4, 3, dtype=np.float32)[..., None, None])
    add("BatchNormalization", *np.float32([[1] * 4, [3] * 4, [0] * 4, [1] * 4]), epsilon=0.0)
    add("Relu")
    add("Conv", np.eye(4, dtype=np.float32)[..., None, None])
    add("GlobalAveragePool")
    add("Reshape", [batch, -1] if isinstance(batch, int) else [-1, 4])
    add("Gemm", 2 * np.eye(width, 4, dtype=np.float32), np.full(width, -6, np.float32), transB=1)
    if ending:
        add(ending)
    shape = [batch, size, size, 3] if channels_last else [batch, 3, size, size]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8 if uint8 else TensorProto.FLOAT, shape)
    scores = helper.make_tensor_value_info(f"t{len(nodes)}", TensorProto.FLOAT, [batch, width])
    graph = helper.make_graph(nodes, "foreign", [image], [scores], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def logits(pixels):
    return 2 * ((pixels / 255 - MEAN) / STD).mean(axis=(-3, -2))
