"""INT8 linear layers as 1×1 convolutions, for CPUs on which OpenVINO has a fast kernel only for those.

With AVX2 and no VNNI, its INT8 matrix product is slower than FP32, while its INT8 convolution is twice as fast.
"""

from functools import cache
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

_SLOW_KERNEL = "jit_gemm"


@cache
def lacks_int8_matrix_kernel() -> bool:
    """Whether OpenVINO falls back to its generic kernel for an INT8 linear layer on this CPU."""
    tokens = ops.parameter([1, 16, 64], np.float32)
    low, high = np.float32(0), np.float32(1)
    weights = ops.multiply(ops.convert(ops.constant(np.eye(64, dtype=np.int8)), np.float32), np.float32(0.5))
    product = ops.matmul(ops.fake_quantize(tokens, low, high, low, high, 256), weights, False, False)
    compiled = openvino.Core().compile_model(openvino.Model([product], [tokens]), "CPU", {"INFERENCE_NUM_THREADS": 1})
    kernels = (node.get_rt_info()["primitiveType"].astype(str) for node in compiled.get_runtime_model().get_ops())
    return any(kernel.startswith(_SLOW_KERNEL) for kernel in kernels)


def int8_linear_layers(model: openvino.Model) -> list[Any]:
    """The matrix products whose weights are stored in INT8."""
    return [
        node
        for node in model.get_ordered_ops()
        if node.get_type_name() == "MatMul"
        and not any(node.get_attributes().values())
        and node.get_input_partial_shape(1).rank == 2
        and _stored_type(node.input_value(1).get_node()) == openvino.Type.i8
    ]


def to_convolution(layer: Any) -> None:
    """Replace a linear layer of a model with fixed shapes. All its tokens become the pixels of one tall image."""
    inputs, outputs = layer.get_input_shape(1)
    image = ops.transpose(ops.reshape(layer.input_value(0), [1, -1, 1, inputs], False), [0, 3, 1, 2])
    kernel = ops.reshape(ops.transpose(layer.input_value(1), [1, 0]), [outputs, inputs, 1, 1], False)
    result = ops.convolution(image, kernel, [1, 1], [0, 0], [0, 0], [1, 1], name=layer.get_friendly_name())
    last = layer
    # The bias moves in too, so that it is fused with the convolution.
    readers = [reader.get_node() for reader in layer.output(0).get_target_inputs()]
    if len(readers) == 1 and readers[0].get_type_name() == "Add" and list(readers[0].get_input_shape(1)) == [outputs]:
        last = readers[0]
        result = ops.add(result, ops.reshape(last.input_value(1), [1, outputs, 1, 1], False))
    tokens = ops.reshape(ops.transpose(result, [0, 2, 3, 1]), list(last.get_output_shape(0)), False)
    last.output(0).replace(tokens.output(0))


def _stored_type(node: Any) -> Any:
    while node.get_type_name() in ("Multiply", "Subtract", "Convert"):
        node = node.input_value(0).get_node()
    return node.get_element_type() if node.get_type_name() == "Constant" else None
