"""The self-test's model where PyTorch is absent: a convolution and an attention layer, written directly as ONNX."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from potstill.artifact import onnx_file
from potstill.runtime.opening import open_file
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.signature import inspect_file
from potstill.selftest.backends import Specimen
from potstill.selftest.stripes import SIZE, draw_stripes
from potstill.spec import INPUT_NAME

_PATCH, _WIDTH, _CLASSES, _IMAGES = 8, 32, 4, 16


def handmade_specimen(folder: Path) -> Specimen:
    """The model in FP32 and FP16. Its right answers are those of ONNX's own reference implementation."""
    pixels, _ = draw_stripes(_IMAGES)
    for precision, dtype in (("fp32", np.float32), ("fp16", np.float16)):
        onnx.save(_model(np.dtype(dtype)), folder / onnx_file(precision))
    outputs = ReferenceEvaluator(str(folder / onnx_file("fp32"))).run(None, {INPUT_NAME: pixels})
    assert isinstance(outputs, list)

    def open_runner(setup: RuntimeConfig) -> Runner:
        path = folder / onnx_file(setup.precision)
        return open_file(path, setup, inspect_file(path)[0])

    def has_file_for(setup: RuntimeConfig) -> bool:
        return setup.row.runs_onnx and setup.precision != "int8"

    return Specimen("untrained", pixels, {"scores": outputs[0]}, has_file_for, open_runner)


def _model(dtype: np.dtype) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    floats = {
        "grey": np.array(128),
        "filters": random.normal(0, 0.002, (_WIDTH, 3, _PATCH, _PATCH)),
        "to_queries": random.normal(0, 1 / _WIDTH, (_WIDTH, _WIDTH)),
        "to_classes": random.normal(0, 0.5, (_WIDTH, _CLASSES)),
    }
    constants = {name: values.astype(dtype) for name, values in floats.items()}
    constants |= {"flat": np.array([-1, _WIDTH, (SIZE // _PATCH) ** 2]), "token_axis": np.array([1])}
    node = helper.make_node
    nodes = [
        node("Cast", [INPUT_NAME], ["floats"], to=helper.np_dtype_to_tensor_dtype(dtype)),
        node("Transpose", ["floats"], ["images"], perm=[0, 3, 1, 2]),
        node("Sub", ["images", "grey"], ["centred"]),
        node("Conv", ["centred", "filters"], ["patches"], strides=[_PATCH, _PATCH]),
        node("Relu", ["patches"], ["active"]),
        node("Reshape", ["active", "flat"], ["keys"]),
        node("Transpose", ["keys"], ["tokens"], perm=[0, 2, 1]),
        node("MatMul", ["tokens", "to_queries"], ["queries"]),
        node("MatMul", ["queries", "keys"], ["similarities"]),
        node("Softmax", ["similarities"], ["attention"]),
        node("MatMul", ["attention", "tokens"], ["mixed"]),
        node("ReduceMean", ["mixed", "token_axis"], ["pooled"], keepdims=0),
        node("MatMul", ["pooled", "to_classes"], ["logits"]),
        node("Cast", ["logits"], ["exact_logits"], to=TensorProto.FLOAT),
        node("Softmax", ["exact_logits"], ["scores"]),
    ]
    graph = helper.make_graph(
        nodes,
        "selftest",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, ["batch", SIZE, SIZE, 3])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", _CLASSES])],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
