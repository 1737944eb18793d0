"""Models that do nothing but arithmetic. `profile` finds a machine's peaks with them, and `doctor` tries backends."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from potstill.benchmarks.attribution import PRODUCT
from potstill.machine import usable_cores
from potstill.runtime.opening import open_file
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.signature import Port, Signature
from potstill.runtime.timing import call_times

_PRODUCTS = 8
# An H100 needs more than a millisecond for each such product, against which launches and copies vanish.
_GPU_WIDTHS = {"fp32": 4096, "fp16": 8192, "int8": 8192}
_SECONDS = 0.05
_MOST_TRACED_CALLS = 10
_IMAGE_WIDTH = 24
_INT8_STEP = 1 / 32


@dataclass(frozen=True)
class Chain:
    """A chain of equal products, each of `rows` × `width` values with a square matrix."""

    rows: int
    width: int
    as_convolutions: bool = False
    """Whether the products are written as 1×1 convolutions, for which runtimes have other kernels."""

    @property
    def flops(self) -> int:
        """The operations of one product."""
        return 2 * self.rows * self.width**2


def peak_flops(setup: RuntimeConfig) -> float:
    """The most operations per second that this setup reaches in its precision, in any product of any chain."""
    best = max(chain.flops / _best_product_seconds(setup, chain) for chain in _chains(setup))
    if setup.device == "cpu" and setup.precision == "fp16":  # Most CPUs compute an FP16 file in FP32.
        return max(best, peak_flops(replace(setup, precision="fp32")))
    if setup.device == "cpu" and not setup.row.runs_onnx and find_spec("onnxruntime"):
        # PyTorch's convolutions come from another library than its matrix products, and can be much faster.
        return max(best, peak_flops(replace(setup, backend="onnxruntime")))
    return best


@contextmanager
def peak_model(setup: RuntimeConfig, width: int) -> Iterator[Callable[[], object]]:
    """Yield a function that runs a chain of products of `width` × `width` matrices once, on all threads."""
    with _opened(setup, Chain(width, width)) as (runner, rows):
        yield partial(runner.run, rows, exclusive=True)


def _best_product_seconds(setup: RuntimeConfig, chain: Chain) -> float:
    with _opened(setup, chain) as (runner, rows):
        times = call_times(partial(runner.run, rows, exclusive=True), _SECONDS, least=4)
        seconds = [float(times.min()) / _PRODUCTS]
        # On a CPU the steps between the products cost a few per cent, and a model's best layers come closer than that.
        if setup.device == "cpu" and setup.row.runs_onnx:
            calls = min(len(times), _MOST_TRACED_CALLS)
            traced = [kernel.seconds for kernel in runner.trace(rows, calls)[0] if PRODUCT.search(kernel.operator)]
            if len(traced) == calls * _PRODUCTS:
                seconds += traced
    return min(seconds)


def _chains(setup: RuntimeConfig) -> list[Chain]:
    if setup.device != "cpu":
        return [Chain(_GPU_WIDTHS[setup.precision], _GPU_WIDTHS[setup.precision])]
    # Large products are the more efficient. On a busy machine, only small ones ever run without an interruption.
    if not setup.row.runs_onnx:
        widths = [64 * round(size * setup.threads ** (1 / 3)) for size in (3, 6, 12)]
        return [Chain(width, width) for width in widths]
    rows = 2 * _IMAGE_WIDTH * min(setup.threads, usable_cores())
    return [Chain(4 * rows, 384), Chain(2 * rows, 384, True), Chain(2 * rows, 1024, True)]


@contextmanager
def _opened(setup: RuntimeConfig, chain: Chain) -> Iterator[tuple[Runner, np.ndarray]]:
    rows, summary = (Port(name, (1, chain.width), np.dtype(np.float32)) for name in "xy")
    signature = Signature(rows, (summary,))
    with tempfile.TemporaryDirectory() as scratch:
        if setup.row.runs_onnx:
            path = Path(scratch) / "peak.onnx"
            onnx.save(chain_model(chain, setup.precision, setup.device != "cpu"), path)
            runner = open_file(path, setup, signature, max_batch=1)
        else:
            runner = setup.row.weights_module().open_matrix_products(_PRODUCTS, setup, signature)
        yield runner, np.zeros((1, 1, chain.width), np.float32)


def chain_model(chain: Chain, precision: str, for_gpu: bool) -> onnx.ModelProto:
    """The chain as an ONNX model, with a tiny input and output so that copies do not count.

    In INT8 it is quantised as an export is: signed amid FP16 for a GPU, and unsigned amid FP32 for a CPU.
    """
    dtype = np.dtype(np.float16 if precision == "fp16" or (precision == "int8" and for_gpu) else np.float32)
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    constants: list[TensorProto] = []

    def constant(values: np.ndarray) -> str:
        constants.append(numpy_helper.from_array(values, f"constant{len(constants)}"))
        return constants[-1].name

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [f"{name}:0"], name, **attributes))
        return f"{name}:0"

    # This spread keeps the values of all steps alike. Ever smaller ones would end as zeros, which are cheaper.
    spread = (2 / chain.width) ** 0.5
    weights = random.standard_normal((chain.width, chain.width), np.float32)
    if chain.as_convolutions:
        weights = weights[..., None, None]
    if precision == "int8":
        matrix = constant((16 * weights).clip(-63, 63).astype(np.int8))
        of_weights = constant(np.array(spread / 16, dtype)), constant(np.array(0, np.int8))
        of_values = constant(np.array(_INT8_STEP, dtype)), constant(np.array(0, np.int8 if for_gpu else np.uint8))
    else:
        matrix = constant((spread * weights).astype(dtype))

    def rounded(values: str) -> str:
        if precision != "int8":
            return values
        return add("DequantizeLinear", add("QuantizeLinear", values, *of_values), *of_values)

    values = add("Cast", "x", to=helper.np_dtype_to_tensor_dtype(dtype))
    values = add("Add", values, constant(random.random(chain.width).astype(dtype)))
    if chain.as_convolutions:
        values = add("Reshape", values, constant(np.array([-1, chain.width, 1, 1])))
        values = add("Mul", values, constant(random.random((chain.rows // _IMAGE_WIDTH, _IMAGE_WIDTH)).astype(dtype)))
    else:
        values = add("Mul", values, constant(random.random((chain.rows, 1)).astype(dtype)))
    for _ in range(_PRODUCTS):
        factor = add("DequantizeLinear", matrix, *of_weights) if precision == "int8" else matrix
        # Without something between the products, a runtime could multiply the constant matrices ahead of time.
        values = add("Relu", add("Conv" if chain.as_convolutions else "MatMul", rounded(values), factor))
    if chain.as_convolutions:
        values = add("Reshape", add("GlobalAveragePool", rounded(values)), constant(np.array([-1, 1, chain.width])))
    elif for_gpu:
        # A GPU's general reductions can take as long as several of the products.
        values = add("MatMul", constant(np.full((1, chain.rows), 1 / chain.rows, dtype)), values)
    else:
        values = add("ReduceMax", values, constant(np.array([1])))
    nodes.append(helper.make_node("Cast", [values], ["y"], to=TensorProto.FLOAT))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1, chain.width]) for name in "xy")
    graph = helper.make_graph(nodes, "peak", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
