"""Running a TensorRT engine. The same calls serve TensorRT 10 and 11."""

import time
from collections import deque
from pathlib import Path
from typing import SupportsFloat

import numpy as np
import tensorrt as trt

from potstill.errors import CannotMeasure
from potstill.runtime.backends.cuda import CudaRunner, InFlightSlot
from potstill.runtime.runner import Kernel, RuntimeConfig, end_to_end
from potstill.runtime.signature import Signature


class _Log(trt.ILogger):
    """Keeps recent messages for the errors that need them."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.messages: deque[tuple[trt.ILogger.Severity, str]] = deque(maxlen=50_000)

    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        self.messages.append((severity, msg))

    def problems(self) -> list[str]:
        return [text for severity, text in self.messages if int(severity) <= int(trt.ILogger.Severity.WARNING)]

    def failure(self, what: str) -> CannotMeasure:
        causes = "; ".join(self.problems()[-3:]) or "it gave no cause"
        return CannotMeasure(f"TensorRT {what}: {causes}. Run `potstill doctor`, or add --backend onnxruntime.")


LOG = _Log()
"""TensorRT keeps the first logger that it is given for the whole process."""


class LayerTimes(trt.IProfiler):
    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.durations: list[tuple[str, str, float]] = []

    def report_layer_time(self, layer_name: str, ms: SupportsFloat) -> None:
        self.durations.append((layer_name, "TensorRT layer", float(ms) / 1e3))


class TensorRtRunner(CudaRunner):
    def __init__(self, plan: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        super().__init__(setup, signature, max_batch)
        self._runtime = trt.Runtime(LOG)
        self.engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if self.engine is None:
            raise LOG.failure(f"cannot load {plan}")
        self.context = self._new_context()

    def launch(self, lane: InFlightSlot, count: int) -> None:
        port = lane.input.port
        ready = self.context.set_input_shape(port.name, (count, *port.shape))
        for buffer in (lane.input, *lane.outputs):
            ready = ready and self.context.set_tensor_address(buffer.port.name, buffer.address)
        if not (ready and self.context.execute_async_v3(int(self.stream))):
            raise LOG.failure(f"cannot run a batch of {count}")

    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        # A profiler cannot be taken off a context again, so it gets one of its own.
        plain, self.context, times = self.context, self._new_context(), LayerTimes()
        try:
            self.run(pixels, alone=True)
            self.context.profiler = times
            started = time.perf_counter()
            for _ in range(calls):
                self.run(pixels, alone=True)
            return end_to_end(times.durations), time.perf_counter() - started
        finally:
            self.context = plain

    def _new_context(self) -> trt.IExecutionContext:
        context = self.engine.create_execution_context()
        if context is None:
            raise LOG.failure("cannot make an execution context")
        return context
