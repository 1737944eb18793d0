"""OpenVINO on the CPU, from the same ONNX file."""

import queue
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, override

import numpy as np
import openvino

from potstill.errors import CannotMeasure
from potstill.predictions import Scores, join_scores
from potstill.runtime.backends.openvino_convolutions import int8_linear_layers, lacks_int8_matrix_kernel, to_convolution
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig, end_to_end
from potstill.runtime.signature import Signature

# OpenVINO's bindings deadlock if two threads make a process's first call at once. So each compiled model gets one call
# under this lock before any caller can reach it.
_STARTING = threading.Lock()


class OpenVinoRunner(Runner):
    """Runs each call on an OpenVINO stream of its own, and an exclusive call on all cores.

    OpenVINO fuses more when every shape is fixed. So the model is compiled for `batch_size` images and for one, each
    when it is first needed, and other batches are run in pieces of those sizes.
    """

    def __init__(self, model: Path, setup: RuntimeConfig, signature: Signature) -> None:
        self.model = model
        self.setup = setup
        self.signature = signature
        self._core = openvino.Core()
        self._pools: dict[tuple[int, int], queue.SimpleQueue[Any]] = {}
        try:
            self._graph = self._core.read_model(model)
        except RuntimeError as error:
            raise self._cannot_run(error) from error

    @override
    def run(self, pixels: np.ndarray, exclusive: bool = False) -> Scores:
        streams = 1 if exclusive else self.setup.threads
        return join_scores([self._infer(piece, streams) for piece in self._pieces(pixels)])

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        pieces = self._pieces(pixels)
        sizes = {len(piece) for piece in pieces}
        profiled = {size: _Profiled(self._compile(size, 1, PERF_COUNT=True).create_infer_request()) for size in sizes}
        for piece in pieces:
            profiled[len(piece)].call(piece)  # To warm up.
        traces = [profiled[len(piece)].call(piece) for piece in pieces * calls]
        return end_to_end(node for nodes, _ in traces for node in nodes), sum(seconds for _, seconds in traces)

    def _pieces(self, pixels: np.ndarray) -> list[np.ndarray]:
        size = self.signature.fixed_batch or self.batch_size
        in_full_pieces = len(pixels) - len(pixels) % size
        starts = [*range(0, in_full_pieces, size), *range(in_full_pieces, len(pixels))]
        return np.split(np.ascontiguousarray(pixels), starts[1:])

    def _infer(self, pixels: np.ndarray, streams: int) -> Scores:
        pool = self._pools.get((len(pixels), streams)) or self._new_pool(len(pixels), streams)
        request = pool.get()
        try:
            outputs = request.infer([pixels])
            return {port.name: outputs[at] for at, port in enumerate(self.signature.outputs)}
        finally:
            pool.put(request)

    def _new_pool(self, batch_size: int, streams: int) -> "queue.SimpleQueue[Any]":
        """A request for each stream."""
        with _STARTING:
            if (batch_size, streams) not in self._pools:
                compiled = self._compile(batch_size, streams)
                pool: queue.SimpleQueue[Any] = queue.SimpleQueue()
                for _ in range(streams):
                    pool.put(compiled.create_infer_request())
                port = self.signature.input
                compiled.create_infer_request().infer([np.zeros((batch_size, *port.shape), port.dtype)])
                self._pools[batch_size, streams] = pool
            return self._pools[batch_size, streams]

    def _compile(self, batch_size: int, streams: int, **more: Any) -> Any:
        # Left to itself, OpenVINO computes an FP32 file in BF16 on CPUs that have it.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": str(streams), "ENABLE_CPU_PINNING": False}
        settings |= {"INFERENCE_NUM_THREADS": self.setup.threads, **more}
        try:
            graph = self._graph.clone()
            graph.reshape([batch_size, *self.signature.input.shape])
            if (layers := int8_linear_layers(graph)) and lacks_int8_matrix_kernel():
                for layer in layers:
                    to_convolution(layer)
            return self._core.compile_model(graph, "CPU", settings)
        except RuntimeError as error:
            raise self._cannot_run(error) from error

    def _cannot_run(self, error: RuntimeError) -> CannotMeasure:
        return CannotMeasure(f"OpenVINO cannot run {self.model}: {error}. Use --backend onnxruntime.")


class _Profiled:
    """Gives each call's own node times. OpenVINO reports only their means so far, which one slow call would spoil."""

    def __init__(self, request: Any) -> None:
        self.request = request
        self.calls = 0
        self.totals: dict[str, float] = defaultdict(float)

    def call(self, pixels: np.ndarray) -> tuple[list[tuple[str, str, float]], float]:
        """Each node's name, operator and seconds, and the seconds of the whole call."""
        started = time.perf_counter()
        self.request.infer([pixels])
        seconds = time.perf_counter() - started
        self.calls += 1
        nodes = []
        for node in self.request.profiling_info:
            # The means are rounded to microseconds, so a total may seem to shrink.
            spent = max(0, self.calls * node.real_time.total_seconds() - self.totals[node.node_name])
            self.totals[node.node_name] += spent
            if node.real_time:
                nodes.append((node.node_name, node.node_type, spent))
        return nodes, seconds


def open_file(path: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open an ONNX file with OpenVINO."""
    return OpenVinoRunner(path, setup, signature)
