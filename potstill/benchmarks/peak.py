"""A model that does nothing but arithmetic. `profile` finds a machine's peak with it, and `doctor` tries backends."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from potstill.runtime.opening import open_file
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.signature import Port, Signature
from potstill.runtime.timing import call_times

_PRODUCTS = 8
_CPU_WIDTH = 768
_GPU_WIDTH = 4096
_SECONDS = 0.5


def peak_flops(setup: RuntimeConfig) -> float:
    """The most operations per second in large matrix products: FP16 on a GPU unless FP32 is asked for, else FP32."""
    if setup.device == "cpu":
        width = _CPU_WIDTH
        precision = "fp32"
    else:
        width = _GPU_WIDTH
        precision = "fp32" if setup.precision == "fp32" else setup.row.usual_precision
    with peak_model(replace(setup, precision=precision), width) as call:
        times = call_times(call, _SECONDS, least=4)
    return 2 * width**3 * _PRODUCTS / float(times.min())


@contextmanager
def peak_model(setup: RuntimeConfig, width: int) -> Iterator[Callable[[], object]]:
    """Yield a function that runs a chain of products of `width` × `width` matrices once, on all threads."""
    rows, largest = (Port(name, (1, width), np.dtype(np.float32)) for name in "xy")
    signature = Signature(rows, (largest,))
    with tempfile.TemporaryDirectory() as scratch:
        if setup.row.runs_onnx:
            path = Path(scratch) / "peak.onnx"
            _write_model(path, width, half=setup.precision == "fp16")
            runner = open_file(path, setup, signature, max_batch=1)
        else:
            runner = setup.row.weights_module().open_matrix_products(_PRODUCTS, setup, signature)
        yield partial(runner.run, np.zeros((1, 1, width), np.float32), exclusive=True)


def _write_model(path: Path, width: int, half: bool) -> None:
    """A chain of square matrix products, with a tiny input and output so that copies do not count."""
    dtype, kind = (np.float16, TensorProto.FLOAT16) if half else (np.float32, TensorProto.FLOAT)
    matrix = np.random.default_rng(0).normal(0, width**-0.5, (width, width)).astype(dtype)
    nodes = [helper.make_node("Cast", ["x"], ["cast"], to=kind), helper.make_node("Add", ["cast", "matrix"], ["step0"])]
    for step in range(_PRODUCTS):
        nodes.append(helper.make_node("MatMul", [f"step{step}", "matrix"], [f"product{step}"]))
        # Without something between them, a runtime could multiply the constant matrices ahead of time.
        nodes.append(helper.make_node("Relu", [f"product{step}"], [f"step{step + 1}"]))
    nodes.append(helper.make_node("ReduceMax", [f"step{_PRODUCTS}", "axis"], ["largest"]))
    nodes.append(helper.make_node("Cast", ["largest"], ["y"], to=TensorProto.FLOAT))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1, width]) for name in "xy")
    constants = [numpy_helper.from_array(matrix, "matrix"), numpy_helper.from_array(np.array([1]), "axis")]
    graph = helper.make_graph(nodes, "peak", [x], [y], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)
