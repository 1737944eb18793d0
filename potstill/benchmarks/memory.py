"""How much memory the process and the GPU use, and how fast that memory is."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil

from potstill.data.parallel import parallel_map
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.timing import call_times

_MEMORY_POLL_SECONDS = 0.02
# Copies must be several times as large as the last cache.
_CPU_COPY_BYTES = 2**26
_MOST_CPU_COPY_BYTES = 2**28
_GPU_COPY_BYTES = 2**28
_CPU_COPIES = 2
_GPU_COPIES = 8
_COPY_SECONDS = 0.2


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Yield a list that fills with readings of the process's resident bytes, until the block ends."""
    process = psutil.Process()
    done = threading.Event()
    readings = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(_MEMORY_POLL_SECONDS):
            readings.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()


def gpu_memory(device: str) -> int:
    """The bytes in use on a GPU, by all processes, or 0 for the CPU."""
    if device == "cpu":
        return 0
    from potstill.runtime.backends.cuda import memory_in_use

    return memory_in_use(device)


def memory_bandwidth(setup: RuntimeConfig) -> float:
    """The most bytes per second that this setup's device reads and writes, in large copies within its memory."""
    if setup.device != "cpu":
        return _gpu_bandwidth(setup.device)
    each = min(_CPU_COPY_BYTES, _MOST_CPU_COPY_BYTES // setup.threads)
    sources, targets = np.ones((2, setup.threads, each), np.uint8)

    def copy(thread: int) -> None:
        for _ in range(_CPU_COPIES):
            np.copyto(targets[thread], sources[thread])

    times = call_times(lambda: list(parallel_map(copy, range(setup.threads), setup.threads)), _COPY_SECONDS, least=3)
    return 2 * sources.nbytes * _CPU_COPIES / float(times.min())


def _gpu_bandwidth(device: str) -> float:
    from cuda.bindings import runtime as cudart

    from potstill.runtime.backends.cuda import check, select_device

    select_device(device)
    with ExitStack() as releases:
        stream = check(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        releases.callback(cudart.cudaStreamDestroy, stream)
        source = check(cudart.cudaMalloc(_GPU_COPY_BYTES))
        releases.callback(cudart.cudaFree, source)
        target = check(cudart.cudaMalloc(_GPU_COPY_BYTES))
        releases.callback(cudart.cudaFree, target)

        def copy() -> None:
            kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
            for _ in range(_GPU_COPIES):
                check(cudart.cudaMemcpyAsync(target, source, _GPU_COPY_BYTES, kind, stream))
            check(cudart.cudaStreamSynchronize(stream))

        return 2 * _GPU_COPY_BYTES * _GPU_COPIES / float(call_times(copy, _COPY_SECONDS, least=3).min())
