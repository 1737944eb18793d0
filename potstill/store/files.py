"""Writing files safely when other processes run, or when this one dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from potstill.progress import say


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock that belongs to `path`. The system frees it when its holder dies."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f"{path.name}.lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        say(f"Waiting for another potstill process that is writing {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
