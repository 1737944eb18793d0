"""OpenVINO on the CPU, from the same ONNX file."""

import queue
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from typing_extensions import override

from potstill.errors import CannotMeasure
from potstill.predictions import Scores
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig, end_to_end
from potstill.runtime.signature import Signature


class OpenVinoRunner(Runner):
    """Runs each call on an OpenVINO stream of its own, and an exclusive call on all cores."""

    def __init__(self, model: Path, setup: RuntimeConfig, signature: Signature) -> None:
        self.model = model
        self.setup = setup
        self.signature = signature
        self._shared = self._requests(setup.threads)

    @cached_property
    def _wide(self) -> "queue.SimpleQueue[Any]":
        return self._requests(1)

    @override
    def run(self, pixels: np.ndarray, exclusive: bool = False) -> Scores:
        requests = self._wide if exclusive else self._shared
        request = requests.get()
        try:
            outputs = request.infer([np.ascontiguousarray(pixels)])
            return {port.name: outputs[at] for at, port in enumerate(self.signature.outputs)}
        finally:
            requests.put(request)

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        request = self._requests(1, PERF_COUNT=True).get()
        started = time.perf_counter()
        for _ in range(calls):
            request.infer([pixels])
        seconds = time.perf_counter() - started
        # OpenVINO reports each node's mean over all calls.
        nodes = [
            (node.node_name, node.node_type, node.real_time.total_seconds())
            for node in request.profiling_info
            if node.real_time
        ]
        return end_to_end(nodes * calls), seconds

    def _requests(self, streams: int, **more: Any) -> "queue.SimpleQueue[Any]":
        # Left to itself, OpenVINO computes an FP32 file in BF16 on CPUs that have it.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": str(streams), "ENABLE_CPU_PINNING": False}
        settings |= {"INFERENCE_NUM_THREADS": self.setup.threads, **more}
        try:
            compiled = openvino.Core().compile_model(self.model, "CPU", settings)
        except RuntimeError as error:
            raise CannotMeasure(f"OpenVINO cannot run {self.model}: {error}. Use --backend onnxruntime.") from error
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(streams):
            requests.put(compiled.create_infer_request())
        return requests


def open_file(path: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open an ONNX file with OpenVINO."""
    return OpenVinoRunner(path, setup, signature)
