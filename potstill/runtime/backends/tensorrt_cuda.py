"""Running a TensorRT engine. The same calls serve TensorRT 10 and 11."""

import time
from pathlib import Path
from typing import SupportsFloat

import numpy as np
import tensorrt as trt
from typing_extensions import override

from potstill.runtime.backends.cuda import CudaRunner, InFlightSlot, gpu_name
from potstill.runtime.backends.tensorrt_build import LOG, cached_engine
from potstill.runtime.runner import Kernel, Runner, RuntimeConfig, end_to_end
from potstill.runtime.signature import Signature
from potstill.store import Store


class LayerTimes(trt.IProfiler):
    """Collects the time of each layer from TensorRT."""

    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.durations: list[tuple[str, str, float]] = []

    def report_layer_time(self, layer_name: str, ms: SupportsFloat) -> None:
        """Record one execution of a layer. TensorRT calls this."""
        self.durations.append((layer_name, "TensorRT layer", float(ms) / 1e3))


class TensorRtRunner(CudaRunner):
    """Runs a built engine on the shared buffers and stream."""

    def __init__(self, plan: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        super().__init__(setup, signature, max_batch)
        self._runtime = trt.Runtime(LOG)
        self.engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if self.engine is None:
            raise LOG.failure(f"cannot load {plan}")
        self.context = self._new_context()

    @override
    def launch(self, slot: InFlightSlot, count: int) -> None:
        port = slot.input.port
        ready = self.context.set_input_shape(port.name, (count, *port.shape))
        for buffer in (slot.input, *slot.outputs):
            ready = ready and self.context.set_tensor_address(buffer.port.name, buffer.address)
        if not (ready and self.context.execute_async_v3(int(self.stream))):
            raise LOG.failure(f"cannot run a batch of {count}")

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        # A profiler cannot be taken off a context again, so it gets one of its own.
        plain_context = self.context
        self.context = self._new_context()
        times = LayerTimes()
        try:
            self.run(pixels, exclusive=True)
            self.context.profiler = times
            started = time.perf_counter()
            for _ in range(calls):
                self.run(pixels, exclusive=True)
            return end_to_end(times.durations), time.perf_counter() - started
        finally:
            self.context = plain_context

    def _new_context(self) -> trt.IExecutionContext:
        context = self.engine.create_execution_context()
        if context is None:
            raise LOG.failure("cannot make an execution context")
        return context


def open_file(path: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open an ONNX file's engine for this GPU, building it first if the store has none."""
    engine = cached_engine(path, signature, max_batch, gpu_name(setup.device), Store.shared_or_temporary())
    return TensorRtRunner(engine, setup, signature, max_batch)
