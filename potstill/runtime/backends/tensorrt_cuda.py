"""Running a TensorRT engine."""

import time
from functools import partial
from pathlib import Path
from typing import SupportsFloat, override

import numpy as np
import tensorrt as trt

from potstill.runtime.backends.cuda import CudaRunner, gpu_name
from potstill.runtime.backends.tensorrt_build import LOG, batch_profiles, cached_engine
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
    """Runs a built engine on the shared buffers and stream, as one CUDA graph for each batch size."""

    def __init__(self, plan: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        super().__init__(setup, signature, max_batch)
        self._runtime = trt.Runtime(LOG)
        self.engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if self.engine is None:
            raise LOG.failure(f"cannot load {plan}")
        # A graph holds its context's shapes, so each size has a context. They run in turn, and share their memory.
        self._activation_bytes = self.engine.device_memory_size_v2
        self._activations = self.allocate(self._activation_bytes)
        self._contexts = {size: self._new_context(size) for size in self.sizes}
        for size, context in self._contexts.items():
            launch = partial(_enqueue, context, int(self.stream))
            self.launches[size] = self.record_graph(launch) or launch

    @override
    def trace(self, pixels: np.ndarray, calls: int) -> tuple[list[Kernel], float]:
        # A profiler cannot be taken off a context again, and sees nothing of a graph, so it gets a context of its own.
        context, times = self._new_context(self.padded(len(pixels))), LayerTimes()
        launch = partial(_enqueue, context, int(self.stream))
        self.send(pixels, launch, exclusive=True)
        context.profiler = times
        started = time.perf_counter()
        for _ in range(calls):
            self.send(pixels, launch, exclusive=True)
        return end_to_end(times.durations), time.perf_counter() - started

    def _new_context(self, size: int) -> trt.IExecutionContext:
        """A context for batches of this size, bound to the shared buffers."""
        context = self.engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is None:
            raise LOG.failure("cannot make an execution context")
        context.set_device_memory(self._activations, self._activation_bytes)
        port, ready = self.input.port, True
        if self.signature.fixed_batch is None:
            profile = next(at for at, (*_, most) in enumerate(batch_profiles(self.max_batch)) if size <= most)
            ready = context.set_optimization_profile_async(profile, int(self.stream))
            ready = ready and context.set_input_shape(port.name, (size, *port.shape))
        for buffer in (self.input, *self.outputs):
            ready = ready and context.set_tensor_address(buffer.port.name, buffer.address)
        if not ready:
            raise LOG.failure(f"cannot prepare a batch of {size}")
        return context


def _enqueue(context: trt.IExecutionContext, stream: int) -> None:
    if not context.execute_async_v3(stream):
        raise LOG.failure("cannot run a batch")


def open_file(path: Path, setup: RuntimeConfig, signature: Signature, max_batch: int) -> Runner:
    """Open an ONNX file's engine for this GPU, building it first if the store has none."""
    engine = cached_engine(path, signature, max_batch, gpu_name(setup.device), Store.shared_or_temporary())
    return TensorRtRunner(engine, setup, signature, max_batch)
