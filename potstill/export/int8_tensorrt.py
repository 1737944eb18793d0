"""Making the INT8 file for TensorRT: symmetric, with the rest of the graph in FP16."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from potstill.export.fp16 import nodes_near_overflow, to_fp16
from potstill.export.graphs import Attempts, constant, copy_of, fallback_schedule, peaks
from potstill.host import quiet_loggers
from potstill.spec import EXTRA_OUTPUTS, INPUT_NAME

_PRODUCTS = ("Conv", "MatMul", "Gemm")
_BATCH = 8


def tensorrt_attempts(
    model: onnx.ModelProto, pixels: np.ndarray, scratch: Path, in_fp32: Collection[str] = ()
) -> Attempts:
    """INT8 versions, each with the nodes that it keeps in float: none at first, then ever more sensitive ones.

    The nodes `in_fp32` are never rounded. The calibration is left in `scratch`, where it serves each later version.
    """
    weights = {weight.name: weight for weight in model.graph.initializer}
    # Attention's own products have no weights and are left out: quantising them stops TensorRT from fusing attention.
    products = [node for node in model.graph.node if node.op_type in _PRODUCTS and node.input[1] in weights]
    always_kept = nodes_near_overflow(model, pixels).union(in_fp32)
    # The heads and the first layer are a sliver of the work, and the most sensitive.
    names = [
        node.name
        for node in products[1:]
        if node.name.partition(".")[0] not in ("heads", *EXTRA_OUTPUTS) and node.name not in always_kept
    ]
    largest = cache(lambda: peaks(model, pixels[:_BATCH]))

    def rounding(node: NodeProto, at: int, result: str) -> list[NodeProto]:
        if at == 1:
            values = numpy_helper.to_array(weights[node.input[1]])
            within_channel = (0,) if node.op_type == "MatMul" else tuple(range(1, values.ndim))
            step = np.abs(values).max(axis=within_channel, keepdims=True).clip(1e-12) / 127
            return [constant(result, (values / step).round() * step)]
        if at > 1:
            return []
        return [
            constant(f"{result}/step", np.array(max(largest()[node.input[0]], 1e-12) / 127, np.float32)),
            helper.make_node("Div", [node.input[0], f"{result}/step"], [f"{result}/steps"]),
            helper.make_node("Round", [f"{result}/steps"], [f"{result}/whole"]),
            helper.make_node("Mul", [f"{result}/whole", f"{result}/step"], [result]),
        ]

    for keep in fallback_schedule(model, {name: [name] for name in names}, rounding, pixels):
        quantised = _quantise(model, set(names) - keep, pixels, scratch)
        yield to_fp16(quantised, always_kept), keep | always_kept


class _Feed:
    """The calibration images, as ONNX Runtime's quantiser reads them."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.batches = ({INPUT_NAME: pixels[at : at + _BATCH]} for at in range(0, len(pixels), _BATCH))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def _quantise(model: onnx.ModelProto, chosen: set[str], pixels: np.ndarray, scratch: Path) -> onnx.ModelProto:
    from onnxruntime.quantization import QuantType, quantize_static

    calibrated = {node.name for node in model.graph.node if node.op_type in _PRODUCTS}
    # Each batch's extremes are averaged, so that one odd photo does not coarsen every scale.
    extra: dict[str, Any] = {"CalibMovingAverage": True}
    extra |= {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": _PRODUCTS}
    with quiet_loggers(""):  # The quantiser gives advice through the root logger.
        quantize_static(
            copy_of(model),
            scratch / "int8.onnx",
            _Feed(pixels),
            nodes_to_quantize=sorted(chosen),
            op_types_to_quantize=sorted({node.op_type for node in model.graph.node if node.name in calibrated}),
            calibration_cache_path=scratch / "ranges.json",
            per_channel=True,
            activation_type=QuantType.QInt8,
            extra_options=extra,
        )
    return onnx.load(scratch / "int8.onnx")
