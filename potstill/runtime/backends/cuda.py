"""The CUDA plumbing that all GPU runners share: pinned buffers, streams, graphs, and uploads that overlap compute."""

import ctypes
import math
import queue
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import numpy as np
from cuda.bindings import runtime as cudart

from potstill.errors import CannotMeasure
from potstill.machine import old_driver_message
from potstill.predictions import Scores, join_scores
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.signature import Port, Signature

Launch = Callable[[], object]
"""Queues the model on the runner's stream for one batch size, from its input buffer to its output buffers."""

# One batch being filled, one uploading and one computing.
_SLOTS = 3


def check(result: tuple[Any, ...]) -> Any:
    """The first value that a CUDA call returned, if any. Raises `CannotMeasure` if the call failed."""
    status, *values = result
    if status == cudart.cudaError_t.cudaErrorInsufficientDriver and (message := old_driver_message()):
        raise CannotMeasure(message)
    if status != cudart.cudaError_t.cudaSuccess:
        raise CannotMeasure(f"CUDA failed with {status.name}. Run `potstill doctor`, or add --device cpu.")
    return values[0] if values else None


def select_device(device: str) -> int:
    """Make a device such as `cuda:1` the current one for the calling thread, and return its index."""
    index = int(device.partition(":")[2] or 0)
    check(cudart.cudaSetDevice(index))
    return index


def gpu_name(device: str) -> str:
    """The card's product name."""
    return str(check(cudart.cudaGetDeviceProperties(select_device(device))).name.decode().rstrip("\0"))


def memory_in_use(device: str) -> int:
    """The bytes that all processes together use on the card."""
    select_device(device)
    answer = cudart.cudaMemGetInfo()
    check(answer)
    _, free, total = answer
    return int(total - free)


def padded_sizes(max_batch: int) -> list[int]:
    """The batch sizes that a GPU runs: the powers of two below the largest, and that one."""
    return sorted({max_batch, *(2**power for power in range(max_batch.bit_length()))})


@dataclass(frozen=True)
class Buffer:
    """Device memory for a full batch of one input or output."""

    port: Port
    address: int


@dataclass(frozen=True)
class InFlightSlot:
    """What one batch in flight needs."""

    input: np.ndarray
    """In pinned host memory, as the outputs are."""
    outputs: tuple[np.ndarray, ...]
    uploaded: Buffer
    """Where the batch waits on the device while an earlier one computes."""
    upload_stream: Any
    upload_done: Any
    finished: Any


class CudaRunner(Runner):
    """The base of all GPU runners. Batches compute in turn on one stream, while each slot's own stream uploads.

    Every runtime plans its kernels for one shape, and a CUDA graph also for fixed addresses. So all batches pass
    through the same buffers, and each is padded to the next of a few sizes that are prepared at the start.
    """

    batch_size = 32

    def __init__(self, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        if not all(all(port.shape) for port in signature.outputs):
            raise CannotMeasure("On a GPU, only the batch dimension of a model's outputs may vary. Add --device cpu.")
        self.setup = setup
        self.signature = signature
        self.max_batch = max_batch
        self.sizes = [max_batch] if signature.fixed_batch else padded_sizes(max_batch)
        self.device_index = select_device(setup.device)
        self._releases: list[tuple[Callable[[Any], Any], Any]] = []
        weakref.finalize(self, _release, self._releases).atexit = False
        # Never destroyed: a runtime that was given this stream may still use it while it is being torn down.
        self.stream = check(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        self.input = self._new_buffer(signature.input)
        self.outputs = tuple(self._new_buffer(port) for port in signature.outputs)
        self.launches: dict[int, Launch] = {}
        """One for each of `sizes`. A subclass fills it."""
        self._launching = threading.Lock()
        self._free: queue.SimpleQueue[InFlightSlot] = queue.SimpleQueue()
        for _ in range(_SLOTS):
            self._free.put(self._new_slot())

    @property
    def callers(self) -> int:
        """More threads than cores, so that decoding goes on while some wait for the GPU."""
        return self.setup.threads + _SLOTS - 1

    @override
    def run(self, pixels: np.ndarray, exclusive: bool = False) -> Scores:
        starts = range(0, len(pixels), self.max_batch)
        batches = (pixels[start : start + self.max_batch] for start in starts)
        return join_scores(self.send(batch, self.launches[self.padded(len(batch))], exclusive) for batch in batches)

    @override
    def transfer(self, pixels: np.ndarray) -> None:
        self.send(pixels, lambda: None, exclusive=True)

    def padded(self, count: int) -> int:
        """The size at which a batch of this many images runs."""
        return next(size for size in self.sizes if size >= count)

    def send(self, pixels: np.ndarray, launch: Launch, exclusive: bool) -> Scores:
        """Copy one batch to the input buffer, call `launch`, and return what it leaves in the output buffers."""
        select_device(self.setup.device)
        slot, count = self._free.get(), len(pixels)
        try:
            slot.input[:count] = pixels
            size = slot.input[:count].nbytes
            _copy(slot.uploaded.address, slot.input.ctypes.data, size, slot.upload_stream)
            check(cudart.cudaEventRecord(slot.upload_done, slot.upload_stream))
            with self._launching:
                check(cudart.cudaStreamWaitEvent(self.stream, slot.upload_done, 0))
                _copy(self.input.address, slot.uploaded.address, size, self.stream)
                launch()
                for buffer, output in zip(self.outputs, slot.outputs, strict=True):
                    _copy(output.ctypes.data, buffer.address, output[:count].nbytes, self.stream)
                check(cudart.cudaEventRecord(slot.finished, self.stream))
            if exclusive:
                check(cudart.cudaStreamSynchronize(self.stream))
            else:
                # This event puts the thread to sleep. A spinning wait would take a core from decoding.
                check(cudart.cudaEventSynchronize(slot.finished))
            ports = self.signature.outputs
            return {port.name: output[:count].copy() for port, output in zip(ports, slot.outputs, strict=True)}
        finally:
            self._free.put(slot)

    def record_graph(self, launch: Launch) -> Launch | None:
        """Record `launch` as a CUDA graph, which starts all its kernels with one call.

        Returns None for a model that cannot be recorded, such as one that waits for the device in mid-run.
        """
        launch()  # A first call may allocate, which a recording must not.
        check(cudart.cudaStreamSynchronize(self.stream))
        check(cudart.cudaStreamBeginCapture(self.stream, cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal))
        try:
            launch()
            is_whole = True
        except Exception:  # Each runtime fails in its own way. The same call has just worked outside a recording.
            is_whole = False
        status, graph = cudart.cudaStreamEndCapture(self.stream)
        if status != cudart.cudaError_t.cudaSuccess or not is_whole:
            cudart.cudaGetLastError()  # Or the next kernel's launch would report the failed recording.
            return None
        self._releases.append((cudart.cudaGraphDestroy, graph))
        ready = self._owned(cudart.cudaGraphInstantiate(graph, 0), cudart.cudaGraphExecDestroy)
        return partial(_replay, ready, self.stream)

    def allocate(self, size: int) -> int:
        """The address of this many bytes on the device, which are freed with this runner."""
        return int(self._owned(cudart.cudaMalloc(size), cudart.cudaFree))

    def _owned(self, result: tuple[Any, ...], release: Callable[[Any], Any]) -> Any:
        """The handle that a CUDA call made, which is released with this runner."""
        handle = check(result)
        self._releases.append((release, handle))
        return handle

    def _bytes_of(self, port: Port) -> int:
        return self.max_batch * math.prod(port.shape) * port.dtype.itemsize

    def _new_buffer(self, port: Port) -> Buffer:
        return Buffer(port, self.allocate(self._bytes_of(port)))

    def _new_pinned_array(self, port: Port) -> np.ndarray:
        size = self._bytes_of(port)
        address = self._owned(cudart.cudaHostAlloc(size, cudart.cudaHostAllocDefault), cudart.cudaFreeHost)
        memory = np.ctypeslib.as_array((ctypes.c_byte * size).from_address(int(address)))
        return memory.view(port.dtype).reshape(self.max_batch, *port.shape)

    def _new_event(self, flags: int = 0) -> Any:
        created = cudart.cudaEventCreateWithFlags(cudart.cudaEventDisableTiming | flags)
        return self._owned(created, cudart.cudaEventDestroy)

    def _new_slot(self) -> InFlightSlot:
        stream = cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking)
        return InFlightSlot(
            input=self._new_pinned_array(self.signature.input),
            outputs=tuple(self._new_pinned_array(port) for port in self.signature.outputs),
            uploaded=self._new_buffer(self.signature.input),
            upload_stream=self._owned(stream, cudart.cudaStreamDestroy),
            upload_done=self._new_event(),
            finished=self._new_event(cudart.cudaEventBlockingSync),
        )


def _copy(target: int, source: int, size: int, stream: Any) -> None:
    """Queue a copy. CUDA tells from the addresses which side is the device."""
    check(cudart.cudaMemcpyAsync(target, source, size, cudart.cudaMemcpyKind.cudaMemcpyDefault, stream))


def _replay(graph: Any, stream: Any) -> None:
    check(cudart.cudaGraphLaunch(graph, stream))


def _release(releases: list[tuple[Callable[[Any], Any], Any]]) -> None:
    for release, handle in reversed(releases):
        release(handle)
