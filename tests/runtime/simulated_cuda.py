"""A stand-in for the CUDA runtime on host memory.

Work is put off for as long as CUDA's ordering rules allow, so a missing wait gives wrong scores here every time.
"""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import runtime

from potstill.runtime.backends.cuda import CudaRunner
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner

OK = runtime.cudaError_t.cudaSuccess


class SimulatedCuda:
    def __init__(self):
        self.memory, self.streams, self.done, self.lock = {}, [], [], threading.RLock()

    def __getattr__(self, name):
        if callable(value := getattr(runtime, name)) and not isinstance(value, type):
            raise NotImplementedError(name)
        return value

    def queue(self, stream, work):
        with self.lock:
            self.streams[stream].append(work)

    def run_until(self, stream, length):
        with self.lock:
            while self.done[stream] < length:
                self.done[stream] += 1
                self.streams[stream][self.done[stream] - 1]()
        return (OK,)

    def cudaSetDevice(self, _):
        return (OK,)

    cudaStreamDestroy = cudaEventDestroy = cudaSetDevice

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

    def cudaStreamSynchronize(self, stream):
        return self.run_until(stream, len(self.streams[stream]))


class SimulatedRunner(CudaRunner):
    """The real plumbing, around a model that runs on the simulated device's memory."""

    def __init__(self, cuda, model, setup, signature, max_batch):
        super().__init__(setup, signature, max_batch)
        self.cuda, self.model = cuda, OnnxCpuRunner(model, setup.precision, 1)

    def launch(self, slot, count):
        def on_device(buffer):
            return self.cuda.memory[buffer.address].view(buffer.host.dtype).reshape(buffer.host.shape)[:count]

        def compute():
            scores = self.model.run(on_device(slot.input))
            for output in slot.outputs:
                on_device(output)[:] = scores[output.port.name]

        self.cuda.queue(self.stream, compute)

    def trace(self, pixels, calls):
        return self.model.trace(pixels, calls)
