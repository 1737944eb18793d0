"""The CUDA plumbing that all GPU runners share: pinned buffers, streams, and copies that overlap compute."""

import ctypes
import math
import queue
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart
from typing_extensions import override

from potstill.errors import CannotMeasure
from potstill.predictions import Scores, join_scores
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.runtime.signature import Port, Signature

# One batch uploading, one computing and one downloading.
_SLOTS = 3


def check(result: tuple[Any, ...]) -> Any:
    """The first value that a CUDA call returned, if any. Raises `CannotMeasure` if the call failed."""
    status, *values = result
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


@dataclass(frozen=True)
class Buffer:
    """Room for a full batch, in pinned host memory and on the device."""

    port: Port
    host: np.ndarray
    address: int

    def upload(self, count: int, stream: Any) -> None:
        """Queue the copy of the first `count` rows to the device."""
        kind = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        check(cudart.cudaMemcpyAsync(self.address, self.host.ctypes.data, self.host[:count].nbytes, kind, stream))

    def download(self, count: int, stream: Any) -> None:
        """Queue the copy of the first `count` rows to the host."""
        kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        check(cudart.cudaMemcpyAsync(self.host.ctypes.data, self.address, self.host[:count].nbytes, kind, stream))


@dataclass(frozen=True)
class InFlightSlot:
    """What one batch in flight needs."""

    input: Buffer
    outputs: tuple[Buffer, ...]
    stream: Any
    handed_over: Any
    finished: Any


class CudaRunner(Runner):
    """The base of all GPU runners. Batches compute in turn on one stream, while each slot's stream does its copies."""

    batch_size = 32

    def __init__(self, setup: RuntimeConfig, signature: Signature, max_batch: int) -> None:
        if not all(all(port.shape) for port in signature.outputs):
            raise CannotMeasure("On a GPU, only the batch dimension of a model's outputs may vary. Add --device cpu.")
        self.setup = setup
        self.signature = signature
        self.max_batch = max_batch
        self.device_index = select_device(setup.device)
        self._releases: list[tuple[Callable[[Any], Any], Any]] = []
        weakref.finalize(self, _release, self._releases).atexit = False
        # Never destroyed: a runtime that was given this stream may still use it while it is being torn down.
        self.stream = check(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        self._launching = threading.Lock()
        self._free: queue.SimpleQueue[InFlightSlot] = queue.SimpleQueue()
        for _ in range(_SLOTS):
            self._free.put(self._new_slot())

    @property
    def callers(self) -> int:
        """More threads than cores, so that decoding goes on while some wait for the GPU."""
        return self.setup.threads + _SLOTS - 1

    @abstractmethod
    def launch(self, slot: InFlightSlot, count: int) -> None:
        """Queue the model on `self.stream`, for the first `count` rows of the slot's device buffers."""

    @override
    def run(self, pixels: np.ndarray, exclusive: bool = False) -> Scores:
        starts = range(0, len(pixels), self.max_batch)
        batches = (pixels[start : start + self.max_batch] for start in starts)
        return join_scores(self._send(batch, self.launch, exclusive) for batch in batches)

    @override
    def transfer(self, pixels: np.ndarray) -> None:
        self._send(pixels, lambda *_: None, exclusive=True)

    def _send(self, pixels: np.ndarray, launch: Callable[[InFlightSlot, int], None], exclusive: bool) -> Scores:
        select_device(self.setup.device)
        slot = self._free.get()
        count = len(pixels)
        try:
            slot.input.host[:count] = pixels
            slot.input.upload(count, slot.stream)
            with self._launching:
                _hand_over(slot.stream, self.stream, slot.handed_over)
                launch(slot, count)
                _hand_over(self.stream, slot.stream, slot.handed_over)
            for output in slot.outputs:
                output.download(count, slot.stream)
            if exclusive:
                check(cudart.cudaStreamSynchronize(slot.stream))
            else:
                # This event puts the thread to sleep. A spinning wait would take a core from decoding.
                check(cudart.cudaEventRecord(slot.finished, slot.stream))
                check(cudart.cudaEventSynchronize(slot.finished))
            return {output.port.name: output.host[:count].copy() for output in slot.outputs}
        finally:
            self._free.put(slot)

    def _owned(self, result: tuple[Any, ...], release: Callable[[Any], Any]) -> Any:
        """The handle that a CUDA call made, which is released with this runner."""
        handle = check(result)
        self._releases.append((release, handle))
        return handle

    def _new_buffer(self, port: Port) -> Buffer:
        shape = (self.max_batch, *port.shape)
        size = math.prod(shape) * port.dtype.itemsize
        pinned = self._owned(cudart.cudaHostAlloc(size, cudart.cudaHostAllocDefault), cudart.cudaFreeHost)
        host = np.ctypeslib.as_array((ctypes.c_byte * size).from_address(int(pinned))).view(port.dtype).reshape(shape)
        return Buffer(port, host, int(self._owned(cudart.cudaMalloc(size), cudart.cudaFree)))

    def _new_slot(self) -> InFlightSlot:
        def event(flags: int) -> Any:
            return self._owned(
                cudart.cudaEventCreateWithFlags(cudart.cudaEventDisableTiming | flags), cudart.cudaEventDestroy
            )

        stream = self._owned(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking), cudart.cudaStreamDestroy)
        outputs = tuple(self._new_buffer(port) for port in self.signature.outputs)
        return InFlightSlot(
            self._new_buffer(self.signature.input), outputs, stream, event(0), event(cudart.cudaEventBlockingSync)
        )


def _hand_over(first: Any, second: Any, event: Any) -> None:
    """Make what is queued on `second` from now on wait for what is queued on `first` so far."""
    check(cudart.cudaEventRecord(event, first))
    check(cudart.cudaStreamWaitEvent(second, event, 0))


def _release(releases: list[tuple[Callable[[Any], Any], Any]]) -> None:
    for release, handle in reversed(releases):
        release(handle)
