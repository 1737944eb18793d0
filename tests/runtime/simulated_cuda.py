"""A stand-in for the CUDA runtime on host memory.

Work is put off for as long as CUDA's ordering rules allow, so a missing wait gives wrong scores here every time.
"""

import ctypes
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
from cuda.bindings import runtime

from potstill.runtime.backends.cuda import CudaRunner, check
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner

OK = runtime.cudaError_t.cudaSuccess


class SimulatedCuda:
    def __init__(self):
        self.memory, self.streams, self.done, self.lock = {}, [], [], threading.RLock()
        self.recordings, self.replays = {}, 0

    def __getattr__(self, name):
        if callable(value := getattr(runtime, name)) and not isinstance(value, type):
            raise NotImplementedError(name)
        return value

    def queue(self, stream, work):
        with self.lock:
            self.recordings.get(stream, self.streams[stream]).append(work)

    def run_until(self, stream, length):
        with self.lock:
            while self.done[stream] < length:
                self.done[stream] += 1
                self.streams[stream][self.done[stream] - 1]()
        return (OK,)

    def cudaSetDevice(self, _):
        return (OK,)

    cudaStreamDestroy = cudaEventDestroy = cudaGraphDestroy = cudaGraphExecDestroy = cudaSetDevice

    def cudaGetDeviceProperties(self, _):
        return OK, SimpleNamespace(name=b"Simulated GPU")

    def cudaMemGetInfo(self):
        return OK, 2**30 - sum(block.size for block in self.memory.values()), 2**30

    def cudaMalloc(self, size, _=None):
        block = np.full(size, 0xFF, np.uint8)
        self.memory[block.ctypes.data] = block
        return OK, block.ctypes.data

    def cudaFree(self, address):
        del self.memory[address]

    cudaHostAlloc, cudaFreeHost = cudaMalloc, cudaFree

    def cudaStreamCreateWithFlags(self, _):
        self.streams.append([])
        self.done.append(0)
        return OK, len(self.streams) - 1

    def cudaEventCreateWithFlags(self, _):
        return OK, SimpleNamespace(mark=None)

    def cudaEventRecord(self, event, stream):
        event.mark = (stream, len(self.streams[stream]))
        return (OK,)

    def cudaStreamWaitEvent(self, stream, event, _):
        self.queue(stream, lambda mark=event.mark: self.run_until(*mark))
        return (OK,)

    def cudaMemcpyAsync(self, target, source, size, _, stream):
        assert size <= min(self.memory[target].size, self.memory[source].size)
        self.queue(stream, lambda: ctypes.memmove(target, source, size))
        return (OK,)

    def cudaEventSynchronize(self, event):
        return self.run_until(*event.mark)

    def cudaStreamBeginCapture(self, stream, _):
        self.recordings[stream] = []
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        graph = self.recordings.pop(stream)
        return (runtime.cudaError_t.cudaErrorStreamCaptureInvalidated, None) if None in graph else (OK, graph)

    def cudaGetLastError(self):
        return (OK,)

    def cudaGraphInstantiate(self, graph, _):
        return OK, graph

    def cudaGraphLaunch(self, graph, stream):
        self.replays += 1
        for work in graph:
            self.queue(stream, work)
        return (OK,)

    def cudaStreamSynchronize(self, stream):
        if stream in self.recordings:
            self.recordings[stream].append(None)
            return (runtime.cudaError_t.cudaErrorStreamCaptureUnsupported,)
        return self.run_until(stream, len(self.streams[stream]))


class SimulatedRunner(CudaRunner):
    """The real plumbing, around a model that runs on the simulated device's memory."""

    def __init__(self, cuda, model, setup, signature, max_batch, waits_for_device=False):
        super().__init__(setup, signature, max_batch)
        self.model = OnnxCpuRunner(model, setup.precision, 1)
        for size in self.sizes:
            compute = partial(_compute, self.model, cuda.memory, self.input, self.outputs, size)
            launch = partial(_launch, cuda, self.stream, compute, waits_for_device)
            self.launches[size] = self.record_graph(launch) or launch

    def trace(self, pixels, calls):
        return self.model.trace(pixels, calls)


def _launch(cuda, stream, compute, waits_for_device):
    cuda.queue(stream, compute)
    if waits_for_device:
        check(cuda.cudaStreamSynchronize(stream))


def _compute(model, memory, pixels, outputs, size):
    def on_device(buffer):
        return memory[buffer.address].view(buffer.port.dtype).reshape(-1, *buffer.port.shape)[:size]

    scores = model.run(on_device(pixels))
    for output in outputs:
        on_device(output)[:] = scores[output.port.name]
