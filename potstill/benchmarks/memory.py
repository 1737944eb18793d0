"""How much memory the process and the GPU use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_MEMORY_POLL_SECONDS = 0.02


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
